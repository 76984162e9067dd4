"""Decides of each event whether it starts a turn, is a command, or is ignored, and why."""

import re

import attrs

from buzzactors.base.text import one_line, well_formed
from buzzactors.buzz import controls, media
from buzzactors.buzz.channels import Channel
from buzzactors.buzz.events import DELETIONS, OUR_TAG, SPEECH_KINDS, Event, Kind, is_notice
from buzzactors.buzz.keys import is_hex_id
from buzzactors.buzz.lookups import Lookups, NeedsLookup
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.rules import FilterFailed
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.store import admission, inbox, sessions
from buzzactors.store.actor import Store
from buzzactors.store.admission import NO_MENTION
from buzzactors.store.records import (
    AdmissionConditions,
    Arrival,
    Command,
    Deleted,
    Edited,
    Following,
    Ignored,
    Message,
)

MAX_BOT_TURNS = 10
MAX_TEXT = 256 * 1024

_MENTION = r"nostr:n(?:pub|profile)1\w+|@\S+"


def without_leading_mentions(text: str, names: tuple[str, ...]) -> str:
    known = [f"@{re.escape(name)}" for name in sorted(filter(None, names), key=len, reverse=True)]
    mention = "|".join([*known, _MENTION])
    return re.sub(rf"\A\s*(?:(?:{mention})[,:]?\s+)*+", "", text, flags=re.IGNORECASE).rstrip()


class Gates:
    def __init__(
        self,
        options: BuzzOptions,
        reply_policy: ReplyPolicy,
        lookups: Lookups,
        store: Store,
        first_start: int,
    ) -> None:
        assert options.keys
        self.relay_key = ""  # signs workflow posts
        self._options = options
        self._me = options.keys.public
        self._rules = options.active_rules
        self._reply_policy = reply_policy
        self._lookups = lookups
        self._first_start = first_start
        self._store = store

    @property
    def kinds(self) -> list[int]:
        return sorted(
            {
                *SPEECH_KINDS,
                *DELETIONS,
                Kind.EDIT,
                *(kind for rule in self._rules for kind in rule.kinds),
            }
        )

    def serves(self, channel: str) -> bool:
        return any(rule.covers(channel) for rule in self._rules)

    async def judge(self, event: Event, channel: Channel) -> list[Arrival]:
        if event.kind in DELETIONS:
            return [Deleted(id) for id in event.values("e")[:1]]
        if event.kind != Kind.EDIT:
            return [await self._judge_message(event, channel)]
        target = event.value("e")
        arrivals: list[Arrival] = [Edited(target, event.pubkey, well_formed(event.content))]
        # An edit tags only the mentions that it adds.
        if self._me in event.values("p") and is_hex_id(target):
            if (originals := self._lookups.event(target)) is None:
                raise NeedsLookup(event_id=target)
            for original in originals:
                if original.pubkey == event.pubkey and original.value("h") == channel.id:
                    tags = [*original.tags, ["p", self._me]]
                    edited = attrs.evolve(
                        original, content=event.content, tags=tags, created_at=event.created_at
                    )
                    arrivals.append(await self._judge_message(edited, channel, edited=True))
        return [
            *arrivals,
            Ignored(event.id, "buzz", f"an edit of {one_line(target, 64)}", from_bot=None),
        ]

    async def _judge_message(
        self, event: Event, channel: Channel, *, edited: bool = False
    ) -> Message | Ignored:
        options, origin = self._options, Origin.of_event(event, channel)
        key = await self._key(origin)
        addressed = channel.is_dm or self._me in event.values("p")
        if event.created_at < self._first_start:
            return Ignored(event.id, key, "dated before the first start", from_bot=None)
        if event.pubkey == self._me and (event.has(OUR_TAG) or not options.no_ignore_self):
            return Ignored(event.id, key, "our own message", from_bot=None)
        if is_notice(event):
            return Ignored(event.id, "buzz", "another bridge's notice", from_bot=None)
        author, in_thread = self._speaker(event), key != origin.channel_key
        message = Message(
            event.id,
            key,
            author,
            well_formed(event.content),
            event.created_at,
            place=origin.anchor or channel.id,
            batch=f"{origin.anchor or channel.id}:{author}",
            channel=channel.id,
            in_thread=in_thread,
            parent_key=origin.channel_key if in_thread else "",
            root=event.id if options.session_policy == "conversation" and not in_thread else "",
            private=channel.is_dm and options.owner not in channel.people,
            from_owner=event.pubkey == options.owner,
            attachments=media.attachments(event),
            detail=origin.to_json(),
        )
        if not edited and (control := await self._as_control(message, event, channel, addressed)):
            return control
        # A reply tags the author of its parent, who is then the one addressed.
        for_nobody = set(event.values("p")) <= {author}
        may_follow = self._reply_policy.follow_threads and bool(origin.root) and for_nobody
        try:
            tag, follows = self._matching_rule(event, channel, addressed, may_follow)
            trusted = self._trust(author, channel)
        except _Refusal as refusal:
            return await self._ignored(message, channel, str(refusal), addressed)
        if options.dedup == "drop" and await self._store.read(inbox.depth, key) > 0:
            return await self._ignored(
                message, channel, "the conversation is busy, and --dedup is drop", True
            )
        terms = AdmissionConditions(
            self._reply_policy.max_bot_turns or MAX_BOT_TURNS,
            Following(root=origin.root) if follows else None,
            edited,
        )
        message = attrs.evolve(
            message,
            trusted=trusted,
            from_bot=self._is_bot(author, channel),
            detail=message.detail | {"tag": tag},
            terms=terms,
        )
        if options.setup_payload:
            return attrs.evolve(message, command=Command("say", options.setup_payload))
        if len(event.content.encode()) > MAX_TEXT:
            words = f"⚠️ That message is over the limit of {MAX_TEXT >> 10} KiB. Send it as a file."
            return attrs.evolve(message, text="", command=Command("say", words))
        return message

    async def _key(self, origin: Origin) -> str:
        policy = self._options.session_policy
        if policy == "thread" and origin.is_dm and origin.root:
            # A thread that has a session keeps it, although a DM's other threads share the DM's.
            own = origin.key("conversation")
            if (await self._store.read(sessions.load, own)).session_id:
                return own
        return origin.key(policy)

    async def _ignored(
        self, message: Message, channel: Channel, reason: str, addressed: bool
    ) -> Ignored:
        """Whether it was a bot's is looked up only where that will matter."""
        try:
            from_bot = self._is_bot(message.author, channel)
        except NeedsLookup:
            follows = self._reply_policy.follow_threads and message.in_thread
            if follows or await self._store.read(admission.bot_turns, message.key) > 0:
                raise
            from_bot = False
        return Ignored(message.id, message.key, reason, addressed, from_bot)

    def _is_bot(self, author: str, channel: Channel) -> bool:
        if author == self._options.owner or author in channel.bots:
            return author in channel.bots
        if (person := self._lookups.person(author)) is None:
            raise NeedsLookup(profile=author)
        return person.is_bot

    def _speaker(self, event: Event) -> str:
        """A workflow's post is signed by the relay, and speaks for the workflow's owner."""
        owners = event.values("buzz:workflow-owner")
        if (
            event.pubkey == self.relay_key
            and event.kind == Kind.MESSAGE
            and event.values("buzz:workflow") == ["true"]
            and len(owners) == 1
            and is_hex_id(owners[0])
        ):
            return owners[0]
        return event.pubkey

    def _control_in(self, message: Message, event: Event) -> Command | None:
        """Only `!cancel` is a control from anyone but the owner."""
        text = event.content.strip()
        if event.kind not in SPEECH_KINDS or len(text) > 500 or "!" not in text:
            return None
        if not message.from_owner and not text.endswith("!cancel"):
            return None
        me = self._lookups.person(self._me)
        if (
            me is None
            and text.startswith("@")
            and not controls.parse(without_leading_mentions(text, ()))
        ):
            raise NeedsLookup(profile=self._me)  # our name may be several words
        names = (me.name if me else "", self._options.display_name, self._options.session_title)
        command = controls.parse(without_leading_mentions(text, names))
        return command if command and (message.from_owner or command.name == "cancel") else None

    async def _as_control(
        self, message: Message, event: Event, channel: Channel, addressed: bool
    ) -> Message | None:
        if not (command := self._control_in(message, event)):
            return None
        if not addressed and not await self._answers_our_request(command, message, event, channel):
            return None
        try:
            trusted = message.from_owner or self._trust(message.author, channel)
        except _Refusal:
            return None
        from_bot = not message.from_owner and self._is_bot(message.author, channel)
        return controls.placed(attrs.evolve(message, trusted=trusted, from_bot=from_bot), command)

    async def _answers_our_request(
        self, command: Command, message: Message, event: Event, channel: Channel
    ) -> bool:
        """`!approve` and `!deny` need no mention where we have been asked something."""
        if command.name not in ("approve", "deny"):
            return False
        origin = Origin.of(message)
        questions = await self._store.read(inbox.unanswered, f"{origin.channel_key}*")
        if origin.root:
            ours = await self._store.read(admission.is_involved, message.key, origin.root)
        else:
            ours = not all(question.trusted for question in questions)
        # A reply tags the author of its parent, so only another bot's tag makes it theirs.
        others = set(event.values("p")) - {question.author for question in questions}
        return ours and not any(self._is_bot(key, channel) for key in others if is_hex_id(key))

    def _matching_rule(
        self, event: Event, channel: Channel, addressed: bool, may_follow: bool
    ) -> tuple[str, bool]:
        """The rule's tag, and whether it holds only if this is a thread that we follow."""
        reason = f"kind {event.kind} starts no turn here"
        for rule in self._rules:
            if not rule.covers(channel.id) or event.kind not in rule.kinds:
                continue
            try:
                if (unmentioned := rule.require_mention and not addressed) and not may_follow:
                    reason = NO_MENTION
                elif rule.filter and not rule.filter.matches(event, channel.id):
                    reason = "no rule's filter matches"
                else:
                    return rule.tag, unmentioned
            except FilterFailed as error:
                raise _Refusal(f"the filter of rule {rule.tag} failed: {error}") from None
        raise _Refusal(reason)

    def _trust(self, author: str, channel: Channel) -> bool:
        """Whether tools may run for this author. Raises if they are not admitted at all."""
        options = self._options
        if options.respond_to == "nobody":
            raise _Refusal("--respond-to is nobody")
        if author == options.owner:
            return True
        if (person := self._lookups.person(author)) is None:
            raise NeedsLookup(profile=author)
        if options.owner and person.owner == options.owner:
            return True
        listed = options.respond_to != "owner-only" and author in options.respond_to_allowlist
        if not listed and options.respond_to != "anyone":
            raise _Refusal(f"its author is not admitted by --respond-to {options.respond_to}")
        if channel.is_dm and not options.allow_dms:
            raise _Refusal("only the owner and the owner's bots may write DMs without --allow-dms")
        return listed


class _Refusal(Exception):
    pass
