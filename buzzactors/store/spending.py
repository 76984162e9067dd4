"""What all conversations together have used today."""

import attrs

from buzzactors.base.clock import DAY, now
from buzzactors.store import chats, records
from buzzactors.store.database import Database
from buzzactors.store.records import Session


@attrs.frozen
class Spent:
    day: int = 0  # since 1970, in UTC
    tokens: int = 0
    cost: float = 0.0


def today(db: Database) -> Spent:
    spent = records.load(chats.note(db, "spending", "today") or "{}", Spent)
    return spent if spent.day == now() // DAY else Spent(int(now() // DAY))


def add(db: Database, before: Session, after: Session) -> None:
    """By the difference from what is stored, so that a repeated commit adds nothing."""
    tokens = after.input_tokens + after.output_tokens - before.input_tokens - before.output_tokens
    if tokens or after.cost != before.cost:
        spent = today(db)
        spent = Spent(spent.day, spent.tokens + tokens, spent.cost + after.cost - before.cost)
        chats.set_note(db, "spending", "today", records.dump(spent))
