"""Discord as the core sees it: this file only joins the folder's parts."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from buzzactors.acp.messages import SessionSetup
from buzzactors.actors import Spec
from buzzactors.base.network import Network
from buzzactors.base.text import Json
from buzzactors.base.visible import inline_code
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.chat.interface import (
    AttachmentBlocks,
    BuiltPrompt,
    Chat,
    Delivery,
    HistoryMessage,
    Policy,
    PromptInput,
    Rejected,
    Reply,
    Unavailable,
)
from buzzactors.chat.signals import signals_actor
from buzzactors.discord import media, model, prompt, rendering
from buzzactors.discord.cron import CronRunner
from buzzactors.discord.drafts import Drafts
from buzzactors.discord.listener import Listener
from buzzactors.discord.model import Origin, Posting
from buzzactors.discord.options import DiscordOptions
from buzzactors.discord.posting import Poster
from buzzactors.discord.rest import Rest
from buzzactors.discord.signals import DiscordSignals, PendingReactions
from buzzactors.discord.writer import Writer
from buzzactors.store.actor import Store
from buzzactors.store.records import Attachment, Message, Post

BYTES_PER_TOKEN = 4


class Discord(Chat):
    name = "discord"
    identity = ""  # known once the listener has logged in

    def __init__(
        self, options: DiscordOptions, reply_policy: ReplyPolicy, store: Store, network: Network
    ) -> None:
        super().__init__()
        access = options.access
        self.policy = Policy(
            max_batch=access.max_buffered_messages,
            max_batch_characters=access.max_batch_tokens * BYTES_PER_TOKEN,
            can_approve=bool(access.owners),
            approval_hint="An owner can press a button.",
            post_size=1600,
            longest_listing=6000,
            longest_fence=3,
            image_side=1200,
        )
        self._options, self._store = options, store
        self._rest = rest = Rest(access.api_url, access.bot_token, network)
        self._pending_reactions, writer = PendingReactions(options.reactions), Writer(rest)
        drafts = Drafts(writer, store)
        self._poster = Poster(options, writer, drafts, store, self._pending_reactions.finished)
        self._signals = partial(DiscordSignals, writer, drafts, store, self._pending_reactions)
        self._listener = Listener(
            options,
            reply_policy,
            rest,
            store,
            self._pending_reactions.react,
            self._pending_reactions.saw_bot_in,
        )

    def links(self) -> list[Spec]:
        return [signals_actor(self, self._store, self._signals)]

    def listeners(self) -> list[Spec]:
        scheduled = bool(self._options.jobs or self._options.user_jobs)
        return [
            self._listener.spec(),
            *([CronRunner(self._options, self._rest, self._store).spec()] if scheduled else []),
        ]

    async def session_setup(self, message: Message) -> SessionSetup:
        return SessionSetup()

    async def fetch_history(
        self, message: Message, ids: Sequence[str] | None, *, lost: bool
    ) -> list[HistoryMessage]:
        """OpenAB shows the agent no history, so we do only in place of a session that is gone."""
        thread, postings = Origin.of(message).thread, []
        if not lost:
            return []
        with suppress(Unavailable, Rejected):
            me = await self._rest.me()
            postings = model.parse_all(
                await self._rest.call("GET", "/channels/{}/messages?limit=100", thread), Posting
            )
            if message.in_thread and len(postings) < 100:  # its first message is in the parent
                first = await self._rest.call(
                    "GET", "/channels/{}/messages/{}", message.channel, thread
                )
                postings += model.parse_all([first], Posting)
        said, asked = [], thread
        for posting in sorted(postings, key=lambda posting: int(posting.id)):
            ours = posting.author.id == me
            asked = asked if ours else posting.id
            if posting.type in model.SPOKEN and posting.content not in ("", rendering.PLACEHOLDER):
                said.append(
                    HistoryMessage(
                        posting.id,
                        posting.author.username,
                        posting.content,
                        model.time_of(posting.id),
                        asked if ours else "",
                    )
                )
        return said

    async def name_author(self, message: Message) -> str:
        name = Origin.of(message).sender.get("sender_name")
        return f"<@{message.author}>" + (f" ({inline_code(name)})" if name else "")

    async def fetch(self, message: Message, attachment: Attachment) -> bytes:
        if attachment.mime.startswith("audio/") and not self._options.stt.enabled:
            self._pending_reactions.react(Origin.of(message).channel, message.id, "🎤")
        return await media.download(self._rest, Origin.of(message), attachment)

    async def transcribe(self, attachment: Attachment, audio: bytes) -> AttachmentBlocks | None:
        stt = self._options.stt
        return (
            await media.transcribe(stt, self._rest.network, attachment, audio)
            if stt.enabled
            else None
        )

    async def build_prompt(self, prompt_input: PromptInput) -> BuiltPrompt:
        return prompt.build_prompt(prompt_input)

    async def compose(self, reply: Reply) -> list[Json]:
        return self._poster.compose(reply)

    async def deliver(self, post: Post) -> Delivery:
        return await self._poster.deliver(post)
