"""An operator's second try at a message that has had its outcome."""

import attrs

from buzzactors.base.clock import now
from buzzactors.store import admission, records, reports, sessions
from buzzactors.store.database import Database
from buzzactors.store.records import Message, OutboxChanged


class CannotRetry(Exception):
    pass


def retry(db: Database, prefix: str) -> str:
    """Returns what was done."""
    if (id := reports.full_id(db, prefix)) is None:
        raise CannotRetry("no single message has that id")
    key, state, reply, body = db.execute(
        "SELECT key, state, reply, body FROM inbox WHERE id = ?", (id,)
    ).fetchone()
    if state == "waiting":
        return "It is still waiting for its outcome."
    if body is None:
        raise CannotRetry("the gates refused it, so its text was not kept; it has to be sent again")
    query = "UPDATE outbox SET state = 'pending' WHERE reply = ? AND state = 'refused' AND part = 0"
    sessions.audit(db, key, "retry", id)
    if db.execute(query, (reply,)).rowcount:
        db.execute(query.replace("part = 0", "part > 0"), (reply,))
        db.announce(OutboxChanged(key))
        return "Its reply will be sent again."
    message = records.load(body, Message)
    if message.command:
        raise CannotRetry("it is a control, not a question")
    db.execute("DELETE FROM inbox WHERE id = ?", (id,))
    admission.admit(db, [attrs.evolve(message, sent_at=now())])
    return "It is queued for a new turn."
