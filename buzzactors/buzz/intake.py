"""From raw events to the inbox: each verified and judged once, and none kept waiting by another."""

import logging
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

import trio

from buzzactors.base.clock import backoff
from buzzactors.base.text import dig
from buzzactors.buzz import events
from buzzactors.buzz.channels import Channel
from buzzactors.buzz.events import Event
from buzzactors.buzz.gates import Gates
from buzzactors.buzz.lookups import Lookups, NeedsLookup
from buzzactors.chat.intake import ROWS_AT_A_TIME, admit
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.store.actor import Store
from buzzactors.store.records import Arrival

log = logging.getLogger(__name__)

REMEMBERED_IDS = 10_000  # only saves work; the inbox is what knows a repeat
MAX_UNDECIDED = 5_000


class Intake:
    def __init__(self, gates: Gates, lookups: Lookups, store: Store) -> None:
        self._gates = gates
        self._lookups = lookups
        self._store = store
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._undecided: dict[str, tuple[Event, Channel, NeedsLookup]] = {}
        self._wanted = trio.Event()
        self.turned_away = False  # some are neither on disk nor here, and must be read again

    def is_new(self, raw: object) -> bool:
        id = dig(raw, "id")
        return not isinstance(id, str) or (hash(id) not in self._seen and id not in self._undecided)

    def verify_new(self, raws: Iterable[object]) -> list[Event]:
        return [event for raw in raws if self.is_new(raw) and (event := events.parse(raw))]

    def remember(self, event: Event) -> None:
        self._seen[hash(event.id)] = None
        if len(self._seen) > REMEMBERED_IDS:
            self._seen.popitem(last=False)

    def complete_until(self, moment: float) -> float:
        """Everything handed over that is dated before the result is on disk."""
        return min([moment, *(event.created_at for event, _, _ in self._undecided.values())])

    async def take(self, arrivals: list[tuple[Event, Channel]], *, late: bool) -> None:
        """A live event that needs a lookup steps aside. A backlog waits, to keep its order."""
        for start in range(0, len(arrivals), ROWS_AT_A_TIME):
            batch = arrivals[start : start + ROWS_AT_A_TIME]
            decisions = await self._judge(batch)
            if late and (needs := [v for v in decisions if isinstance(v, NeedsLookup)]):
                with trio.move_on_after(2), suppress(Unavailable, Rejected):
                    await self._lookups.satisfy(needs)
                decisions = await self._judge(batch)
            decided = [
                one for decision in decisions if isinstance(decision, list) for one in decision
            ]
            await admit(self._store, decided, late=late)
            for (event, channel), decision in zip(batch, decisions, strict=True):
                if not isinstance(decision, NeedsLookup):
                    self._undecided.pop(event.id, None)
                    self.remember(event)
                elif len(self._undecided) < MAX_UNDECIDED or event.id in self._undecided:
                    self._undecided[event.id] = (event, channel, decision)
                    self._wanted.set()
                else:
                    self.turned_away = True

    async def decide_the_undecided(self) -> None:
        failures = 0
        while True:
            await self._wanted.wait()
            self._wanted = trio.Event()
            try:
                await self._lookups.satisfy([needs for _, _, needs in self._undecided.values()])
                failures = 0
            except (Unavailable, Rejected) as error:
                failures += 1
                log.warning("cannot look up who is speaking, so their messages wait: %s", error)
                await trio.sleep(backoff(failures))
            await self.take(
                [(e, channel) for e, channel, _ in self._undecided.values()], late=False
            )

    async def _judge(self, batch: list[tuple[Event, Channel]]) -> list[list[Arrival] | NeedsLookup]:
        decisions: list[list[Arrival] | NeedsLookup] = []
        for event, channel in batch:
            try:
                decisions.append(await self._gates.judge(event, channel))
            except NeedsLookup as needs:
                decisions.append(needs)
        return decisions
