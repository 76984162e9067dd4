"""A person on Buzz. Works against the stand-in relay and a real one alike."""

import base64
import json
import uuid
from collections.abc import Iterable
from itertools import count

from buzzactors.acp.messages import File
from buzzactors.base.network import Internet, Network
from buzzactors.base.text import to_json
from buzzactors.buzz import events, media
from buzzactors.buzz.events import OUR_TAG, SPEECH_KINDS, Event, Kind, Tag, thread_tags
from buzzactors.buzz.keys import Keys
from buzzactors.buzz.relay import Relay
from buzzactors.testing.relay_store import ADD_MEMBER, CREATE_CHANNEL, OPEN_DM, REMOVE_MEMBER


class User:
    def __init__(self, url: str, network: Network | None = None, keys: Keys | None = None) -> None:
        self.keys = keys or Keys.generate()
        self.public = self.keys.public
        self.relay = Relay(url, self.keys, (), network or Internet())
        self._serial = count()

    def sign(
        self, kind: int, tags: Iterable[Tag] = (), content: str = "", at: float | None = None
    ) -> Event:
        unique = [*tags, ["serial", str(next(self._serial))]]
        return events.sign(self.keys, kind, unique, content, None if at is None else int(at))

    async def publish(
        self, kind: int, tags: Iterable[Tag] = (), content: str = "", at: float | None = None
    ) -> Event:
        await self.relay.publish(event := self.sign(kind, tags, content, at))
        return event

    async def set_name(self, name: str, *tags: Tag) -> None:
        await self.publish(Kind.PROFILE, tags, to_json({"display_name": name}))

    async def create_channel(self, name: str, *members: str, tags: Iterable[Tag] = ()) -> str:
        id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self.public}{next(self._serial)}"))
        await self.publish(CREATE_CHANNEL, [["h", id], ["name", name], *tags])
        for member in members:
            await self.add(id, member)
        return id

    async def add(self, channel: str, member: str, role: str = "member") -> None:
        await self.publish(ADD_MEMBER, [["h", channel], ["p", member], ["role", role]])

    async def remove(self, channel: str, member: str) -> None:
        await self.publish(REMOVE_MEMBER, [["h", channel], ["p", member]])

    async def open_dm(self, other: str) -> str:
        answer = await self.relay.post("/events", self.sign(OPEN_DM, [["p", other]]).to_json())
        return str(json.loads(answer["message"].removeprefix("response:"))["channel_id"])

    async def say(
        self,
        channel: str,
        text: str,
        *,
        to: str = "",
        under: Event | None = None,
        kind: int = Kind.MESSAGE,
        tags: Iterable[Tag] = (),
        at: float | None = None,
    ) -> Event:
        """`to` is the key to mention, and `under` the message to reply to."""
        thread = thread_tags(under.thread_root or under.id, under.id) if under else []
        return await self.publish(
            kind, [["h", channel], *thread, *([["p", to]] if to else []), *tags], text, at
        )

    async def attach(self, name: str, data: bytes) -> Tag:
        """Uploads a file, and returns the tag that attaches it to a message."""
        return (await media.upload(self.relay, File(name, "", base64.b64encode(data).decode())))[1]

    async def messages(self, channel: str) -> list[Event]:
        """In the order that a client shows them."""
        return await self.relay.query({"kinds": list(SPEECH_KINDS), "#h": [channel]})

    async def replies_to(self, asked: Event) -> list[Event]:
        return [e for e in await self.messages(asked.value("h")) if e.value(OUR_TAG) == asked.id]
