"""Which conversation a reply or a control belongs to, given what came before it."""

import attrs

from buzzactors.base.clock import now
from buzzactors.store import approvals, inbox
from buzzactors.store.database import Database
from buzzactors.store.records import Message


def routed(db: Database, message: Message) -> Message:
    if message.command and message.command.channel_wide:
        return _to_its_question(db, message)
    if message.parent_key and _is_under_unanswered_question(db, message):
        return attrs.evolve(
            message,
            key=message.parent_key,
            parent_key="",
            in_thread=False,
            root=message.place,
            batch=f"under:{message.batch}",  # The question itself starts at once, and alone.
        )
    return message


def _is_under_unanswered_question(db: Database, message: Message) -> bool:
    """Until the channel's session has dealt with a question, replies under it go there too."""
    query = "SELECT 1 FROM inbox WHERE id = ? AND key = ? AND state != 'ignored' AND NOT urgent"
    if not db.value(query, message.place, message.parent_key):
        return False
    # A reset ends whichever turn runs, so it goes there only if that is this question's.
    attempts = 1 if message.command and message.command.name == "reset" else 0
    query = (
        "SELECT 1 FROM inbox INDEXED BY inbox_waiting WHERE key = ?1 AND state = 'waiting' "
        "AND urgent = 0 AND attempts >= ?2 AND (id = ?3 OR json_extract(body, '$.place') = ?3)"
    )
    return bool(db.value(query, message.parent_key, attempts, message.place))


def _to_its_question(db: Database, control: Message) -> Message:
    """A control at top level is left with the channel, unless it can mean only one question."""
    assert control.command
    pattern, question = f"{control.key}*", None
    if control.command.name == "cancel":
        question = _to_cancel(db, pattern, author=control.author)
    elif control.command.name in ("approve", "deny"):
        question = _awaiting(db, pattern, code=control.command.argument.lower())
    if question is None:
        return control
    command = attrs.evolve(control.command, thread=question.place)
    return attrs.evolve(control, key=question.key, command=command)


def _to_cancel(db: Database, pattern: str, *, author: str) -> Message | None:
    """Their own newest question, a running one first; or else the only one there is."""
    messages = [*inbox.running(db, pattern)[::-1], *inbox.unanswered(db, pattern)]
    questions = list({m.id: m for m in messages if m.place == m.id}.values())
    meant = [question for question in questions if question.author == author][:1] or questions
    return meant[0] if len(meant) == 1 else None


def _awaiting(db: Database, pattern: str, *, code: str) -> Message | None:
    """The message whose open request an answer is for."""
    requests = approvals.open_in(db, pattern)
    if code:
        return next((shown.to for shown in requests if shown.code == code), None)
    if len(requests) != 1:
        return None
    # Without a code, it might also have been meant for a request that has ended since.
    ended_at, asked_at = approvals.last_ended_and_asked(db, pattern)
    is_clear = ended_at < min(asked_at, now() - approvals.PAUSE)
    return requests[0].to if is_clear else None
