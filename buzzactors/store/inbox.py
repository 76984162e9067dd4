"""Every message that was seen, from its arrival to its outcome."""

from collections.abc import Iterable, Sequence

import attrs

from buzzactors.base.clock import now
from buzzactors.base.text import to_json
from buzzactors.store import records
from buzzactors.store.database import Database
from buzzactors.store.records import Entry, InboxChanged, Message

MAX_BATCH = 50

_ENTRY = "SELECT seq, body, received_at, attempts, crashes FROM inbox"
_ATTEMPTS = 3  # its column in that
_AMONG = "IN (SELECT value FROM json_each(?))"


@attrs.frozen
class Queue:
    """The front of one conversation's inbox."""

    commands: list[Entry]  # the urgent ones
    started: list[Entry]  # an earlier attempt may have reached the agent
    fresh: list[Entry]  # the next ones that can share a turn, or join the one that has started


def depth(db: Database, key: str) -> int:
    # Left to itself, SQLite would walk the conversation's whole history.
    query = (
        "SELECT count(*) FROM inbox INDEXED BY inbox_waiting WHERE key = ? AND state = 'waiting'"
    )
    return int(db.value(query, key))


def waiting_keys(db: Database) -> list[str]:
    """Longest-waiting first."""
    return db.column("SELECT key FROM inbox WHERE state = 'waiting' GROUP BY key ORDER BY min(seq)")


def front(db: Database, key: str) -> Queue:
    query = f"{_ENTRY} WHERE key = ? AND state = 'waiting' AND urgent = ? ORDER BY seq LIMIT ?"
    commands = list(_entries(db.execute(query, (key, True, MAX_BATCH))))
    rows = db.execute(query, (key, False, 2 * MAX_BATCH)).fetchall()
    started = list(_entries(row for row in rows if row[_ATTEMPTS]))
    others = _entries(row for row in rows if not row[_ATTEMPTS])
    if started:
        others = _able_to_join(started, others)
    return Queue(commands, started, first_batch(others))


def first_batch(entries: Iterable[Entry]) -> list[Entry]:
    """The first entry, and those right after it that can share its turn."""
    batch: list[Entry] = []
    for entry in entries:
        if batch and not _can_share(batch[0].message, entry.message):
            break
        batch.append(entry)
        if len(batch) == MAX_BATCH or not entry.message.batch:
            break
    return batch


def _can_share(first: Message, other: Message) -> bool:
    return first.batch == other.batch and not first.command and not other.command


def _able_to_join(started: Sequence[Entry], others: Iterable[Entry]) -> Iterable[Entry]:
    """A turn has one outcome, so it can take in only what is answered in the same place."""
    place = started[-1].message.place
    places = {place, *(entry.message.id for entry in started if entry.message.place == place)}
    authors = {entry.message.author for entry in started}
    for entry in others:
        message = entry.message
        if message.command:  # Nothing overtakes a reset.
            return
        # A guest's words must neither stop another's turn nor ride on its permissions.
        if message.place in places and (message.trusted or authors == {message.author}):
            yield entry


def waiting(db: Database, key: str) -> list[Entry]:
    query = f"{_ENTRY} WHERE key = ? AND state = 'waiting' AND urgent = 0 ORDER BY seq"
    return list(_entries(db.execute(query, (key,))))


def in_view(db: Database, chat: str, limit: int) -> list[Entry]:
    """Up to `limit` running messages, and as many of those that have waited longest."""
    query = _ENTRY + " WHERE state = 'waiting' AND {} AND +key GLOB ? ORDER BY seq LIMIT ?"
    return [
        entry
        for which in ("attempts > 0", "attempts = 0")
        for entry in _entries(db.execute(query.format(which), (f"{chat}:*", limit)))
        if not entry.message.command
    ]


def still_waiting(db: Database, ids: Iterable[str]) -> set[str]:
    query = f"SELECT id FROM inbox WHERE id {_AMONG} AND +state = 'waiting'"
    return set(db.column(query, to_json(list(ids))))


def dropped(db: Database, ids: Sequence[str]) -> dict[str, str]:
    """With their keys."""
    query = f"SELECT id, key FROM inbox WHERE id {_AMONG} AND +state = 'dropped'"
    return dict(db.execute(query, (to_json(ids),)))


def is_empty(db: Database) -> bool:
    return not db.value("SELECT 1 FROM inbox WHERE state = 'waiting' LIMIT 1")


def count_attempts(db: Database, entries: Iterable[Entry]) -> None:
    db.executemany(
        "UPDATE inbox SET attempts = ?, crashes = ? WHERE seq = ?",
        [(entry.attempts, entry.crashes, entry.seq) for entry in entries],
    )


def settle(db: Database, ids: Iterable[str], outcome: str, reason: str, reply: str | None) -> int:
    """Give messages their one outcome. Returns how many of them had none yet."""
    return db.execute(
        "UPDATE inbox SET state = ?, reason = ?, reply = ?, settled_at = ? "
        f"WHERE id {_AMONG} AND +state = 'waiting'",
        (outcome, reason, reply, now(), to_json(list(ids))),
    ).rowcount


def withdraw(db: Database, key_pattern: str, reason: str) -> None:
    """Drop the messages that wait, unstarted, in conversations that we can no longer reach."""
    query = "SELECT id, key FROM inbox WHERE state = 'waiting' AND attempts = 0 AND key GLOB ?"
    for id, key in db.execute(query, (key_pattern,)).fetchall():
        settle(db, [id], "dropped", reason, None)
        db.announce(InboxChanged(key))


def message(db: Database, id: str) -> Message | None:
    """None unless it was admitted."""
    body = db.value("SELECT body FROM inbox WHERE id = ?", id)
    return records.load(body, Message) if body else None


def add_work(db: Database, roots: Iterable[str], work: str) -> None:
    for root in roots:
        if asked := message(db, root):
            asked = attrs.evolve(asked, work=f"{asked.work}\n{work}".lstrip())
            db.execute("UPDATE inbox SET body = ? WHERE id = ?", (records.dump(asked), root))


def last_asked(db: Database, key: str) -> Message | None:
    """The newest message of a conversation that was put to the agent."""
    body = db.value(
        "SELECT body FROM inbox WHERE key = ? AND attempts > 0 ORDER BY seq DESC LIMIT 1", key
    )
    return records.load(body, Message) if body else None


def running(db: Database, key_pattern: str) -> list[Message]:
    """The messages that the agent has been given and has not answered."""
    query = f"{_ENTRY} WHERE state = 'waiting' AND attempts > 0 AND +key GLOB ? ORDER BY seq"
    return [entry.message for entry in _entries(db.execute(query, (key_pattern,)))]


def unanswered(db: Database, key_pattern: str) -> list[Message]:
    """The newest that wait or run, newest first."""
    query = f"{_ENTRY} WHERE state = 'waiting' AND +key GLOB ? ORDER BY seq DESC LIMIT 500"
    messages = [entry.message for entry in _entries(db.execute(query, (key_pattern,)))]
    return [message for message in messages if not message.command]


def overheard(db: Database, key: str, after: int, before: int, limit: int) -> list[str]:
    """The newest messages between two places in the inbox that started no turn."""
    return db.column(
        "SELECT id FROM inbox WHERE key = ? AND state = 'ignored' AND seq > ? AND seq < ? "
        "ORDER BY seq DESC LIMIT ?",
        *(key, after, before, limit),
    )


def fit_for_context(db: Database, ids: Sequence[str], key: str, reset_seq: int) -> set[str]:
    """Leaves out commands, what a reset has ended, and what has a turn coming under `key`."""
    query = f"SELECT id, seq, state, key FROM inbox WHERE id {_AMONG}"
    known = {
        id: seq > reset_seq and state != "obeyed" and (state, its_key) != ("waiting", key)
        for id, seq, state, its_key in db.execute(query, (to_json(ids),))
    }
    return {id for id in ids if known.get(id, not reset_seq)}


def _entries(rows: Iterable[tuple[int, str, float, int, int]]) -> Iterable[Entry]:
    return (Entry(seq, records.load(body, Message), *rest) for seq, body, *rest in rows)  # type: ignore[arg-type]
