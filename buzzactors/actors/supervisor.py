"""The one crash boundary: run an actor, restart it with back-off, stop it by a deadline."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar

import attrs
import trio

from buzzactors.actors.mailbox import Mailbox
from buzzactors.base.clock import backoff
from buzzactors.base.errors import Fatal, describe, first_cause

log = logging.getLogger(__name__)
current_actor: ContextVar[str] = ContextVar("current_actor", default="service")

# An actor that lasted this long has its earlier crashes forgiven.
STABLE_AFTER = 60


class OverBudget(Fatal):
    pass


class ExternalFailure(Exception):
    """Ends an actor for a cause outside it. It spends budget, but it is not a bug."""


@attrs.frozen
class Stop:
    """Asks an actor to finish up and return before `deadline`, when it will be killed."""

    deadline: float


@attrs.frozen
class Spec:
    name: str
    # Builds the actor's state anew on every call: recovery is the ordinary start.
    run: Callable[["Node"], Awaitable[None]]
    mailbox: Mailbox | None = None
    grace: float = 0  # seconds between Stop and the kill
    budget: int = 10  # restarts in a row


class Node:
    """One place in the supervision tree. It stays while the actor in it comes and goes."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.children: dict[str, Node] = {}
        self.restarts = 0
        self.state = "starting"  # the actor may say more, for `status`
        self.trouble = "starting"  # why it cannot do its job; empty when it can
        self.warning = ""  # what it has to leave undone, although it serves
        self.figures: dict[str, float] = {}  # the actor's own counts, for metrics
        self.has_served = False
        self._crashes_in_a_row = 0
        self._life = trio.CancelScope()
        self._supervision = trio.CancelScope()
        self._stopping = False
        self._ended = trio.Event()
        self._starter: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED

    def ready(self) -> None:
        """Called by the actor once it serves. The first call lets the next actor start."""
        self.state, self.trouble = "running", ""
        if not self.has_served:
            self.has_served = True
            self._starter.started()

    def made_progress(self) -> None:
        self._crashes_in_a_row = 0

    def kill(self) -> None:
        """End the actor at its next checkpoint, as a crash would."""
        self._life.cancel()

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in list(self.children.values()):
            yield from child.walk()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Keep the actor alive until it returns, is stopped, or is over budget."""
        current_actor.set(self.spec.name)
        self._starter = task_status
        try:
            with self._supervision:
                while (cause := await self._live_once()) and not self._stopping:
                    self.state, self.trouble = "restarting", cause
                    self._crashes_in_a_row += 1
                    if self._crashes_in_a_row > self.spec.budget:
                        raise OverBudget(f"{self.spec.name} keeps failing: {cause}")
                    self.restarts += 1
                    await trio.sleep(backoff(self._crashes_in_a_row, first=0.1, longest=10))
        finally:
            self.state = "stopped"
            self._ended.set()

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._supervision.deadline = deadline = trio.current_time() + grace
        if self.spec.mailbox is not None:
            self.spec.mailbox.notify(Stop(deadline))
        await self._ended.wait()

    async def _live_once(self) -> str | None:
        """Returns the cause of death, or None if the actor ended of its own accord."""
        born = trio.current_time()
        cause: str | None = "killed"
        try:
            with trio.CancelScope() as self._life:
                await self.spec.run(self)
                cause = None
        except* Fatal as fatal:
            raise first_cause(fatal) from None
        except* ExternalFailure as failure:
            cause = describe(failure)
            log.warning("%s", cause)
        except* Exception as crash:
            cause = describe(crash)
            log.error("crashed: %s", cause, exc_info=first_cause(crash))
        finally:
            if self.spec.mailbox is not None:
                self.spec.mailbox.abandon()
        if trio.current_time() - born > STABLE_AFTER:
            self.made_progress()
        return cause


async def supervise(
    parent: Node, specs: Sequence[Spec], stop: trio.Event, *, stop_within: float
) -> None:
    """Start the actors in order; once `stop` is set, stop them in reverse.

    If their graces add up to more than `stop_within`, all shrink alike. Cancelling this
    function instead is a power cut: no actor gets to finish anything.
    """
    share = min(1, stop_within / (sum(spec.grace for spec in specs) or 1))

    async def start_all() -> None:
        for spec in specs:
            parent.children[spec.name] = node = Node(spec)
            await actors.start(node.run)
        parent.ready()

    async with trio.open_nursery() as actors:
        async with trio.open_nursery() as starting:
            starting.start_soon(start_all)
            await stop.wait()
            starting.cancel_scope.cancel()
        parent.state = parent.trouble = "stopping"
        for node in reversed(parent.children.values()):
            if node.has_served:
                await node.stop(node.spec.grace * share)
