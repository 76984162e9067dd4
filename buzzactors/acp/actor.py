"""The ACP-child actor: hosts every conversation's session in a small pool of children."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import trio

from buzzactors.acp import messages as m
from buzzactors.acp import quirks
from buzzactors.acp.child import Child, ChildGone
from buzzactors.acp.child_supervisor import CannotStart, ChildSupervisor, Demands, start_child
from buzzactors.acp.guests import Guests
from buzzactors.acp.hiding import Hiding
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.messages import Ended, Ending
from buzzactors.acp.opening import Opening, RestoreFailed
from buzzactors.acp.options import AgentOptions
from buzzactors.acp.process import Launcher
from buzzactors.acp.session import OpenSession, SessionDependencies
from buzzactors.actors import Envelope, ExternalFailure, Mailbox, Node, Spec, Stop
from buzzactors.base.errors import Fatal, Misconfigured, first_cause
from buzzactors.store.actor import Store

log = logging.getLogger(__name__)

# So many closed sessions are still listened to, in case they have something to add.
CLOSED_BUT_HEARD = 256


@attrs.frozen
class Agent:
    """The actor's address, and what it needs to start."""

    options: AgentOptions
    store: Store
    launcher: Launcher
    cwd: Path
    late_text: Mailbox
    show: Callable[[m.Progress], None]
    trace: Callable[[m.Trace], None] | None
    check: Callable[[Child], None]  # raises Misconfigured for an agent that the settings rule out
    folders: Sequence[Path]  # all of its working directories
    admits_guests: bool
    has_budget: bool
    mailbox: Mailbox = attrs.field(factory=Mailbox)

    @property
    def hiding(self) -> Hiding:
        return self.launcher.hiding

    def spec(self) -> Spec:
        return Spec("agent", lambda node: _Actor(self, node).run(), self.mailbox, grace=1)


def start_failure(command: str, error: CannotStart) -> Fatal:
    if error.missing:
        cure = "name an installed ACP agent, with its arguments in --agent-args"
        return Misconfigured(f"--agent-command {command}: {error}; {cure}")
    if error.code is not None:  # Buzz Desktop looks for these words
        return Fatal(
            f"Agent reported error (code {error.code}): {error} (--agent-command {command})"
        )
    cure = "check --agent-args, and that the agent speaks ACP when you run it by hand"
    return Fatal(f"--agent-command {command} did not start ({error}); {cure}")


class _Actor:
    def __init__(self, agent: Agent, node: Node) -> None:
        self._agent = agent
        self._node = node
        self._supervisors = [
            ChildSupervisor(number, agent.options, partial(self._start_child, number), agent.trace)
            for number in range(agent.options.agents)
        ]
        self._guests = Guests(agent.options, agent.launcher, cwd=agent.cwd, tell=self._warn_of)
        self._sessions: dict[str, OpenSession] = {}
        self._closed: deque[OpenSession] = deque()
        self._last_in_line: dict[str, trio.Event] = {}

    async def run(self) -> None:
        agent = self._agent
        agent.launcher.kill_leftovers()
        try:
            async with trio.open_nursery() as self._tasks:
                self._deps = SessionDependencies(
                    agent.options,
                    agent.store,
                    agent.late_text,
                    agent.show,
                    self._tasks,
                    launcher=agent.launcher,
                    guests=self._guests,
                    admits_guests=agent.admits_guests,
                )
                self._report(None)
                async with trio.open_nursery() as supervising:
                    for supervisor in self._supervisors:
                        supervising.start_soon(supervisor.run, self._report)
                    while not isinstance((envelope := await agent.mailbox.receive()).message, Stop):
                        self._dispatch(envelope)
                    supervising.cancel_scope.cancel()
                await self._stop_children(envelope.message.deadline)
                self._tasks.cancel_scope.cancel()
        except* CannotStart as errors:
            error = first_cause(errors)
            assert isinstance(error, CannotStart)
            if not self._node.has_served:
                raise start_failure(agent.options.agent_command, error) from None
            raise ExternalFailure(f"the child cannot start: {error}") from None
        finally:
            for session in self._sessions.values():
                session.caller.notify(m.SessionLost())
            agent.launcher.kill_leftovers()

    async def _start_child(self, number: int) -> Child:
        agent = self._agent
        must_ask = self._deps.asks_about_all(for_guest=True)
        child = await start_child(
            self._tasks,
            agent.launcher,
            Demands(agent.folders, must_ask=must_ask, has_budget=agent.has_budget),
            number=number,
            trace=agent.trace,
        )
        agent.check(child)
        if number == 0:
            self._tasks.start_soon(self._look_over, child)
        return child

    async def _look_over(self, child: Child) -> None:
        """The operator hears of these at the start, and not from the first guest."""
        if child.quirks.has_gateway:
            finding = await self._guests.secrets(child)
            level = logging.WARNING if finding.cure else logging.INFO
            log.log(level, "secrets: %s", finding.text)
        if self._agent.admits_guests and not self._node.warning:
            with suppress(ChildGone):
                await self._guests.clearance(child, None)

    def _warn_of(self, obstacle: str) -> None:
        warning = obstacle and f"Guests are not served: {obstacle}"
        if warning and warning != self._node.warning:
            log.warning("%s", warning)
        self._node.warning = warning

    def _dispatch(self, envelope: Envelope) -> None:
        message = envelope.message
        session = self._sessions.get(message.key)
        match message:
            case m.Open():
                self._in_line(message.key, envelope, lambda: self._open(message))
            case m.Close():
                self._in_line(message.key, envelope, lambda: self._close(message))
            case m.Prompt() if session and not session.turn:
                self._prompt(envelope, session)
            case m.Prompt():
                envelope.reply(Ended(Ending.INTERRUPTED, "its child is gone"))
            case m.CancelTurn() if session and session.turn:
                session.turn.stop(message.ending, message.detail)
            case m.Decide() if session:
                session.decide(message.request, message.allow)
            case m.CheckGuests() if session:
                self._answer(envelope, session.guard.check_guests)
            case m.Steer() if session:
                self._answer(envelope, lambda: session.steer(message.blocks))
            case m.Choose() if session:
                self._answer(
                    envelope, lambda: session.config.choose(message.category, message.value)
                )
            case _:
                envelope.reply(None)

    def _answer(self, envelope: Envelope, work: Callable[[], Awaitable[object]]) -> None:
        async def answer() -> None:
            try:
                envelope.reply(await work())
            except ChildGone:
                envelope.reply(None)

        self._tasks.start_soon(answer)

    def _in_line(self, key: str, envelope: Envelope, work: Callable[[], Awaitable[object]]) -> None:
        """One key's opens and closes happen in the order asked, even if the asker has died."""
        earlier = self._last_in_line.get(key)
        self._last_in_line[key] = done = trio.Event()

        async def in_turn() -> object:
            if earlier is not None:
                await earlier.wait()
            result = await work()
            done.set()
            if self._last_in_line[key] is done:
                del self._last_in_line[key]
            return result

        self._answer(envelope, in_turn)

    def _prompt(self, envelope: Envelope, session: OpenSession) -> None:
        supervisor, turn = (
            self._supervisors[session.child.number],
            session.begin_turn(envelope.message),
        )
        supervisor.turn_began()

        async def run_turn() -> Ended:
            ended = await session.run_turn(turn, envelope.message)
            supervisor.turn_ended(ended.ending)
            if ended.ending is Ending.FINISHED:
                self._node.made_progress()
            return ended

        self._answer(envelope, run_turn)

    async def _open(self, request: m.Open) -> m.Opened | Ended:
        await self._close(m.Close(request.key))
        try:
            child = await self._supervisors[request.child].running_child()
            session, opened = await Opening(child, request, self._deps, self._agent.cwd).run()
        except CannotStart as error:
            return Ended(Ending.UNAVAILABLE, f"it cannot start: {error}")
        except ChildGone as gone:
            return Ended(gone.ending, str(gone))
        except RestoreFailed as error:
            return Ended(Ending.UNAVAILABLE, str(error))
        except RpcError as error:
            passing = error.timed_out or quirks.will_pass(error)
            return Ended(Ending.UNAVAILABLE if passing else Ending.FAILED, str(error))
        self._sessions[request.key] = session
        if self._agent.admits_guests and not child.quirks.has_gateway:
            await session.guard.check_guests()  # Only a session shows the agent's modes.
        return opened

    async def _close(self, request: m.Close) -> None:
        if session := self._sessions.pop(request.key, None):
            await session.close(for_good=request.for_good)
            self._closed.append(session)
        if request.for_good:
            for earlier in self._closed:
                if earlier.key == request.key:
                    _stop_listening(earlier)
        if len(self._closed) > CLOSED_BUT_HEARD:
            _stop_listening(self._closed.popleft())

    def _report(self, ended: Child | None) -> None:
        for key, session in list(self._sessions.items()):
            if session.child is ended:
                del self._sessions[key]
                session.flush_late_text()
                session.caller.notify(m.SessionLost())
        if ended:
            self._closed = deque(s for s in self._closed if s.child is not ended)
        first = self._supervisors[0].state
        if first == "running" or (self._agent.options.lazy_pool and "cannot" not in first):
            self._node.ready()
        else:
            self._node.trouble = f"the child: {first}"
        awake = [supervisor for supervisor in self._supervisors if supervisor.state != "asleep"]
        self._node.state = (
            ", ".join(k.child.name if k.child else k.state for k in awake) or "asleep"
        )
        self._node.figures["child_restarts"] = sum(
            supervisor.restarts for supervisor in self._supervisors
        )

    async def _stop_children(self, deadline: float) -> None:
        async with trio.open_nursery() as stopping:
            for supervisor in self._supervisors:
                if supervisor.child:
                    stopping.start_soon(
                        supervisor.child.stop, 0.8 * (deadline - trio.current_time())
                    )


def _stop_listening(session: OpenSession) -> None:
    if session.child.routes.get(session.id) is session:
        del session.child.routes[session.id]
