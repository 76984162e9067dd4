"""Live subscriptions to channels, whether or not the relay delivers to groups of them."""

from collections.abc import Sequence
from contextlib import suppress

import trio

from buzzactors.base.text import Json
from buzzactors.buzz.channels import in_groups
from buzzactors.buzz.connection import Connection
from buzzactors.chat.interface import Rejected, Unavailable

MAX_SUBSCRIPTIONS = 900  # of the relay's 1024; queries need the rest
SINGLES_PER_SECOND = 4  # of the relay's 10 frames


class Subscriptions:
    """Groups come first. Older relays accept a group and then stay silent, so until one has
    delivered, each channel also gets a subscription of its own, slowly."""

    def __init__(self, connection: Connection, kinds: Sequence[int], *, groups_work: bool) -> None:
        self.groups_work = groups_work
        self.channels_of: dict[str, Sequence[str]] = {}
        self._connection = connection
        self._kinds = list(kinds)
        self._lacking_singles: list[str] = []
        self._changed = trio.Event()

    @property
    def complete(self) -> bool:
        return self.groups_work or not self._lacking_singles

    async def open(self, filters: Sequence[Json], kind: str) -> str:
        """Waits out the frame quota."""
        while True:
            try:
                return await self._connection.subscribe(filters, kind)
            except Unavailable as error:
                if not error.after:
                    raise
                await trio.sleep(error.after)

    async def add(self, channels: Sequence[str]) -> None:
        if len(self._connection.subscriptions) > MAX_SUBSCRIPTIONS + 50:
            raise Unavailable("too many small subscriptions; starting again with large ones")
        with suppress(Rejected):  # we have lost them all already, and will hear so
            await self._follow(channels, "group" if len(channels) > 1 else "channel")
        if len(channels) > 1 and not self.groups_work:
            self._lacking_singles += channels
            self._changed.set()

    def heard_from(self, subscription: str) -> None:
        if not self.groups_work and subscription.startswith("group"):
            self.groups_work = True
            self._changed.set()

    async def add_singles(self) -> None:
        singles = []
        while not self.groups_work:
            if self._lacking_singles and len(self._connection.subscriptions) < MAX_SUBSCRIPTIONS:
                await trio.sleep(1 / SINGLES_PER_SECOND)
                with suppress(Rejected):
                    singles.append(await self._follow(self._lacking_singles[:1], "single"))
                del self._lacking_singles[0]
            else:
                await self._changed.wait()
                self._changed = trio.Event()
        for id in singles:
            del self.channels_of[id]
            await self._connection.unsubscribe(id)

    async def _follow(self, channels: Sequence[str], kind: str) -> str:
        (group,) = in_groups(channels)
        id = await self.open([{"kinds": self._kinds, "#h": list(group)}], kind)
        self.channels_of[id] = group
        return id
