"""Buzz as the core sees it: this file only joins the folder's parts."""

from collections.abc import Sequence
from functools import partial

import attrs

from buzzactors.acp.messages import SessionSetup, Trace
from buzzactors.actors import Mailbox, Spec
from buzzactors.base.network import Network
from buzzactors.base.text import Json
from buzzactors.base.visible import inline_code
from buzzactors.buzz import keys, media, prompt
from buzzactors.buzz.context import fetch_history
from buzzactors.buzz.events import Event
from buzzactors.buzz.listener import Listener
from buzzactors.buzz.observer import MODEL_TOPIC, Observer
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.people import People
from buzzactors.buzz.posting import Poster
from buzzactors.buzz.relay import Relay
from buzzactors.buzz.session_setup import SetupBuilder
from buzzactors.buzz.signals import BuzzSignals
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.chat.interface import (
    BuiltPrompt,
    Chat,
    Delivery,
    HistoryMessage,
    Policy,
    PromptInput,
    Reply,
)
from buzzactors.chat.signals import signals_actor
from buzzactors.store import chats
from buzzactors.store.actor import Store
from buzzactors.store.records import Attachment, Message, Post


class Buzz(Chat):
    name = "buzz"

    def __init__(
        self,
        options: BuzzOptions,
        reply_policy: ReplyPolicy,
        store: Store,
        network: Network,
        agent: Mailbox,
    ) -> None:
        assert options.keys
        super().__init__()
        self.options = options
        self.identity = options.keys.public
        self.policy = Policy(
            options.multiple_event_handling,
            context_limit=options.context_message_limit,
            can_approve=bool(options.owner),
        )
        self.wants_traces = options.relay_observer and bool(options.owner)
        self._store = store
        self._relay = relay = Relay(options.relay_url, options.keys, options.auth_tag, network)
        self._people = People(relay)
        self.setup_builder = SetupBuilder(options, relay)
        self._poster = Poster(options, relay, self._people, store)
        self._listener = Listener(options, reply_policy, relay, self._people, store, self._overhear)
        self._observer = Observer(options, relay, store, agent) if self.wants_traces else None

    def links(self) -> list[Spec]:
        signals = partial(
            BuzzSignals, self.options, self._relay, self._store, self._listener.listening
        )
        return [self._relay.link(self._store), signals_actor(self, self._store, signals)]

    def listeners(self) -> list[Spec]:
        return [self._listener.spec(), *([self._observer.spec()] if self._observer else [])]

    async def session_setup(self, message: Message) -> SessionSetup:
        origin = Origin.of(message)
        setup = await self.setup_builder.build(origin)
        if self._observer and (
            model := await self._store.read(chats.note, MODEL_TOPIC, origin.channel)
        ):
            return attrs.evolve(setup, model=model)
        return setup

    async def fetch_history(
        self, message: Message, ids: Sequence[str] | None, *, lost: bool
    ) -> list[HistoryMessage]:
        origin = Origin.of(message)
        if lost and message.in_thread and not origin.root:  # It is its own thread's root.
            origin = attrs.evolve(origin, root=origin.event_id)
        if origin.root or origin.is_dm or lost:
            return await fetch_history(self._relay, origin, ids)
        return []

    async def name_author(self, message: Message) -> str:
        name = (await self._people.names([message.author]))[message.author]
        npub = keys.npub(message.author)
        return f"{inline_code(name)} ({npub})" if name else npub

    async def fetch(self, message: Message, attachment: Attachment) -> bytes:
        return await media.download(self._relay, attachment)

    async def build_prompt(self, prompt_input: PromptInput) -> BuiltPrompt:
        names = await self._people.names(prompt.people_in(prompt_input))
        return prompt.build_prompt(
            prompt_input, names, self.policy.context_limit, has_cli=self.options.share_key
        )

    async def compose(self, reply: Reply) -> list[Json]:
        return await self._poster.compose(reply)

    async def deliver(self, post: Post) -> Delivery:
        return await self._poster.deliver(post.payload)

    def trace(self, trace: Trace) -> None:
        if self._observer:
            self._observer.trace(trace)

    def _overhear(self, event: Event) -> None:
        self.setup_builder.overhear(event)
        if self._observer:
            self._observer.overhear(event)
