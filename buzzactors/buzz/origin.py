"""Where a message came from, which conversation that makes it part of, and where replies go."""

import attrs

from buzzactors.base.text import Json
from buzzactors.buzz.channels import Channel
from buzzactors.buzz.events import FORUM_KINDS, Event, Kind, thread_tags
from buzzactors.store.records import Message


@attrs.frozen
class Origin:
    """Stored with the message, so that a turn after a restart needs nothing from the relay."""

    event_id: str
    kind: int
    tags: list[list[str]]
    root: str  # empty at top level
    parent: str
    channel: str
    channel_name: str
    channel_type: str
    about: str
    tag: str = ""  # of the rule that admitted it

    @classmethod
    def of_event(cls, event: Event, channel: Channel) -> "Origin":
        where = (channel.id, channel.name, channel.type, channel.about)
        return cls(
            event.id, event.kind, event.tags, event.thread_root, event.marked("reply"), *where
        )

    @classmethod
    def of(cls, message: Message) -> "Origin":
        return cls(**message.detail)

    def to_json(self) -> Json:
        return attrs.asdict(self, recurse=False)

    @property
    def is_dm(self) -> bool:
        return self.channel_type == "dm"

    @property
    def channel_key(self) -> str:
        return f"buzz:{'direct' if self.is_dm else 'channel'}:{self.channel}"

    def key(self, policy: str) -> str:
        root = {
            "conversation": self.root,
            "channel": "",
            "thread": "" if self.is_dm else self.anchor,
        }[policy]
        return f"{self.channel_key}:thread:{root}" if root else self.channel_key

    @property
    def anchor(self) -> str:
        """What a reply hangs from. Threads stay flat, and a top-level DM is answered unthreaded."""
        return self.root or ("" if self.is_dm else self.event_id)

    @property
    def reply_kind(self) -> int:
        return Kind.FORUM_COMMENT if self.kind in FORUM_KINDS else Kind.MESSAGE

    @property
    def reply_tags(self) -> list[list[str]]:
        return [["h", self.channel], *thread_tags(self.anchor)]


def keys_in(channel: str) -> str:
    """A pattern for the keys of all the channel's conversations."""
    return f"buzz:*:{channel}*"


def channel_of(key: str | None) -> str | None:
    return key.split(":")[2] if key and key.startswith("buzz:") else None
