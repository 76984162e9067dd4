"""A snapshot of the running tree, and whether it is alive and ready."""

from contextlib import suppress

import attrs
import trio

from buzzactors.actors import ActorDied, Node, Request
from buzzactors.base.text import Json
from buzzactors.store import reports
from buzzactors.store.actor import Store

ANSWER_WITHIN = 2


@attrs.frozen
class Ping(Request[None]):
    pass


@attrs.frozen
class Health:
    root: Node
    store: Store

    async def backlog(self) -> Json | None:
        """None if the store does not answer."""
        with trio.move_on_after(ANSWER_WITHIN):
            return await self.store.read(reports.backlog)
        return None

    async def why_not_alive(self) -> dict[str, str]:
        """What only a restart can mend. A relay that is away, or a full disk, is not among it."""
        if await self.backlog() is None:
            return {"store": "it does not answer"}
        mailbox = self.root.children["conversations"].spec.mailbox
        assert mailbox is not None
        with trio.move_on_after(ANSWER_WITHIN), suppress(ActorDied):
            await mailbox.ask(Ping())
            return {}
        return {"conversations": "it does not answer"}

    async def why_not_ready(self) -> dict[str, str]:
        return self.troubles() | await self.why_not_alive()

    def troubles(self) -> dict[str, str]:
        return {name: node.trouble for name, node in self.root.children.items() if node.trouble}

    async def status(self) -> Json:
        backlog = await self.backlog()
        troubles = self.troubles() | ({} if backlog else {"store": "it does not answer"})
        return {
            "running": True,
            "troubles": troubles,
            "warnings": [node.warning for node in self.root.children.values() if node.warning],
            "tree": _describe(self.root),
            **(backlog or {}),
        }


def _describe(node: Node) -> Json:
    began = node.figures.get("turn_began") if node.state == "busy" else None
    return {
        "name": node.spec.name,
        "state": node.state,
        "trouble": node.trouble,
        "restarts": node.restarts,
        "child_restarts": int(node.figures.get("child_restarts", 0)),
        "mailbox": None if node.spec.mailbox is None else len(node.spec.mailbox),
        "turn_seconds": None if began is None else round(trio.current_time() - began, 1),
        "children": [_describe(child) for child in node.children.values()],
    }
