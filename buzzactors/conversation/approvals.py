"""A conversation's permission requests: granted, denied, or put to the owners one at a time."""

import base64
import math
import secrets
from collections import deque

import attrs
import trio

from buzzactors.acp import modes
from buzzactors.acp.messages import Decide, File, PermissionAsked
from buzzactors.base.clock import now, span
from buzzactors.base.secrets import redact
from buzzactors.base.text import fenced
from buzzactors.base.visible import inline_code, visible
from buzzactors.chat.interface import Chat, Reply
from buzzactors.conversation.conversation_store import ConversationStore
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.retry_policy import FinalOutcome
from buzzactors.conversation.scheduler import Paused
from buzzactors.conversation.turn import Turn
from buzzactors.store import approvals, outbox
from buzzactors.store.approvals import PAUSE, Shown
from buzzactors.store.records import Entry, Message

MAX_REQUEST = 2**20  # bytes, as it is shown

_NOTHING_OPEN = (
    "Nothing here is waiting for approval, so that does not count. If a request is open in "
    "another thread, answer it there."
)
_NOT_FOR_THIS = (
    "That does not count: it is not clearly an answer to the request that is open now. Read that "
    "request, and answer it as it says."
)
_NOT_SHOWN = "the chat would not show all of the request"


@attrs.frozen
class _Open:
    asked: PermissionAsked
    shown: Shown
    replies: tuple[str, ...]  # all that have to be delivered before an answer can count
    record: str  # for the audit log


class Approvals:
    def __init__(self, deps: Dependencies, chat: Chat, own_store: ConversationStore) -> None:
        self._deps = deps
        self._chat = chat
        self._own_store = own_store
        self._key = own_store.session.key
        self._turn: Turn | None = None
        self._asker: Message | None = None  # the newest message of the latest turn
        self._open: _Open | None = None
        self._waiting: deque[PermissionAsked] = deque()
        self._explained: set[str] = set()
        self._paused = False
        self._timeout_at = self._show_at = math.inf

    @property
    def deadline(self) -> float:
        return min(self._timeout_at, self._show_at)

    async def recover(self) -> None:
        """A request that was open at a crash has died with its turn."""
        if self._own_store.session.cut_off:
            self._own_store.change(approval_closed_at=now())
            if shown := await self._deps.store.read(approvals.current, self._key):
                await self._take_back(shown, "its turn was interrupted", "it was interrupted")

    def begin_turn(self, turn: Turn) -> None:
        self._turn, self._asker = turn, turn.entries[-1].message
        self._explained.clear()

    async def end_turn(self) -> None:
        self._waiting.clear()
        if self._open:
            await self.withdraw(self._open.asked.request)
        self._turn, self._paused, self._show_at = None, False, math.inf

    async def consider(self, asked: PermissionAsked) -> None:
        if not self._turn:
            return
        mode = self._deps.agent.options.permission_mode
        if mode in modes.DENY_ALL:
            await self._deny(asked, f"I run with `--permission-mode {mode}`")
        elif mode == "bypass-permissions" or self._turn.trusted:
            await self._tell_agent(asked, allow=True)
        elif not self._chat.policy.can_approve:
            await self._deny(asked, "a guest's tools need an owner's approval, and I have no owner")
        elif self._turn.entries[-1].message.private:
            await self._deny(
                asked, "a guest's tools need an owner's approval, and none can read this DM"
            )
        elif not asked.listing:
            await self._deny(asked, "the agent did not say what it wants to do")
        elif (listing := _as_shown(asked.listing)) is None:
            await self._deny(asked, f"its request is over the limit of {MAX_REQUEST >> 20} MiB")
        else:
            self._waiting.append(attrs.evolve(asked, listing=listing))
            await self._show_next()

    async def answer(self, command: Entry, *, allow: bool) -> None:
        if not (request := self._open) or not self._turn or self._turn.interrupted:
            return await self._turn_down(command, _NOTHING_OPEN)
        delivery = await self._deps.store.read(outbox.delivery, request.replies)
        if not _is_for(request.shown, command, delivery.at):
            return await self._turn_down(command, _NOT_FOR_THIS)
        owner, by = await self._chat.name_author(command.message), f"by {command.message.author}"
        if not allow:
            verdict, words = f"🚫 Denied by {owner}.", "Denied. The tool did not run."
        elif delivery.refused:
            allow, by = False, f"as {_NOT_SHOWN}"
            verdict, words = f"🚫 Denied: {_NOT_SHOWN}.", f"Denied, since {_NOT_SHOWN}."
        else:
            verdict, words = f"✅ Approved by {owner}.", "Approved."
        outcome = FinalOutcome("obeyed", words, public=not allow)
        await self._decide(request, verdict, by=by, allow=allow, answer=(command, outcome))

    async def _turn_down(self, command: Entry, words: str) -> None:
        await self._own_store.settle(
            [command], FinalOutcome("obeyed", words, "it does not count"), "refuse"
        )

    async def on_deadline(self) -> None:
        if not (request := self._open):
            return await self._show_next()
        delivery = await self._deps.store.read(outbox.delivery, request.replies)
        reason = _NOT_SHOWN if delivery.refused else "nobody approved in time"
        notice = f"🚫 The tool was denied, since {reason}."
        await self._decide(request, f"🚫 Denied: {reason}.", by=f"as {reason}", notice=notice)

    async def withdraw(self, number: int) -> None:
        self._waiting = deque(asked for asked in self._waiting if asked.request != number)
        if (request := self._open) and request.asked.request == number:
            await self._take_back(request.shown, "the agent no longer waits", request.record)
        await self._show_next()

    async def explain_denial(self, reason: str, tool: str = "a tool") -> None:
        """Once a turn for each reason, since an agent may try many times."""
        if self._asker and reason not in self._explained:
            self._explained.add(reason)
            text = f"🚫 I denied {tool}, since {reason}. That holds for any other such request."
            await self._own_store.post(Reply(f"denied:{secrets.token_hex(8)}", self._asker, text))

    async def _deny(self, asked: PermissionAsked, reason: str) -> None:
        await self.explain_denial(reason, inline_code(redact(asked.title)))
        await self._own_store.note("denied", f"as {reason}")
        await self._tell_agent(asked, allow=False)

    async def _show_next(self) -> None:
        if self._paused != bool(self._open or self._waiting):
            self._paused = not self._paused
            await self._deps.host.send(Paused(self._key, self._paused))
        if self._open:
            return
        pause = min(self._own_store.session.approval_closed_at + PAUSE - now(), PAUSE)
        if not self._waiting:
            self._show_at = math.inf
        elif self._show_at == math.inf:
            self._show_at = trio.current_time() + pause
        if trio.current_time() >= self._show_at:
            self._show_at = math.inf
            await self._show(self._waiting.popleft())

    async def _show(self, asked: PermissionAsked) -> None:
        assert self._turn
        policy, timeout = self._chat.policy, self._deps.options.approval_timeout
        guests = {e.message.author: e.message for e in self._turn.entries if not e.message.trusted}
        names = ", ".join([await self._chat.name_author(guest) for guest in guests.values()])
        to = attrs.evolve(self._turn.entries[-1].message, text="")
        code, listing = secrets.token_hex(3), asked.listing
        id, lead = f"ask:{to.id}:{code}", f"🔐 The agent asks permission, for {names}"
        text, replies = f"{lead}:\n{fenced(listing)}", []
        fits_in_fence = "`" * policy.longest_fence not in listing
        if not fits_in_fence or len(listing) > policy.longest_listing:
            file = File("request.txt", "text/plain", base64.b64encode(listing.encode()).decode())
            replies.append(Reply(f"{id}:details", to, f"{lead}:", files=(file,), exact=True))
            text = "🔐 The whole request is in `request.txt`, above."
        elif len(text.encode()) > policy.post_size:
            replies.append(Reply(f"{id}:details", to, text, exact=True))
            text = "🔐 That is the whole request."
        hint = f"{policy.approval_hint.format(code=code)} After {span(timeout)} it is denied."
        replies.append(Reply(id, to, f"{text}\n{hint}", asks_approval=code))
        shown, askers = Shown(id, code, to=to, text=text), f"for {', '.join(guests)}"
        await self._own_store.record_approval(shown, replies, event="ask", detail=askers)
        ids = tuple(reply.id for reply in replies)
        self._open = _Open(asked, shown, replies=ids, record=f"{askers}:\n{listing}")
        self._timeout_at = trio.current_time() + timeout

    async def _decide(
        self,
        request: _Open,
        verdict: str,
        *,
        by: str,
        allow: bool = False,
        notice: str = "",
        answer: tuple[Entry, FinalOutcome] | None = None,
    ) -> None:
        replies = self._closing(request.shown, verdict)
        if notice:
            replies.append(Reply(f"{request.shown.reply}:notice", request.shown.to, notice))
        # The audit log has the approval before the tool can run.
        event, detail = "approved" if allow else "denied", f"{by}, {request.record}"
        await self._own_store.record_approval(
            None, replies, event=event, detail=detail, answer=answer
        )
        await self._tell_agent(request.asked, allow=allow)
        await self._show_next()

    async def _take_back(self, shown: Shown, reason: str, record: str) -> None:
        replies = self._closing(shown, f"↩️ Withdrawn: {reason}.")
        await self._own_store.record_approval(None, replies, event="withdrawn", detail=record)

    def _closing(self, shown: Shown, verdict: str) -> list[Reply]:
        """Ends the open request, and returns the edit that says so."""
        self._open, self._timeout_at = None, math.inf
        self._own_store.change(approval_closed_at=now())
        text = f"{shown.text}\n{verdict}"
        return [Reply(f"{shown.reply}:closed", shown.to, text, replaces=shown.reply)]

    async def _tell_agent(self, asked: PermissionAsked, *, allow: bool) -> None:
        await self._deps.agent.mailbox.send(Decide(self._key, asked.request, allow))


def _as_shown(listing: str) -> str | None:
    """None if it is too long."""
    shown = visible(redact(listing[: MAX_REQUEST + 1]))
    return None if len(listing) > MAX_REQUEST or len(shown.encode()) > MAX_REQUEST else shown


def _is_for(request: Shown, command: Entry, delivered_at: float | None) -> bool:
    """Whether its sender had this very request before them."""
    answer = command.message
    assert answer.command
    if answer.command.argument:
        return answer.command.argument.lower() == request.code
    if delivered_at is None or request.to.place != (answer.command.thread or answer.place):
        return False
    # One that was found in history, and is dated ahead of us, may have been written at any time.
    if answer.late and answer.sent_at > command.received_at:
        return False
    # A chat may date its messages in whole seconds.
    return command.received_at >= delivered_at and answer.sent_at >= int(delivered_at)
