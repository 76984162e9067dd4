"""The persistence actor and its queries: the only code that touches SQLite."""
