"""Writing in a thread: opening it, waking it, and finding what we wrote before a crash."""

import hashlib
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from buzzactors.base.cache import Cache
from buzzactors.base.clock import DAY
from buzzactors.base.text import Json
from buzzactors.chat.interface import Rejected
from buzzactors.discord import model
from buzzactors.discord.model import Origin, Posting
from buzzactors.discord.rest import ARCHIVED, THREAD_EXISTS, Rest

PAGE = 100


def nonce(name: str) -> Json:
    """Discord returns the earlier message for the same nonce, but only for a few minutes."""
    return {"nonce": hashlib.sha256(name.encode()).hexdigest()[:25], "enforce_nonce": True}


class Writer:
    def __init__(self, rest: Rest) -> None:
        self.rest = rest
        self._opened: Cache[str, bool] = Cache(10_000)

    async def open_thread(self, origin: Origin, *, cosmetic: bool = False) -> None:
        if origin.thread_name and not self._opened.get(origin.thread):
            body = {"name": origin.thread_name, "auto_archive_duration": 1440}
            try:
                await self.rest.call(
                    "POST",
                    "/channels/{}/messages/{}/threads",
                    origin.channel,
                    origin.message,
                    body=body,
                    cosmetic=cosmetic,
                )
            except Rejected as refusal:
                if refusal.code != THREAD_EXISTS:
                    raise
            self._opened.put(origin.thread, True, DAY)

    async def exists(self, channel: str) -> bool:
        with suppress(Rejected):
            return bool(await self.rest.call("GET", "/channels/{}", channel))
        return False

    async def react(
        self, method: str, channel: str, message: str, emoji: str, *, cosmetic: bool = False
    ) -> None:
        name = quote(emoji.strip("<>").removeprefix("a:").removeprefix(":"), safe="")
        await self.change(
            method, channel, "/messages/{}/reactions/{}/@me", message, name, cosmetic=cosmetic
        )

    async def change(self, method: str, channel: str, route: str, *ids: str, **more: Any) -> Any:
        """Posting wakes an archived thread by itself; edits and reactions do not."""
        try:
            return await self.rest.call(method, f"/channels/{{}}{route}", channel, *ids, **more)
        except Rejected as refusal:
            if refusal.code != ARCHIVED:
                raise
        await self.rest.call("PATCH", "/channels/{}", channel, body={"archived": False})
        return await self.rest.call(method, f"/channels/{{}}{route}", channel, *ids, **more)

    async def find_own(
        self, channel: str, after: int, content: str, filename: str = ""
    ) -> str | None:
        me = await self.rest.me()
        while True:
            page = await self.rest.call(
                "GET", f"/channels/{{}}/messages?after={after}&limit={PAGE}", channel
            )
            postings = sorted(model.parse_all(page, Posting), key=lambda posting: int(posting.id))
            for posting in postings:
                same = posting.content.strip() == content.strip() and bool(
                    posting.attachments
                ) == bool(filename)
                if posting.author.id == me and same:
                    return posting.id
            if len(postings) < PAGE:
                return None
            after = int(postings[-1].id)
