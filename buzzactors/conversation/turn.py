"""One attempt at a turn: gathering its context, prompting, and taking in what comes meanwhile."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

import attrs
import trio

from buzzactors.acp import messages as acp
from buzzactors.acp.messages import Ended, Ending, Trace
from buzzactors.actors import ActorDied
from buzzactors.base.clock import now
from buzzactors.base.text import Json, file_name
from buzzactors.chat import attachments
from buzzactors.chat.interface import AttachmentBlocks, Chat, HistoryMessage, Policy, PromptInput
from buzzactors.conversation import handover, workspace
from buzzactors.conversation.dependencies import Dependencies, TurnReport
from buzzactors.conversation.retry_policy import MAX_ATTEMPTS
from buzzactors.conversation.scheduler import SUSPECT_AT
from buzzactors.store import inbox
from buzzactors.store.inbox import Queue
from buzzactors.store.records import Entry, Message, Session

AGENT_RESTARTED = Ended(Ending.INTERRUPTED, "the agent actor restarted")


def next_batch(queue: Queue, policy: Policy, *, superseded: bool) -> list[Entry]:
    """The messages of the next turn. An unfinished turn comes first, and alone."""
    entries = queue.started + queue.fresh if superseded else queue.started or queue.fresh
    if entries and entries[0].crashes >= SUSPECT_AT:
        return entries[:1]  # so that the poisonous one takes no neighbour with it
    batch: list[Entry] = []
    characters = 0
    for entry in entries:
        characters += len(entry.message.text)
        full = len(batch) >= policy.max_batch or characters > policy.max_batch_characters
        if batch and ((full and not entry.attempts) or entry.message.command):
            break
        batch.append(entry)
    return batch


class Turn:
    def __init__(
        self,
        deps: Dependencies,
        chat: Chat,
        entries: Sequence[Entry],
        opened: acp.Opened,
        cwd: Path,
    ) -> None:
        self.resumed = sum(bool(entry.attempts) for entry in entries)
        self.entries = [attrs.evolve(entry, attempts=entry.attempts + 1) for entry in entries]
        self.began = now()
        self.interrupted = False
        self.steerable = opened.steerable
        self.remarks: list[str] = []  # lines that lead its outcome
        self._system_prompt, self._takes_images, self._cwd = (
            opened.system_prompt,
            opened.takes_images,
            cwd,
        )
        self._deps = deps
        self._chat = chat
        self._key = entries[0].message.key
        self._preparing = trio.CancelScope()

    @property
    def trusted(self) -> bool:
        return all(entry.message.trusted for entry in self.entries)

    def could_take(self, queue: Queue) -> list[Entry]:
        """The waiting messages that this turn's one outcome could serve too."""
        worn_out = self.entries[0].attempts >= MAX_ATTEMPTS // 2
        if self.interrupted or worn_out or len(queue.started) != len(self.entries):
            return []
        return next_batch(queue, self._chat.policy, superseded=True)[len(self.entries) :]

    async def run(self, session: Session, *, superseded: bool) -> Ended:
        messages = [entry.message for entry in self.entries]
        # Nothing is fetched or saved for a guest who will not be served.
        if not self.trusted and (refusal := await self._refusal_of_guests()):
            return refusal
        self._trace(session, "turn_started", triggeringEventIds=[m.id for m in messages])
        try:
            with self._preparing:
                context = await self._context(session)
                if self._chat.policy.context_limit:
                    context += await handover.earlier_work(self._deps.store, messages[-1], session)
                attachment_blocks = await self._unpack(messages)
                prompt_input = PromptInput(
                    messages, context, self.resumed, superseded, attachment_blocks=attachment_blocks
                )
                built = await self._chat.build_prompt(prompt_input)
            ended = Ended(Ending.CANCELLED)
            if not self.interrupted:
                preface = () if session.turns else tuple(map(acp.text_block, self._system_prompt))
                ended = await self._ask(
                    session,
                    preface,
                    acp.Prompt(self._key, built.blocks, built.command, guest=not self.trusted),
                )
        except ActorDied:
            ended = AGENT_RESTARTED
        if ended.links:
            ended = await self._with_linked_files(ended)
        if ended.ending in (Ending.FINISHED, Ending.CANCELLED):
            self._trace(session, "turn_completed")
        else:
            self._trace(
                session, "turn_error", outcome=ended.ending.name.lower(), error=ended.detail
            )
        return ended

    async def _refusal_of_guests(self) -> Ended | None:
        try:
            return await self._deps.agent.mailbox.ask(acp.CheckGuests(self._key))
        except ActorDied:
            return AGENT_RESTARTED

    def report(self, outcome: str, ended: Ended) -> None:
        waited = self.began - self.entries[0].received_at
        self._deps.report(
            TurnReport(outcome, waited, now() - self.began, ended.usage or acp.Usage())
        )

    async def interrupt(self) -> None:
        self.interrupted = True
        self._preparing.cancel()
        await self._deps.agent.mailbox.send(acp.CancelTurn(self._key))

    async def stop_over_budget(self, spent: str, *, estimated: bool) -> None:
        self.interrupted = True
        ending = Ending.SEEMS_OVER_BUDGET if estimated else Ending.OVER_BUDGET
        await self._deps.agent.mailbox.send(acp.CancelTurn(self._key, ending, spent))

    async def _unpack(self, messages: Sequence[Message]) -> dict[str, AttachmentBlocks]:
        attachment_blocks = {}
        for message in messages:
            if message.attachments:
                blocks = await attachments.unpack(
                    self._chat,
                    message,
                    self._cwd,
                    self._takes_images,
                    off_limits=workspace.off_limits(self._deps),
                )
                attachment_blocks[message.id] = blocks
                self.remarks += blocks.remarks
        return attachment_blocks

    async def _with_linked_files(self, ended: Ended) -> Ended:
        files = list(ended.files)
        for uri in ended.links:
            try:
                path = Path(unquote(urlsplit(uri).path))
                files.append(await workspace.read_file(self._deps, self._cwd, path))
            except ValueError as error:
                self.remarks.append(f"⚠️ Skipped `{file_name(uri)}`: {error}.")
        return attrs.evolve(ended, files=tuple(files))

    async def steer(self, entries: Sequence[Entry]) -> bool:
        built = await self._chat.build_prompt(
            PromptInput([e.message for e in entries], steering=True)
        )
        try:
            joined = not built.command and await self._deps.agent.mailbox.ask(
                acp.Steer(self._key, built.blocks)
            )
        except ActorDied:
            joined = False
        if joined:
            self.entries += entries
        self.steerable = bool(joined)
        return self.steerable

    async def _ask(self, session: Session, preface: tuple[Json, ...], prompt: acp.Prompt) -> Ended:
        agent, initial = self._deps.agent.mailbox, self._deps.options.initial_message
        if initial and self._chat.policy.attended and not session.turns and not self.resumed:
            ended = await agent.ask(
                attrs.evolve(prompt, blocks=(*preface, acp.text_block(initial)), command="")
            )
            if self.interrupted or ended.ending is not Ending.FINISHED:
                return Ended(Ending.CANCELLED if self.interrupted else ended.ending, ended.detail)
            preface = ()
        return await agent.ask(attrs.evolve(prompt, blocks=(*preface, *prompt.blocks)))

    async def _context(self, session: Session) -> list[HistoryMessage]:
        """For a new session the conversation so far; later, only what it did not hear."""
        store, limit = self._deps.store, self._chat.policy.context_limit
        newest, unheard = self.entries[-1], None
        if not limit:
            return []
        if session.turns:
            after = max(session.heard_seq, session.reset_seq)
            unheard = await store.read(inbox.overheard, self._key, after, newest.seq, limit)
            if not unheard:
                return []
        if not (
            history := await self._chat.fetch_history(newest.message, unheard, lost=session.expired)
        ):
            return []
        ids = [said.about or said.id for said in history]
        fit = await store.read(inbox.fit_for_context, ids, self._key, session.reset_seq)
        return [said for said, id in zip(history, ids, strict=True) if id in fit]

    def _trace(self, session: Session, kind: str, **payload: object) -> None:
        self._chat.trace(Trace(kind, self._key, payload, session.session_id))
