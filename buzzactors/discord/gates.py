"""Decides of each Discord message whether it starts a turn, and why not."""

import re
from contextlib import suppress

import attrs

from buzzactors.base.cache import Cache
from buzzactors.base.clock import iso, now
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.chat.interface import Rejected
from buzzactors.discord import model
from buzzactors.discord.model import Channel, Origin, Posting
from buzzactors.discord.options import MOST_BOT_TURNS, Access
from buzzactors.discord.rest import Rest
from buzzactors.store import admission
from buzzactors.store.actor import Store
from buzzactors.store.admission import NO_MENTION
from buzzactors.store.records import AdmissionConditions, Attachment, Following, Ignored, Message

NOT_ALLOWED = "its author is not in discord.allowed_users"
HISTORY_FRESH_FOR = 4 * 3600
_GITHUB = re.compile(r"https?://github\.com/([\w.-]+/[\w.-]+)/(?:issues|pull)/(\d+)\S*")


@attrs.frozen
class Company:
    """Who had posted in a thread when we first looked."""

    us: bool
    other_bot: bool


def thread_name(text: str) -> str:
    name = " ".join(_GITHUB.sub(r"\1#\2", text.replace("@(role)", "")).split())
    return f"{name[:40]}..." if len(name) > 40 else name or "New conversation"


def sender_context(
    id: str, name: str, shown: str, *, channel: str, thread: str, is_bot: bool, at: float
) -> dict[str, object]:
    return {
        "schema": "openab.sender.v1",
        "sender_id": id,
        "sender_name": name,
        "display_name": shown,
        "channel": "discord",
        "channel_id": channel,
        **({"thread_id": thread} if thread else {}),
        "is_bot": is_bot,
        "timestamp": iso(at),
    }


@attrs.frozen
class Gates:
    access: Access
    reply_policy: ReplyPolicy
    rest: Rest
    store: Store
    me: str
    first_start: int
    _company: Cache[str, Company] = attrs.field(factory=lambda: Cache(10_000))

    def serves(self, channel: Channel) -> bool:
        return (
            self.access.allow_dm if channel.is_dm else self.access.serves(channel.id, channel.home)
        )

    async def judge(
        self, posting: Posting, channel: Channel, *, edited: bool = False
    ) -> Message | Ignored:
        access, author = self.access, posting.author
        opens_thread = not channel.is_dm and not channel.is_thread
        thread = posting.id if opens_thread else channel.id  # a thread has its first message's id
        key, mentioned = f"discord:{thread}", channel.is_dm or self._mentions_us(posting)
        sent_at = now() if edited else model.time_of(posting.id)

        def ignored(reason: str) -> Ignored:
            return Ignored(posting.id, key, reason, mentioned, author.bot)

        if sent_at < self.first_start:
            return Ignored(posting.id, key, "dated before the first start", from_bot=None)
        if not self.serves(channel):
            return ignored(
                "discord.allow_dm is off"
                if channel.is_dm
                else "its channel is not in discord.allowed_channels"
            )
        if author.bot and (refusal := self._refusal_of_bot(posting, mentioned)):
            return ignored(refusal)
        following = None
        if not mentioned and (following := await self._following(posting, channel)) is None:
            return ignored(NO_MENTION)
        if not author.bot and not access.admits(author.id):
            for_us = (
                not following
                or following.involved
                or await self.store.read(admission.is_involved, key, thread)
            )
            return ignored(NOT_ALLOWED if for_us else NO_MENTION)
        text = self._without_our_mentions(posting.content)
        if not text and not posting.attachments:
            return ignored("it has no text or attachment")
        shown = (posting.member and posting.member.nick) or author.username
        sender = sender_context(
            author.id,
            author.username,
            shown,
            channel=channel.home,
            thread="" if channel.is_dm else thread,
            is_bot=author.bot,
            at=sent_at,
        )
        origin = Origin(
            channel.id, posting.id, thread, thread_name(text) if opens_thread else "", sender
        )
        limit = self.reply_policy.max_bot_turns or min(access.max_bot_turns, MOST_BOT_TURNS)
        return Message(
            posting.id,
            key,
            author.id,
            text,
            sent_at,
            place=thread,
            batch={"per-message": "", "per-thread": thread, "per-lane": author.id}[
                access.message_processing_mode
            ],
            channel=channel.home,
            in_thread=not channel.is_dm,
            trusted=access.trusts(author.id),
            from_owner=author.id in access.owners,
            from_bot=author.bot,
            private=channel.is_dm,
            attachments=tuple(
                Attachment(a.filename, (a.content_type or "").partition(";")[0], a.size, a.url)
                for a in posting.attachments
            ),
            terms=AdmissionConditions(limit, following, edited),
            detail=origin.to_json(),
        )

    def _mentions_us(self, posting: Posting) -> bool:
        return (
            any(user.id == self.me for user in posting.mentions)
            or bool(re.search(f"<@!?{self.me}>", posting.content))
            or any(role in self.access.allowed_role_ids for role in posting.mention_roles)
        )

    def _without_our_mentions(self, content: str) -> str:
        ours = "|".join(
            [f"<@!?{self.me}>", *(f"<@&{role}>" for role in self.access.allowed_role_ids)]
        )
        return re.sub(r"<@&\d+>", "@(role)", re.sub(ours, "", content)).strip()

    def _refusal_of_bot(self, posting: Posting, mentioned: bool) -> str:
        access = self.access
        if access.allow_bot_messages == "off":
            return "discord.allow_bot_messages is off"
        if access.trusted_bot_ids and posting.author.id not in access.trusted_bot_ids:
            return "its author is not in discord.trusted_bot_ids"
        return NO_MENTION if access.allow_bot_messages == "mentions" and not mentioned else ""

    async def _following(self, posting: Posting, channel: Channel) -> Following | None:
        """The terms on which a message without a mention may still be for us."""
        mode, polite = self.access.allow_user_messages, self.reply_policy.follow_threads
        if not channel.is_thread or (mode == "mentions" and not polite):
            return None
        if polite and (
            posting.mention_roles or any(u.id != posting.author.id for u in posting.mentions)
        ):
            return None
        shy = polite or mode == "multibot-mentions"
        known = channel.owner_id == self.me or await self.store.read(
            admission.is_involved, f"discord:{channel.id}", channel.id
        )
        company = (
            Company(True, False) if known and not shy else await self._look_at(channel, posting)
        )
        return (
            None if shy and company.other_bot else Following(channel.id, known or company.us, shy)
        )

    async def _look_at(self, thread: Channel, before: Posting) -> Company:
        """The inbox knows all since our first start; this is for what came earlier."""
        if (company := self._company.get(thread.id)) is None:
            authors = []
            with suppress(Rejected):
                page = await self.rest.call_with_retry(
                    "GET", "/channels/{}/messages?before={}&limit=100", thread.id, before.id
                )
                authors = [posting.author for posting in model.parse_all(page, Posting)]
            company = Company(
                any(a.id == self.me for a in authors),
                any(a.bot and a.id != self.me for a in authors),
            )
            self._company.put(thread.id, company, HISTORY_FRESH_FOR)
        return company
