"""Finds the channels, threads and DMs with messages since a given time, and reads them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from urllib.parse import quote

import attrs

from buzzactors.base.text import dig, objects
from buzzactors.chat.interface import Rejected
from buzzactors.discord import model
from buzzactors.discord.model import Channel, Posting
from buzzactors.discord.options import Access
from buzzactors.discord.rest import Rest
from buzzactors.store import chats
from buzzactors.store.actor import Store

DM_TOPIC = "discord.dms"  # from channel to user; Discord has no way to list a bot's DMs
PAGE = 100


@attrs.frozen
class History:
    rest: Rest
    store: Store
    access: Access

    async def guilds(self) -> list[str]:
        ids: list[str] = []
        while page := objects(
            await self.rest.call_with_retry(
                "GET", "/users/@me/guilds?limit=200&after={}", (ids or ["0"])[-1]
            )
        ):
            ids += [str(guild["id"]) for guild in page]
            if len(page) < 200:
                break
        return ids

    async def open_channels(self, guilds: list[str]) -> list[Channel]:
        """Channels and active threads: two calls for each guild."""
        found: list[Channel] = []
        for guild in guilds:
            with suppress(Rejected):  # we have left it
                found += model.parse_all(
                    await self.rest.call_with_retry("GET", "/guilds/{}/channels", guild), Channel
                )
                threads = await self.rest.call_with_retry("GET", "/guilds/{}/threads/active", guild)
                found += model.parse_all(dig(threads, "threads"), Channel)
        return found

    async def archived_threads(self, channel: Channel, since: float) -> list[Channel]:
        found: list[Channel] = []
        before = ""
        with suppress(Rejected):
            while channel.type in (0, 5, 15, 16):
                page = await self.rest.call_with_retry(
                    "GET",
                    f"/channels/{{}}/threads/archived/public?limit={PAGE}{before}",
                    channel.id,
                )
                threads = objects(dig(page, "threads"))
                found += model.parse_all(threads, Channel)
                oldest = threads and dig(threads[-1], "thread_metadata", "archive_timestamp")
                if (
                    not oldest
                    or not page.get("has_more")
                    or datetime.fromisoformat(oldest).timestamp() < since
                ):
                    break
                before = f"&before={quote(oldest)}"
        return found

    async def direct_channels(self) -> list[Channel]:
        """Those that we have seen, and those of everyone whom the config file names."""
        if not self.access.allow_dm:
            return []
        known = await self.store.read(chats.notes, DM_TOPIC)
        for user in dict.fromkeys((*self.access.owners, *self.access.allowed_users)):
            if user not in known.values():
                with suppress(Rejected):
                    answer = await self.rest.call_with_retry(
                        "POST", "/users/@me/channels", body={"recipient_id": user}
                    )
                    if channel := model.parse(answer, Channel):
                        known[channel.id] = user
                        await self.store.write(chats.set_note, DM_TOPIC, channel.id, user)
        return [Channel(model.Id(id), type=1) for id in known]

    async def read(
        self,
        channel: Channel,
        after: int,
        take: Callable[[list[Posting], Channel], Awaitable[None]],
    ) -> int:
        """Hands over its later messages, oldest first. Returns the highest id read."""
        while channel.has_messages and int(channel.last_message_id or 0) > after:
            page = await self.rest.call_with_retry(
                "GET", f"/channels/{{}}/messages?after={after}&limit={PAGE}", channel.id
            )
            postings = sorted(model.parse_all(page, Posting), key=lambda posting: int(posting.id))
            if not postings or int(postings[-1].id) <= after:
                break
            await take(postings, channel)
            after = int(postings[-1].id)
            if len(page) < PAGE:
                break
        return after
