"""Keeps a guest's tools, in one session, from running unasked or on another turn's permissions."""

from collections import deque

import trio

from buzzactors.acp import codex, modes, tool_call
from buzzactors.acp import messages as m
from buzzactors.acp.child import Child
from buzzactors.acp.guests import Clearance, Guests
from buzzactors.acp.messages import Ended, Ending
from buzzactors.acp.permissions import Permissions
from buzzactors.acp.running_prompt import RunningPrompt
from buzzactors.acp.session_config import SessionConfig
from buzzactors.acp.transcript import MAX_TOOLS
from buzzactors.base.text import Json, one_line

_ASKED_LATE = "the agent asked after its turn had ended"


class Guard:
    def __init__(
        self,
        child: Child,
        session_id: str,
        request: m.Open,
        *,
        guests: Guests,
        config: SessionConfig,
        permissions: Permissions,
    ) -> None:
        self._child = child
        self._request = request
        self._guests = guests
        self._config = config
        self._permissions = permissions
        self._hooks = guests.hook_record(session_id)
        self._at_opening: Clearance | None = None
        self._guests_calls: deque[str] = deque(maxlen=MAX_TOOLS)  # that outlasted their turns

    async def check_guests(self) -> Ended | None:
        obstacle = (await self._clearance()).obstacle
        return Ended(Ending.NOT_FOR_GUESTS, obstacle) if obstacle else None

    async def prepare_for_guest(self, turn: RunningPrompt) -> list[Json]:
        """Makes the agent ask first, or stops the turn. Returns blocks to lead the prompt."""
        clearance = await self._clearance()
        if clearance.obstacle:
            turn.stop(Ending.NOT_FOR_GUESTS, clearance.obstacle)
        elif clearance.mode and not await self._config.enter_guest_mode(clearance.mode):
            turn.stop(Ending.NOT_FOR_GUESTS, f"it would not switch to its {clearance.mode} mode")
        turn.asking_mode = clearance.mode
        return [m.text_block(clearance.directive)] if clearance.directive else []

    def on_prompt(self, turn: RunningPrompt) -> None:
        self._hooks.latest = codex.PromptOrigin(guest=turn.guest)

    def on_turn_end(self, turn: RunningPrompt) -> None:
        if turn.guest:
            self._guests_calls.extend(turn.transcript.calls)

    def on_permission(self, turn: RunningPrompt | None, request_id: object, params: Json) -> None:
        asked = params["toolCall"] if isinstance(params.get("toolCall"), dict) else {}
        id = str(asked.get("toolCallId"))
        # What an earlier turn has left running must not get this turn's permissions.
        if not turn or not turn.prompted or (id in self._guests_calls and not turn.guest):
            return self._permissions.refuse(request_id, _ASKED_LATE)
        if turn.stopped:
            return self._permissions.refuse(request_id)
        call = tool_call.merged(turn.transcript.calls.get(id, {}), asked)
        self._permissions.add(request_id, params, call_id=id, call=call, for_guest=turn.guest)

    async def on_hook(self, turn: RunningPrompt | None, event: Json) -> bool:
        """Whether Codex may go on. It waits for this outside ACP, and in trusted turns too."""
        origin = self._hooks.origin_of(event)
        if not origin.guest or not codex.is_call(event):
            return True
        if not turn or not turn.prompted or origin is not self._hooks.latest:
            self._request.caller.notify(m.PermissionRefused(_ASKED_LATE))
            return False
        call_id, call = str(event.get("tool_use_id")), codex.call_in(event)
        allowed = not turn.stopped and await self._permissions.ask_ahead(call_id, call)
        turn.heard = trio.current_time()
        return allowed

    def check_call(self, turn: RunningPrompt, call: Json) -> None:
        if turn.asking_mode and self._child.quirks.needs_our_hook and self._hooks.has_missed(call):
            turn.stop(Ending.STOPPED_ASKING, "began a tool without asking an owner")

    def check_mode(self, turn: RunningPrompt) -> None:
        mode = self._config.current("mode")
        if turn.asking_mode and mode not in (turn.asking_mode, modes.PLAN):
            what = f"switched to its {one_line(mode, 80)} mode, in which it may not ask an owner"
            turn.stop(Ending.STOPPED_ASKING, what)

    async def _clearance(self) -> Clearance:
        # A session keeps the hooks that it opened with, so a missing one stays missing.
        if self._child.quirks.needs_our_hook and self._at_opening and self._at_opening.obstacle:
            return self._at_opening
        offered, cwd = self._config.for_guests, self._request.setup.cwd
        clearance = await self._guests.clearance(self._child, offered, cwd)
        self._at_opening = self._at_opening or clearance
        return clearance
