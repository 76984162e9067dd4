"""The request that a conversation has put to its owners, from its posts to its verdict."""

from collections.abc import Mapping, Sequence

import attrs

from buzzactors.base.text import Json
from buzzactors.store import chats, outbox, records, turns
from buzzactors.store.database import Database
from buzzactors.store.records import Message, Session
from buzzactors.store.turns import Outcome

# The next request waits this long, so that a doubled or late answer to the last finds none open.
PAUSE = 2
_TOPIC = "approvals"

Posts = Mapping[str, Sequence[Json]]  # by reply


@attrs.frozen
class Shown:
    """It is stored so that its post can still be closed after a crash."""

    reply: str  # of the one post that asks for the answer
    code: str
    to: Message
    text: str  # of that post, less the line that the verdict replaces


def current(db: Database, key: str) -> Shown | None:
    stored = chats.note(db, _TOPIC, key)
    return records.load(stored, Shown) if stored else None


def open_in(db: Database, key_pattern: str) -> list[Shown]:
    query = "SELECT value FROM notes WHERE topic = ? AND name GLOB ?"
    return [records.load(stored, Shown) for stored in db.column(query, _TOPIC, key_pattern)]


def last_ended_and_asked(db: Database, key_pattern: str) -> tuple[float, float]:
    """When a request last ended in those conversations, and when one was last made; or 0."""
    ended_at, asked_at = db.execute(
        "SELECT max(at) FILTER (WHERE event IN ('approved', 'denied', 'withdrawn')), "
        "max(at) FILTER (WHERE event = 'ask') FROM audit WHERE key GLOB ?",
        (key_pattern,),
    ).fetchone()
    return ended_at or 0, asked_at or 0


def change(
    db: Database,
    session: Session,
    *,
    shown: Shown | None,
    posts: Posts,
    outcomes: Sequence[Outcome],
    event: str,
    detail: str,
) -> None:
    """`outcomes` are those of the answer that closes it."""
    chats.set_note(db, _TOPIC, session.key, records.dump(shown) if shown else None)
    for reply, payloads in posts.items():
        outbox.add(db, session.key, reply, payloads)
    turns.finish(db, session, outcomes, event, detail)
