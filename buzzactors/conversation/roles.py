"""What a control applies to, and whether its sender may use it there. No I/O.

Owners and members are trusted with the whole conversation, and a guest only with their own work.
"""

from collections.abc import Iterable, Sequence

from buzzactors.store import inbox
from buzzactors.store.records import Entry, Message, Session

NOT_YOUR_TURN = "🚫 You can cancel only your own turn."
_NOT_YOURS_ALONE = "🚫 This conversation is not yours alone, so only an owner or member can {}."
_SOMEONE = "?"  # The people of a session that was not started here are not known.


def refusal(control: Message, session: Session, waiting: Iterable[Entry]) -> str:
    """Of a guest's control other than a cancel. It is empty if they may use it."""
    assert control.command
    name = control.command.name
    if name == "mode" and control.command.argument:
        # Another mode may be one in which the agent stops asking.
        return "🚫 Only owners and listed users can change the mode."
    people = {*with_people(session, ()), *(entry.message.author for entry in waiting)}
    if control.private or people == {control.author}:
        return ""
    return _NOT_YOURS_ALONE.format("reset it" if name == "reset" else f"choose its {name}")


def with_people(session: Session, authors: Iterable[str]) -> tuple[str, ...]:
    """Two are enough to know that the session is nobody's alone."""
    known = session.people or ((_SOMEONE,) if session.turns else ())
    return tuple(dict.fromkeys((*known, *authors)))[:2]


def to_cancel(control: Entry, waiting: Sequence[Entry]) -> list[Entry]:
    """One turn, or on request all."""
    message = control.message
    assert message.command
    entries = _before(control, waiting)
    started = [entry for entry in waiting if entry.attempts]
    if thread := message.command.thread:
        entries = [e for e in entries if thread in (e.message.place, e.message.id)]
    if not message.trusted:
        shared = any(entry.message.author != message.author for entry in started)
        entries = [
            entry
            for entry in entries
            if entry.message.author == message.author and not (shared and entry.attempts)
        ]
    if message.command.argument == "all":
        return entries
    if any(entry.attempts for entry in entries):
        return started
    return inbox.first_batch(entries)


def to_reset(control: Entry, waiting: Sequence[Entry]) -> list[Entry]:
    """The turn at the front, in whichever thread, or on request all."""
    assert control.message.command
    entries = _before(control, waiting)
    if control.message.command.argument == "all":
        return entries
    return [entry for entry in waiting if entry.attempts] or inbox.first_batch(entries)


def _before(control: Entry, waiting: Sequence[Entry]) -> list[Entry]:
    return [e for e in waiting if e.seq < control.seq and not e.message.command]
