"""Replies between being decided and being seen in the chat."""

import json
from collections.abc import Sequence

import attrs

from buzzactors.base.clock import now
from buzzactors.base.text import Json, to_json
from buzzactors.store import sessions
from buzzactors.store.database import Database
from buzzactors.store.records import OutboxChanged, Post


@attrs.frozen
class Delivery:
    """How far some replies have got."""

    at: float | None  # when the chat took the last post; None while any is pending
    refused: bool


def add(db: Database, key: str, reply: str, payloads: Sequence[Json]) -> None:
    """`reply` is an idempotency key: adding the same reply again changes nothing."""
    db.executemany(
        "INSERT OR IGNORE INTO outbox (reply, part, key, created_at, payload) "
        "VALUES (?, ?, ?, ?, ?)",
        [(reply, part, key, now(), to_json(payload)) for part, payload in enumerate(payloads)],
    )
    db.announce(OutboxChanged(key))


def depth(db: Database, key: str) -> int:
    return int(db.value("SELECT count(*) FROM outbox WHERE key = ? AND state = 'pending'", key))


def pending_keys(db: Database) -> list[str]:
    return db.column(
        "SELECT key FROM outbox WHERE state = 'pending' GROUP BY key ORDER BY min(seq)"
    )


def next_post(db: Database, key: str) -> Post | None:
    row = db.execute(
        "SELECT seq, created_at, payload FROM outbox WHERE key = ? AND state = 'pending' "
        "ORDER BY seq LIMIT 1",
        (key,),
    ).fetchone()
    return Post(row[0], key, row[1], json.loads(row[2])) if row else None


def receipt_before(db: Database, post: Post) -> str | None:
    """Of the conversation's last delivered post, if that was recent."""
    receipt: str | None = db.value(
        "SELECT receipt FROM outbox WHERE seq BETWEEN ?1 - 20000 AND ?1 AND key = ?2 "
        "AND state = 'delivered' AND receipt != '' ORDER BY seq DESC LIMIT 1",
        *(post.seq, post.key),
    )
    return receipt


def receipt(db: Database, reply: str) -> str | None:
    """Of a reply's first post, if that was delivered."""
    query = "SELECT receipt FROM outbox WHERE reply = ? AND part = 0 AND state = 'delivered'"
    found: str | None = db.value(query, reply)
    return found


def delivery(db: Database, replies: Sequence[str]) -> Delivery:
    rows = db.execute(
        "SELECT state, iif(state = 'delivered', json_extract(payload, '$.delivered_at'), 0) "
        "FROM outbox WHERE reply IN (SELECT value FROM json_each(?))",
        (to_json(replies),),
    ).fetchall()
    states = {state for state, _ in rows}
    done = bool(rows) and "pending" not in states
    return Delivery(max(at for _, at in rows) if done else None, refused="refused" in states)


def rewrite(db: Database, post: Post) -> None:
    db.execute("UPDATE outbox SET payload = ? WHERE seq = ?", (to_json(post.payload), post.seq))


def delivered(db: Database, post: Post, receipt: str) -> Post | None:
    """Returns the conversation's next post."""
    query = "UPDATE outbox SET state = 'delivered', receipt = ?, payload = ? WHERE seq = ?"
    db.execute(query, (receipt, to_json({"delivered_at": now()}), post.seq))
    return next_post(db, post.key)


def refused(db: Database, post: Post, reason: str) -> Post | None:
    """Returns the conversation's next post."""
    db.execute("UPDATE outbox SET state = 'refused', receipt = ? WHERE seq = ?", (reason, post.seq))
    sessions.audit(db, post.key, "refused", reason)
    return next_post(db, post.key)
