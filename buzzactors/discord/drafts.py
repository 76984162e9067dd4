"""The message that shows a turn as it goes, and becomes the first part of its outcome.

It is noted on disk before it is posted, and every outcome looks for it, so none is stranded.
"""

from collections.abc import Sequence
from contextlib import suppress

import trio

from buzzactors.base.cache import Cache
from buzzactors.base.clock import DAY
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.discord.model import Origin
from buzzactors.discord.rendering import PLACEHOLDER
from buzzactors.discord.rest import mentions_allowed
from buzzactors.discord.writer import Writer, nonce
from buzzactors.store import chats, inbox, outbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Message

EDIT_EVERY = 1.5
_TOPIC = "discord.drafts"  # from the message to its draft's id
_PERHAPS = "?"  # it may have been posted


class Drafts:
    def __init__(self, writer: Writer, store: Store) -> None:
        self._writer = writer
        self._store = store
        self._closed: Cache[str, bool] = Cache(10_000)
        self._shown: Cache[str, tuple[str, float]] = Cache(1000)
        self._writing: dict[str, trio.Event] = {}

    async def show(self, message: Message, text: str) -> None:
        """Raises Unavailable if it has to wait."""
        shown, since = self._shown.get(message.id) or ("", float("-inf"))
        if (
            self._closed.get(message.id)
            or text == shown
            or trio.current_time() - since < EDIT_EVERY
        ):
            return
        self._writing[message.id] = done = trio.Event()
        try:
            await self._write(message, text)
            self._shown.put(message.id, (text, trio.current_time()), DAY)
        except Rejected:
            self._closed.put(message.id, True, DAY)
        finally:
            del self._writing[message.id]
            done.set()

    async def take_over(self, ids: Sequence[str], thread: str) -> dict[str, str]:
        """No more is written to these messages' drafts. Returns those that exist, by message."""
        for id in ids:
            self._closed.put(id, True, DAY)
            if id in self._writing:
                await self._writing[id].wait()
        found = {}
        for id, noted in (await self._store.read(chats.notes_on, _TOPIC, ids)).items():
            if draft := await self._find(id, thread) if noted == _PERHAPS else noted:
                found[id] = draft
            else:
                await self.forget(id)
        return found

    async def remove_orphans(self) -> None:
        """A message that was deleted while it waited gets no outcome to take its draft over."""
        noted = await self._store.read(chats.notes, _TOPIC)
        for id, key in (
            await self._store.read(inbox.dropped, list(noted)) if noted else {}
        ).items():
            thread = key.partition(":")[2]
            for draft in (await self.take_over([id], thread)).values():
                with suppress(Rejected):
                    await self._writer.change("DELETE", thread, "/messages/{}", draft)
                await self.forget(id)

    async def forget(self, id: str) -> None:
        await self._store.write_lazily(chats.set_note, _TOPIC, id, None)

    async def _write(self, message: Message, text: str) -> None:
        origin, writer = Origin.of(message), self._writer
        draft = await self._store.read(chats.note, _TOPIC, message.id)
        if draft is None or draft == _PERHAPS:
            if await self._store.read(outbox.depth, message.key):
                raise Unavailable("an earlier reply comes first")
            await writer.open_thread(origin, cosmetic=True)
            found = draft and await self._find(message.id, origin.thread)
            draft = found or await self._post(message.id, origin.thread)
            await self._store.write(chats.set_note, _TOPIC, message.id, draft)
        if text != PLACEHOLDER:
            body = {"content": text, **mentions_allowed()}
            await writer.change(
                "PATCH", origin.thread, "/messages/{}", draft, body=body, cosmetic=True
            )

    async def _post(self, id: str, thread: str) -> str:
        await self._store.write(chats.set_note, _TOPIC, id, _PERHAPS)
        body = {"content": PLACEHOLDER, **nonce(f"draft {id}"), **mentions_allowed()}
        try:
            posted = await self._writer.change(
                "POST", thread, "/messages", body=body, cosmetic=True
            )
        except Unavailable as error:
            if error.after:  # a rate limit: it surely was not posted, so no answer need look for it
                await self.forget(id)
            raise
        return str(posted["id"])

    async def _find(self, id: str, thread: str) -> str | None:
        """It is edited only once its id is noted, so it still looks as it was posted."""
        with suppress(Rejected):
            return await self._writer.find_own(thread, int(id), PLACEHOLDER)
        return None
