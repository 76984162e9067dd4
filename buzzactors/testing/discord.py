"""A stand-in for Discord: its gateway, and the REST routes that a chat bot uses. No I/O."""

import json
import re
from collections.abc import Callable, Mapping
from email.parser import BytesParser
from email.policy import HTTP
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from buzzactors.base.clock import now
from buzzactors.base.network import Response
from buzzactors.base.text import Json, to_json
from buzzactors.discord.gateway import Op
from buzzactors.testing.discord_world import TOKEN, DiscordWorld

NONCE_KEPT_FOR = 120
RESUMABLE_FOR = 120


class ApiError(Exception):
    def __init__(self, status: int, code: int, message: str) -> None:
        self.status, self.body = status, {"code": code, "message": message}


@attrs.frozen
class Call:
    method: str
    path: str
    body: Any
    status: int
    answer: Any


class StandInDiscord(DiscordWorld):
    def __init__(self, host: str) -> None:
        super().__init__(host)
        self.peers: list[Peer] = []
        self.calls: list[Call] = []
        self.forbidden: set[str] = set()  # channels that the bot may not write in
        self.responses: dict[str, Json] = {}  # by an interaction's token: what its sender sees
        self.writes_per_5s = 10**6  # to the messages of one channel; Discord's own figure is 5
        self.identifies_left = 1000
        self.resumable_until: dict[str, float] = {}
        self._nonces: dict[str, tuple[float, Json]] = {}
        self._windows: dict[str, tuple[float, int]] = {}

    def connect(self, send: Callable[[str | int], None]) -> "Peer":
        self.peers.append(peer := Peer(self, send))
        return peer

    def dispatch(self, name: str, data: Json) -> None:
        super().dispatch(name, data)
        for peer in self.peers:
            peer.catch_up()

    def http(self, method: str, path: str, headers: Mapping[str, str], body: bytes) -> Response:
        parts = urlsplit(path)
        if parts.path.startswith("/attachments/"):
            blob = self.blobs.get(parts.path.split("/")[3])
            return Response(404, b"") if blob is None else Response(200, blob)
        route, limits = parts.path.removeprefix("/api/v10"), {}
        payload, files = _payload(headers.get("content-type", ""), body)
        try:
            if headers.get("authorization") != f"Bot {TOKEN}":
                raise ApiError(401, 0, "401: Unauthorized")
            if not headers.get("user-agent", "").startswith("DiscordBot ("):
                raise ApiError(403, 40333, "internal network error")
            if method in ("POST", "PATCH") and re.fullmatch(
                r"/channels/\d+/messages(/\d+)?", route
            ):
                limits = self._charge(route.split("/")[2])
            answer = self._route(
                method, route.strip("/").split("/"), dict(parse_qsl(parts.query)), payload, files
            )
            status = 204 if answer is None else 201 if route.endswith("/threads") else 200
        except ApiError as error:
            status, answer = error.status, error.body
        content = b"" if answer is None else to_json(answer).encode()
        self.calls.append(Call(method, route, payload, status, json.loads(content or "null")))
        return Response(status, content, limits)

    def _charge(self, channel: str) -> dict[str, str]:
        ends, used = self._windows.get(channel, (0, 0))
        ends, used = (now() + 5, 0) if now() >= ends else (ends, used)
        if used >= self.writes_per_5s:
            error = ApiError(429, 0, "You are being rate limited.")
            error.body |= {"retry_after": ends - now(), "global": False}
            raise error
        self._windows[channel] = (ends, used + 1)
        figures = {
            "limit": self.writes_per_5s,
            "remaining": self.writes_per_5s - used - 1,
            "reset": ends,
        }
        figures["reset-after"] = round(ends - now() + 0.0005, 3)
        return {"x-ratelimit-bucket": "messages"} | {
            f"x-ratelimit-{k}": str(v) for k, v in figures.items()
        }

    def _route(
        self, method: str, path: list[str], query: Json, body: Any, files: dict[str, bytes]
    ) -> Any:
        match method, *path:
            case "GET", "users", "@me":
                return self.bot | {"mfa_enabled": False, "locale": "en-US"}
            case ("GET", "applications", "@me") | ("GET", "oauth2", "applications", "@me"):
                return self._application()
            case "GET", "gateway", "bot":
                limit = {
                    "total": 1000,
                    "remaining": self.identifies_left,
                    "reset_after": 3600_000,
                    "max_concurrency": 1,
                }
                return {"url": f"ws://{self.host}", "shards": 1, "session_start_limit": limit}
            case "GET", "users", "@me", "guilds":
                guild = {
                    "id": self.guild,
                    "name": "team",
                    "icon": None,
                    "banner": None,
                    "owner": False,
                }
                return (
                    [guild | {"permissions": "0", "features": []}]
                    if int(query.get("after", 0)) < int(self.guild)
                    else []
                )
            case "POST", "users", "@me", "channels":
                return self.channels[self.open_dm(self.owner | {"id": body["recipient_id"]})]
            case "GET", "guilds", _, "channels":
                return [channel for channel in self.channels.values() if channel["type"] == 0]
            case "GET", "guilds", _, "threads", "active":
                return self._threads(archived=False)
            case "PUT", "applications", id, "commands":
                fixed = {"application_id": id, "version": id, "default_member_permissions": None}
                return [command | fixed | {"id": self.new_id()} for command in body]
            case "POST", "interactions", _, token, "callback":
                self.responses[token] = body.get("data", {})
                return None
            case "PATCH", "webhooks", _, token, "messages", "@original":
                if token not in self.responses:
                    raise ApiError(404, 10015, "Unknown Webhook")
                self.responses[token] |= body
                return self.draft_message(self.guild, body["content"], self.bot)
            case _, "channels", id, *rest:
                if id not in self.channels:
                    raise ApiError(404, 10003, "Unknown Channel")
                if method != "GET" and id in self.forbidden:
                    raise ApiError(403, 50013, "Missing Permissions")
                return self._in_channel(method, id, rest, query, body, files)
        raise ApiError(404, 0, "404: Not Found")

    def _in_channel(
        self, method: str, id: str, path: list[str], query: Json, body: Any, files: dict[str, bytes]
    ) -> Any:
        match method, *path:
            case ("GET",):
                return self.channels[id]
            case ("PATCH",):
                self.archive(id, body["archived"])
                return self.channels[id]
            case "GET", "threads", "archived", "public":
                return self._threads(archived=True, parent=id)
            case "GET", "messages":
                after, before, limit = (
                    int(query.get("after", 0)),
                    int(query.get("before", 2**64)),
                    int(query.get("limit", 50)),
                )
                found = [m for m in self.messages[id].values() if after < int(m["id"]) < before]
                return (found[:limit] if "after" in query else found[-limit:])[::-1]
            case "POST", "messages":
                return self._post(id, body, files)
            case _, "messages", message, *rest:
                if message not in self.messages[id]:
                    raise ApiError(404, 10008, "Unknown Message")
                if method != "GET" and self.channels[id].get("thread_metadata", {}).get("archived"):
                    raise ApiError(400, 50083, "Thread is archived")
                return self._on_message(method, self.messages[id][message], rest, body)
        raise ApiError(404, 0, "404: Not Found")

    def _on_message(self, method: str, message: Json, path: list[str], body: Any) -> Any:
        channel, id = message["channel_id"], message["id"]
        match method, *path:
            case ("GET",):
                return message
            case ("PATCH",):
                if "components" in body:
                    message["components"] = _numbered(body["components"])
                return self.edit(channel, id, _content(body))
            case ("DELETE",):
                self.delete(channel, id)
            case "POST", "threads":
                if id in self.channels:
                    raise ApiError(
                        400, 160004, "A thread has already been created for this message"
                    )
                return self.channels[self.open_thread(message, self.bot, body["name"])]
            case "PUT" | "DELETE", "reactions", emoji, "@me":
                others = [one for one in self.reactions[id] if one != unquote(emoji)]
                self.reactions[id] = others + ([unquote(emoji)] if method == "PUT" else [])
            case _:
                raise ApiError(404, 0, "404: Not Found")
        return None

    def _post(self, channel: str, body: Json, files: dict[str, bytes]) -> Json:
        at, earlier = self._nonces.get(body.get("nonce", ""), (0, {}))
        if body.get("enforce_nonce") and now() - at < NONCE_KEPT_FOR:
            if earlier["id"] not in self.messages[earlier["channel_id"]]:
                raise ApiError(404, 10008, "Unknown Message")
            return earlier
        message = self.say(
            channel, "" if files and not body.get("content") else _content(body), self.bot, files
        )
        message["components"] = _numbered(body.get("components", []))
        self._nonces[body.get("nonce", "")] = (now(), message)
        return message

    def _threads(self, *, archived: bool, parent: str = "") -> Json:
        threads = [
            channel
            for channel in self.channels.values()
            if channel["type"] == 11
            and channel["thread_metadata"]["archived"] == archived
            and parent in ("", channel["parent_id"])
        ]
        return {"threads": threads, "members": [], "has_more": False}

    def _application(self) -> Json:
        counts = ("guild_count", "user_install_count", "user_authorization_count")
        return {
            "id": self.bot["id"],
            "name": "mo",
            "description": "",
            "verify_key": "",
            "owner": self.owner,
            "flags": 1 << 19,
            "flags_new": str(1 << 19),
            "explicit_content_filter": 0,
            "bot_public": False,
            "bot_require_code_grant": False,
            "redirect_uris": [],
            "eligible_oauth2_scopes": [],
            **dict.fromkeys(
                (
                    "icon",
                    "type",
                    "team",
                    "interactions_endpoint_url",
                    "role_connections_verification_url",
                )
            ),
            **{f"approximate_{name}": 0 for name in counts},
        }


class Peer:
    """One gateway connection, from Discord's side. Events are numbered as in the world's list."""

    def __init__(self, discord: StandInDiscord, send: Callable[[str | int], None]) -> None:
        self.send = send
        self._discord = discord
        self._session = ""
        self._seq = 0
        send(to_json({"op": Op.HELLO, "d": {"heartbeat_interval": 41250}}))

    def close(self) -> None:
        self._discord.peers.remove(self)
        self._discord.resumable_until[self._session] = now() + RESUMABLE_FOR

    def catch_up(self) -> None:
        while self._session and self._seq < len(self._discord.events):
            self._seq += 1
            self._dispatch(*self._discord.events[self._seq - 1])

    def receive(self, text: str | bytes) -> None:
        discord = self._discord
        match json.loads(text):
            case {"op": Op.HEARTBEAT}:
                self.send(to_json({"op": Op.ACK}))
            case {"op": Op.IDENTIFY | Op.RESUME, "d": {"token": token}} if token != TOKEN:
                self.send(4004)
            case {"op": Op.IDENTIFY}:
                discord.identifies_left -= 1
                self._session, self._seq = discord.new_id(), len(discord.events)
                self._dispatch("READY", {
                    "v": 10, "user": discord.bot, "guilds": [], "session_id": self._session,
                    "resume_gateway_url": f"ws://{discord.host}",
                    "application": {"id": discord.bot["id"], "flags": 0},
                })  # fmt: skip
            case {"op": Op.RESUME, "d": {"session_id": id, "seq": seq}} if (
                now() < discord.resumable_until.get(id, 0)
            ):
                self._session, self._seq = id, seq
                self.catch_up()
                self._dispatch("RESUMED", {})
            case {"op": Op.RESUME}:
                self.send(to_json({"op": Op.INVALID, "d": False}))

    def _dispatch(self, name: str, data: Json) -> None:
        self.send(to_json({"t": name, "s": self._seq, "op": Op.DISPATCH, "d": data}))


def _content(body: Json) -> str:
    content = str(body.get("content") or "")
    if not content.strip():
        raise ApiError(400, 50006, "Cannot send an empty message")
    if len(content.encode("utf-16-le")) > 4000:
        raise ApiError(400, 50035, "Invalid Form Body")
    return content


def _numbered(rows: list[Json]) -> list[Json]:
    ids = count(1)
    return [
        row
        | {"id": next(ids), "components": [one | {"id": next(ids)} for one in row["components"]]}
        for row in rows
    ]


def _payload(content_type: str, body: bytes) -> tuple[Any, dict[str, bytes]]:
    if not content_type.startswith("multipart/"):
        return json.loads(body or b"null"), {}
    form: Any = BytesParser(policy=HTTP).parsebytes(
        f"Content-Type: {content_type}\r\n\r\n".encode() + body
    )
    parts = {part.get_filename(): part.get_payload(decode=True) for part in form.iter_parts()}
    return json.loads(parts.pop(None, b"null")), parts
