"""Replies as Discord messages, and getting each one there exactly once."""

import base64
from collections.abc import Callable
from contextlib import suppress

import attrs

from buzzactors.acp.messages import File
from buzzactors.base.clock import now
from buzzactors.base.text import Json
from buzzactors.chat.interface import Delivered, Delivery, Rejected, Reply, Rewritten
from buzzactors.discord import interactions, model, rendering
from buzzactors.discord.drafts import Drafts
from buzzactors.discord.model import Origin
from buzzactors.discord.options import DiscordOptions
from buzzactors.discord.rest import UNKNOWN_MESSAGE, mentions_allowed
from buzzactors.discord.writer import Writer, nonce
from buzzactors.store import outbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Post, converter

NONCE_TRUSTED_FOR = 60
MAX_UPLOAD = 10 * 2**20


@attrs.frozen
class Outgoing:
    """One post in the outbox."""

    origin: Origin
    body: Json
    file: File | None = None
    reaction: str = ""
    covers: tuple[str, ...] = ()  # the messages whose drafts it has yet to take over
    drafts: dict[str, str] = attrs.field(
        factory=dict
    )  # it replaces the first, and deletes the rest
    mood: str = ""  # done or error, for the reaction that ends its turn
    exact: bool = False  # no notice may stand in for its file
    replaces: str = ""  # the reply whose post it edits

    def to_json(self) -> Json:
        return dict(converter.unstructure(self))


@attrs.frozen
class Poster:
    options: DiscordOptions
    writer: Writer
    drafts: Drafts
    store: Store
    finished: Callable[[Origin, str], None]

    def compose(self, reply: Reply) -> list[Json]:
        options, origin = self.options, attrs.evolve(Origin.of(reply.to), sender={})
        if reply.reaction:
            return [Outgoing(origin, {}, reaction=reply.reaction).to_json()]
        if reply.replaces:
            body = {"content": reply.text, "components": [], **mentions_allowed()}
            return [Outgoing(origin, body, replaces=reply.replaces).to_json()]
        text = reply.text
        files = [file for file in reply.files if len(file.base64) * 3 // 4 <= MAX_UPLOAD]
        text += "".join(
            f"\n⚠️ Skipped `{f.name}`: it is over {MAX_UPLOAD >> 20} MiB."
            for f in reply.files
            if f not in files
        )
        owners = options.access.owners if reply.asks_approval else ()
        text = " ".join([*(f"<@{owner}>" for owner in owners[:10]), text])
        tools = reply.ended.tools if reply.ended else ()
        parts = rendering.final(text, tools, options.reactions.tool_display, options.tables)
        allowed = mentions_allowed(users=reply.from_agent, only=owners)
        if origin.interaction:
            what = reply.to.command.name if reply.to.command else ""
            menu = interactions.menu(what, reply.choices, origin.page) if reply.choices else []
            posts = [Outgoing(origin, {"content": parts[0], "components": menu, **allowed})]
            if reply.public:  # Only its sender sees the response to a command.
                body = {
                    "content": f"<@{reply.to.author}>: {parts[0]}",
                    **nonce(reply.id),
                    **allowed,
                }
                posts.append(Outgoing(attrs.evolve(origin, interaction=""), body))
            return [outgoing.to_json() for outgoing in posts]
        contents = [*((part, None) for part in parts), *(("", file) for file in files)]
        posts = [
            Outgoing(
                origin,
                {"content": part, **nonce(f"{reply.id}/{number}"), **allowed},
                file,
                exact=reply.exact,
            )
            for number, (part, file) in enumerate(contents)
        ]
        if reply.asks_approval:
            posts[-1].body["components"] = interactions.approval_buttons(
                reply.asks_approval, origin.thread
            )
        posts[0] = attrs.evolve(posts[0], covers=reply.covers)
        if reply.ended:
            posts[-1] = attrs.evolve(posts[-1], mood="done" if reply.from_agent else "error")
        return [outgoing.to_json() for outgoing in posts]

    async def deliver(self, post: Post) -> Delivery:
        outgoing, rest = converter.structure(post.payload, Outgoing), self.writer.rest
        origin = outgoing.origin
        if origin.interaction:
            await rest.call(
                "PATCH", "/webhooks/{}/messages/@original", origin.interaction, body=outgoing.body
            )
            return Delivered("")
        if outgoing.reaction:
            await self.writer.react("PUT", origin.channel, origin.message, outgoing.reaction)
            return Delivered("")
        if outgoing.replaces:
            return await self._edit(outgoing)
        if outgoing.covers and (
            drafts := await self.drafts.take_over(outgoing.covers, origin.thread)
        ):
            return Rewritten(
                attrs.evolve(outgoing, covers=(), drafts=drafts).to_json(),
                "it takes the place of a draft",
            )
        if not (receipt := await self._replace_drafts(outgoing)):
            try:
                await self.writer.open_thread(origin)
            except Rejected as refusal:
                if not await self.writer.exists(origin.thread):
                    beside = attrs.evolve(origin, thread=origin.channel, thread_name="")
                    reference = {"message_id": origin.message, "fail_if_not_exists": False}
                    body = outgoing.body | {"message_reference": reference}
                    return Rewritten(
                        attrs.evolve(outgoing, origin=beside, body=body).to_json(),
                        f"no thread: {refusal}",
                    )
            receipt = await self._already_there(post, outgoing) or await self._post(outgoing)
        if outgoing.mood:
            self.finished(origin, outgoing.mood)
        return Delivered(receipt)

    async def _edit(self, outgoing: Outgoing) -> Delivery:
        if target := await self.store.read(outbox.receipt, outgoing.replaces):
            origin = outgoing.origin
            try:
                await self.writer.change(
                    "PATCH", origin.thread, "/messages/{}", target, body=outgoing.body
                )
            except Rejected:
                if origin.channel == origin.thread:
                    raise
                # No thread could be opened, so the post is beside the question.
                await self.writer.change(
                    "PATCH", origin.channel, "/messages/{}", target, body=outgoing.body
                )
        return Delivered("")

    async def _replace_drafts(self, outgoing: Outgoing) -> str | None:
        """An edit is safe to repeat. It pings nobody, so an answer that mentions is posted anew."""
        thread, receipt = outgoing.origin.thread, None
        for id, draft in outgoing.drafts.items():
            with suppress(Rejected):
                if receipt or outgoing.file or "<@" in outgoing.body["content"]:
                    await self.writer.change("DELETE", thread, "/messages/{}", draft)
                else:
                    body = {name: outgoing.body[name] for name in ("content", "allowed_mentions")}
                    await self.writer.change("PATCH", thread, "/messages/{}", draft, body=body)
                    receipt = draft
            await self.drafts.forget(id)
        return receipt

    async def _already_there(self, post: Post, outgoing: Outgoing) -> str | None:
        """Posts go in order, so a copy can only be after the last one that was delivered."""
        if now() - post.created_at < NONCE_TRUSTED_FOR:
            return None
        previous = await self.store.read(outbox.receipt_before, post)
        after = max(
            int(previous or 0),
            int(outgoing.origin.message or 0),
            model.id_at(post.created_at - 300),
        )
        with suppress(Rejected):
            name = outgoing.file.name if outgoing.file else ""
            return await self.writer.find_own(
                outgoing.origin.thread, after, outgoing.body["content"], name
            )
        return None

    async def _post(self, outgoing: Outgoing) -> str:
        body, upload = outgoing.body, None
        if file := outgoing.file:
            try:
                upload = (file.name, file.mime, base64.b64decode(file.base64))
                body = body | {"attachments": [{"id": "0", "filename": file.name}]}
            except ValueError:
                body = body | {"content": f"⚠️ Skipped `{file.name}`: it is malformed."}
        try:
            return str(
                (
                    await self.writer.change(
                        "POST", outgoing.origin.thread, "/messages", body=body, file=upload
                    )
                )["id"]
            )
        except Rejected as refusal:
            if refusal.code == UNKNOWN_MESSAGE:  # it was posted, and someone has deleted it
                return ""
            if outgoing.exact or not (file and upload):
                raise
            words = f"⚠️ Discord would not take `{file.name}`: {refusal}"
            return await self._post(
                attrs.evolve(outgoing, file=None, body=outgoing.body | {"content": words})
            )
