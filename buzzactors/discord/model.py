"""The parts of Discord's objects that we use, parsed once at the edge."""

import logging
from typing import TypeVar

import attrs
import cattrs

from buzzactors.base.text import Json, well_formed
from buzzactors.store.records import Message

log = logging.getLogger(__name__)
T = TypeVar("T")

EPOCH_MS = 1420070400000
SPOKEN = (0, 19)  # the message types that people write; the rest are Discord's own


class Id(str):
    """Digits only, so that it is safe in a path."""

    __slots__ = ()


_UNSAID = Id("9" * 20)  # a channel that does not name its last message has to be read


def time_of(id: str) -> float:
    return ((int(id) >> 22) + EPOCH_MS) / 1000


def id_at(moment: float) -> int:
    return max(0, int(moment * 1000) - EPOCH_MS) << 22


@attrs.frozen
class User:
    id: Id
    username: str = ""
    bot: bool = False


@attrs.frozen
class Member:
    nick: str | None = None
    user: User | None = None


@attrs.frozen
class Upload:
    filename: str
    size: int
    url: str
    content_type: str | None = None


@attrs.frozen
class Posting:
    """A Discord message."""

    id: Id
    channel_id: Id
    author: User
    content: str = ""
    type: int = 0
    member: Member | None = None
    mentions: tuple[User, ...] = ()
    mention_roles: tuple[Id, ...] = ()
    attachments: tuple[Upload, ...] = ()


@attrs.frozen
class Channel:
    id: Id
    type: int = 0
    parent_id: Id | None = None
    owner_id: Id | None = None
    last_message_id: Id | None = _UNSAID

    @property
    def is_dm(self) -> bool:
        return self.type == 1

    @property
    def is_thread(self) -> bool:
        return self.type in (10, 11, 12)

    @property
    def has_messages(self) -> bool:
        return self.type not in (4, 14, 15, 16)  # categories, directories and forums

    @property
    def home(self) -> str:
        """A thread's parent; otherwise itself, since a channel's parent is only a category."""
        return self.parent_id if self.is_thread and self.parent_id else self.id


@attrs.frozen
class Origin:
    """Stored with the message."""

    channel: str  # where the message itself is
    message: str
    thread: str  # where replies go
    thread_name: str = ""  # if that thread is ours to open
    sender: Json = attrs.field(factory=dict)
    interaction: str = ""  # "<application>/<token>", if a command or button is to be answered
    page: int = 0

    @classmethod
    def of(cls, message: Message) -> "Origin":
        return cls(**message.detail)

    def to_json(self) -> Json:
        return attrs.asdict(self, recurse=False)


def _as_id(value: object, _: type) -> Id:
    if not (isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) <= 20):
        raise ValueError("not an id")
    return Id(value)


def _as_text(value: object, _: type) -> str:
    if not isinstance(value, str):
        raise ValueError("not text")
    return well_formed(value)


_converter = cattrs.Converter(detailed_validation=False)
_converter.register_structure_hook(str, _as_text)
_converter.register_structure_hook(Id, _as_id)


def parse(raw: object, kind: type[T]) -> T | None:
    try:
        return _converter.structure(raw, kind)
    except (ValueError, TypeError, KeyError, OverflowError):
        log.warning("skipped a malformed %s from Discord", kind.__name__.lower())
        return None


def parse_all(raws: object, kind: type[T]) -> list[T]:
    return [one for raw in (raws if isinstance(raws, list) else []) if (one := parse(raw, kind))]
