"""Putting arrivals into the inbox, and judging what depends on the ones before them."""

from collections.abc import Sequence

import attrs

from buzzactors.base.clock import now
from buzzactors.store import inbox, records, routing
from buzzactors.store.database import Database
from buzzactors.store.records import (
    Arrival,
    Command,
    Deleted,
    Edited,
    Following,
    Ignored,
    InboxChanged,
    Message,
)

MAX_WAITING = 10_000  # per conversation
NO_MENTION = "no mention"


def admit(db: Database, arrivals: Sequence[Arrival]) -> list[Message | Ignored]:
    """Returns each message that had not been seen before, as admitted or ignored."""
    decisions = []
    depths: dict[str, int] = {}
    for arrival in arrivals:
        if isinstance(arrival, Edited | Deleted):
            _amend(db, arrival)
        elif _is_new(db, arrival):
            decision = _on_its_terms(db, arrival) if isinstance(arrival, Message) else arrival
            if isinstance(decision, Message):
                depths[decision.key] = (
                    depths.get(decision.key) or inbox.depth(db, decision.key)
                ) + 1
                if depths[decision.key] > MAX_WAITING and not decision.command:
                    decision = attrs.evolve(decision, text="", command=Command("overflow"))
            _insert(db, decision)
            decisions.append(decision)
    return decisions


def bot_turns(db: Database, key: str) -> int:
    """Bots' messages that were admitted since a person last spoke."""
    query = "SELECT seq FROM inbox WHERE key = ? AND from_bot = 0 ORDER BY seq DESC LIMIT 1"
    return int(db.value(
        "SELECT count(*) FROM inbox WHERE key = ? AND seq > ? AND from_bot AND state != 'ignored'",
        *(key, db.value(query, key) or 0),
    ))  # fmt: skip


def is_involved(db: Database, key: str, root: str) -> bool:
    """Whether we have taken up anything in this thread, or the message that opened it."""
    own_session = key.endswith(root) and db.value("SELECT 1 FROM sessions WHERE key = ?", key)
    return bool(
        own_session
        or db.value("SELECT 1 FROM inbox WHERE id = ? AND state != 'ignored'", root)
        or db.value(
            "SELECT 1 FROM inbox WHERE key = ? AND state != 'ignored' AND NOT urgent "
            "AND json_extract(body, '$.place') = ? LIMIT 1",
            *(key, root),
        )
    )


def was_unmentioned(db: Database, id: str) -> bool:
    return bool(
        db.value(
            "SELECT 1 FROM inbox WHERE id = ? AND state = 'ignored' AND reason = ?", id, NO_MENTION
        )
    )


def _is_new(db: Database, arrival: Message | Ignored) -> bool:
    edited = isinstance(arrival, Message) and arrival.terms and arrival.terms.edited
    if edited and was_unmentioned(db, arrival.id):
        db.execute("DELETE FROM inbox WHERE id = ?", (arrival.id,))
    return not db.value("SELECT 1 FROM inbox WHERE id = ?", arrival.id)


def _on_its_terms(db: Database, message: Message) -> Message | Ignored:
    terms = message.terms
    if terms and terms.following and not _is_for_us(db, message, terms.following):
        return Ignored(message.id, message.key, NO_MENTION, from_bot=message.from_bot)
    message = routing.routed(db, message)
    if terms is None:
        return message
    message = attrs.evolve(message, terms=None)
    turns = bot_turns(db, message.key) if message.from_bot else 0
    if turns > terms.max_bot_turns:
        reason = f"bots have started {terms.max_bot_turns} turns since a person spoke"
        return Ignored(message.id, message.key, reason, addressed=True, from_bot=True)
    if turns == terms.max_bot_turns:
        words = f"⚠️ Bot turn limit reached ({turns}/{turns}). I go on once a person speaks here."
        return attrs.evolve(message, text="", command=Command("say", words, urgent=False))
    return message


def _is_for_us(db: Database, message: Message, following: Following) -> bool:
    if following.shy and (
        message.from_bot
        or db.value("SELECT 1 FROM inbox WHERE key = ? AND from_bot LIMIT 1", message.key)
        or db.value("SELECT 1 FROM inbox WHERE id = ? AND from_bot", following.root)
    ):
        return False
    return following.involved or is_involved(db, message.key, following.root)


def _insert(db: Database, decision: Message | Ignored) -> None:
    row: tuple[object, ...]
    if isinstance(decision, Ignored):
        row = ("ignored", decision.reason, False, None)
    else:
        row = (
            "waiting",
            "",
            bool(decision.command and decision.command.urgent),
            records.dump(decision),
        )
        db.announce(InboxChanged(decision.key))
    db.execute(
        "INSERT INTO inbox (id, key, received_at, from_bot, state, reason, urgent, body) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (decision.id, decision.key, now(), decision.from_bot, *row),
    )


def _amend(db: Database, change: Edited | Deleted) -> None:
    """Only a message that still waits for its turn can be changed or taken back."""
    body = db.value(
        "SELECT body FROM inbox WHERE id = ? AND state = 'waiting' AND attempts = 0", change.id
    )
    if body is None:
        return
    message = records.load(body, Message)
    if isinstance(change, Deleted):
        inbox.settle(db, [change.id], "dropped", "it was deleted while it waited", None)
    elif change.author == message.author and not message.command:
        body = records.dump(attrs.evolve(message, text=change.text))
        db.execute("UPDATE inbox SET body = ? WHERE id = ?", (body, change.id))
    db.announce(InboxChanged(message.key))
