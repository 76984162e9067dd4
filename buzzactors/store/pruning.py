"""Forgets old messages, posts and audit lines. Sessions and unfinished work are kept for good."""

from buzzactors.store.database import Database

ROWS_AT_A_TIME = 200  # so that no turn waits long behind a pruning
# Catch-up reads again from a little before its position, and must recognise what it finds.
REREAD_MARGIN = 3600

_TABLES = (
    ("inbox", "received_at", "state != 'waiting'"),
    ("outbox", "created_at", "state != 'pending'"),
    ("audit", "at", "true"),
)


def prune_some(db: Database, before: float) -> int:
    """Returns the number of rows removed; call again until that is 0."""
    read_until = db.value("SELECT min(read_until) FROM chats")
    if read_until is not None:
        before = min(before, read_until - REREAD_MARGIN)
    return sum(
        db.execute(
            f"DELETE FROM {table} WHERE {time} < ? AND seq IN "
            f"(SELECT seq FROM {table} WHERE {finished} ORDER BY seq LIMIT {ROWS_AT_A_TIME})",
            (before,),
        ).rowcount
        for table, time, finished in _TABLES
    )
