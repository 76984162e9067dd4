"""The channels that the bot is a member of."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import attrs

from buzzactors.base.text import Json, one_line
from buzzactors.buzz import events, history
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.history import Query

T = TypeVar("T")

MAX_PER_FILTER = 128  # the relay's limit on `#h` values in one request
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@attrs.frozen
class Channel:
    id: str
    name: str
    type: str  # dm, private or stream
    about: str = ""
    bots: frozenset[str] = frozenset()
    people: frozenset[str] = frozenset()  # of a DM: all its members

    @property
    def is_dm(self) -> bool:
        return self.type == "dm"


@attrs.frozen
class Membership:
    channels: dict[str, Channel]
    undescribed: set[str]  # we are a member, but its type is not known yet and is never guessed


def in_groups(items: Sequence[T], size: int = MAX_PER_FILTER) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


async def discover(query: Query, me: str, only: Collection[str] | None = None) -> Membership:
    """Archived channels are left out."""
    members: dict[str, Event] = {}

    async def note_members(raws: list[Json]) -> None:
        for event in events.parse_all(raws):
            if (
                event.kind == Kind.MEMBERS
                and me in event.values("p")
                and _UUID.fullmatch(event.value("d"))
            ):
                members[event.value("d")] = event

    if only is None:
        await history.read_oldest_first(query, {"kinds": [Kind.MEMBERS], "#p": [me]}, note_members)
    for group in in_groups(sorted(only or ()), history.PAGE):
        await note_members(await query({"kinds": [Kind.MEMBERS], "#d": group}))
    described: dict[str, Event] = {}
    for group in in_groups(sorted(members), history.PAGE):
        found = events.parse_all(await query({"kinds": [Kind.CHANNEL], "#d": group}))
        described |= {event.value("d"): event for event in found if event.kind == Kind.CHANNEL}
    return Membership(
        {
            id: _channel(event, members[id])
            for id, event in sorted(described.items())
            if id in members and event.value("archived") != "true"
        },
        members.keys() - described.keys(),
    )


def _channel(event: Event, members: Event) -> Channel:
    if event.value("t") == "dm" or event.has("hidden"):
        type = "dm"
    else:
        type = "private" if event.has("private") else "stream"
    name, about = one_line(event.value("name"), 200), one_line(event.value("about"), 500)
    bots = frozenset(tag[1] for tag in members.tags if tag[:1] + tag[3:4] == ["p", "bot"])
    people = frozenset(members.values("p") if type == "dm" else ())
    return Channel(event.value("d"), name, type, about, bots=bots, people=people)
