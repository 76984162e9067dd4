"""The heartbeat: a conversation with nobody, whose answers go nowhere."""

from collections.abc import Callable

import trio

from buzzactors.acp.messages import SessionSetup, Trace, text_block
from buzzactors.actors import Node, Spec
from buzzactors.base.clock import iso, now
from buzzactors.base.text import Json
from buzzactors.buzz.chat import Buzz
from buzzactors.chat.intake import admit
from buzzactors.chat.interface import (
    BuiltPrompt,
    Chat,
    Delivered,
    Delivery,
    Policy,
    PromptInput,
    Reply,
)
from buzzactors.store import inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Message, Post

_CHECK_FEED = (
    "Run `buzz feed get` and deal with any approval or mention that still needs you. "
    "If there is none, end the turn."
)
_CHECK_WORK = "If work of yours is unfinished, carry on with it. Otherwise end the turn."


class Heartbeat(Chat):
    name = "heartbeat"
    identity = ""
    policy = Policy(context_limit=0, attended=False)

    def __init__(self, buzz: Buzz, store: Store, agent_is_asleep: Callable[[], bool]) -> None:
        super().__init__()
        self._buzz = buzz
        self._store = store
        self._agent_is_asleep = agent_is_asleep

    def listeners(self) -> list[Spec]:
        return [Spec("heartbeat.timer", self._beat)]

    async def _beat(self, node: Node) -> None:
        options = self._buzz.options
        default = _CHECK_FEED if options.share_key else _CHECK_WORK
        text = options.heartbeat_prompt or options.heartbeat_prompt_file or default
        node.ready()
        while True:
            await trio.sleep(options.heartbeat_interval)
            if not self._agent_is_asleep() and await self._store.read(inbox.is_empty):
                beat = Message(f"heartbeat-{now()}", self.name, "", text, now(), "", trusted=True)
                await admit(self._store, [beat])

    async def session_setup(self, message: Message) -> SessionSetup:
        return await self._buzz.setup_builder.build(None)

    async def build_prompt(self, prompt_input: PromptInput) -> BuiltPrompt:
        text = f"[Heartbeat]\nTime: {iso(now())}\nNobody will read your answer.\n"
        return BuiltPrompt((text_block(text + prompt_input.messages[-1].text),))

    async def compose(self, reply: Reply) -> list[Json]:
        return []

    async def deliver(self, post: Post) -> Delivery:
        return Delivered("")

    def trace(self, trace: Trace) -> None:
        self._buzz.trace(trace)
