"""The `conversations` actor: starts an actor for each key that has work, and hands out slots."""

import logging
import math

import attrs
import trio

from buzzactors.acp.messages import LateText
from buzzactors.actors import Mailbox, Node, OverBudget, Spec, Stop
from buzzactors.base.clock import now
from buzzactors.conversation import budget
from buzzactors.conversation.actor import Conversation
from buzzactors.conversation.conversation_store import ConversationStore
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.retry_policy import FinalOutcome
from buzzactors.conversation.scheduler import Convicted, Paused, Scheduler, SlotRequest
from buzzactors.store import admission, inbox
from buzzactors.store.records import Command, InboxChanged, Rescan, chat_of

log = logging.getLogger(__name__)

# Actors beyond those that can hold a session. Further work waits on disk, costing only its key.
WAITING_ROOM = 256
RESTART_BUDGET = 5
PARKED = (
    "⚠️ This conversation keeps failing inside the bridge and is parked; the operator's log says "
    "why. Its session is kept, and the next message tries again."
)


def conversations(deps: Dependencies) -> Spec:
    deps.store.subscribe(InboxChanged, deps.host)
    return Spec("conversations", lambda node: _Actor(deps, node).run(), deps.host, grace=6)


class _Actor:
    def __init__(self, deps: Dependencies, node: Node) -> None:
        options, children = deps.options, deps.agent.options.agents
        self._deps = deps
        self._node = node
        self._scheduler = Scheduler(children, options.max_sessions, options.max_concurrent_turns)
        self._capacity = children * options.max_sessions + WAITING_ROOM
        self._mailboxes: dict[str, Mailbox] = {}
        self._outside: dict[str, None] = {}  # keys with work and no actor yet, oldest first
        self._last_work = trio.current_time()
        self._stopping = False
        self._metered = budget.Metered(cost=False, tokens=False)

    async def run(self) -> None:
        self._node.children.clear()
        self._deps.host.notify(Rescan())
        self._node.ready()
        async with trio.open_nursery() as self._actors:
            while self._mailboxes or not self._stopping:
                wake_at = min(self._scheduler.next_change(trio.current_time()), self._exit_at())
                first = await self._deps.host.receive_by(wake_at)
                for envelope in [first, *self._deps.host.drain()] if first else []:
                    await self._handle(envelope.message)
                    envelope.reply()  # any request is a health check
                self._assign()
                if trio.current_time() >= self._exit_at():
                    log.info("no work for --exit-after-inactivity seconds")
                    self._last_work = math.inf
                    self._deps.shut_down()

    async def _handle(self, message: object) -> None:
        match message:
            case InboxChanged(key):
                self._wake(key)
            case Rescan():
                for key in await self._deps.store.read(inbox.waiting_keys):
                    self._wake(key)
            case SlotRequest() | Paused() | Convicted():
                if isinstance(message, SlotRequest):
                    if self._deps.chats[chat_of(message.key)].policy.attended and message.turn:
                        self._last_work = trio.current_time()
                    if message.key not in self._mailboxes:
                        message = SlotRequest(message.key)
                self._scheduler.update(message)
            case budget.Metered(cost, tokens):
                self._note_metering(cost=cost, tokens=tokens)
            case LateText():
                await self._post_late_text(message)
            case Stop(deadline):
                self._stopping = True
                for node in self._node.children.values():
                    self._actors.start_soon(node.stop, 0.95 * (deadline - trio.current_time()))

    def _note_metering(self, *, cost: bool, tokens: bool) -> None:
        self._metered = budget.Metered(self._metered.cost or cost, self._metered.tokens or tokens)
        trouble = budget.trouble(self._deps.options, self._metered)
        if trouble and trouble != self._node.trouble:
            log.warning("%s", trouble)
        self._node.trouble = trouble

    def _assign(self) -> None:
        if not self._stopping:
            for key, order in self._scheduler.assign(trio.current_time()):
                self._tell(key, order)
        self._node.figures["turns_running"] = len(self._scheduler.running)
        self._node.figures["turns_waiting"] = len(self._scheduler.waiting) + len(self._outside)

    def _exit_at(self) -> float:
        patience = self._deps.options.exit_after_inactivity
        busy = self._scheduler.running or self._scheduler.waiting
        return self._last_work + patience if patience and not busy else math.inf

    def _tell(self, key: str, message: object) -> None:
        if key in self._mailboxes:
            self._mailboxes[key].notify(message)

    def _wake(self, key: str) -> None:
        if key in self._mailboxes:
            self._tell(key, InboxChanged(key))
        elif self._stopping or chat_of(key) not in self._deps.chats:
            return
        elif len(self._mailboxes) >= self._capacity:
            self._outside[key] = None
        else:
            self._outside.pop(key, None)
            self._mailboxes[key] = mailbox = Mailbox(16)

            async def run(node: Node) -> None:
                await Conversation(key, self._deps, mailbox, node).run()

            self._node.children[key] = node = Node(Spec(key, run, mailbox, budget=RESTART_BUDGET))
            self._actors.start_soon(self._host, key, node)

    async def _host(self, key: str, node: Node) -> None:
        try:
            await node.run()
        except OverBudget as reason:
            await self._park(key, reason)
        del self._mailboxes[key], self._node.children[key]
        self._node.figures["child_restarts"] = (
            self._node.figures.get("child_restarts", 0) + node.restarts
        )
        self._deps.host.notify(SlotRequest(key))
        if self._outside:
            self._wake(next(iter(self._outside)))
        # A message that came just as the actor ended was told to a mailbox that nobody reads.
        if await self._deps.store.read(inbox.depth, key):
            self._wake(key)

    async def _park(self, key: str, reason: OverBudget) -> None:
        log.error("parked: %s", reason)
        own_store = await ConversationStore.open(
            self._deps.store, self._deps.chats[chat_of(key)], key
        )
        entries = (await own_store.queue()).commands + await self._deps.store.read(
            inbox.waiting, key
        )
        await own_store.settle(entries, FinalOutcome("failed", PARKED, str(reason)), "park")

    async def _post_late_text(self, late: LateText) -> None:
        if asked := await self._deps.store.read(inbox.last_asked, late.key):
            say = Command("say", late.text)
            message = attrs.evolve(asked, id=f"{asked.id}+{now()}", text="", command=say)
            await self._deps.store.write(admission.admit, [message])
