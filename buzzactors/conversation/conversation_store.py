"""One conversation's durable side: its session record, its queue and its outcomes."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs

from buzzactors.acp.messages import Ended
from buzzactors.base.clock import now, span
from buzzactors.base.secrets import redact
from buzzactors.base.text import Json
from buzzactors.chat.interface import Chat, Reply
from buzzactors.conversation import handover
from buzzactors.conversation.retry_policy import EXPIRED, FinalOutcome
from buzzactors.store import approvals, inbox, outbox, sessions, turns
from buzzactors.store.actor import Store
from buzzactors.store.inbox import Queue
from buzzactors.store.records import Entry, Session
from buzzactors.store.turns import Outcome

log = logging.getLogger(__name__)


class ConversationStore:
    """Each method that changes something is atomic, and leaves one line in the audit log."""

    def __init__(self, store: Store, chat: Chat, session: Session) -> None:
        self.session = session
        self._store = store
        self._chat = chat
        self._queue: Queue | None = None

    @classmethod
    async def open(cls, store: Store, chat: Chat, key: str) -> "ConversationStore":
        return cls(store, chat, await store.read(sessions.load, key))

    def change(self, **changes: Any) -> None:
        """Takes effect on disk with the next commit."""
        self.session = attrs.evolve(self.session, **changes)

    async def read_usage(self) -> None:
        """The agent's actor stores that, as it is reported."""
        stored = await self._store.read(sessions.load, self.session.key)
        self.session = sessions.with_usage_of(stored, self.session)

    def inbox_changed(self) -> None:
        self._queue = None

    async def queue(self) -> Queue:
        self._queue = self._queue or await self._store.read(inbox.front, self.session.key)
        return self._queue

    async def record(self, event: str, detail: str = "", counted: Sequence[Entry] = ()) -> None:
        """`counted` entries have their attempts and crashes written too."""
        if counted:
            self._queue = None
        await self._store.write(turns.attempt, self.session, counted, event, detail)
        log.info("%s %s", event, detail)

    async def note(self, event: str, detail: str = "") -> None:
        """For what need not be on disk before the next commit, which saves the session whole."""
        await self._store.write_lazily(sessions.save, self.session, event, detail)
        log.info("%s %s", event, detail)

    async def settle(
        self,
        entries: Sequence[Entry],
        how: FinalOutcome,
        event: str = "",
        ended: Ended | None = None,
    ) -> None:
        """Give messages their outcome: for a turn under its newest, else once in each place."""
        await self._finish(
            await self._outcomes(entries, how, ended), event or how.state, how.reason
        )

    async def keep_work(self, entries: Sequence[Entry], ended: Ended) -> None:
        """Of an attempt that has no outcome, though its tools have run."""
        if ended.tools and (work := handover.work_done(ended, entries[-1].message)):
            await self._store.write_lazily(inbox.add_work, {e.message.root for e in entries}, work)

    async def _outcomes(
        self, entries: Sequence[Entry], how: FinalOutcome, ended: Ended | None
    ) -> list[Outcome]:
        groups: dict[str, list[Entry]] = {}
        for entry in entries:
            groups.setdefault("" if ended else entry.message.place, []).append(entry)
        text = redact(how.text)
        if ended and self.session.expired:
            text = f"{EXPIRED}\n\n{text}"
            self.change(expired=False)
        outcomes = []
        for group in groups.values():
            last = group[-1]
            id, began = f"{last.message.id}:{last.seq}", group[0].received_at
            reply = Reply(
                id,
                last.message,
                text,
                ended,
                self.session,
                began,
                covers=tuple(entry.message.id for entry in group),
                from_agent=how.state == "answered",
                files=ended.files if ended else (),
                choices=how.choices,
                public=how.public and len(groups) == 1,
            )
            posts = await self._compose(reply)
            work = handover.work_done(ended, last.message) if ended else ""
            roots = {entry.message.root for entry in group}
            for is_command in {bool(entry.message.command) for entry in group}:
                ids = [e.message.id for e in group if bool(e.message.command) == is_command]
                state = "obeyed" if is_command and not ended else how.state
                outcomes.append(
                    Outcome(ids, state, how.reason, reply.id, posts, roots=roots, work=work)
                )
        return outcomes

    async def settle_stale(self, max_age: float, started_at: float) -> None:
        """One notice stands for all that was already too old when it was posted."""
        waiting = await self._store.read(inbox.waiting, self.session.key)
        stale = [entry for entry in waiting if is_stale(entry, max_age, started_at)]
        if not stale:
            self._queue = None
            return
        if stale[-1].message.sent_at + max_age >= self.session.stale_notice_at:
            self.change(stale_notice_at=now())
        text = (
            f"⚠️ I was away, and have not acted on messages here that are over {span(max_age)} "
            "old. Send again whatever still matters."
        )
        ids, reason = [entry.message.id for entry in stale], "older than --max-message-age"
        id = f"{self.session.key}:{self.session.stale_notice_at}"
        reply = Reply(id, stale[-1].message, text, covers=tuple(ids[: inbox.MAX_BATCH]))
        outcome = Outcome(ids, "stale", reason, reply.id, await self._chat.compose(reply))
        await self._finish([outcome], "stale", reason)

    async def post(self, reply: Reply) -> None:
        """Say something that is not a message's outcome."""
        await self._store.write(outbox.add, self.session.key, reply.id, await self._compose(reply))

    async def record_approval(
        self,
        shown: approvals.Shown | None,
        replies: Sequence[Reply],
        *,
        event: str,
        detail: str,
        answer: tuple[Entry, FinalOutcome] | None = None,
    ) -> None:
        """A request is opened, or with None closed, together with its posts and its answer."""
        outcomes = []
        if answer:
            outcomes = await self._outcomes([answer[0]], answer[1], None)
        posts = {reply.id: await self._compose(reply) for reply in replies}
        await self._store.write(
            approvals.change,
            self.session,
            shown=shown,
            posts=posts,
            outcomes=outcomes,
            event=event,
            detail=detail,
        )
        self._queue = None
        log.info("%s %s", event, detail.partition(":\n")[0])  # What follows is people's text.

    async def _compose(self, reply: Reply) -> list[Json]:
        return await self._chat.compose(reply) if reply.to.place else []

    async def _finish(self, outcomes: list[Outcome], event: str, reason: str) -> None:
        self._queue = None
        ids = [id for outcome in outcomes for id in outcome.ids]
        detail = " ".join(ids if len(ids) <= 3 else [*ids[:3], "…"])
        if reason:
            detail += f": {reason}"
        await self._store.write(turns.finish, self.session, outcomes, event, detail)
        log.info("%s %s", event, detail)


def is_stale(entry: Entry, max_age: float, started_at: float) -> bool:
    """Only time that we were away counts: waiting behind other work makes nothing stale."""
    late_by = max(entry.received_at, started_at) - entry.message.sent_at
    return late_by > max_age and not entry.message.command
