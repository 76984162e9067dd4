"""Status reactions, and the draft that streams a turn."""

import re
from collections import deque
from contextlib import suppress

import attrs
import trio

from buzzactors.base.cache import Cache
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.chat.signals import Activity, Signals
from buzzactors.discord import rendering
from buzzactors.discord.drafts import Drafts
from buzzactors.discord.model import Origin
from buzzactors.discord.options import Reactions
from buzzactors.discord.writer import Writer
from buzzactors.store import chats
from buzzactors.store.actor import Store

CHEERFUL = ("😊", "😎", "🫡", "🤓", "💪", "✌️")
MAX_ONE_OFFS = 200  # the oldest give way
_TOPIC = "discord.reactions"  # "<channel> <message> <emoji>" of each one that we must remove
_WEB = re.compile(r"web[_-](search|fetch)|browser", re.IGNORECASE)
_CODING = re.compile(r"exec|process|read|write|edit|bash|shell", re.IGNORECASE)


@attrs.frozen
class PendingReactions:
    """What the other actors know and this one should show. Losing any of it does no harm."""

    reactions: Reactions
    one_offs: deque[tuple[str, float | None]] = attrs.field(
        factory=lambda: deque(maxlen=MAX_ONE_OFFS)
    )
    more: trio.lowlevel.ParkingLot = attrs.field(factory=trio.lowlevel.ParkingLot)
    crowded: Cache[str, bool] = attrs.field(
        factory=lambda: Cache(10_000)
    )  # threads with other bots

    def react(self, channel: str, message: str, emoji: str, hold: float | None = None) -> None:
        if self.reactions.enabled or emoji == "🚫":
            self.one_offs.append((f"{channel} {message} {emoji}", hold))
            self.more.unpark()

    def finished(self, origin: Origin, mood: str) -> None:
        emojis, timing = self.reactions.emojis, self.reactions.timing
        emoji, hold = (
            (emojis.done, timing.done_hold_ms)
            if mood == "done"
            else (emojis.error, timing.error_hold_ms)
        )
        if self.reactions.remove_after_reply:
            return self.react(origin.channel, origin.message, emoji, hold / 1000)
        self.react(origin.channel, origin.message, emoji)
        if mood == "done":
            cheer = CHEERFUL[int(origin.message) % len(CHEERFUL)]
            self.react(origin.channel, origin.message, cheer)

    def saw_bot_in(self, thread: str) -> None:
        self.crowded.put(thread, True, 30 * 86400)


class DiscordSignals(Signals):
    def __init__(
        self, writer: Writer, drafts: Drafts, store: Store, pending_reactions: PendingReactions
    ) -> None:
        self._writer = writer
        self._drafts = drafts
        self._store = store
        self._pending_reactions = pending_reactions
        self._options = pending_reactions.reactions
        self._moods: dict[str, tuple[str, float]] = {}  # by key: the status emoji, and since when
        self._held: set[str] = set()

    async def start(self, tasks: trio.Nursery) -> None:
        # All that may be showing, and whether each surely is.
        self._shown = dict.fromkeys(await self._store.read(chats.notes, _TOPIC), False)
        tasks.start_soon(self._send_one_offs, tasks)

    async def step(self, activities: list[Activity]) -> bool:
        self._moods = {a.progress.key: self._mood(a) for a in activities if a.running}
        wanted = (
            [name for a in activities for name in self._reactions(a)]
            if self._options.enabled
            else []
        )
        async with trio.open_nursery() as writing:
            for activity in activities:
                writing.start_soon(self._stream, activity)
            for name in wanted:
                if not self._shown.get(name):
                    await self._add(name)
            for name in [
                name for name in self._shown if name not in wanted and name not in self._held
            ]:
                await self._remove(name)
        try:
            await self._drafts.remove_orphans()
        except Unavailable:
            return True
        return bool(self._shown)

    async def goodbye(self) -> None:
        for name in list(self._shown):
            await self._remove(name)

    def _reactions(self, activity: Activity) -> list[str]:
        marks = [(entry, self._options.emojis.queued) for entry in activity.entries]
        if activity.running:
            marks = [mark for mark in marks if mark[0] is not activity.running[-1]]
            marks.append((activity.running[-1], self._moods[activity.progress.key][0]))
        origins = [(Origin.of(entry.message), emoji) for entry, emoji in marks]
        return [f"{origin.channel} {origin.message} {emoji}" for origin, emoji in origins]

    def _mood(self, activity: Activity) -> tuple[str, float]:
        emojis, timing, progress = self._options.emojis, self._options.timing, activity.progress
        title = next((tool.title for tool in reversed(progress.tools) if tool.running), None)
        if 1000 * progress.quiet_for >= timing.stall_soft_ms:
            emoji = "😨" if 1000 * progress.quiet_for >= timing.stall_hard_ms else "🥱"
        elif title is None:
            emoji = emojis.thinking
        else:
            emoji = (
                emojis.web
                if _WEB.search(title)
                else emojis.coding
                if _CODING.search(title)
                else emojis.tool
            )
        before, since = self._moods.get(progress.key, (emoji, trio.current_time()))
        settled = 1000 * (trio.current_time() - since) >= timing.debounce_ms
        return (emoji, trio.current_time()) if settled and emoji != before else (before, since)

    async def _stream(self, activity: Activity) -> None:
        message = activity.entries[0].message
        # Another bot would read each draft as a message.
        if (activity.running or activity.outline) and not self._pending_reactions.crowded.get(
            message.place
        ):
            with suppress(Unavailable):
                await self._drafts.show(
                    message, rendering.draft(activity, self._options.tool_display)
                )

    async def _add(self, name: str) -> None:
        if name not in self._shown:
            await self._store.write(chats.set_note, _TOPIC, name, "")
        self._shown[name] = await self._react("PUT", name)

    async def _remove(self, name: str) -> None:
        if await self._react("DELETE", name):
            self._shown.pop(name, None)
            await self._store.write_lazily(chats.set_note, _TOPIC, name, None)

    async def _react(self, method: str, name: str) -> bool:
        """Returns False if it is worth another try."""
        channel, message, emoji = name.split(" ", 2)
        try:
            with suppress(Rejected):
                await self._writer.react(method, channel, message, emoji, cosmetic=True)
        except Unavailable:
            return False
        return True

    async def _send_one_offs(self, tasks: trio.Nursery) -> None:
        one_offs = self._pending_reactions.one_offs
        while True:
            if not one_offs:
                await self._pending_reactions.more.park()
            for _ in range(len(one_offs)):
                name, hold = one_offs.popleft()
                if hold is not None:
                    tasks.start_soon(self._flash, name, hold)
                elif not await self._react("PUT", name):
                    one_offs.append((name, hold))
            await trio.sleep(0.25)

    async def _flash(self, name: str, hold: float) -> None:
        self._held.add(name)
        await self._add(name)
        await trio.sleep(hold)
        while name in self._shown:
            await self._remove(name)
            await trio.sleep(0.5)
        self._held.discard(name)
