"""Block's Buzz: a Nostr relay with channels, threads and DMs."""
