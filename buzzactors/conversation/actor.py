"""The actor of one conversation: decides what comes next, and performs the lifecycle's effects."""

import math
from collections.abc import Sequence

import attrs
import trio

from buzzactors.acp import messages as acp
from buzzactors.acp.messages import Ended, Ending, Opened, SessionLost
from buzzactors.actors import Mailbox, Node, Stop
from buzzactors.conversation import (
    budget,
    commands,
    handover,
    opening,
    retry_policy,
    roles,
    workspace,
)
from buzzactors.conversation import lifecycle as life
from buzzactors.conversation.approvals import Approvals
from buzzactors.conversation.conversation_store import ConversationStore, is_stale
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.lifecycle import Effect, Event, State
from buzzactors.conversation.retry_policy import FinalOutcome, Retry
from buzzactors.conversation.scheduler import Convicted, Excused, SlotGranted, SlotRequest
from buzzactors.conversation.turn import Turn, next_batch
from buzzactors.store import inbox
from buzzactors.store.inbox import Queue
from buzzactors.store.records import Entry, InboxChanged, Reading, Session, chat_of

# The share of a shutdown's time that a running turn gets; the rest is for cancelling it.
DRAIN_SHARE = 0.85
_SUSPENDED_AS = {
    life.Evict: "evict",
    life.Idle: "idle",
    life.Shutdown: "shutdown",
    SessionLost: "lost",
}


class Conversation:
    def __init__(self, key: str, deps: Dependencies, mailbox: Mailbox, node: Node) -> None:
        self._key = key
        self._deps = deps
        self._mailbox = mailbox
        self._node = node
        self._chat = deps.chats[chat_of(key)]
        self._agent = deps.agent.mailbox
        self._state = State.CLOSED
        self._postponed: list[Event] = []
        self._slot_request: SlotRequest | None = None  # as last sent, while it still holds
        self._child: int | None = None  # in which our slot is, once it is granted
        self._excused: SlotRequest | None = None
        self._work: list[Entry] = []
        self._opening = trio.CancelScope()
        self._turn: Turn | None = None
        self._superseded = self._was_cut_off = False
        self._failures = self._trials_outlasted = 0
        self._idle_at = self._retry_at = self._interrupt_at = math.inf

    async def run(self) -> None:
        try:
            self._own_store = await ConversationStore.open(self._deps.store, self._chat, self._key)
            self._approvals = Approvals(self._deps, self._chat, self._own_store)
            await self._approvals.recover()
            self._node.ready()
            async with trio.open_nursery() as self._jobs:
                await self._advance()
                while self._state is not State.ENDED:
                    await self._receive()
                    await self._advance()
                self._jobs.cancel_scope.cancel()
        finally:
            self._chat.progress.pop(self._key, None)
            self._deps.host.notify(SlotRequest(self._key))
            if self._state is not State.ENDED:
                self._agent.notify(acp.Close(self._key))

    # What comes in

    async def _receive(self) -> None:
        approvals = self._approvals
        timers = (self._idle_at, self._retry_at, self._interrupt_at)
        envelope = await self._mailbox.receive_by(min(*timers, approvals.deadline))
        match message := envelope.message if envelope else None:
            case None:
                await self._on_timer(trio.current_time())
            case InboxChanged():
                self._own_store.inbox_changed()
            case SlotGranted():
                if message.request is self._slot_request:
                    self._child = message.child
                    self._chat.progress.pop(self._key, None)
            case Excused():
                self._excused = message.request
                self._trials_outlasted += message.outlasted_trial
            case acp.PermissionAsked():
                await approvals.consider(message)
            case acp.PermissionRefused():
                await approvals.explain_denial(message.reason)
            case acp.PermissionWithdrawn():
                await approvals.withdraw(message.request)
            case acp.UsageReported():
                await self._watch_budget()
            case acp.UsageEstimated(tokens):
                await self._watch_budget(tokens)
            case Stop(deadline):
                await self._step(life.Shutdown(deadline))
            case _:
                await self._step(message)

    async def _on_timer(self, now: float) -> None:
        if now >= self._retry_at:
            self._retry_at = math.inf
        elif now >= self._interrupt_at and self._turn:
            self._interrupt_at = math.inf
            await self._turn.interrupt()
        elif now >= self._approvals.deadline:
            await self._approvals.on_deadline()
        elif now >= self._idle_at:
            await self._step(life.Idle())

    async def _watch_budget(self, unreported_tokens: int = 0) -> None:
        if not (turn := self._turn) or turn.interrupted:
            return
        if spent := await budget.overrun(self._deps, unreported_tokens):
            await turn.stop_over_budget(spent, estimated=bool(unreported_tokens))

    # What to do next

    async def _advance(self) -> None:
        """Do whatever the inbox and the state allow, until something has to be waited for."""
        while self._state is not State.ENDED:
            queue = await self._own_store.queue()
            if command := self._next_command(queue):
                await self._obey(command)
            elif self._turn:
                return await self._meet_latecomers(self._turn, queue)
            elif self._state is State.OPENING or not await self._take_up(queue):
                return None

    def _next_command(self, queue: Queue) -> Entry | None:
        in_its_turn = [] if queue.started or self._turn else queue.fresh[:1]
        has_session = self._state in (State.READY, State.BUSY)
        postponed = [e.command for e in self._postponed if isinstance(e, life.Cancel | life.Reset)]
        for entry in queue.commands + in_its_turn:
            command = entry.message.command
            if not command or (command.name in commands.CHOOSERS and not has_session):
                continue
            if entry not in postponed:
                return entry
        return None

    async def _obey(self, entry: Entry) -> None:
        assert entry.message.command
        name = entry.message.command.name
        if name == "cancel":
            return await self._cancel(entry)
        if name in ("approve", "deny"):
            return await self._approvals.answer(entry, allow=name == "approve")
        if name in ("reset", *commands.CHOOSERS) and not entry.message.trusted:
            waiting = await self._deps.store.read(inbox.waiting, self._key)
            if refusal := roles.refusal(entry.message, self._own_store.session, waiting):
                return await self._refuse(entry, refusal)
        if name == "reset":
            return await self._step(life.Reset(entry))
        confirmation = await commands.carry_out(entry, self._deps, self._own_store, self._state)
        await self._own_store.settle([entry], confirmation, name)
        if name == "shutdown" and not commands.is_from_before_start(entry, self._deps):
            self._deps.shut_down()

    async def _cancel(self, command: Entry) -> None:
        waiting = await self._deps.store.read(inbox.waiting, self._key)
        targets = roles.to_cancel(command, waiting)
        seqs = frozenset(entry.seq for entry in targets)
        if not targets and not command.message.trusted and waiting:
            await self._refuse(command, roles.NOT_YOUR_TURN)
        elif any(entry.seq in seqs for entry in (self._turn.entries if self._turn else self._work)):
            await self._step(life.Cancel(command, seqs))
        else:
            await self._confirm_cancel(command, targets)

    async def _refuse(self, command: Entry, words: str) -> None:
        await self._own_store.settle(
            [command], FinalOutcome("obeyed", words, "a guest may not"), "refuse"
        )

    async def _take_up(self, queue: Queue) -> bool:
        """Move the work at the front one step nearer its turn. Returns whether to look again."""
        options, started_at = self._deps.options, self._deps.started_at
        batch = next_batch(queue, self._chat.policy, superseded=self._superseded)
        # Any command that is left here waits for a session to be opened.
        self._work = work = queue.commands[:1] or batch
        if not work or self._retry_at < math.inf:
            return await self._rest()
        self._idle_at = math.inf
        if is_stale(work[0], options.max_message_age, started_at):
            await self._own_store.settle_stale(options.max_message_age, started_at)
        elif work[0].attempts >= retry_policy.MAX_ATTEMPTS:
            await self._conclude(Ended(Ending.INTERRUPTED, f"{work[0].attempts} attempts"), work)
        elif (
            0 < options.max_turns_per_session <= self._own_store.session.turns and not queue.started
        ):
            await self._step(life.Reset(None))
        elif not work[0].message.command and (
            hold := await budget.hold(self._deps, self._own_store, work[0])
        ):
            self._retry_at = trio.current_time() + hold
        elif self._child is None:
            await self._declare(turn=True)
            return False
        else:
            await self._step(life.Create() if self._state is State.CLOSED else life.StartTurn())
        return True

    async def _rest(self) -> bool:
        if self._state is State.CLOSED and not self._work:
            await self._step(life.Idle())  # with no session to keep warm, why wait
            return True
        await self._declare(turn=False)
        if not self._work and self._idle_at == math.inf:
            self._idle_at = trio.current_time() + self._deps.options.session_ttl
        return False

    async def _declare(self, *, turn: bool) -> None:
        has_session = self._state is State.READY
        if not self._slot_request or (self._slot_request.session, self._slot_request.turn) != (
            has_session,
            turn,
        ):
            crashes, seq = (self._work[0].crashes, self._work[-1].seq) if turn else (0, 0)
            self._slot_request = SlotRequest(
                self._key,
                has_session,
                turn,
                crashes,
                seq,
                trio.current_time(),
                self._trials_outlasted,
            )
            self._child = None
            self._chat.progress.pop(self._key, None)
            if turn:
                self._chat.progress[self._key] = acp.Progress(self._key, waiting_for_slot=True)
            await self._deps.host.send(self._slot_request)

    async def _meet_latecomers(self, turn: Turn, queue: Queue) -> None:
        if self._postponed or not (new := turn.could_take(queue)):
            return
        mode, first = self._chat.policy.mid_turn, new[0].message
        if mode == "steer" and turn.steerable:
            if any(entry.message.attachments for entry in new):
                return  # fetching them here would keep the controls waiting
            seen = [attrs.evolve(entry, attempts=1) for entry in new]
            self._add_people(new)
            await self._own_store.record("steer", new[-1].message.id, seen)
            if not await turn.steer(seen):
                await self._own_store.record("wait", "the agent takes no steering now", new)
        elif mode == "interrupt" or (mode == "owner-interrupt" and first.from_owner):
            self._superseded = True
            await turn.interrupt()

    # The lifecycle's effects

    async def _step(self, event: Event) -> None:
        before = self._state
        self._state, effects = life.step(before, event)
        self._node.state = self._state.name.lower()
        for effect in effects:
            await self._perform(effect, event)
        if self._state is not before:
            self._idle_at = math.inf
            if self._state is State.CLOSED or before is State.BUSY:
                self._slot_request = self._child = None
            postponed, self._postponed = self._postponed, []
            for waiting in postponed:
                if self._state is not State.ENDED:
                    await self._step(waiting)

    async def _perform(self, effect: Effect, event: Event) -> None:
        match effect, event:
            case Effect.OPEN, _ if self._child is not None:
                await self._inherit_model(self._work[-1])
                self._opening = trio.CancelScope()
                self._jobs.start_soon(self._open, self._opening, self._work, self._child)
            case Effect.REMEMBER, Opened():
                await self._remember(event)
            case Effect.RUN, _:
                await self._start_turn()
            case Effect.CONCLUDE, life.OpenFailed(ended):
                await self._conclude(ended, self._work)
            case Effect.CONCLUDE, life.TurnEnded(ended):
                await self._end_turn(ended)
            case Effect.INTERRUPT, _ if self._turn:
                await self._turn.interrupt()
            case Effect.DRAIN, life.Shutdown(deadline):
                now = trio.current_time()
                self._interrupt_at = now + DRAIN_SHARE * (deadline - now)
            case Effect.ABORT, _:
                self._opening.cancel()
                await self._agent.send(acp.Close(self._key, for_good=True))
            case Effect.CLOSE, _:
                # The agent keeps a key's requests in order, so the close needs no waiting for.
                await self._agent.send(acp.Close(self._key, isinstance(event, life.Reset)))
                if not isinstance(event, life.Evict):
                    await workspace.tidy(self._deps, self._key)
            case Effect.SUSPEND, _:
                self._own_store.change(state="closed")
                await self._own_store.note(_SUSPENDED_AS[type(event)])
            case Effect.DROP, life.Cancel(command, targets):
                await self._drop(command, targets)
            case Effect.FORGET, life.Reset(command):
                await self._forget(command)
            case Effect.POSTPONE, _:
                if event not in self._postponed:
                    self._postponed.append(event)
            case _:
                raise life.IllegalMove(f"{effect.name} cannot follow {event}")

    async def _inherit_model(self, entry: Entry) -> None:
        store, own_store = self._deps.store, self._own_store
        own_store.change(
            model=await handover.inherited_model(store, entry.message, own_store.session)
        )

    async def _open(self, scope: trio.CancelScope, work: list[Entry], child: int) -> None:
        with scope:
            result = await opening.open_session(
                self._deps, self._own_store.session, work, child, self._mailbox
            )
            if not scope.cancel_called:
                self._mailbox.notify(
                    result if isinstance(result, Opened) else life.OpenFailed(result)
                )

    async def _remember(self, opened: Opened) -> None:
        own_store, before = self._own_store, self._own_store.session
        self._opened = opened
        own_store.change(session_id=opened.session_id, state="open", wipe=False, cut_off=False)
        own_store.change(starting_mode=opened.starting_mode)
        if lost := opened.is_new and bool(before.session_id and (before.turns or before.cut_off)):
            own_store.change(expired=True)
        if opened.is_new:
            own_store.change(turns=0)
        if opened.is_new or opened.session_id != before.session_id:
            own_store.change(reading=Reading())
        how = "started afresh" if lost else "new" if opened.is_new else "restored"
        await own_store.note("create", f"{opened.session_id} ({how})")

    async def _start_turn(self) -> None:
        own_store, superseded = self._own_store, self._superseded
        self._turn = turn = Turn(
            self._deps,
            self._chat,
            self._work,
            self._opened,
            workspace.directory(self._deps, self._work[-1].message),
        )
        self._approvals.begin_turn(turn)
        self._superseded = False
        self._was_cut_off = own_store.session.cut_off
        own_store.change(state="busy", cut_off=True)
        self._add_people(turn.entries)
        await own_store.record(
            "continue" if turn.resumed else "turn", turn.entries[-1].message.id, turn.entries
        )
        self._node.figures["turn_began"] = trio.current_time()

        async def run(session: Session) -> None:
            ended = await turn.run(session, superseded=superseded)
            self._mailbox.notify(life.TurnEnded(ended))

        self._jobs.start_soon(run, own_store.session)

    def _add_people(self, entries: Sequence[Entry]) -> None:
        authors = [entry.message.author for entry in entries]
        self._own_store.change(people=roles.with_people(self._own_store.session, authors))

    async def _end_turn(self, ended: Ended) -> None:
        assert self._turn
        await self._approvals.end_turn()
        own_store, session, turn = self._own_store, self._own_store.session, self._turn
        entries = turn.entries
        self._turn, self._interrupt_at = None, math.inf
        own_store.change(state="open")
        if ended.stop_reason:
            own_store.change(
                cut_off=False,
                turns=session.turns + 1,
                heard_seq=max(session.heard_seq, entries[-1].seq),
            )
        if ended.ending is Ending.NOT_OPEN:
            entries = [attrs.evolve(entry, attempts=entry.attempts - 1) for entry in entries]
        if ended.ending is Ending.NOT_FOR_GUESTS:
            own_store.change(cut_off=self._was_cut_off)
            # Trusted people's messages that shared the turn get one of their own.
            spared = [
                attrs.evolve(e, attempts=e.attempts - 1) for e in entries if e.message.trusted
            ]
            entries = [entry for entry in entries if not entry.message.trusted]
            if spared:
                await own_store.record("wait", "its turn had a guest's message too", spared)
        if ended.ending in retry_policy.CLOSING:
            self._postponed.insert(0, SessionLost())
        if ended.ending is Ending.AT_COST_CAP:
            ended = await budget.at_cost_cap(self._deps, ended)
        elif ended.ending is Ending.SEEMS_OVER_BUDGET:
            ended = await budget.after_estimate(self._deps, ended)
        if ended.usage:
            await own_store.read_usage()
        budget.tell_what_was_metered(self._deps, ended)
        self._chat.progress.pop(self._key, None)
        turn.report(await self._conclude(ended, entries, turn.remarks), ended)
        if ended.usage:
            await budget.warn(self._deps, own_store, entries[-1])

    async def _conclude(
        self, ended: Ended, entries: list[Entry], remarks: Sequence[str] = ()
    ) -> str:
        """Returns the outcome, or how the attempt ended if there will be another."""
        if ended.ending is Ending.CRASHED and self._excused is self._slot_request:
            ended = attrs.evolve(ended, ending=Ending.INTERRUPTED)
        if ended.ending is Ending.CRASHED:
            entries = [attrs.evolve(entry, crashes=entry.crashes + 1) for entry in entries]
        elif ended.ending is not Ending.CANCELLED:
            self._failures += 1
        failures = self._failures
        if ended.ending is Ending.INTERRUPTED:
            failures = max(failures, entries[0].attempts)
        match step := retry_policy.next_step(ended, crashes=entries[0].crashes, failures=failures):
            case Retry(after):
                self._retry_at = trio.current_time() + after if after else math.inf
                await self._own_store.keep_work(entries, ended)
                await self._own_store.record(ended.ending.name.lower(), ended.detail, entries)
                return ended.ending.name.lower()
            case FinalOutcome():
                self._failures = self._trials_outlasted = 0
                text = "\n\n".join(filter(None, ["\n".join(remarks), step.text]))
                await self._own_store.settle(entries, attrs.evolve(step, text=text), ended=ended)
                self._node.made_progress()
                if ended.ending is Ending.CRASHED:
                    await self._deps.host.send(Convicted())
                return step.state

    async def _drop(self, command: Entry, targets: frozenset[int]) -> None:
        """The turn may have ended by itself meanwhile, and the next one is not the cancel's."""
        self._start_afresh()
        waiting = await self._deps.store.read(inbox.waiting, self._key)
        await self._confirm_cancel(command, [entry for entry in waiting if entry.seq in targets])

    async def _confirm_cancel(self, command: Entry, dropped: list[Entry]) -> None:
        words = "Cancelled. The session is kept." if dropped else "Nothing was running here."
        await self._own_store.settle(
            [*dropped, command], FinalOutcome("cancelled", words), "cancel"
        )

    async def _forget(self, command: Entry | None) -> None:
        own_store = self._own_store
        own_store.change(
            session_id=None, state="closed", turns=0, wipe=True, cut_off=False, expired=False
        )
        if command is None:
            return await own_store.record("reset", "--max-turns-per-session")
        self._start_afresh()
        dropped = roles.to_reset(command, await self._deps.store.read(inbox.waiting, self._key))
        own_store.change(reset_seq=command.seq)
        # A chosen model or mode outlasts the reset, and stays the choice of whoever made it.
        if command.message.trusted and not (own_store.session.model or own_store.session.mode):
            own_store.change(people=())
        words = "Session reset: the next message here starts a new, empty one."
        if dropped:
            words += f" Unanswered messages cancelled: {len(dropped)}."
        await own_store.settle(
            [*dropped, command], FinalOutcome("cancelled", words, public=True), "reset"
        )

    def _start_afresh(self) -> None:
        self._retry_at, self._failures, self._superseded = math.inf, 0, False
