"""A turn's permission requests: granted, denied, or put to the owner one at a time."""

import math
from collections import deque
from itertools import count

import trio

from buzzactors.acp.messages import Decide, PermissionAsked
from buzzactors.base.clock import now, span
from buzzactors.base.secrets import redact
from buzzactors.base.text import fenced
from buzzactors.chat.interface import Chat, Reply
from buzzactors.conversation.ledger import Ledger
from buzzactors.conversation.seats import Paused
from buzzactors.conversation.surroundings import Surroundings
from buzzactors.conversation.turn import Turn
from buzzactors.store.records import Entry

CLOCK_TOLERANCE = 30


class Approvals:
    def __init__(self, around: Surroundings, chat: Chat, ledger: Ledger, turn: Turn) -> None:
        self.deadline = math.inf
        self._around = around
        self._chat = chat
        self._ledger = ledger
        self._turn = turn
        self._open: deque[PermissionAsked] = deque()  # the first is the one that the owner sees
        self._asked_at = math.inf
        self._asked = ""  # the id of the post that asks
        self._posts = count()

    @property
    def waiting(self) -> bool:
        return bool(self._open)

    async def consider(self, asked: PermissionAsked) -> None:
        mode = self._around.agent.options.permission_mode
        if mode in ("plan", "dont-ask"):
            await self._decide(asked, False, f"--permission-mode is {mode}")
        elif mode == "bypass-permissions" or self._turn.trusted:
            await self._decide(asked, True, "")
        elif not self._chat.policy.can_approve:
            await self._decide(asked, False, "there is no owner to ask")
        else:
            self._open.append(asked)
            if len(self._open) == 1:
                await self._ask_next()

    async def answer(self, command: Entry, allow: bool) -> bool:
        """Returns whether there was a question. An answer older than it is not to it."""
        message = command.message
        assert message.command
        if (
            command.received_at < self._asked_at
            or message.sent_at < self._asked_at - CLOCK_TOLERANCE
            or message.command.argument not in ("", self._asked)
        ):
            return False
        await self._decide(self._open.popleft(), allow, f"by {message.author}")
        await self._ask_next()
        return True

    async def time_out(self) -> None:
        await self._decide(self._open.popleft(), False, "nobody answered")
        await self._say("Nobody approved in time, so the tool was denied.")
        await self._ask_next()

    async def withdraw(self, request: int) -> None:
        was_shown = self._open and self._open[0].request == request
        self._open = deque(asked for asked in self._open if asked.request != request)
        if was_shown:
            await self._ask_next()

    async def _ask_next(self) -> None:
        self.deadline = self._asked_at = math.inf
        await self._around.directory.send(Paused(self._ledger.session.key, self.waiting))
        if self._open:
            timeout = self._around.options.approval_timeout
            self._asked_at, self.deadline = now(), trio.current_time() + timeout
            self._asked = await self._say(
                f"🔐 The agent asks permission for:\n{fenced(redact(self._open[0].title))}\n"
                f"{self._chat.policy.approval_hint} After {span(timeout)} it is denied.",
                asks_approval=True,
            )

    async def _say(self, text: str, *, asks_approval: bool = False) -> str:
        last = self._turn.entries[-1]
        id = f"ask:{last.seq}:{last.attempts}:{next(self._posts)}"
        await self._ledger.post(Reply(id, last.message, text, asks_approval=asks_approval))
        return id

    async def _decide(self, asked: PermissionAsked, allow: bool, reason: str) -> None:
        await self._around.agent.mailbox.send(
            Decide(self._ledger.session.key, asked.request, allow)
        )
        if reason:
            await self._ledger.record("approved" if allow else "denied", reason)
