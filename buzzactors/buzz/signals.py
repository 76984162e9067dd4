"""The signals actor: reactions, typing and presence.

It is told nothing about turns. It compares the inbox with the reactions that it has noted on
disk and mends the difference, so a crash leaves nothing behind.
"""

import math

import attrs
import trio

from buzzactors.actors import Mailbox, Node, Spec, Stop
from buzzactors.base.clock import now
from buzzactors.buzz import events
from buzzactors.buzz.events import Kind
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.relay import Relay
from buzzactors.store import chats, inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Entry, InboxChanged

SHOW_AFTER = 0.5
TYPING_EVERY = 3
PRESENCE_EVERY = 60
MAX_SHOWN = 32
SEEN, WORKING = "👀", "💬"
_TOPIC = "buzz.reactions"  # from "<message id> <emoji>" to the reaction's id


@attrs.frozen
class Signals:
    options: BuzzOptions
    relay: Relay
    store: Store
    listening: trio.Event

    def spec(self) -> Spec:
        mailbox = Mailbox()
        self.store.subscribe(InboxChanged, mailbox)
        return Spec(
            "buzz.signals", lambda node: _Actor(self).run(node, mailbox), mailbox, grace=0.5
        )


class _Actor:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._relay, self._store = signals.relay, signals.store
        self._typed_at: dict[str, float] = {}

    async def run(self, node: Node, mailbox: Mailbox) -> None:
        self._reactions = await self._store.read(chats.notes, _TOPIC)
        node.ready()
        self._news = trio.Event()
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._stay_present)
            tasks.start_soon(self._keep_in_step)
            while not isinstance((await mailbox.receive()).message, Stop):
                self._news.set()
            tasks.cancel_scope.cancel()
        async with trio.open_nursery() as goodbyes:
            goodbyes.start_soon(self._announce, "offline")
            for name in list(self._reactions):
                goodbyes.start_soon(self._remove, name)

    async def _stay_present(self) -> None:
        await self._signals.listening.wait()  # Desktop takes "online" to mean ready for a mention
        while True:
            connection = await self._relay.connection()
            shown = await self._announce("online")
            # The relay forgets us when the socket closes.
            with trio.move_on_after(PRESENCE_EVERY if shown else 5):
                await connection.ended.wait()

    async def _announce(self, status: str) -> bool:
        return self._signals.options.no_presence or await self._relay.whisper(
            events.sign(self._relay.keys, Kind.PRESENCE, [], status)
        )

    async def _keep_in_step(self) -> None:
        while True:
            self._news = trio.Event()
            entries = await self._store.read(inbox.in_view, "buzz", MAX_SHOWN)
            due = [entry for entry in entries if now() - entry.received_at >= SHOW_AFTER]
            await self._remove_finished()
            await self._add(due)
            if not entries and not self._reactions:
                await self._news.wait()
            ages = [now() - entry.received_at for entry in entries]
            await trio.sleep(
                min([SHOW_AFTER, *(max(SHOW_AFTER - a, 0.1) for a in ages if a < SHOW_AFTER)])
            )

    async def _remove_finished(self) -> None:
        if self._reactions:
            ids = {name: name.partition(" ")[0] for name in self._reactions}
            waiting = await self._store.read(inbox.still_waiting, ids.values())
            for name in [name for name, id in ids.items() if id not in waiting]:
                await self._remove(name)

    async def _remove(self, name: str) -> None:
        deletion = events.sign(self._relay.keys, Kind.DELETION, [["e", self._reactions[name]]])
        if await self._relay.whisper(deletion):
            del self._reactions[name]
            await self._store.write_lazily(chats.set_note, _TOPIC, name, None)

    async def _add(self, entries: list[Entry]) -> None:
        working = {entry.message.key: entry for entry in entries if entry.attempts}
        self._typed_at = {key: self._typed_at.get(key, -math.inf) for key in working}
        for entry in entries:
            for emoji in (SEEN, WORKING) if entry.attempts else (SEEN,):
                await self._react(entry, emoji)
        for key in sorted(working, key=self._typed_at.__getitem__):
            due = trio.current_time() - self._typed_at[key] >= TYPING_EVERY
            if due and not self._signals.options.no_typing and self._relay.can_spare():
                self._typed_at[key] = trio.current_time()
                tags = Origin.of(working[key].message).reply_tags
                await self._relay.whisper(events.sign(self._relay.keys, Kind.TYPING, tags))

    async def _react(self, entry: Entry, emoji: str) -> None:
        name = f"{entry.message.id} {emoji}"
        if name in self._reactions or not self._relay.can_spare(2):  # and one to remove it
            return
        # Sending a removed reaction again spoils its emoji for good, so each one is unique.
        tags = [["e", Origin.of(entry.message).event_id], ["nonce", repr(now())]]
        reaction = events.sign(self._relay.keys, Kind.REACTION, tags, emoji)
        self._reactions[name] = reaction.id
        await self._store.write(chats.set_note, _TOPIC, name, reaction.id)
        await self._relay.whisper(reaction)
