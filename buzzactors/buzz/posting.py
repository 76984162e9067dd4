"""Replies as signed events, and getting each one stored exactly once.

An event's id is the only idempotency key, so the outbox holds the signed event. It is signed
again only when the relay will never take it and has been asked that it never did.
"""

import logging
from contextlib import suppress

import attrs
import trio

from buzzactors.acp.messages import Ending, File
from buzzactors.base.cache import Cache
from buzzactors.base.clock import now
from buzzactors.base.text import Json
from buzzactors.buzz import events, media, mentions, usage
from buzzactors.buzz.events import (
    DELETIONS,
    NOTICE,
    OUR_TAG,
    SPEECH_KINDS,
    STATUS,
    Event,
    Kind,
    thread_tags,
)
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.people import People
from buzzactors.buzz.relay import Relay
from buzzactors.chat.interface import Delivered, Delivery, Rejected, Reply, Rewritten, Unavailable
from buzzactors.chat.split import split
from buzzactors.store import outbox
from buzzactors.store.actor import Store

log = logging.getLogger(__name__)

MAX_PART = 64 * 1024
LAST_COMMIT_AFTER = 960  # no event is stored later than this after its date

_TOO_OLD = "invalid: event timestamp too far"
_BAD_THREAD = (
    "invalid: reply parent not found",
    "invalid: root tag does not match",
    "invalid: thread depth limit",
    "invalid: parent event belongs",
)


class Poster:
    def __init__(self, options: BuzzOptions, relay: Relay, people: People, store: Store) -> None:
        self._store = store
        self._options = options
        self._relay = relay
        self._people = people
        self._dated_until: Cache[str, int] = Cache(1000)  # of each place's last post
        self._metrics_welcome = bool(options.owner)

    async def compose(self, reply: Reply) -> list[Json]:
        origin, ended = Origin.of(reply.to), reply.ended
        if reply.reaction:
            tags = [["e", origin.event_id], ["nonce", reply.id]]
            return [_post(events.sign(self._relay.keys, Kind.REACTION, tags, reply.reaction), [])]
        if reply.replaces:
            return [{"edit": reply.replaces, "channel": origin.channel, "text": reply.text}]
        posted = not reply.text or await self._agent_posted_it(reply, origin)
        parts = [] if posted else split(reply.text, MAX_PART)
        # Only the agent's own words mention anyone: a notice must wake no other bot.
        words = reply.text if reply.from_agent else ""
        members = await mentions.members_by_name(self._relay, self._people, origin.channel, words)
        notified = [self._options.owner] if reply.asks_approval else []
        if reply.text == self._options.setup_payload and not reply.to.from_bot:
            notified.append(reply.to.author)
        posts = []
        contents: list[str | File] = [*parts, *reply.files]
        for number, content in enumerate(contents):
            text = content if isinstance(content, str) else ""
            tags = [
                *origin.reply_tags,
                *(["p", key] for key in notified or mentions.mentioned(text, members)),
                [
                    OUR_TAG,
                    origin.event_id,
                    f"{reply.id}/{number}",
                    *([] if reply.from_agent else [NOTICE]),
                ],
            ]
            # Clients sort by date, so an answer is dated after its question and its earlier parts.
            when = max(int(min(reply.to.sent_at + 1, now() + 1)), int(now()))
            when = self._date(reply.to.place, when, strictly=len(contents) > 1 or not reply.covers)
            event = events.sign(self._relay.keys, origin.reply_kind, tags, text, when)
            upload = (
                {}
                if isinstance(content, str)
                else {"upload": attrs.asdict(content), "exact": reply.exact}
            )
            posts.append(_post(event, _other_threads(origin)) | upload)
        if (
            ended
            and self._metrics_welcome
            and (metric := usage.metric(self._relay.keys, self._options, reply))
        ):
            posts.append(_post(metric, []))
        return posts

    async def _with_upload(self, draft: Event, payload: Json) -> Rewritten:
        """The event can be signed only once the relay has said where the file is."""
        file = File(**payload["upload"])
        try:
            text, imeta = await media.upload(self._relay, file)
            tags = [*draft.tags, imeta]
        except Rejected as refusal:
            if payload.get("exact"):
                raise
            text, tags = f"⚠️ The relay would not take `{file.name}`: {refusal}", draft.tags
        when = max(draft.created_at, int(now()))
        event = events.sign(self._relay.keys, draft.kind, tags, text, when)
        return Rewritten(_post(event, payload["other_threads"]), "its file is uploaded")

    async def _as_edit(self, payload: Json) -> Delivery:
        """The id of the post to be edited is sure only once that is delivered."""
        if not (target := await self._store.read(outbox.receipt, payload["edit"])):
            return Delivered("")
        tags = [["h", payload["channel"]], ["e", target], [OUR_TAG, STATUS, "", NOTICE]]
        event = events.sign(self._relay.keys, Kind.EDIT, tags, payload["text"])
        return Rewritten(_post(event, []), "the post that it edits is known")

    async def deliver(self, payload: Json) -> Delivery:
        if "edit" in payload:
            return await self._as_edit(payload)
        event = Event(**payload["event"])
        if "upload" in payload:
            return await self._with_upload(event, payload)
        try:
            await self._relay.publish(event)
        except Rejected as refusal:
            # The relay looks for a duplicate last, so it can refuse a copy of what it holds.
            if not await self._was_stored(event):
                return self._second_thoughts(event, payload["other_threads"], str(refusal))
        return Delivered(event.id)

    def _second_thoughts(
        self, event: Event, other_threads: list[list[list[str]]], reason: str
    ) -> Delivery:
        tags = event.tags
        if reason.startswith(_TOO_OLD):
            if now() - event.created_at <= LAST_COMMIT_AFTER:
                raise Unavailable(reason)
        elif reason.startswith(_BAD_THREAD) and other_threads:
            tags = [*other_threads[0], *(tag for tag in tags if tag[0] != "e")]
            other_threads = other_threads[1:]
        else:
            self._metrics_welcome &= event.kind != Kind.TURN_METRIC
            raise Rejected(reason)
        when = self._date(event.thread_root or event.value("h"), int(now()), strictly=True)
        kind = (
            event.kind if event.kind != Kind.FORUM_COMMENT or tags[0][0] == "e" else Kind.FORUM_POST
        )
        again = events.sign(self._relay.keys, kind, tags, event.content, when)
        return Rewritten(_post(again, other_threads), reason)

    def _date(self, place: str, earliest: int, *, strictly: bool) -> int:
        """After the place's last post. Unless `strictly`, a tie is better than a date far ahead."""
        last = self._dated_until.get(place) or 0
        latest = int(now()) + 600 if strictly else max(last, int(now()) + 2)
        when = min(max(earliest, last + 1), latest)
        self._dated_until.put(place, when, when + 2 - now())
        return when

    async def _was_stored(self, event: Event) -> bool:
        if event.kind == Kind.TURN_METRIC:
            return False  # only the owner can read one back, and a copy names the same turn
        deletions = {"kinds": list(DELETIONS), "#e": [event.id]}
        try:
            return bool(await self._relay.query({"ids": [event.id]}, deletions))
        except Rejected:
            return False

    async def _agent_posted_it(self, reply: Reply, origin: Origin) -> bool:
        """Only this very answer counts: a progress post, or an answer to another, does not."""
        if not (self._options.share_key and reply.ended and reply.ended.ending is Ending.FINISHED):
            return False
        me, answer = self._relay.keys.public, " ".join(reply.ended.text.split())
        wanted = {"kinds": list(SPEECH_KINDS), "authors": [me], "#h": [origin.channel]}
        with trio.move_on_after(3), suppress(Unavailable, Rejected):
            for event in await self._relay.query_over_socket(
                wanted | {"since": int(reply.began), "limit": 100}
            ):
                here = event.thread_root in (origin.anchor, origin.root, origin.event_id)
                if here and not event.has(OUR_TAG) and answer in " ".join(event.content.split()):
                    return True
        return False


def _post(event: Event, other_threads: list[list[list[str]]]) -> Json:
    return {"event": event.to_json(), "other_threads": other_threads}


def _other_threads(origin: Origin) -> list[list[list[str]]]:
    """Where a reply goes if the relay refuses its thread, in order; top level comes last."""
    if not origin.anchor:
        return []
    claimed = [t[1] for t in origin.tags if len(t) > 3 and t[0] == "e" and t[3] == "root"]
    root = origin.root or (claimed[-1] if claimed else "")
    return [thread_tags(root, origin.event_id), []] if root else [[]]
