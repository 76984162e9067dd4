"""The listener actor: follows the bot's channels live, and reads history to miss nothing.

Live delivery is only the fast path. What makes it complete is a catch-up after each connect,
a quick sweep every few seconds, and a deep one now and then for events with odd dates.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio

from buzzactors.actors import Node, Spec
from buzzactors.base.clock import backoff, now
from buzzactors.base.errors import describe
from buzzactors.base.text import Json, dig
from buzzactors.buzz import channels, history
from buzzactors.buzz.channels import Channel, in_groups
from buzzactors.buzz.connection import Connection
from buzzactors.buzz.events import DELETIONS, OUR_TAG, Event, Kind
from buzzactors.buzz.gates import Gates
from buzzactors.buzz.intake import Intake
from buzzactors.buzz.lookups import Lookups
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import keys_in
from buzzactors.buzz.people import People
from buzzactors.buzz.relay import Relay
from buzzactors.buzz.subscriptions import Subscriptions
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.store import chats, inbox
from buzzactors.store.actor import Store

log = logging.getLogger(__name__)

# An event may be dated 900 s before it arrives, and commit 60 s after that; 60 more for our clock.
BACKDATING = 1020
QUICK_SWEEP_EVERY = 15
QUICK_SWEEP_OVERLAP = 15
DEEP_SWEEP_EVERY = 300
READY_ANYWAY_AFTER = 5
FREE_REFRESHES = 10
MAX_HELD = 5_000
MAX_REPLAY = 900

_MEMBERSHIP = (Kind.MEMBER_ADDED, Kind.MEMBER_REMOVED)
_DESCRIPTIONS = (Kind.CHANNEL, Kind.MEMBERS)
_ANYWHERE = Channel("", "", "")
_IN_SYSTEM_PROMPT = (Kind.CANVAS, Kind.HUDDLE_INSTRUCTIONS)


@attrs.frozen
class Listener:
    options: BuzzOptions
    reply_policy: ReplyPolicy
    relay: Relay
    people: People
    store: Store
    # Hears of what starts no turn but matters elsewhere: controls, memory, canvases.
    overhear: Callable[[Event], None]
    listening: trio.Event = attrs.field(factory=trio.Event)

    def spec(self) -> Spec:
        return Spec("buzz.listener", lambda node: _Actor(self, node).run())


class _Actor:
    def __init__(self, listener: Listener, node: Node) -> None:
        self._listener = listener
        self._node = node
        self._relay, self._store = listener.relay, listener.store
        self._me = listener.relay.keys.public
        self._channels: dict[str, Channel] = {}  # those that we have caught up with
        self._held: list[Event] = []  # live events of other channels, until we have
        self._in_doubt: dict[str, None] = {}  # channels whose membership may have changed
        self._doubted = trio.Event()
        self._groups_work = False

    async def run(self) -> None:
        position = await self._store.read(chats.position, "buzz")
        self._first_start = position.first_start
        if floor := self._listener.options.replay_floor:
            self._first_start = min(max(floor, self._first_start - MAX_REPLAY), self._first_start)
        self._read_until = position.read_until or self._first_start
        listener, lookups = self._listener, Lookups(self._relay, self._listener.people)
        self._gates = Gates(
            listener.options, listener.reply_policy, lookups, self._store, self._first_start
        )
        self._intake = Intake(self._gates, lookups, self._store)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._intake.decide_the_undecided)
            tasks.start_soon(self._be_ready_soon)
            while True:
                connection = await self._relay.connection()
                try:
                    if connection.subscriptions:
                        raise Unavailable("it has the subscriptions of an earlier listener")
                    await self._listen(connection)
                except* (Unavailable, Rejected) as errors:
                    connection.close(describe(errors))

    async def _be_ready_soon(self) -> None:
        await trio.sleep(READY_ANYWAY_AFTER)
        if not self._listener.listening.is_set():
            self._node.ready()
            self._node.state = self._node.trouble = "catching up"

    async def _listen(self, connection: Connection) -> None:
        kinds = sorted({*self._gates.kinds, *_DESCRIPTIONS, *_IN_SYSTEM_PROMPT})
        self._subscriptions = Subscriptions(connection, kinds, groups_work=self._groups_work)
        self._connection, self._listening_since = connection, now()
        self._channels, self._held = {}, []
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._read_live)
            tasks.start_soon(self._subscriptions.add_singles)
            await self._subscriptions.open(self._personal_filters(), "personal")
            self._gates.relay_key = str((await self._relay.info()).get("self") or "")
            await self._keep_up()

    def _personal_filters(self) -> list[Json]:
        """These have no channel, and the relay delivers them only apart from those that have."""
        filters: list[Json] = [{"kinds": list(_MEMBERSHIP), "#p": [self._me]}]
        if self._listener.options.owner:
            filters.append({"kinds": [Kind.ENGRAM], "authors": [self._me]})
            if self._listener.options.relay_observer:
                filters.append({"kinds": [Kind.OBSERVER], "#p": [self._me]})
        return filters

    async def _read_live(self) -> None:
        while True:
            raws = []
            for subscription, raw in await self._connection.live_events():
                if raw is None:
                    self._doubt(self._subscriptions.channels_of.pop(subscription, ()), leave=True)
                    continue
                self._subscriptions.heard_from(subscription)
                self._groups_work = self._subscriptions.groups_work
                raws.append(raw)
            await self._take(raws, late=False)

    async def _take(
        self, raws: Sequence[object], *, late: bool, among: dict[str, Channel] | None = None
    ) -> None:
        for group in in_groups(raws, 200):
            found = self._intake.verify_new(raw for raw in group if not self._is_our_post(raw))
            await self._route(found, late=late, among=among)

    async def _route(
        self, found: list[Event], *, late: bool, among: dict[str, Channel] | None = None
    ) -> None:
        arrivals, kinds = [], self._gates.kinds
        for event in found:
            self._listener.overhear(event)
            if event.kind in _MEMBERSHIP or event.kind in _DESCRIPTIONS:
                self._doubt(
                    [event.value("h") or event.value("d")], leave=event.kind == Kind.MEMBER_REMOVED
                )
                self._intake.remember(event)
                continue
            if event.kind not in kinds:
                continue
            if event.kind in DELETIONS:  # these may name no channel, and need none
                arrivals.append((event, _ANYWHERE))
            elif channel := (among or self._channels).get(event.value("h")):
                arrivals.append((event, channel))
            elif len(self._held) < MAX_HELD:
                self._held.append(event)
            else:
                self._intake.turned_away = True
        await self._intake.take(arrivals, late=late)

    def _is_our_post(self, raw: object) -> bool:
        """Spares the commonest event of all its verification."""
        if dig(raw, "pubkey") != self._me or not isinstance(tags := dig(raw, "tags"), list):
            return False
        return dig(raw, "kind") == Kind.DELETION or any(
            isinstance(tag, list) and tag[:1] == [OUR_TAG] for tag in tags
        )

    def _doubt(self, ids: Sequence[str], *, leave: bool = False) -> None:
        """`leave` when the subscription is dead: being added again would not revive it."""
        for id in ids:
            self._in_doubt[id] = None
            if leave:
                self._channels.pop(id, None)
        self._doubted.set()

    async def _keep_up(self) -> None:
        swept_at = now()
        await self._deep_sweep()
        self._node.ready()
        self._listener.listening.set()
        log.info("listening in %d channels", len(self._channels))
        quick_at = trio.current_time() + QUICK_SWEEP_EVERY
        deep_at = trio.current_time() + DEEP_SWEEP_EVERY
        churn, refreshed_at = 0, float("-inf")
        while True:
            self._node.state = f"{len(self._channels)} channels"
            with trio.move_on_at(quick_at):
                await self._doubted.wait()
            self._doubted = trio.Event()
            if doubted := list(self._in_doubt):
                self._in_doubt.clear()
                await self._refresh(doubted)
                # While changes keep coming, gather more at a time: answers need the quota too.
                churn = churn + 1 if trio.current_time() - refreshed_at < 3 else 0
                refreshed_at = trio.current_time()
                await trio.sleep(min(2, 0.1 * max(0, churn - FREE_REFRESHES)))
            if trio.current_time() < quick_at:
                continue
            began, quick_at = now(), trio.current_time() + QUICK_SWEEP_EVERY
            lost_some = self._connection.dropped_events or self._intake.turned_away
            if lost_some or trio.current_time() >= deep_at:
                await self._deep_sweep()
                deep_at = trio.current_time() + DEEP_SWEEP_EVERY
            else:
                await self._quick_sweep(swept_at - QUICK_SWEEP_OVERLAP)
            swept_at = began

    async def _deep_sweep(self) -> None:
        began = now()
        self._connection.dropped_events = self._intake.turned_away = False
        for group in in_groups(list(self._channels.values())):
            await self._catch_up(group)
        await self._refresh(None)
        if not self._intake.turned_away:
            self._read_until = self._intake.complete_until(began)
            await self._store.write(chats.mark_read, "buzz", self._read_until)

    async def _refresh(self, doubted: list[str] | None) -> None:
        """Let the relay's member lists decide which channels we are in; None asks about all."""
        membership = await channels.discover(self._query, self._me, doubted)
        ours = {
            id: channel for id, channel in membership.channels.items() if self._gates.serves(id)
        }
        for id in list(self._channels) if doubted is None else doubted:
            if id not in membership.channels and id not in membership.undescribed:
                self._channels.pop(id, None)
                await self._store.write(
                    inbox.withdraw, keys_in(id), "we are no longer in its channel"
                )
        self._channels |= {id: channel for id, channel in ours.items() if id in self._channels}
        for group in in_groups(
            [channel for id, channel in ours.items() if id not in self._channels]
        ):
            await self._subscriptions.add([channel.id for channel in group])
            await self._catch_up(group)
            # What came live meanwhile is newer than the backlog, and older than what comes next.
            joined = {channel.id: channel for channel in group}
            while ready := [event for event in self._held if event.value("h") in joined]:
                self._held = [event for event in self._held if event.value("h") not in joined]
                await self._route(ready, late=False, among=joined)
            self._channels |= joined
        self._held = [event for event in self._held if event.value("h") in self._in_doubt]
        self._in_doubt |= dict.fromkeys(sorted(membership.undescribed))

    async def _catch_up(self, group: Sequence[Channel]) -> None:
        among = {channel.id: channel for channel in group}
        since = int(max(self._read_until - BACKDATING, self._first_start - 60))

        async def take(raws: list[Json]) -> None:
            await self._take(raws, late=True, among=among)

        wanted = {"kinds": self._gates.kinds, "#h": list(among), "since": since}
        await history.read_oldest_first(self._query, wanted, take)

    async def _quick_sweep(self, since: float) -> None:
        """One query, whatever the number of channels: a filter without `#h` covers them all."""
        wanted = {"kinds": self._gates.kinds, "since": int(since), "limit": history.PAGE}
        membership = {"kinds": list(_MEMBERSHIP), "#p": [self._me], "since": int(since)}
        raws = await self._query(wanted, membership)
        if self._missed(raws):
            await trio.sleep(1)  # they may be on their way
        if missed := self._missed(raws):
            await self._take(missed[::-1], late=True)
            # Only a valid event from after we subscribed shows that the link failed us.
            taken = [raw for raw in missed if not self._intake.is_new(raw)]
            if self._subscriptions.complete and any(
                raw["created_at"] > self._listening_since for raw in taken
            ):
                raise Unavailable("the link is up but did not deliver everything")

    def _missed(self, raws: list[Any]) -> list[Any]:
        return [
            raw
            for raw in raws
            if self._intake.is_new(raw)
            and not self._is_our_post(raw)
            and (dig(raw, "kind") in _MEMBERSHIP or _channel_named(raw) in self._channels)
        ]

    async def _query(self, *filters: Json) -> list[Any]:
        """Keeps trying, for as long as the link lasts."""
        failures = 0
        while True:
            try:
                found = await self._relay.query_raw(*filters)
            except (Unavailable, Rejected) as error:
                if not failures:
                    log.warning("cannot read history: %s", error)
                failures += 1
                self._node.trouble = f"cannot read history: {error}"
                await trio.sleep(getattr(error, "after", 0) or backoff(failures))
            else:
                if failures:
                    self._node.trouble = ""
                return found


def _channel_named(raw: object) -> str | None:
    for tag in tags if isinstance(tags := dig(raw, "tags"), list) else []:
        match tag:
            case ["h", str(id), *_]:
                return id
    return None
