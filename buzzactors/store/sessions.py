"""Each conversation's stored session, and the audit log of what happened to it."""

import attrs

from buzzactors.base.clock import now
from buzzactors.base.text import to_json
from buzzactors.store import records
from buzzactors.store.database import Database
from buzzactors.store.records import Session, SessionIdsChanged

_COLUMNS = ("key", "session_id", "state")


def load(db: Database, key: str) -> Session:
    query = "SELECT facts, session_id, state FROM sessions WHERE key = ?"
    if (row := db.execute(query, (key,)).fetchone()) is None:
        return Session(key)
    return records.load(row[0], Session, key=key, session_id=row[1], state=row[2])


def save(db: Database, session: Session, event: str, detail: str = "") -> None:
    before = load(db, session.key)
    is_another = before.session_id != session.session_id
    if is_another:
        db.announce(SessionIdsChanged())
    reading = session.reading if is_another else before.reading
    write(db, attrs.evolve(with_usage_of(before, session), reading=reading))
    audit(db, session.key, event, detail)


def with_usage_of(stored: Session, session: Session) -> Session:
    names = ("input_tokens", "output_tokens", "cost", "charges")
    return attrs.evolve(session, **{name: getattr(stored, name) for name in names})


def write(db: Database, session: Session) -> None:
    fields = records.converter.unstructure(session)
    facts = to_json({name: value for name, value in fields.items() if name not in _COLUMNS})
    db.execute(
        "INSERT INTO sessions VALUES (?1, ?2, ?3, ?4, ?4, ?5) ON CONFLICT (key) DO UPDATE "
        "SET session_id = ?2, state = ?3, updated_at = ?4, facts = ?5",
        (session.key, session.session_id, session.state, now(), facts),
    )


def audit(db: Database, key: str, event: str, detail: str = "") -> None:
    db.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?)", (now(), key, event, detail))
