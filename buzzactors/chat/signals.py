"""The signals actor: shows, on any chat, what is waiting and what is running.

It is told nothing about turns. It reads the inbox and lets the chat mend the difference from
what it has shown, so a crash leaves nothing behind.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import attrs
import trio

from buzzactors.acp.messages import Progress, Tool
from buzzactors.actors import Mailbox, Node, Spec, Stop
from buzzactors.base.clock import now
from buzzactors.base.secrets import redact
from buzzactors.base.text import one_line
from buzzactors.chat.interface import Chat
from buzzactors.store import inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Entry, InboxChanged

SHOW_AFTER = 0.5  # a quicker turn spends no quota on signals
STATUS_AFTER = 3
MAX_SHOWN = 32
MAX_PLAN_LINES = 12


@attrs.frozen
class Activity:
    """One conversation's messages that have waited long enough to show."""

    entries: list[Entry]
    progress: Progress

    @property
    def running(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.attempts]

    @property
    def outline(self) -> list[str]:
        """That it waits for a slot, or the agent's plan; nothing until it has taken a while."""
        if now() - self.entries[0].received_at < STATUS_AFTER:
            return []
        if self.progress.waiting_for_slot:
            return ["⏳ Waiting for a free slot."]
        marks = {"completed": "✅", "in_progress": "▶️"}
        return [
            f"{marks.get(s.status, '▫️')} {redact(s.title)}"
            for s in self.progress.plan[:MAX_PLAN_LINES]
        ]

    @property
    def status(self) -> str:
        """The outline and the current tool; empty while there is nothing to tell."""
        if now() - self.entries[0].received_at < STATUS_AFTER:
            return ""
        tools = [tool for tool in self.progress.tools if tool.running] or self.progress.tools
        return "\n".join([*self.outline, *map(tool_line, tools[-1:])])


def tool_line(tool: Tool) -> str:
    title = one_line(redact(tool.title).strip().replace("\n", " ; ").replace("`", "'"), 200)
    if tool.running:
        return f"🔧 `{title}`..."
    return f"{'✅' if tool.status == 'completed' else '❌'} `{title}`"


class Signals(ABC):
    """One chat's way of showing it. A new one is made at each start of the actor."""

    @abstractmethod
    async def start(self, tasks: trio.Nursery) -> None: ...

    @abstractmethod
    async def step(self, activities: list[Activity]) -> bool:
        """Returns whether anything is still shown that will have to be removed."""

    @abstractmethod
    async def goodbye(self) -> None: ...


def signals_actor(chat: Chat, store: Store, make: Callable[[], Signals]) -> Spec:
    mailbox = Mailbox()
    store.subscribe(InboxChanged, mailbox)

    async def run(node: Node) -> None:
        signals = make()
        async with trio.open_nursery() as tasks:
            await signals.start(tasks)
            node.ready()
            await _keep_in_step(chat, store, signals, mailbox)
            tasks.cancel_scope.cancel()
        await signals.goodbye()

    return Spec(f"{chat.name}.signals", run, mailbox, grace=0.5)


async def _keep_in_step(chat: Chat, store: Store, signals: Signals, mailbox: Mailbox) -> None:
    while True:
        entries = await store.read(inbox.in_view, chat.name, MAX_SHOWN)
        due: dict[str, list[Entry]] = {}
        pause = SHOW_AFTER
        for entry in entries:
            if (early := SHOW_AFTER - (now() - entry.received_at)) > 0:
                pause = min(pause, max(early, SHOW_AFTER / 4))
            else:
                due.setdefault(entry.message.key, []).append(entry)
        activities = [
            Activity(shown, chat.progress.get(key) or Progress(key)) for key, shown in due.items()
        ]
        idle = not await signals.step(activities) and not entries
        if idle and isinstance((await mailbox.receive()).message, Stop):
            return
        # News matters only to end the wait above; a look that finds work comes back by itself.
        deadline = trio.current_time() + pause
        while envelope := await mailbox.receive_by(deadline):
            if isinstance(envelope.message, Stop):
                return
