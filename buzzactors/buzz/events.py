"""Nostr events (NIP-01), and what Buzz means by their kinds and tags."""

import hashlib
import logging
from collections.abc import Iterable, Sequence

import attrs

from buzzactors.base.clock import now
from buzzactors.base.text import Json, to_json, well_formed
from buzzactors.buzz import keys
from buzzactors.buzz.keys import Keys

log = logging.getLogger(__name__)


class Kind:
    PROFILE = 0
    DELETION = 5
    REACTION = 7
    MESSAGE = 9
    MODERATOR_DELETION = 9005
    AGENT_PROFILE = 10100
    PRESENCE = 20001
    TYPING = 20002
    LOGIN = 22242
    OBSERVER = 24200
    MEDIA_AUTH = 24242
    HTTP_AUTH = 27235
    ENGRAM = 30174
    CHANNEL = 39000
    MEMBERS = 39002
    MESSAGE_V2 = 40002
    EDIT = 40003
    REMINDER = 40007
    DIFF = 40008
    CANVAS = 40100
    MEMBER_ADDED = 44100
    MEMBER_REMOVED = 44101
    TURN_METRIC = 44200
    FORUM_POST = 45001
    FORUM_COMMENT = 45003
    APPROVAL_REQUEST = 46010
    HUDDLE_INSTRUCTIONS = 48106


FORUM_KINDS = (Kind.FORUM_POST, Kind.FORUM_COMMENT)
SPEECH_KINDS = (Kind.MESSAGE, Kind.MESSAGE_V2, *FORUM_KINDS)

DELETIONS = (Kind.DELETION, Kind.MODERATOR_DELETION)

# On every post: [OUR_TAG, the message it answers, what makes it unique, perhaps NOTICE].
OUR_TAG, NOTICE, STATUS = "buzzactors", "notice", "status"

Tag = Sequence[str]


@attrs.frozen
class Event:
    id: str
    pubkey: str
    created_at: int
    kind: int
    tags: list[list[str]]
    content: str
    sig: str

    def values(self, name: str) -> list[str]:
        return [tag[1] for tag in self.tags if len(tag) > 1 and tag[0] == name]

    def value(self, name: str) -> str:
        return next(iter(self.values(name)), "")

    def has(self, name: str) -> bool:
        return any(tag and tag[0] == name for tag in self.tags)

    def marked(self, marker: str) -> str:
        """The last `e` tag with this marker."""
        ids = [
            t[1].strip().lower() for t in self.tags if len(t) > 3 and t[0] == "e" and t[3] == marker
        ]
        return ids[-1] if ids and keys.is_hex_id(ids[-1]) else ""

    @property
    def thread_root(self) -> str:
        """Empty at top level, which includes a `root` without a `reply`."""
        parent = self.marked("reply")
        return parent and (self.marked("root") or parent)

    def to_json(self) -> Json:
        return attrs.asdict(self, recurse=False)


def sign(
    signer: Keys,
    kind: int,
    tags: Iterable[Tag] = (),
    content: str = "",
    created_at: int | None = None,
) -> Event:
    when = int(now()) if created_at is None else created_at
    listed, content = [list(tag) for tag in tags], well_formed(content)
    digest = _digest(signer.public, when, kind, listed, content)
    return Event(digest.hex(), signer.public, when, kind, listed, content, signer.sign(digest))


def parse(raw: object) -> Event | None:
    """The event, if it is well formed and really is from the key that it names."""
    match raw:
        case {
            "id": str(id), "pubkey": str(pubkey), "created_at": int(when), "kind": int(kind),
            "tags": list(tags), "content": str(content), "sig": str(sig),
        } if 0 <= when < 2**35 and 0 <= kind < 2**16 and keys.is_hex_id(pubkey) and all(
            isinstance(tag, list) and all(isinstance(item, str) for item in tag) for tag in tags
        ):  # fmt: skip
            try:
                digest = _digest(pubkey, when, kind, tags, content)
            except UnicodeEncodeError:
                digest = b""
            if digest.hex() == id and keys.verify(pubkey, digest, sig):
                return Event(id, pubkey, when, kind, tags, content, sig)
            log.warning("skipped an event whose id or signature is wrong")
        case _:
            log.warning("skipped a malformed event")
    return None


def parse_all(raws: Iterable[object]) -> list[Event]:
    """Each valid one once, oldest first."""
    unique = {event.id: event for event in map(parse, raws) if event}
    return sorted(unique.values(), key=lambda event: (event.created_at, event.id))


def is_notice(event: Event) -> bool:
    """A bridge's own words, which start no turn even in a DM."""
    return any(tag[:1] + tag[3:4] == [OUR_TAG, NOTICE] for tag in event.tags)


def thread_tags(root: str, parent: str = "") -> list[list[str]]:
    if parent and parent != root:
        return [["e", root, "", "root"], ["e", parent, "", "reply"]]
    return [["e", root, "", "reply"]] if root else []


def _digest(pubkey: str, when: int, kind: int, tags: list[list[str]], content: str) -> bytes:
    return hashlib.sha256(to_json([0, pubkey, when, kind, tags, content]).encode()).digest()
