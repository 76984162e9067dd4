"""One actor per conversation key: its lifecycle, its turns, and who gets a session."""
