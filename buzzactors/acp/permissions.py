"""One session's open permission requests."""

from collections.abc import Callable
from itertools import count

import attrs
import trio

from buzzactors.acp import messages as m
from buzzactors.acp import tool_call
from buzzactors.actors import Envelope, Mailbox
from buzzactors.base.text import Json, dig, objects, one_line

MAX_OPEN = 64
# OpenCode sends a call's arguments just after it has asked about the call.
DETAILS_WITHIN = 0.25

_TOO_MANY = f"the agent asked for over {MAX_OPEN} things at once"
_numbers = count()


@attrs.define
class _Request:
    id: object  # in ACP, or else the Envelope that gets the answer
    options: list[Json]
    call_id: str
    call: Json
    listing: str | None = None  # once it has been put to the owners


class Permissions:
    def __init__(self, caller: Mailbox, send: Callable[[Json], None], tasks: trio.Nursery) -> None:
        self._caller = caller
        self._send = send
        self._tasks = tasks
        self._open: dict[int, _Request] = {}
        self._approved_ahead: dict[str, object] = {}  # the arguments, by call

    def __len__(self) -> int:
        return len(self._open)

    def add(self, id: object, params: Json, *, call_id: str, call: Json, for_guest: bool) -> None:
        request = _Request(id, objects(params.get("options")), call_id, call)
        if len(self._open) >= MAX_OPEN:
            self.refuse(id, _TOO_MANY)
        elif not _option(request, "allow_once"):
            self._answer(request, allow=False)
            self._caller.notify(
                m.PermissionRefused("the agent offers no way to allow it just once")
            )
        elif self._was_approved_ahead(request):
            self._answer(request, allow=True)
        else:
            self._ask(request, for_guest=for_guest)

    async def ask_ahead(self, call_id: str, call: Json) -> bool:
        """About a guest's call, which the agent may go on to ask about in ACP too."""
        waiter = Envelope(None)
        if len(self._open) >= MAX_OPEN:
            self.refuse(waiter, _TOO_MANY)
        else:
            self._ask(_Request(waiter, [], call_id, call), for_guest=True)
        if allowed := bool(await waiter.wait()):
            self._approved_ahead[call_id] = call["rawInput"]
        return allowed

    def _was_approved_ahead(self, request: _Request) -> bool:
        if request.call_id not in self._approved_ahead:
            return False
        approved, given = self._approved_ahead.pop(request.call_id), request.call.get("rawInput")
        # A patch comes without arguments, and those of an MCP tool come wrapped.
        return not given or approved in (given, dig(given, "arguments"))

    def refuse(self, id: object, reason: str = "") -> None:
        if isinstance(id, Envelope):
            id.reply(False)
        else:
            self._send({"id": id, "result": {"outcome": {"outcome": "cancelled"}}})
        if reason:
            self._caller.notify(m.PermissionRefused(reason))

    def decide(self, number: int, *, allow: bool) -> None:
        if request := self._open.pop(number, None):
            self._answer(request, allow=allow)

    def on_call_update(self, update: Json) -> None:
        for number, request in list(self._open.items()):
            if request.call_id != str(update.get("toolCallId")):
                continue
            request.call = tool_call.merged(request.call, update)
            if update.get("status") in ("completed", "failed"):  # The agent has stopped waiting.
                self._withdraw(number)
            elif request.listing is not None and request.listing != _listing(request):
                # What the owner has seen is no longer what would run, so they are asked anew.
                self._caller.notify(m.PermissionWithdrawn(number))
                self._ask(self._open.pop(number), for_guest=True)

    def on_withdrawal(self, id: object) -> None:
        for number in [number for number, request in self._open.items() if request.id == id]:
            self._withdraw(number)

    def withdraw_all(self) -> None:
        for number in list(self._open)[::-1]:  # The one on show is last, so none takes its place.
            self._withdraw(number)
        self._approved_ahead.clear()

    def _withdraw(self, number: int) -> None:
        self.refuse(self._open.pop(number).id)
        self._caller.notify(m.PermissionWithdrawn(number))

    def _ask(self, request: _Request, *, for_guest: bool) -> None:
        self._open[number := next(_numbers)] = request
        request.listing = None
        if for_guest:
            self._tasks.start_soon(self._ask_in_full, number, trio.current_time())
        else:
            self._caller.notify(m.PermissionAsked(number, _title(request)))

    async def _ask_in_full(self, number: int, asked_at: float) -> None:
        await trio.sleep_until(asked_at + DETAILS_WITHIN)
        # Requests that came together are put to the owner in their order.
        for earlier, request in list(self._open.items()):
            if earlier <= number and request.listing is None:
                request.listing = listing = _listing(request)
                self._caller.notify(m.PermissionAsked(earlier, _title(request), listing))

    def _answer(self, request: _Request, *, allow: bool) -> None:
        if isinstance(request.id, Envelope):
            return request.id.reply(allow)
        # Never allow_always: it would outlive this turn, and serve the next person too.
        if allow:
            option = _option(request, "allow_once")
        else:
            option = _option(request, "reject_once") or _option(request, "reject_always")
        if option is None:
            return self.refuse(request.id)
        outcome = {"outcome": "selected", "optionId": option.get("optionId")}
        self._send({"id": request.id, "result": {"outcome": outcome}})


def _option(request: _Request, kind: str) -> Json | None:
    return next((option for option in request.options if option.get("kind") == kind), None)


def _listing(request: _Request) -> str:
    try:
        return tool_call.listing(request.call)
    except RecursionError:
        return ""


def _title(request: _Request) -> str:
    title = request.call.get("title")
    return one_line(title[:1000], 200) if isinstance(title, str) else "a tool"
