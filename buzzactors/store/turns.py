"""The two transactions of a turn: one before the agent hears of it, one for its outcome."""

from collections.abc import Collection, Sequence

import attrs

from buzzactors.base.text import Json
from buzzactors.store import inbox, outbox, sessions
from buzzactors.store.database import Database
from buzzactors.store.records import Entry, Session


@attrs.frozen
class Outcome:
    ids: Sequence[str]
    state: str  # answered, failed, cancelled, stale or obeyed
    reason: str
    reply: str
    posts: Sequence[Json]
    roots: Collection[str] = ()
    work: str = ""  # to be kept with those messages


def attempt(
    db: Database, session: Session, entries: Sequence[Entry], event: str, detail: str
) -> None:
    inbox.count_attempts(db, entries)
    sessions.save(db, session, event, detail)


def finish(
    db: Database, session: Session, outcomes: Sequence[Outcome], event: str, detail: str
) -> None:
    for outcome in outcomes:
        if inbox.settle(db, outcome.ids, outcome.state, outcome.reason, outcome.reply):
            outbox.add(db, session.key, outcome.reply, outcome.posts)
            if outcome.work:
                inbox.add_work(db, outcome.roots, outcome.work)
    sessions.save(db, session, event, detail)
