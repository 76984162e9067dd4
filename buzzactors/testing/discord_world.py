"""What the stand-in Discord holds, and what people can do in it. No I/O."""

import mimetypes
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

from buzzactors.base.clock import now
from buzzactors.base.text import Json
from buzzactors.discord.model import id_at

TOKEN = "c3RhbmQtaW4.stand-in.token"


def timestamp() -> str:
    return datetime.fromtimestamp(now(), UTC).isoformat()


class DiscordWorld:
    def __init__(self, host: str) -> None:
        self.host = host
        self.events: list[tuple[str, Json]] = []  # all that the gateway has had to tell
        self.channels: dict[str, Json] = {}
        self.messages: dict[str, dict[str, Json]] = defaultdict(dict)  # by channel, then id
        self.reactions: dict[str, list[str]] = defaultdict(list)  # the bot's, by message
        self.blobs: dict[str, bytes] = {}
        self._last_id = 0
        self.guild = self.new_id()
        self.bot, self.other_bot = self.new_user("mo", bot=True), self.new_user("korg", bot=True)
        self.owner = self.new_user("owner")

    def config(self) -> str:
        """An OpenAB config file for this Discord, ending inside its `[discord]` table."""
        return (
            f'[discord]\nbot_token = "{TOKEN}"\napi_url = "http://{self.host}/api/v10"\n'
            f'owners = ["{self.owner["id"]}"]\nallow_dm = true\n'
        )

    def dispatch(self, name: str, data: Json) -> None:
        self.events.append((name, dict(data)))

    def new_id(self) -> str:
        self._last_id = max(self._last_id + 1, id_at(now()))
        return str(self._last_id)

    def new_user(self, name: str, *, bot: bool = False) -> Json:
        blank = dict.fromkeys(("avatar", "global_name", "primary_guild"))
        user = {
            "id": self.new_id(),
            "username": name,
            "discriminator": "0",
            "public_flags": 0,
            "flags": 0,
        }
        return user | blank | ({"bot": True} if bot else {})

    def create_channel(self, name: str = "general") -> str:
        return self._add_channel(
            "CHANNEL_CREATE", self.new_id(), 0, name=name, guild_id=self.guild, position=0
        )

    def open_dm(self, user: Json) -> str:
        for channel in self.channels.values():
            if channel["type"] == 1 and channel["recipients"][0]["id"] == user["id"]:
                return str(channel["id"])
        return self._add_channel("", self.new_id(), 1, recipients=[user])

    def open_thread(self, message: Json, owner: Json, name: str = "a thread") -> str:
        metadata = {
            "archived": False,
            "archive_timestamp": timestamp(),
            "auto_archive_duration": 1440,
            "locked": False,
        }
        counts = dict.fromkeys(
            ("message_count", "member_count", "total_message_sent", "rate_limit_per_user"), 0
        )
        where = {
            "guild_id": self.guild,
            "parent_id": message["channel_id"],
            "owner_id": owner["id"],
        }
        return self._add_channel(
            "THREAD_CREATE",
            message["id"],
            11,
            name=name,
            thread_metadata=metadata,
            **counts,
            **where,
        )

    def archive(self, thread: str, archived: bool = True) -> None:
        self.channels[thread]["thread_metadata"] |= {
            "archived": archived,
            "archive_timestamp": timestamp(),
        }

    def say(
        self,
        channel: str,
        content: str,
        by: Json | None = None,
        files: Mapping[str, bytes] | None = None,
        **more: object,
    ) -> Json:
        attachments = [self._attach(channel, name, data) for name, data in (files or {}).items()]
        message: Json = self.draft_message(channel, content, by or self.owner) | {
            "attachments": attachments,
            **more,
        }
        self.messages[channel][message["id"]] = message
        self.channels[channel]["last_message_id"] = message["id"]
        if self.channels[channel].get("thread_metadata", {}).get("archived"):
            self.archive(channel, False)
        self.dispatch("MESSAGE_CREATE", message | self._guild_of(channel))
        return message

    def draft_message(self, channel: str, content: str, author: Json) -> Json:
        return {
            "id": self.new_id(),
            "channel_id": channel,
            "author": author,
            "timestamp": timestamp(),
            "edited_timestamp": None,
            "type": 0,
            "flags": 0,
            **{name: [] for name in ("attachments", "embeds", "components")},
            **dict.fromkeys(("pinned", "mention_everyone", "tts"), False),
            **self._written(content),
        }

    def edit(self, channel: str, id: str, content: str) -> Json:
        self.messages[channel][id] |= self._written(content) | {"edited_timestamp": timestamp()}
        self.dispatch("MESSAGE_UPDATE", self.messages[channel][id] | self._guild_of(channel))
        return self.messages[channel][id]

    def delete(self, channel: str, id: str) -> None:
        del self.messages[channel][id]
        self.dispatch("MESSAGE_DELETE", {"id": id, "channel_id": channel})

    def interact(self, channel: str, data: Json, by: Json | None = None) -> str:
        """A slash command if `data` has a name, else a button or menu. Returns its token."""
        id, user = self.new_id(), by or self.owner
        who = {"member": {"user": user}} if self._guild_of(channel) else {"user": user}
        kind = {"type": 2 if "name" in data else 3, "application_id": self.bot["id"], "data": data}
        self.dispatch(
            "INTERACTION_CREATE",
            {"id": id, "token": f"token{id}", "channel_id": channel, **who, **kind},
        )
        return f"token{id}"

    def posts(self, channel: str) -> list[Json]:
        return [m for m in self.messages[channel].values() if m["author"] is self.bot]

    def _written(self, content: str) -> Json:
        users = [
            user for user in (self.bot, self.other_bot, self.owner) if f"<@{user['id']}>" in content
        ]
        return {
            "content": content.strip(),
            "mentions": users,
            "mention_roles": re.findall(r"<@&(\d+)>", content),
        }

    def _attach(self, channel: str, name: str, data: bytes) -> Json:
        self.blobs[id := self.new_id()] = data
        url = f"http://{self.host}/attachments/{channel}/{id}/{name}"
        kind = {"content_type": mime} if (mime := mimetypes.guess_type(name)[0]) else {}
        return {"id": id, "filename": name, "size": len(data), "url": url, "proxy_url": url, **kind}

    def _guild_of(self, channel: str) -> Json:
        return {} if self.channels[channel]["type"] == 1 else {"guild_id": self.guild}

    def _add_channel(self, news: str, id: str, type: int, **fields: object) -> str:
        self.channels[id] = {"id": id, "type": type, "flags": 0, "last_message_id": None, **fields}
        if news:
            self.dispatch(news, self.channels[id])
        return id
