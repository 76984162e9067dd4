"""The built-in MCP server: lets an agent act in its own conversation, without the chat's key."""

import hashlib
import hmac
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import trio

from buzzactors import __version__
from buzzactors.acp import jsonrpc
from buzzactors.actors import Node, Spec
from buzzactors.base import unix_socket
from buzzactors.base.secrets import redact
from buzzactors.base.text import Json, dig, one_line, to_json, well_formed
from buzzactors.chat.interface import Reply
from buzzactors.conversation import workspace
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.store import inbox, outbox, sessions
from buzzactors.store.records import Message, chat_of

SOCKET_NAME = "tools.sock"
# On Linux the state directory is hidden from the agent, so the socket has a name and no file.
_ABSTRACT = sys.platform == "linux"
MAX_REQUEST = 2**20
MAX_UNDELIVERED = 50
MCP_VERSIONS = ("2025-06-18", "2025-03-26", "2024-11-05")


def _tool(name: str, description: str, required: str, **properties: str) -> Json:
    schema = {"type": "object", "properties": {n: {"type": t} for n, t in properties.items()}}
    return {
        "name": name,
        "description": description,
        "inputSchema": schema | {"required": required.split()},
    }


TOOLS = [
    _tool(
        "read_history",
        "Read this conversation's latest messages, as JSON, oldest first.",
        "",
        limit="integer",
    ),
    _tool(
        "post_update",
        "Post a message now. Your final answer is posted without this.",
        "text",
        text="string",
    ),
    _tool("react", "Put an emoji on the message that you are answering.", "emoji", emoji="string"),
    _tool(
        "upload_file",
        "Post a file from your working directory.",
        "path",
        path="string",
        caption="string",
    ),
]


def server_for(deps: Dependencies, key: str) -> Json:
    """The entry for one session's `mcpServers`. Its ticket is good for that conversation alone."""
    pipe = str(Path(__file__).with_name("tools_pipe.py"))
    return {
        "name": "chat",
        "command": sys.executable,
        "args": ["-I", "-S", pipe, _address(deps)],
        "env": [{"name": "BUZZACTORS_TICKET", "value": _ticket(deps, key)}],
    }


def _address(deps: Dependencies) -> str:
    """The name is new at each start, as tickets are, so that nobody can take it first."""
    if _ABSTRACT:
        return f"@buzzactors-tools-{hashlib.sha256(deps.secret).hexdigest()[:32]}"
    return str(deps.store.directory / SOCKET_NAME)


def _ticket(deps: Dependencies, key: str) -> str:
    return f"{hmac.digest(deps.secret, key.encode(), 'sha256').hex()} {key}"


def chat_tools(deps: Dependencies) -> Spec:
    async def run(node: Node) -> None:
        with (
            unix_socket.listening_without_a_file(_address(deps).removeprefix("@"))
            if _ABSTRACT
            else unix_socket.listening(deps.store.directory, SOCKET_NAME)
        ) as listener:
            node.ready()
            await trio.serve_listeners(partial(_serve, deps), [listener])

    return Spec("tools", run)


async def _serve(deps: Dependencies, stream: trio.SocketStream) -> None:
    if not unix_socket.is_from_us(stream):
        return
    lines, tools = jsonrpc.Lines(MAX_REQUEST), None
    with suppress(trio.BrokenResourceError):
        while data := await stream.receive_some():
            for line in lines.feed(data):
                if not isinstance(line, bytes):
                    return
                if tools is None:
                    key = line.partition(b" ")[2].decode(errors="replace")
                    if not hmac.compare_digest(line, _ticket(deps, key).encode()):
                        return
                    tools = ChatTools(deps, key)
                elif (request := jsonrpc.decode(line)) and {"id", "method"} <= request.keys():
                    await stream.send_all(
                        jsonrpc.encode({"id": request["id"], **await tools.answer(request)})
                    )


@attrs.frozen
class ChatTools:
    deps: Dependencies
    key: str

    async def answer(self, request: Json) -> Json:
        params = request.get("params")
        match request["method"]:
            case "initialize":
                asked = dig(params, "protocolVersion")
                return {"result": {
                    "protocolVersion": asked if asked in MCP_VERSIONS else MCP_VERSIONS[0],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "buzzactors", "version": __version__},
                }}  # fmt: skip
            case "ping":
                return {"result": {}}
            case "tools/list":
                return {"result": {"tools": TOOLS}}
            case "tools/call":
                try:
                    text, failed = (
                        await self._call(dig(params, "name"), dig(params, "arguments") or {}),
                        False,
                    )
                except ValueError as error:
                    text, failed = f"Not done: {error}.", True
                return {"result": {"content": [{"type": "text", "text": text}], "isError": failed}}
        return {"error": {"code": jsonrpc.METHOD_NOT_FOUND, "message": "Method not found"}}

    async def _call(self, name: object, arguments: object) -> str:
        if not (asked := await self.deps.store.read(inbox.last_asked, self.key)):
            raise ValueError("nothing has been asked in this conversation")
        reply = Reply(f"tool:{os.urandom(8).hex()}", asked, "", from_agent=True)
        match name, arguments:
            case "read_history", dict(given) if isinstance(limit := given.get("limit", 30), int):
                return await self._history(asked, max(1, limit))
            case "post_update", {"text": str(text)} if text.strip():
                reply = attrs.evolve(reply, text=redact(well_formed(text)))
            case "react", {"emoji": str(emoji)} if emoji.strip():
                reply = attrs.evolve(reply, reaction=one_line(emoji, 64))
            case "upload_file", {"path": str(path), **rest}:
                file = await workspace.read_file(
                    self.deps, workspace.directory(self.deps, asked), Path(path)
                )
                caption = redact(well_formed(str(rest.get("caption") or "")))
                reply = attrs.evolve(reply, text=caption, files=(file,))
            case _:
                raise ValueError("no tool takes those arguments")
        if await self.deps.store.read(outbox.depth, self.key) >= MAX_UNDELIVERED:
            raise ValueError(f"{MAX_UNDELIVERED} posts here are still waiting to be delivered")
        posts = await self.deps.chats[chat_of(self.key)].compose(reply)
        await self.deps.store.write(outbox.add, self.key, reply.id, posts)
        return "Done."

    async def _history(self, asked: Message, limit: int) -> str:
        store = self.deps.store
        session = await store.read(sessions.load, self.key)
        history = await self.deps.chats[chat_of(self.key)].fetch_history(asked, None, lost=True)
        ids = [said.about or said.id for said in history]
        fit = await store.read(inbox.fit_for_context, ids, "", session.reset_seq)
        shown = [said for said, id in zip(history, ids, strict=True) if id in fit]
        return to_json([said.to_json() for said in shown[-limit:]])
