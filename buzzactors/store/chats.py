"""Who we are on each chat, how far we have read it, and the chat's own notes."""

from collections.abc import Sequence
from pathlib import Path

import attrs

from buzzactors.base.clock import now
from buzzactors.base.errors import Misconfigured
from buzzactors.store.database import Database


@attrs.frozen
class Position:
    first_start: int
    read_until: float | None


def claim(db: Database, chat: str, identity: str, directory: Path) -> None:
    if not is_claimed(db, chat, identity, directory):
        db.execute(
            "INSERT INTO chats VALUES (?1, ?2, ?3, NULL) "
            "ON CONFLICT (name) DO UPDATE SET identity = ?2",
            (chat, identity, int(now())),
        )


def is_claimed(db: Database, chat: str, identity: str, directory: Path) -> bool:
    """Raises if someone else has claimed it."""
    known = db.value("SELECT identity FROM chats WHERE name = ?", chat)
    if known and identity and known != identity:
        raise Misconfigured(
            f"--state-dir {directory} belongs to another identity on {chat} ({known}, "
            f"not {identity}); give each bot its own directory"
        )
    return bool(known)


def position(db: Database, chat: str) -> Position:
    query = "SELECT first_start, read_until FROM chats WHERE name = ?"
    return Position(*db.execute(query, (chat,)).fetchone())


def mark_read(db: Database, chat: str, until: float) -> None:
    db.execute("UPDATE chats SET read_until = ? WHERE name = ?", (until, chat))


def notes(db: Database, topic: str) -> dict[str, str]:
    return dict(db.execute("SELECT name, value FROM notes WHERE topic = ?", (topic,)))


def note(db: Database, topic: str, name: str) -> str | None:
    value: str | None = db.value(
        "SELECT value FROM notes WHERE topic = ? AND name = ?", topic, name
    )
    return value


def notes_on(db: Database, topic: str, names: Sequence[str]) -> dict[str, str]:
    return {name: value for name in names if (value := note(db, topic, name)) is not None}


def set_note(db: Database, topic: str, name: str, value: str | None) -> None:
    if value is None:
        db.execute("DELETE FROM notes WHERE topic = ? AND name = ?", (topic, name))
    else:
        db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", (topic, name, value))
