"""One session that is open in one child: its turns, and what it says between them."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

import attrs
import trio

from buzzactors.acp import messages as m
from buzzactors.acp import modes, quirks
from buzzactors.acp.charges import Charges
from buzzactors.acp.child import Child, ChildGone
from buzzactors.acp.guard import Guard
from buzzactors.acp.guests import Guests
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.messages import Ended, Ending
from buzzactors.acp.meter import Meter
from buzzactors.acp.options import AgentOptions
from buzzactors.acp.permissions import Permissions
from buzzactors.acp.process import Launcher
from buzzactors.acp.running_prompt import RunningPrompt
from buzzactors.acp.session_config import SessionConfig
from buzzactors.acp.transcript import MAX_ANSWER, Transcript
from buzzactors.actors import Envelope, Mailbox
from buzzactors.base.clock import span
from buzzactors.base.text import Json, dig, one_line
from buzzactors.store.actor import Store
from buzzactors.store.records import Reading

log = logging.getLogger(__name__)

CANCEL_TIMEOUT = 5
SHORT_TIMEOUT = 5
TICK = 0.5
LATE_TEXT_QUIET = 1  # late text is posted once it pauses this long,
LATE_TEXT_PATIENCE = 10  # or has gone on for this long

_ENDINGS = {
    "end_turn": Ending.FINISHED,
    "max_tokens": Ending.CUT_SHORT,
    "max_turn_requests": Ending.CUT_SHORT,
    "refusal": Ending.DECLINED,
    "cancelled": Ending.GAVE_UP,
}
_YIELD_TO_AN_ANSWER = (Ending.CANCELLED, Ending.OVER_BUDGET, Ending.SEEMS_OVER_BUDGET)


@attrs.frozen
class SessionDependencies:
    """What every session of the agent actor shares."""

    options: AgentOptions
    store: Store
    late_text: Mailbox
    show: Callable[[m.Progress], None]
    tasks: trio.Nursery
    launcher: Launcher
    guests: Guests
    admits_guests: bool

    def asks_about_all(self, *, for_guest: bool) -> bool:
        """Whether the agent must be able to ask about every tool, reads included."""
        mode = self.options.permission_mode
        if mode in modes.DENY_ALL:  # Here a trusted turn can do only what needs no asking.
            return for_guest
        return self.admits_guests and mode != "bypass-permissions"


class OpenSession:
    def __init__(
        self,
        child: Child,
        id: str,
        request: m.Open,
        *,
        deps: SessionDependencies,
        reading: Reading | None,
        stored_id: str,
    ) -> None:
        self.child = child
        self.id = id
        self.stored_id = stored_id  # by which it is restored
        self.key = request.key
        self.caller = request.caller
        self.config = SessionConfig(self.key, self._request)
        self.turn: RunningPrompt | None = None
        self._deps = deps
        self._asks_about_all = deps.asks_about_all(for_guest=request.for_guest)
        self._charges = Charges(
            Meter(reading, child.quirks, child.token),
            key=self.key,
            session_id=stored_id,
            caller=self.caller,
            store=deps.store,
        )
        self._permissions = Permissions(request.caller, self._answer_request, deps.tasks)
        self.guard = Guard(
            child,
            id,
            request,
            guests=deps.guests,
            config=self.config,
            permissions=self._permissions,
        )
        self._listening = False  # until the first prompt, all that it says is replayed history
        self._late: RunningPrompt | None = None
        self._runaway: Envelope | None = None  # the reply to a prompt that ignored its cancel
        self._goose_run: object = None

    def on_update(self, update: Json) -> None:
        match update.get("sessionUpdate"):
            case "usage_update":
                self._charges.on_update(update, self._deps.tasks)
            case "session_info_update":
                self._goose_run = dig(update, "_meta", "goose", "activeRunId") or self._goose_run
            case "tool_call" | "tool_call_update":
                self._permissions.on_call_update(update)
                self._charges.on_tool_update(update)
                if update["sessionUpdate"] == "tool_call" and self.turn:
                    self.guard.check_call(self.turn, update)
            case "config_option_update" | "current_mode_update":
                self.config.on_update(update)
                if self.turn:
                    self.guard.check_mode(self.turn)
            case "agent_message_chunk" if self._listening and not (self.turn or self._late):
                self._late = RunningPrompt()
                self._deps.tasks.start_soon(self._gather_late_text, self._late)
        if turn := self.turn or self._late:
            turn.heard = trio.current_time()
            turn.transcript.add(update)
            if turn.transcript.overflowed:
                self.on_overflow()

    def on_overflow(self) -> None:
        if self.turn:
            self.turn.stop(Ending.TOO_LONG, f"{MAX_ANSWER:,} characters")

    def on_permission(self, request_id: object, params: Json) -> None:
        self.guard.on_permission(self.turn, request_id, params)

    async def on_hook(self, event: Json) -> bool:
        return await self.guard.on_hook(self.turn, event)

    def on_withdrawal(self, request_id: object) -> None:
        self._permissions.on_withdrawal(request_id)

    def decide(self, number: int, allow: bool) -> None:
        self._permissions.decide(number, allow=allow)

    def _answer_request(self, response: Json) -> None:
        self.child.send(response, self.key)
        if self.turn:
            self.turn.heard = trio.current_time()

    def begin_turn(self, prompt: m.Prompt) -> RunningPrompt:
        """Apart from `run_turn`, so that a cancel right behind the prompt finds its turn."""
        self.flush_late_text()
        self._charges.meter.begin_turn()
        self.turn = RunningPrompt(guest=prompt.guest)
        return self.turn

    async def run_turn(self, turn: RunningPrompt, prompt: m.Prompt) -> Ended:
        try:
            ended = await self._prompt(turn, prompt)
        except ChildGone as gone:
            ended = turn.stopped or Ended(gone.ending, str(gone))
        except RpcError as error:
            ended = turn.stopped or _ended_by(error)
            self._after_failed_prompt()
        finally:
            self._permissions.withdraw_all()
            self.guard.on_turn_end(turn)
            self.turn, self._goose_run = None, None
            turn.over.set()
        return attrs.evolve(
            ended,
            usage=await self._charges.end_turn(turn.reported_usage),
            text=turn.transcript.text,
            tools=tuple(turn.transcript.tools.values()),
            files=tuple(turn.transcript.files),
            links=tuple(turn.transcript.links),
            model=self.config.current("model"),
            agent=self.child.name,
        )

    async def _prompt(self, turn: RunningPrompt, prompt: m.Prompt) -> Ended:
        # What Claude asks about is fixed as its session opens.
        has_to_ask = self._deps.asks_about_all(for_guest=turn.guest)
        if self.child.quirks.takes_claude_options and has_to_ask != self._asks_about_all:
            return Ended(Ending.NOT_OPEN, "it was opened for another role")
        if self._runaway:
            with turn.until_stopped():
                await self._outwait_runaway()
            turn.transcript, turn.heard = Transcript(), trio.current_time()
        if self.id in self.child.stuck_sessions:
            return turn.stopped or Ended(Ending.NOT_OPEN, "the agent takes it to be busy")
        blocks = self._blocks(prompt.blocks, guest=turn.guest)
        if turn.guest:
            with turn.until_stopped():
                blocks[:0] = await self.guard.prepare_for_guest(turn)
        elif not turn.stopped:
            await self.config.leave_guest_mode()
        if turn.stopped:
            return turn.stopped
        params: Json = {"sessionId": self.id, "prompt": blocks}
        if prompt.command:
            params["prompt"].insert(0, m.text_block(prompt.command))
            params["_meta"] = {"prefixCwd": False}  # OpenClaw's prefix would hide the command
        number, reply = self.child.begin("session/prompt", params, self.key)
        self._listening = turn.prompted = True
        self.guard.on_prompt(turn)
        with turn.until_stopped():
            while True:
                with trio.move_on_after(TICK):
                    return self._ended_with(await reply.wait(), turn)
                self._check_on(turn)
        self.child.send({"method": "session/cancel", "params": {"sessionId": self.id}}, self.key)
        self._permissions.withdraw_all()
        with trio.move_on_after(CANCEL_TIMEOUT):
            return self._ended_with(await reply.wait(), turn)
        log.warning("the agent ignored a cancel", extra={"key": self.key})
        self.child.give_up_on(number)
        self._runaway, self._listening = reply, False
        assert turn.stopped
        return turn.stopped

    async def _outwait_runaway(self) -> None:
        """Ends when that prompt returns, or when the child is replaced for ignoring us."""
        if self._runaway:
            try:
                await self._runaway.wait()
            except ChildGone:
                pass
            except RpcError:
                self._after_failed_prompt()
            self._runaway = None

    def _after_failed_prompt(self) -> None:
        if self.child.quirks.error_leaves_session_busy:
            self.child.stuck_sessions.add(self.id)

    def _ended_with(self, result: object, turn: RunningPrompt) -> Ended:
        reason = one_line(str(dig(result, "stopReason")), 80)
        ending = _ENDINGS.get(reason, Ending.FAILED)
        ended = Ended(ending, f"it stopped with the reason {reason}")
        # An answer that beat our cancel still counts.
        finished = ending is Ending.FINISHED and turn.transcript.text
        if turn.stopped and not (finished and turn.stopped.ending in _YIELD_TO_AN_ANSWER):
            ended = turn.stopped
        turn.reported_usage = dig(result, "usage")
        return attrs.evolve(ended, stop_reason=reason)

    def _check_on(self, turn: RunningPrompt) -> None:
        options, transcript, now = self._deps.options, turn.transcript, trio.current_time()
        if now - turn.began >= options.max_turn_duration:
            turn.stop(Ending.OVERTIME, span(options.max_turn_duration))
        elif now - turn.heard >= options.idle_timeout and not (
            self._permissions or transcript.in_tool_call
        ):
            turn.stop(Ending.SILENT, span(options.idle_timeout))
        tools = tuple(transcript.tools.values())
        self._deps.show(
            m.Progress(self.key, transcript.tail, tools, transcript.plan, now - turn.heard)
        )

    def _blocks(self, blocks: tuple[Json, ...], *, guest: bool) -> list[Json]:
        if self.child.quirks.obeys_directives:
            return [quirks.defused(block) for block in blocks]
        return [quirks.of_guest(block, self.child.quirks) if guest else block for block in blocks]

    async def steer(self, blocks: tuple[Json, ...]) -> bool:
        if not (turn := self.turn) or turn.stopped or (turn.guest and not turn.prompted):
            return False
        params: Json = {"prompt": self._blocks(blocks, guest=turn.guest)}
        try:
            if self._goose_run:
                params["expectedRunId"] = str(self._goose_run)
                await self._request("_goose/unstable/session/steer", params)
            elif self.child.takes_steering:
                meta = {"_meta": {"steering": {"idleBehavior": "promptRequired"}}}
                result = await self._request("_session/steering", params | meta)
                if dig(result, "outcome") not in ("injected", "startedNewTurn"):
                    return False
            else:
                return False
        except (RpcError, ChildGone):
            return False
        turn.began = trio.current_time()
        return True

    async def close(self, *, for_good: bool) -> None:
        if turn := self.turn:
            turn.stop(Ending.CANCELLED)
            await turn.over.wait()
        if for_good:
            self._listening, self._late = False, None
        if self.child.can("sessionCapabilities", "close"):
            with suppress(RpcError, ChildGone):
                await self._request("session/close", {})
        if not for_good:
            await self._outwait_runaway()

    def flush_late_text(self) -> None:
        late, self._late = self._late, None
        if late and (text := late.transcript.text):
            self._deps.late_text.notify(m.LateText(self.key, text))

    async def _gather_late_text(self, late: RunningPrompt) -> None:
        due = -math.inf
        while due != (due := min(late.heard + LATE_TEXT_QUIET, late.began + LATE_TEXT_PATIENCE)):
            await trio.sleep_until(due)
        if self._late is late:
            self.flush_late_text()

    async def _request(self, method: str, params: Json) -> object:
        params = {"sessionId": self.id, **params}
        return await self.child.request(method, params, self.key, SHORT_TIMEOUT)


def _ended_by(error: RpcError) -> Ended:
    if quirks.reached_cost_cap(error):
        return Ended(Ending.AT_COST_CAP, str(error))
    if quirks.session_is_not_open(error):
        return Ended(Ending.NOT_OPEN, str(error))
    return Ended(Ending.UNAVAILABLE if quirks.will_pass(error) else Ending.FAILED, str(error))
