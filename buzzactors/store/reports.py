"""What an operator asks of the database. These also run on a read-only connection."""

import json

from buzzactors.base.clock import now
from buzzactors.base.text import Json
from buzzactors.store import records
from buzzactors.store.database import Database
from buzzactors.store.records import Session

SERVICE = "service"  # the audit log's key for starts and stops
SHORTEST_PREFIX = 8


def backlog(db: Database) -> Json:
    pending, oldest = db.execute(
        "SELECT count(*), min(created_at) FROM outbox WHERE state = 'pending'"
    ).fetchone()
    return {
        "waiting": db.value("SELECT count(*) FROM inbox WHERE state = 'waiting'"),
        "undelivered": pending,
        "oldest_undelivered_seconds": max(0, round(now() - oldest, 1)) if pending else 0,
    }


def stored_sessions(db: Database) -> int:
    return int(db.value("SELECT count(*) FROM sessions WHERE session_id IS NOT NULL"))


def sessions(db: Database, limit: int) -> list[Json]:
    """The most recently used first."""
    # Sorting the times alone first is several times quicker than sorting whole rows.
    oldest = (
        db.value("SELECT updated_at FROM sessions ORDER BY 1 DESC LIMIT 1 OFFSET ?", limit)
        if limit >= 0
        else 0
    )
    query = (
        "SELECT key, session_id, state, updated_at, facts FROM sessions "
        "WHERE updated_at >= ? ORDER BY updated_at DESC LIMIT ?"
    )
    listed = []
    for key, session_id, state, updated_at, facts in db.execute(query, (oldest or 0, limit)):
        session = records.load(facts, Session, key=key)
        listed.append({
            "key": key,
            "session_id": session_id,
            "state": state,
            "updated_at": updated_at,
            "turns": session.turns,
            "tokens": session.input_tokens + session.output_tokens,
            "cost": session.cost,
        })  # fmt: skip
    return listed


def log(db: Database, key: str | None, limit: int) -> list[Json]:
    """The newest lines, oldest first."""
    which = (
        "WHERE key = ?2 ORDER BY at DESC, seq DESC" if key else "WHERE ?2 IS NULL ORDER BY seq DESC"
    )
    return _lines(db, f"{which} LIMIT ?1", limit, key)[::-1]


def full_id(db: Database, prefix: str) -> str | None:
    """The message with this id, or the only one whose id starts so."""
    prefix = prefix.strip().lower()
    ids = db.column(
        "SELECT id FROM inbox WHERE id >= ?1 AND id < ?1 || '~' ORDER BY id LIMIT 2", prefix
    )
    ids = [id for id in ids if id.startswith(prefix)]
    unique = len(ids) == 1 and len(prefix) >= SHORTEST_PREFIX
    return ids[0] if prefix in ids or unique else None


def why(db: Database, prefix: str) -> Json | None:
    if (id := full_id(db, prefix)) is None:
        return None
    names = (
        "key",
        "state",
        "reason",
        "attempts",
        "crashes",
        "received_at",
        "settled_at",
        "reply",
        "body",
    )
    row = db.execute(f"SELECT {', '.join(names)} FROM inbox WHERE id = ?", (id,)).fetchone()
    story = {"id": id, **dict(zip(names, row, strict=True))}
    body, reply = story.pop("body"), story.pop("reply")
    began, ended = story["received_at"], story["settled_at"] or now()
    sent_at = json.loads(body)["sent_at"] if body else began
    between = "WHERE key = ? AND at BETWEEN ? AND ? ORDER BY at, seq LIMIT 200"
    # A date is whole seconds, so a start within that second may have come first.
    starts = [
        line
        for line in _lines(db, between, SERVICE, min(sent_at + 1, began), ended)
        if line["event"] == "start"
    ]
    lines = _lines(db, between, story["key"], began, ended + 0.001) if body else []
    posts = db.execute("SELECT state, receipt FROM outbox WHERE reply = ? ORDER BY part", (reply,))
    story["posts"] = [{"state": state, "receipt": receipt} for state, receipt in posts]
    story["events"] = sorted(starts + lines if body else [], key=lambda line: line["at"])
    return story | {"summary": _summary(story, restarted=bool(starts) and bool(body))}


def _summary(story: Json, *, restarted: bool) -> str:
    state, post = story["state"], next(iter(story["posts"]), None)
    if state == "waiting":
        state = (
            f"running, attempt {story['attempts']}" if story["attempts"] else "waiting for its turn"
        )
    elif post and post["state"] == "delivered":
        state += f" {'by' if state == 'answered' else 'and told in'} {post['receipt']}"
    elif post:
        refused = post["state"] == "refused"
        state += (
            f", but the chat refused the reply ({post['receipt']})"
            if refused
            else ", not yet delivered"
        )
    if restarted:
        state += " after a restart"
    if story["crashes"]:
        state += f" (the agent crashed under it {story['crashes']} times)"
    return f"{state}: {story['reason']}" if story["reason"] else str(state)


def _lines(db: Database, clause: str, *parameters: object) -> list[Json]:
    rows = db.execute(f"SELECT at, key, event, detail FROM audit {clause}", parameters)
    return [dict(zip(("at", "key", "event", "detail"), row, strict=True)) for row in rows]
