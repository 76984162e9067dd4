"""A chat as its people see it, so that one test can run over every chat."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from buzzactors.buzz import attestation, media
from buzzactors.buzz.events import OUR_TAG, SPEECH_KINDS, STATUS, Event, Kind
from buzzactors.store.actor import LAZY_COMMIT_AFTER
from buzzactors.testing.users import User

if TYPE_CHECKING:
    from buzzactors.testing.harness import Harness

Files = Mapping[str, bytes] | None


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
    id: str
    text: str
    files: Mapping[str, bytes] = attrs.field(factory=dict)


class Side(ABC):
    part_limit: int  # in bytes of `encoding`
    encoding: str

    def __init__(self, harness: "Harness") -> None:
        self.harness = harness
        self.places: list[Place] = []

    async def place(self) -> Place:
        """A new conversation; one call after another gives each kind that the chat has."""
        self.places.append(place := await self._new_place(len(self.places)))
        return place

    @abstractmethod
    async def _new_place(self, number: int) -> Place: ...

    @abstractmethod
    async def thread(self) -> Place:
        """A new thread that a person has opened."""

    @abstractmethod
    async def send(
        self,
        place: Place,
        text: str,
        *,
        mention: bool = True,
        bot: bool = False,
        files: Files = None,
    ) -> Sent:
        """As the owner, or as another bot of theirs."""

    @abstractmethod
    async def edit(self, sent: Sent, text: str, *, mention: bool) -> None: ...

    @abstractmethod
    async def delete(self, sent: Sent) -> None: ...

    @abstractmethod
    async def reset(self, place: Place) -> None: ...

    @abstractmethod
    def posts(self, place: Place) -> Sequence[Posted]:
        """What the bot has there now, in the order shown, with its edits applied."""

    @abstractmethod
    async def forbid_posting(self, place: Place) -> None: ...

    def replies(self, sent: Sent) -> list[str]:
        """The texts of a message's outcome, as far as the service knows it to be delivered."""
        query = (
            "SELECT receipt FROM outbox WHERE state = 'delivered' "
            "AND reply = (SELECT reply FROM inbox WHERE id = ?)"
        )
        receipts = {receipt for (receipt,) in self.harness.rows(query, sent.id)}
        return [
            post.text for post in self.posts(sent.place) if post.id in receipts and not post.files
        ]

    async def answer(self, sent: Sent, within: float = 60) -> str:
        await self.harness.until(lambda: self.replies(sent), within + LAZY_COMMIT_AFTER)
        return self.replies(sent)[0]

    async def ask(self, place: Place, text: str, within: float = 60, **more: Any) -> str:
        return await self.answer(await self.send(place, text, **more), within)


class BuzzSide(Side):
    part_limit, encoding = 64 * 1024, "utf-8"
    _sibling: User | None = None

    async def _new_place(self, number: int) -> Place:
        if number == 2:
            dm = await self.harness.owner.open_dm(self.harness.bot.public)
            return Place(f"buzz:direct:{dm}", dm)
        if number % 2 and number != 3:
            return await self._thread_in(self.places[-1].channel)
        channel = await self.harness.channel(f"room-{number}")
        return Place(f"buzz:channel:{channel}", channel)

    async def thread(self) -> Place:
        return await self._thread_in(await self.harness.channel())

    async def _thread_in(self, channel: str) -> Place:
        root = await self.harness.owner.say(channel, "a topic")
        return Place(f"buzz:channel:{channel}:thread:{root.id}", channel, root)

    async def send(
        self,
        place: Place,
        text: str,
        *,
        mention: bool = True,
        bot: bool = False,
        files: Files = None,
    ) -> Sent:
        harness = self.harness
        if bot and not self._sibling:
            self._sibling = harness.new_user()
            await self._sibling.set_name(
                "Korg", attestation.attest(harness.owner.keys, self._sibling.public)
            )
        user = self._sibling if bot and self._sibling else harness.owner
        tags = [await user.attach(name, data) for name, data in (files or {}).items()]
        event = await user.say(
            place.channel,
            text,
            to=harness.bot.public if mention else "",
            under=place.root,
            tags=tags,
        )
        return Sent(event.id, place)

    async def edit(self, sent: Sent, text: str, *, mention: bool) -> None:
        tags = [
            ["h", sent.place.channel],
            ["e", sent.id],
            *([["p", self.harness.bot.public]] if mention else []),
        ]
        await self.harness.owner.publish(Kind.EDIT, tags, text)

    async def delete(self, sent: Sent) -> None:
        await self.harness.owner.publish(Kind.DELETION, [["e", sent.id]])

    async def reset(self, place: Place) -> None:
        await self.send(place, "!rotate")

    def posts(self, place: Place) -> list[Posted]:
        harness = self.harness
        wanted = {
            "kinds": [*SPEECH_KINDS, Kind.EDIT],
            "#h": [place.channel],
            "authors": [harness.bot.public],
        }
        found = sorted(
            harness.relay.store.find(wanted, harness.owner.public),
            key=lambda e: (e.created_at, e.id),
        )
        edits = {event.value("e"): event.content for event in found if event.kind == Kind.EDIT}
        return [
            Posted(
                e.id,
                edits.get(e.id, e.content),
                {a.name: harness.relay.blobs[a.sha256] for a in media.attachments(e)},
            )
            for e in found
            if e.kind != Kind.EDIT and self._is_in(place, e)
        ]

    async def forbid_posting(self, place: Place) -> None:
        self.harness.relay.store.rooms[place.channel].archived = True

    def _is_in(self, place: Place, post: Event) -> bool:
        if place.root:
            return bool(post.thread_root == place.root.id)
        if post.value(OUR_TAG) == STATUS:
            return all(post.thread_root != other.root.id for other in self.places if other.root)
        return post.thread_root == ("" if "direct" in place.key else post.value(OUR_TAG))


class DiscordSide(Side):
    part_limit, encoding = 4000, "utf-16-le"

    async def _new_place(self, number: int) -> Place:
        discord = self.harness.discord
        return self._of(discord.open_dm(discord.owner)) if number == 1 else await self.thread()

    async def thread(self) -> Place:
        discord = self.harness.discord
        return self._of(
            discord.open_thread(discord.say(discord.create_channel(), "a topic"), discord.owner)
        )

    @staticmethod
    def _of(channel: str) -> Place:
        return Place(f"discord:{channel}", channel)

    async def send(
        self,
        place: Place,
        text: str,
        *,
        mention: bool = True,
        bot: bool = False,
        files: Files = None,
    ) -> Sent:
        discord = self.harness.discord
        by = discord.other_bot if bot else discord.owner
        words = f"<@{discord.bot['id']}> {text}" if mention else text
        return Sent(discord.say(place.channel, words, by, files)["id"], place)

    async def edit(self, sent: Sent, text: str, *, mention: bool) -> None:
        discord = self.harness.discord
        words = f"<@{discord.bot['id']}> {text}" if mention else text
        discord.edit(sent.place.channel, sent.id, words)

    async def delete(self, sent: Sent) -> None:
        self.harness.discord.delete(sent.place.channel, sent.id)

    async def reset(self, place: Place) -> None:
        self.harness.discord.interact(place.channel, {"name": "reset"})

    def posts(self, place: Place) -> list[Posted]:
        discord = self.harness.discord
        return [
            Posted(
                m["id"],
                m["content"],
                {a["filename"]: discord.blobs[a["id"]] for a in m["attachments"]},
            )
            for m in discord.posts(place.channel)
        ]

    async def forbid_posting(self, place: Place) -> None:
        self.harness.discord.forbidden.add(place.channel)
