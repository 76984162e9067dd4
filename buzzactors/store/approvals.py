"""The request that a conversation has put to its owners, from its posts to its verdict."""

from collections.abc import Mapping, Sequence

import attrs

from buzzactors.base.text import Json
from buzzactors.store import chats, outbox, records, sessions
from buzzactors.store.database import Database
from buzzactors.store.records import Message, Session

_TOPIC = "approvals"

Posts = Mapping[str, Sequence[Json]]  # by reply


@attrs.frozen
class Shown:
    """It is stored so that its post can still be closed after a crash."""

    reply: str  # of the one post that asks for the answer
    to: Message
    text: str  # of that post, less the line that the verdict replaces


def current(db: Database, key: str) -> Shown | None:
    stored = chats.note(db, _TOPIC, key)
    return records.load(stored, Shown) if stored else None


def change(
    db: Database, session: Session, *, shown: Shown | None, posts: Posts, event: str, detail: str
) -> None:
    chats.set_note(db, _TOPIC, session.key, records.dump(shown) if shown else None)
    for reply, payloads in posts.items():
        outbox.add(db, session.key, reply, payloads)
    sessions.save(db, session, event, detail)
