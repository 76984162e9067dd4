"""Stores what a session spends as it is reported, so that no crash or failed turn hides any."""

import secrets

import trio

from buzzactors.acp.messages import Usage, UsageEstimated, UsageReported
from buzzactors.acp.meter import Meter
from buzzactors.actors import Mailbox
from buzzactors.base.text import Json
from buzzactors.store import spending
from buzzactors.store.actor import Store


class Charges:
    def __init__(
        self, meter: Meter, *, key: str, session_id: str, caller: Mailbox, store: Store
    ) -> None:
        self.meter = meter
        self._key = key
        self._session_id = session_id
        self._caller = caller
        self._store = store
        self._writing = trio.Lock()  # Totals must be stored in the order of their reports.
        self._write_is_due = False

    def on_update(self, update: Json, tasks: trio.Nursery) -> None:
        self.meter.on_update(update)
        if not self._write_is_due:
            self._write_is_due = True
            tasks.start_soon(self._write_and_tell)

    def on_tool_update(self, update: Json) -> None:
        if update["sessionUpdate"] == "tool_call":
            self.meter.on_tool_start()
        if update.get("status") in ("completed", "failed"):
            self.meter.on_tool_end()
            # Stopped now, while it waits for its model, Hermes still reports the turn's tokens.
            if tokens := self.meter.unreported_tokens:
                self._caller.notify(UsageEstimated(tokens))

    async def end_turn(self, reported: object) -> Usage | None:
        usage = self.meter.end_turn(reported)
        if usage or self._writing.locked():
            await self._write(lazily=True)  # The commit of the turn's outcome comes next.
        return usage

    async def _write_and_tell(self) -> None:
        await self._write(lazily=False)
        self._caller.notify(UsageReported())

    async def _write(self, *, lazily: bool) -> None:
        async with self._writing:
            self._write_is_due = False
            if taken := self.meter.take():
                spent, reading = taken
                charge = spending.Charge(
                    id=secrets.token_hex(4),
                    key=self._key,
                    session_id=self._session_id,
                    reading=reading,
                    input_tokens=int(spent.get("input_tokens", 0)),
                    output_tokens=int(spent.get("output_tokens", 0)),
                    cost=spent.get("cost", 0),
                )
                write = self._store.write_lazily if lazily else self._store.write
                await write(spending.add, charge)
