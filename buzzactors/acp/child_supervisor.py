"""Keeps one child of the pool running: starts it, replaces it, and lets it sleep."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import attrs
import trio

from buzzactors.acp import codex, opencode, quirks
from buzzactors.acp.child import Child, ChildGone
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.messages import Ending, Trace
from buzzactors.acp.options import AgentOptions
from buzzactors.acp.process import Launcher
from buzzactors.actors import Envelope
from buzzactors.base import unix_socket
from buzzactors.base.clock import backoff
from buzzactors.base.errors import Misconfigured

log = logging.getLogger(__name__)

# An unresponsive child is replaced once no other turn runs in it, and after this long anyway.
UNRESPONSIVE_PATIENCE = 30
CHECK_EVERY = 1


class CannotStart(Exception):
    def __init__(self, reason: str, *, missing: bool = False, code: object = None) -> None:
        super().__init__(reason)
        self.code = code  # of the agent's own error
        self.missing = missing


@attrs.frozen
class Demands:
    """What some agents can do only if they are set up for it as they start."""

    folders: Sequence[Path] = ()  # its working directories
    must_ask: bool = False
    has_budget: bool = False


async def start_child(
    tasks: trio.Nursery,
    launcher: Launcher,
    demands: Demands,
    *,
    number: int = 0,
    trace: Callable[[Trace], None] | None = None,
) -> Child:
    start = partial(_start, tasks, launcher, number=number, trace=trace)
    is_named = partial(quirks.is_named_in, launcher.argv)
    # These read their configuration as they start, so their greeting would tell us too late.
    try:
        if is_named("opencode") and (demands.must_ask or demands.has_budget):
            env = await opencode.environment(launcher, demands.folders, must_ask=demands.must_ask)
            return await start(env=env)
        if is_named("codex") and demands.must_ask:
            return await _start_with_hook(start, tasks, launcher)
    except (CannotStart, quirks.CannotConfigure) as error:
        if demands.has_budget and isinstance(error, opencode.KeepsPluginsOut):
            raise Misconfigured(f"--daily-budget cannot stop a turn, since {error}") from None
        log.warning("starting the agent without our additions for guests and budgets: %s", error)
    return await start(env={})


async def _start_with_hook(
    start: Callable[..., Awaitable[Child]], tasks: trio.Nursery, launcher: Launcher
) -> Child:
    with ExitStack() as opened:
        listener, address = opened.enter_context(unix_socket.listening_privately())
        child = await start(env=codex.environment(launcher.env, address))
        kept_open = opened.pop_all()

    async def answer_hooks() -> None:
        with kept_open:
            await codex.answer_hooks(listener, child)

    tasks.start_soon(answer_hooks)
    return child


async def _start(
    tasks: trio.Nursery,
    launcher: Launcher,
    *,
    number: int,
    trace: Callable[[Trace], None] | None,
    env: Mapping[str, str],
) -> Child:
    try:
        child = Child(await launcher.launch(number, env), number, trace)
    except OSError as error:
        raise CannotStart(error.strerror or str(error), missing=True) from None
    tasks.start_soon(child.run)
    try:
        await child.initialize()
    except (RpcError, ChildGone) as error:
        child.kill("it did not start")
        await child.wait_until_ended()
        code = error.code if isinstance(error, RpcError) else None
        raise CannotStart(" | ".join([str(error), *child.last_words]), code=code) from None
    return child


class ChildSupervisor:
    def __init__(
        self,
        number: int,
        options: AgentOptions,
        start: Callable[[], Awaitable[Child]],
        trace: Callable[[Trace], None] | None,
    ) -> None:
        self.child: Child | None = None
        self.state = "asleep"
        self.restarts = 0
        self._number = number
        self._options = options
        self._start = start
        self._trace = trace
        self._always_on = number == 0 and not options.lazy_pool
        self._waiters: list[Envelope] = []
        self._wanted = trio.Event()
        self._failures = 0
        self._turns = 0
        self._last_used = 0.0

    async def running_child(self) -> Child:
        self._last_used = trio.current_time()
        if self.child and not self.child.gone:
            return self.child
        self._waiters.append(waiter := Envelope(None))
        self._wanted.set()
        child: Child = await waiter.wait()
        return child

    def turn_began(self) -> None:
        self._turns += 1

    def turn_ended(self, ending: Ending) -> None:
        self._turns -= 1
        self._last_used = trio.current_time()
        if ending is Ending.FINISHED:
            self._failures = 0

    async def run(self, on_change: Callable[[Child | None], None]) -> None:
        """Calls `on_change` at each change of state, with the child if one has just ended.

        Raises CannotStart for the child that should always be on: that spends restart budget.
        """
        self._enter("asleep", "listening")
        while True:
            if not self._always_on:
                await self._wanted.wait()
            self._enter("starting", "waking")
            on_change(None)
            try:
                self.child = child = await self._start()
            except CannotStart as error:
                self._enter(f"cannot start: {error}", "failed", error=str(error))
                self._answer_waiters(error)
                if self._always_on:
                    raise
                log.error("child %d %s", self._number, self.state)
                on_change(None)
            else:
                log.info("child %d is running %s", self._number, child.name)
                child.trace("agent_initialized", None, {"initializeResult": child.greeting})
                self._enter("running", "ready")
                self._answer_waiters(child)
                on_change(None)
                slept = await self._watch(child)
                self.child = None
                self._enter("asleep" if slept or not self._always_on else "restarting", "listening")
                on_change(child)
                if slept:
                    continue
                log.warning("child %d is gone: %s", self._number, child.gone)
                self.restarts += 1
            self._failures += 1
            await trio.sleep(backoff(self._failures, first=0.05, longest=5))

    async def _watch(self, child: Child) -> bool:
        """Returns when the child has ended: True if that was because nobody needed it."""
        sleep_after = self._options.idle_pool_sleep if self._options.lazy_pool else 0
        while True:
            if not sleep_after and not child.unresponsive_since and not child.gone:
                child.troubled = trio.Event()
                await child.troubled.wait()
            with trio.move_on_after(CHECK_EVERY):
                await child.wait_until_ended()
                return False
            now = trio.current_time()
            if child.unresponsive_since:
                overdue = now - min(child.unresponsive_since.values()) > UNRESPONSIVE_PATIENCE
                if overdue or not self._turns:
                    log.warning("child %d does not respond; replacing it", self._number)
                    await child.stop(within=1)
            elif sleep_after and not child.is_busy and now - self._last_used >= sleep_after:
                await child.stop(within=4)
                return True

    def _answer_waiters(self, answer: Child | CannotStart) -> None:
        waiters, self._waiters, self._wanted = self._waiters, [], trio.Event()
        self._last_used = trio.current_time()
        for waiter in waiters:
            if isinstance(answer, Child):
                waiter.reply(answer)
            else:
                waiter.fail(CannotStart(str(answer)))

    def _enter(self, state: str, lifecycle: str, **more: str) -> None:
        self.state = state
        if self._trace and self._options.lazy_pool and self._number == 0:
            self._trace(Trace("pool", None, {"lifecycle": lifecycle, **more}))
