"""A chat as its people see it, so that one test can run over every chat."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs

from buzzactors.buzz.events import SPEECH_KINDS, Event
from buzzactors.buzz.gates import OUR_TAG

if TYPE_CHECKING:
    from buzzactors.testing.harness import Harness


@attrs.frozen
class Place:
    key: str  # of its conversation
    channel: str
    root: Any = attrs.field(default=None, eq=False)


@attrs.frozen
class Sent:
    id: str
    place: Place


@attrs.frozen
class Posted:
    text: str
    about: str  # the id of the message that it answers


class Side(ABC):
    name: str
    part_limit: int  # in bytes of `encoding`
    encoding: str

    def __init__(self, harness: "Harness") -> None:
        self.harness = harness

    @abstractmethod
    async def place(self) -> Place:
        """A new conversation; one call after another gives each kind that the chat has."""

    @abstractmethod
    async def send(self, place: Place, text: str) -> Sent:
        """As the owner, addressing the bot."""

    @abstractmethod
    async def reset(self, place: Place) -> None: ...

    @abstractmethod
    def posts(self, place: Place) -> Sequence[Posted]:
        """What the bot has posted there, in the order shown."""

    @abstractmethod
    async def forbid_posting(self, place: Place) -> None: ...

    def replies(self, sent: Sent) -> list[str]:
        return [post.text for post in self.posts(sent.place) if post.about == sent.id]

    async def answer(self, sent: Sent, within: float = 60) -> str:
        await self.harness.until(lambda: self.replies(sent), within)
        return self.replies(sent)[0]

    async def ask(self, place: Place, text: str, within: float = 60) -> str:
        return await self.answer(await self.send(place, text), within)


class BuzzSide(Side):
    name = "buzz"
    part_limit, encoding = 64 * 1024, "utf-8"

    def __init__(self, harness: "Harness") -> None:
        super().__init__(harness)
        self._places: list[Place] = []

    async def place(self) -> Place:
        harness, number = self.harness, len(self._places)
        if number == 2:
            dm = await harness.owner.open_dm(harness.bot.public)
            place = Place(f"buzz:direct:{dm}", dm)
        elif number % 2:
            beside = self._places[-1]
            root = await harness.owner.say(beside.channel, "a topic")
            place = Place(f"{beside.key}:thread:{root.id}", beside.channel, root)
        else:
            channel = await harness.channel(f"room-{number}")
            place = Place(f"buzz:channel:{channel}", channel)
        self._places.append(place)
        return place

    async def send(self, place: Place, text: str) -> Sent:
        return Sent((await self.harness.mention(place.channel, text, under=place.root)).id, place)

    async def reset(self, place: Place) -> None:
        await self.send(place, "!rotate")

    def posts(self, place: Place) -> list[Posted]:
        harness = self.harness
        wanted = {
            "kinds": list(SPEECH_KINDS),
            "#h": [place.channel],
            "authors": [harness.bot.public],
        }
        found = harness.relay.store.find(wanted, harness.owner.public)
        found.sort(key=lambda event: (event.created_at, event.id))
        return [Posted(e.content, e.value(OUR_TAG)) for e in found if self._is_in(place, e)]

    async def forbid_posting(self, place: Place) -> None:
        self.harness.relay.store.rooms[place.channel].archived = True

    @staticmethod
    def _is_in(place: Place, post: Event) -> bool:
        if place.root:
            return bool(post.thread_root == place.root.id)
        return post.thread_root == ("" if "direct" in place.key else post.value(OUR_TAG))
