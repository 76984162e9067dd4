"""What each conversation has used, and what all of them together have used today."""

import attrs

from buzzactors.base.clock import DAY, now
from buzzactors.store import chats, records, sessions
from buzzactors.store.database import Database
from buzzactors.store.records import Reading

REMEMBERED_CHARGES = 4


@attrs.frozen
class Spent:
    day: int = 0  # since 1970, in UTC
    tokens: int = 0
    cost: float = 0.0


@attrs.frozen
class Charge:
    id: str  # so that a repeated commit adds nothing
    key: str
    session_id: str
    reading: Reading
    input_tokens: int
    output_tokens: int
    cost: float


def today(db: Database) -> Spent:
    spent = records.load(chats.note(db, "spending", "today") or "{}", Spent)
    return spent if spent.day == now() // DAY else Spent(int(now() // DAY))


def last_reading(db: Database, key: str) -> Reading | None:
    session = sessions.load(db, key)
    if session.reading is None and not session.reset_seq and (session.cost or session.input_tokens):
        # With no reading, the sums of a conversation that was never reset are its session's.
        names = ("cost", "input_tokens", "output_tokens")
        return Reading({name: getattr(session, name) for name in names})
    return session.reading


def add(db: Database, charge: Charge) -> None:
    session = sessions.load(db, charge.key)
    if charge.id in session.charges:
        return
    # A session that a reset has ended may still report, but is not the one to be restored.
    is_current = charge.session_id == session.session_id
    session = attrs.evolve(
        session,
        input_tokens=session.input_tokens + charge.input_tokens,
        output_tokens=session.output_tokens + charge.output_tokens,
        cost=session.cost + charge.cost,
        reading=charge.reading if is_current else session.reading,
        charges=(*session.charges, charge.id)[-REMEMBERED_CHARGES:],
    )
    sessions.write(db, session)
    spent = today(db)
    # A charge may take back tokens that were counted before midnight.
    tokens = max(spent.tokens + charge.input_tokens + charge.output_tokens, 0)
    spent = Spent(spent.day, tokens, spent.cost + charge.cost)
    chats.set_note(db, "spending", "today", records.dump(spent))
