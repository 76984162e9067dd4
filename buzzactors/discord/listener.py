"""The listener actor: live events from the gateway, and sweeps so that none is missed."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count, groupby
from operator import itemgetter

import attrs
import trio

from buzzactors.actors import ExternalFailure, Node, Spec
from buzzactors.base.cache import Cache
from buzzactors.base.clock import DAY, now
from buzzactors.base.errors import Fatal
from buzzactors.base.text import Json, dig
from buzzactors.chat.intake import ReplyPolicy, admit
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.discord import model
from buzzactors.discord.catch_up import DM_TOPIC, History
from buzzactors.discord.gates import NOT_ALLOWED, Gates
from buzzactors.discord.gateway import Gateway
from buzzactors.discord.interactions import Interactions
from buzzactors.discord.model import Channel, Posting
from buzzactors.discord.options import DiscordOptions
from buzzactors.discord.rest import Outage, Rest
from buzzactors.store import admission, chats, thread_map
from buzzactors.store.actor import Store
from buzzactors.store.records import Arrival, Deleted, Edited, Ignored

log = logging.getLogger(__name__)

SWEEP_EVERY = 20
CLOCK_MARGIN = 300
COMPLETE_SWEEP_EVERY = 600
QUIET_DMS_A_SWEEP = 20
FORBIDDEN_FOR = 600  # refusals count towards a ban, so an unreadable channel is left alone
READY_ANYWAY_AFTER = 5
MAX_UNREAD = 5000  # a sweep finds the messages that are dropped beyond it


@attrs.frozen
class Listener:
    options: DiscordOptions
    reply_policy: ReplyPolicy
    rest: Rest
    store: Store
    react: Callable[[str, str, str], None]  # channel, message, emoji
    saw_bot_in: Callable[[str], None]

    def spec(self) -> Spec:
        return Spec("discord.listener", lambda node: _Actor(self, node).run())


class _Actor:
    def __init__(self, listener: Listener, node: Node) -> None:
        self._listener, self._node = listener, node
        self._rest, self._store, access = listener.rest, listener.store, listener.options.access
        self._history = History(self._rest, self._store, access)
        self._gateway = Gateway(self._rest, access.bot_token, self._on_event, self._on_trouble)
        self._unread_in, self._unread = trio.open_memory_channel[tuple[str, Json]](MAX_UNREAD)
        self._channels: Cache[str, Channel] = Cache(50_000)
        self._seen: Cache[str, bool] = Cache(10_000)
        self._read_to: Cache[str, int] = Cache(50_000)
        self._forbidden: Cache[str, bool] = Cache(50_000)
        self._lively_dms: Cache[str, bool] = Cache(1000)
        self._new_session = trio.Event()
        self._caught_up = trio.Event()
        self._connected_since = float("inf")

    async def run(self) -> None:
        position = await self._store.read(chats.position, "discord")
        self._read_until = position.read_until or position.first_start
        if not await self._store.read(chats.note, "discord", "imported"):
            await self._import_threads()
        async with trio.open_nursery() as self._tasks:
            self._tasks.start_soon(self._be_ready_soon)
            me = await self._log_in(first_time=position.read_until is None)
            listener = self._listener
            self._gates = Gates(
                listener.options.access,
                listener.reply_policy,
                self._rest,
                self._store,
                me,
                position.first_start,
            )
            self._interactions = Interactions(self._gates, self._channel)
            self._tasks.start_soon(self._gateway.run)
            self._tasks.start_soon(self._sweep_forever)
            while True:
                events = [await self._unread.receive()]
                await self._caught_up.wait()  # a live message is newer than any backlog
                events += [
                    self._unread.receive_nowait()
                    for _ in range(self._unread.statistics().current_buffer_used)
                ]
                for name, group in groupby(events, itemgetter(0)):
                    await self._handle(name, [data for _, data in group])

    async def _import_threads(self) -> None:
        ids = thread_map.read(self._listener.options.openab_thread_map)
        ours = {key: id for key, id in ids.items() if key.startswith("discord:")}
        await self._store.write(thread_map.adopt, ours)
        await self._store.write(chats.set_note, "discord", "imported", str(len(ours)))
        if ours:
            log.info("took over %d threads from OpenAB", len(ours))

    async def _log_in(self, *, first_time: bool) -> str:
        try:
            if not first_time or await self._is_in_outage():
                await self._rest.call_with_retry("GET", "/users/@me")
            me = await self._rest.me()
        except (Unavailable, Rejected) as error:
            kind = Fatal if first_time else ExternalFailure
            raise kind(
                f"cannot reach Discord at {self._rest.url} ({error}); check discord.api_url"
            ) from None
        await self._store.write(chats.claim, "discord", me, self._store.directory)
        return me

    async def _is_in_outage(self) -> bool:
        try:
            await self._rest.me()
        except Outage:
            return True
        return False

    async def _be_ready_soon(self) -> None:
        await trio.sleep(READY_ANYWAY_AFTER)
        if not self._caught_up.is_set():
            trouble = (
                self._node.trouble
                if "Discord" in self._node.trouble
                else "not yet connected, or catching up"
            )
            self._node.ready()
            self._node.trouble = trouble

    def _on_trouble(self, reason: str) -> None:
        if reason != self._node.trouble:
            log.warning("%s", reason)
        self._node.trouble, self._connected_since = reason, float("inf")

    def _on_event(self, name: str, data: Json) -> None:
        """Runs in the gateway's reader, so it must not wait."""
        if name in ("READY", "RESUMED"):
            self._connected_since = now()
            if name == "READY":
                self._caught_up = trio.Event() if self._caught_up.is_set() else self._caught_up
                self._new_session.set()
                self._tasks.start_soon(
                    self._interactions.register, str(dig(data, "application", "id"))
                )
            elif self._caught_up.is_set():
                self._node.ready()
        elif name == "INTERACTION_CREATE":  # it has to be acknowledged within three seconds
            self._tasks.start_soon(self._interactions.handle, data)
        elif name in ("CHANNEL_CREATE", "CHANNEL_UPDATE", "THREAD_CREATE", "THREAD_UPDATE"):
            self._learn(model.parse_all([data], Channel))
        elif name.startswith("MESSAGE_"):
            with suppress(trio.WouldBlock):
                self._unread_in.send_nowait((name, data))

    async def _handle(self, name: str, events: list[Json]) -> None:
        if name in ("MESSAGE_DELETE", "MESSAGE_DELETE_BULK"):
            ids = [
                id
                for e in events
                for id in (e["ids"] if isinstance(e.get("ids"), list) else [e.get("id")])
            ]
            await admit(self._store, [Deleted(str(id)) for id in ids])
        elif name == "MESSAGE_CREATE":
            await self._take(await self._placed(events))
        elif name == "MESSAGE_UPDATE":
            for posting, channel in await self._placed(
                [e for e in events if e.get("edited_timestamp")]
            ):
                await self._amend(posting, channel)

    async def _placed(self, events: list[Json]) -> list[tuple[Posting, Channel]]:
        theirs = [event for event in events if dig(event, "author", "id") != self._gates.me]
        postings = model.parse_all(theirs, Posting)
        return [(p, channel) for p in postings if (channel := await self._channel(p.channel_id))]

    async def _amend(self, posting: Posting, channel: Channel) -> None:
        decision = await self._gates.judge(posting, channel, edited=True)
        if not isinstance(decision, Ignored):
            arrivals: list[Arrival] = [Edited(posting.id, posting.author.id, decision.text)]
            if await self._store.read(admission.was_unmentioned, posting.id) and not (
                decision.terms and decision.terms.following
            ):
                arrivals.append(decision)
            await admit(self._store, arrivals)

    async def _take(
        self, placed: list[tuple[Posting, Channel]], *, late: bool = False
    ) -> list[str]:
        """Returns the ids of those that were new to us."""
        new = {p.id: (p, channel) for p, channel in placed if self._is_unseen(p)}
        for posting, channel in new.values():
            if posting.author.bot:
                self._listener.saw_bot_in(channel.id)
            if channel.is_dm and not self._lively_dms.get(channel.id):
                await self._store.write(chats.set_note, DM_TOPIC, channel.id, posting.author.id)
                self._lively_dms.put(channel.id, True, 3600)
        decisions = [await self._gates.judge(posting, channel) for posting, channel in new.values()]
        recorded = await admit(self._store, decisions, late=late)
        for message in recorded:
            if isinstance(message, Ignored) and message.reason == NOT_ALLOWED:
                self._listener.react(new[model.Id(message.id)][1].id, message.id, "🚫")
        for id in new:
            self._seen.put(id, True, DAY)
        return [message.id for message in recorded]

    def _is_unseen(self, posting: Posting) -> bool:
        spoken = posting.type in model.SPOKEN and posting.author.id != self._gates.me
        return spoken and not self._seen.get(posting.id)

    def _learn(self, channels: Iterable[Channel]) -> None:
        for channel in channels:
            self._channels.put(channel.id, channel, DAY)

    async def _channel(self, id: str) -> Channel | None:
        if not self._channels.get(id):
            with suppress(Rejected):
                self._learn(
                    model.parse_all(
                        [await self._rest.call_with_retry("GET", "/channels/{}", id)], Channel
                    )
                )
        return self._channels.get(id)

    async def _sweep_forever(self) -> None:
        """A new session is replayed nothing, and even a live one may skip events."""
        await self._new_session.wait()
        listed_at = 0.0
        for sweep in count():
            is_new, self._new_session = self._new_session.is_set(), trio.Event()
            began, caught_up = now(), self._caught_up
            dms = await self._history.direct_channels()
            if complete := is_new or began - listed_at > COMPLETE_SWEEP_EVERY:
                guilds, listed_at = await self._history.guilds(), began
            channels = await self._history.open_channels(guilds)
            self._learn([*channels, *dms])
            missed = await self._read_all(
                [*channels, *(dms if complete else self._some_of(dms, sweep))]
            )
            if is_new:
                caught_up.set()
                self._node.ready()
                log.info(
                    "listening in %d Discord channels, threads and DMs", len(channels) + len(dms)
                )
                await self._read_archived(channels, began)
            elif missed:
                self._gateway.reconnect()
            if complete:
                self._read_until = began
                await self._store.write(chats.mark_read, "discord", began)
            with trio.move_on_after(SWEEP_EVERY):
                await self._new_session.wait()

    def _some_of(self, dms: list[Channel], sweep: int) -> list[Channel]:
        """Each DM costs a call, so the quiet ones take turns."""
        rounds = -(-len(dms) // QUIET_DMS_A_SWEEP)
        return [
            dm
            for n, dm in enumerate(dms)
            if self._lively_dms.get(dm.id) or (n - sweep) % rounds == 0
        ]

    async def _read_archived(self, channels: list[Channel], began: float) -> None:
        """Threads that were written in and then archived while we were away."""
        for channel in channels if began - self._read_until > SWEEP_EVERY else ():
            if self._gates.serves(channel):
                since = self._read_until - CLOCK_MARGIN
                await self._read_all(await self._history.archived_threads(channel, since))

    async def _read_all(self, channels: list[Channel]) -> bool:
        """Returns whether the gateway had failed to deliver something."""
        floor, missed = model.id_at(self._read_until - CLOCK_MARGIN), []

        async def take(postings: list[Posting], channel: Channel) -> None:
            unseen = [posting for posting in postings if self._is_unseen(posting)]
            if unseen and self._caught_up.is_set() and now() - model.time_of(unseen[-1].id) < 1:
                await trio.sleep(1)  # they may be on their way
            missed.extend(await self._take([(posting, channel) for posting in unseen], late=True))

        for channel in channels:
            if self._gates.serves(channel) and not self._forbidden.get(channel.id):
                try:
                    after = self._read_to.get(channel.id) or floor
                    self._read_to.put(
                        channel.id, await self._history.read(channel, after, take), DAY
                    )
                except Rejected:
                    self._forbidden.put(channel.id, True, FORBIDDEN_FOR)
        return any(model.time_of(id) > self._connected_since for id in missed)
