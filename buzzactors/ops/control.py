"""The control socket's commands. One JSON line goes each way."""

import json
import secrets

import trio

from buzzactors.base.clock import now
from buzzactors.base.text import Json
from buzzactors.chat.intake import admit
from buzzactors.conversation.lifecycle import Evict
from buzzactors.ops.health import Health
from buzzactors.store import inbox, retry, sessions
from buzzactors.store.records import Command, Message, Session

MAX_REQUEST = 4096
PATIENCE = 20


async def serve(health: Health, stream: trio.SocketStream) -> None:
    with trio.move_on_after(PATIENCE):
        request = bytearray()
        while b"\n" not in request and len(request) <= MAX_REQUEST:
            if not (data := await stream.receive_some()):
                return
            request += data
        try:
            answer = await _carry_out(health, json.loads(request))
        except (ValueError, RecursionError, retry.CannotRetry) as error:
            answer = {"error": str(error)}
        await stream.send_all(json.dumps(answer).encode() + b"\n")


async def _carry_out(health: Health, request: object) -> Json:
    match request:
        case {"command": "status"}:
            return await health.status()
        case {"command": "retry", "argument": str(id)}:
            return {"done": await health.store.write(retry.retry, id)}
        case {"command": "reset" | "evict" as command, "argument": str(key)}:
            if await health.store.read(sessions.load, key) == Session(key):
                raise ValueError("no conversation has that key; `buzzactors sessions` lists them")
            return {"done": await (_reset if command == "reset" else _evict)(health, key)}
    raise ValueError("unknown command")


async def _reset(health: Health, key: str) -> str:
    """Through the inbox like any reset, so it survives a kill. With no place, nothing is posted."""
    id = f"operator-{secrets.token_hex(8)}"
    reset = Message(id, key, "operator", "", now(), "", trusted=True, command=Command("reset"))
    await admit(health.store, [reset])
    while await health.store.read(inbox.still_waiting, [id]):
        await trio.sleep(0.02)
    return "Reset. The next message starts a new, empty session."


async def _evict(health: Health, key: str) -> str:
    node = health.root.children["conversations"].children.get(key)
    if not node or node.spec.mailbox is None or node.state not in ("opening", "ready", "busy"):
        return "Its session is not open."
    node.spec.mailbox.notify(Evict())
    if node.state != "ready":
        return "Its session will be closed when its turn ends, and is not forgotten."
    while node.state == "ready":
        await trio.sleep(0.005)
    return "Its session is closed, and not forgotten."
