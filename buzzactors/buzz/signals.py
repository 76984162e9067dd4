"""Reactions, typing, presence and the status message of a long turn."""

import math

import trio

from buzzactors.base.clock import now
from buzzactors.buzz import events
from buzzactors.buzz.events import NOTICE, OUR_TAG, STATUS, Kind
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.relay import Relay
from buzzactors.chat.signals import Activity, Signals
from buzzactors.store import chats, inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Entry

TYPING_EVERY = 3
STATUS_EVERY = 5
PRESENCE_EVERY = 60
SEEN, WORKING = "👀", "💬"
_TOPIC = "buzz.shown"  # from "<message id> <emoji or status>" to the id of the event to delete


class BuzzSignals(Signals):
    def __init__(
        self, options: BuzzOptions, relay: Relay, store: Store, listening: trio.Event
    ) -> None:
        self._options = options
        self._relay = relay
        self._store = store
        self._listening = listening
        self._typed_at: dict[str, float] = {}
        self._statuses: dict[str, tuple[str, float]] = {}  # by name: the text shown, and since when

    async def start(self, tasks: trio.Nursery) -> None:
        self._shown = await self._store.read(chats.notes, _TOPIC)
        tasks.start_soon(self._stay_present)

    async def step(self, activities: list[Activity]) -> bool:
        await self._remove_finished()
        for activity in activities:
            for entry in activity.entries:
                for emoji in (SEEN, WORKING) if entry.attempts else (SEEN,):
                    await self._show(
                        entry,
                        emoji,
                        Kind.REACTION,
                        [["e", Origin.of(entry.message).event_id]],
                        emoji,
                    )
            if not self._options.no_status and (status := activity.status):
                await self._show_status(activity.entries[0], status)
        if not self._options.no_typing:
            await self._type([activity.running[-1] for activity in activities if activity.running])
        return bool(self._shown)

    async def goodbye(self) -> None:
        async with trio.open_nursery() as goodbyes:
            goodbyes.start_soon(self._announce, "offline")
            for name in list(self._shown):
                goodbyes.start_soon(self._remove, name)

    async def _stay_present(self) -> None:
        await self._listening.wait()  # Desktop takes "online" to mean ready for a mention
        while True:
            connection = await self._relay.connection()
            shown = await self._announce("online")
            # The relay forgets us when the socket closes.
            with trio.move_on_after(PRESENCE_EVERY if shown else 5):
                await connection.ended.wait()

    async def _announce(self, status: str) -> bool:
        return self._options.no_presence or await self._whisper(Kind.PRESENCE, [], status)

    async def _remove_finished(self) -> None:
        if self._shown:
            ids = {name: name.partition(" ")[0] for name in self._shown}
            waiting = await self._store.read(inbox.still_waiting, ids.values())
            for name in [name for name, id in ids.items() if id not in waiting]:
                await self._remove(name)

    async def _remove(self, name: str) -> None:
        if await self._whisper(Kind.DELETION, [["e", self._shown[name]]]):
            del self._shown[name]
            self._statuses.pop(name, None)
            await self._store.write_lazily(chats.set_note, _TOPIC, name, None)

    async def _show(
        self, entry: Entry, what: str, kind: int, tags: list[list[str]], text: str
    ) -> bool:
        """Once, and noted first. Returns whether it did so now."""
        name = f"{entry.message.id} {what}"
        if name in self._shown or not self._relay.can_spare(2):  # and one to remove it
            return False
        # Sending a removed reaction again spoils its emoji for good, so each one is unique.
        event = events.sign(self._relay.keys, kind, [*tags, ["nonce", repr(now())]], text)
        self._shown[name] = event.id
        await self._store.write(chats.set_note, _TOPIC, name, event.id)
        await self._relay.publish_best_effort(event)
        return True

    async def _show_status(self, entry: Entry, text: str) -> None:
        origin, name = Origin.of(entry.message), f"{entry.message.id} {STATUS}"
        shown, since = self._statuses.get(name, ("", -math.inf))
        if text == shown or trio.current_time() - since < STATUS_EVERY:
            return
        ours = [OUR_TAG, STATUS, "", NOTICE]
        if name not in self._shown:
            sent = await self._show(
                entry, STATUS, origin.reply_kind, [*origin.reply_tags, ours], text
            )
        else:
            tags = [["h", origin.channel], ["e", self._shown[name]], ours]
            sent = self._relay.can_spare() and await self._whisper(Kind.EDIT, tags, text)
        if sent:
            self._statuses[name] = (text, trio.current_time())

    async def _type(self, entries: list[Entry]) -> None:
        """Whoever has gone longest without it comes first, when there is not enough for all."""
        typed = {e.message.key: self._typed_at.get(e.message.key, -math.inf) for e in entries}
        self._typed_at = typed
        for entry in sorted(entries, key=lambda entry: typed[entry.message.key]):
            due = trio.current_time() - typed[entry.message.key] >= TYPING_EVERY
            if due and self._relay.can_spare():
                typed[entry.message.key] = trio.current_time()
                await self._whisper(Kind.TYPING, Origin.of(entry.message).reply_tags)

    async def _whisper(self, kind: int, tags: list[list[str]], text: str = "") -> bool:
        return await self._relay.publish_best_effort(
            events.sign(self._relay.keys, kind, tags, text)
        )
