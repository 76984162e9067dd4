"""NIP-OA: an owner's signature that says whose bot a key is."""

import hashlib
import json
import re

from buzzactors.buzz import keys
from buzzactors.buzz.events import Event, Tag
from buzzactors.buzz.keys import Keys

_CLAUSE = re.compile(r"(kind=|created_at<|created_at>)(0|[1-9][0-9]{0,9})")


def attest(owner: Keys, agent: str, conditions: str = "") -> list[str]:
    return ["auth", owner.public, conditions, owner.sign(digest(agent, conditions))]


def digest(agent: str, conditions: str) -> bytes:
    return hashlib.sha256(f"nostr:agent-auth:{agent}:{conditions}".encode()).digest()


def is_valid(tag: Tag, agent: str) -> bool:
    return (
        len(tag) == 4
        and tag[0] == "auth"
        and keys.is_hex_id(tag[1])
        and tag[1] != agent
        and _clauses(tag[2]) is not None
        and keys.verify(tag[1], digest(agent, tag[2]), tag[3])
    )


def owner_of(event: Event) -> str:
    """Who vouches for this event's author; empty if nobody does."""
    tags = [tag for tag in event.tags if tag[:1] == ["auth"]]
    if len(tags) != 1 or not is_valid(tags[0], event.pubkey):
        return ""
    for test, bound in _clauses(tags[0][2]) or []:
        if not {
            "kind=": event.kind == bound,
            "created_at<": event.created_at < bound,
            "created_at>": event.created_at > bound,
        }[test]:
            return ""
    return tags[0][1]


def parse_tag(value: object) -> tuple[str, ...]:
    try:
        tag = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        tag = None
    if not isinstance(tag, list) or len(tag) != 4 or not all(isinstance(s, str) for s in tag):
        raise ValueError('give the JSON array ["auth","<owner>","<conditions>","<signature>"]')
    return tuple(tag)


def _clauses(conditions: str) -> list[tuple[str, int]] | None:
    clauses = []
    for clause in conditions.split("&") if conditions else []:
        found = _CLAUSE.fullmatch(clause)
        if not found or int(found[2]) >= (2**16 if found[1] == "kind=" else 2**32):
            return None
        clauses.append((found[1], int(found[2])))
    return clauses
