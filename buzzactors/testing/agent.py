"""A scripted ACP agent. It runs in memory under the harness, or as a process of its own."""

import json
import re
from collections.abc import Awaitable, Callable, MutableMapping
from itertools import count
from typing import Any

import attrs
import trio

from buzzactors.acp import jsonrpc
from buzzactors.actors import Envelope
from buzzactors.base.text import Json

_CONTENT = re.compile(r"^Content: (.*?)\nTags: ", re.DOTALL | re.MULTILINE)


class Crash(Exception):
    """Raised by a script or handler, it ends the agent's process."""


class AgentError(Exception):
    """Raised by a script or handler, it becomes a JSON-RPC error."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        self.error = {"code": code, "message": message, "data": data}


@attrs.define
class AgentTurn:
    """What a script is given."""

    session_id: str
    params: Json
    earlier: list[str]  # what people said in this session before
    run: "AgentRun"
    ignores_cancel: bool = False
    usage: Json | None = None
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)

    @property
    def prompt(self) -> str:
        return "\n".join(block.get("text", "") for block in self.params["prompt"])

    @property
    def text(self) -> str:
        """What people wrote, without the bridge's headers."""
        texts = [block.get("text", "") for block in self.params["prompt"]]
        theirs = [
            t
            for t in texts
            if t
            and not t.startswith(
                ("<sender_context>", "<interrupted>", "<thread_history>", "[File:")
            )
        ]
        on_discord = any(text.startswith("<sender_context>") for text in texts)
        return "\n".join(theirs if on_discord else _CONTENT.findall(self.prompt) or texts[-1:])

    def update(self, kind: str, **fields: object) -> None:
        update = {"sessionUpdate": kind, **fields}
        self.run.send(
            {"method": "session/update", "params": {"sessionId": self.session_id, "update": update}}
        )

    def say(self, text: str) -> None:
        self.update("agent_message_chunk", content={"type": "text", "text": text})

    async def ask_permission(self, title: str, **fields: object) -> str:
        """Returns the chosen option's kind, or "cancelled". `fields` are the tool call's."""
        kinds = ("allow_always", "allow_once", "reject_once")
        options = [{"optionId": f"id-{kind}", "name": kind, "kind": kind} for kind in kinds]
        call = {"toolCallId": "call", "title": title, **fields}
        answer = await self.run.request(
            "session/request_permission",
            {"sessionId": self.session_id, "toolCall": call, "options": options},
        )
        return str(answer["outcome"].get("optionId", "cancelled").removeprefix("id-"))

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        """Act after the turn has ended."""

        async def wait_and_act() -> None:
            await trio.sleep(seconds)
            action()

        self.run.tasks.start_soon(wait_and_act)


Script = Callable[
    [AgentTurn], Awaitable[str | None]
]  # returns the stop reason, or None for end_turn
Handler = Callable[[Json], Awaitable[Any]]


async def echo(turn: AgentTurn) -> None:
    """Repeats the message and what it remembers, after as many seconds as `sleep:N` says."""
    if pause := re.search(r"\bsleep:(\d+(\.\d+)?)", turn.text):
        await trio.sleep(float(pause[1]))
    turn.say(f"You said: {turn.text}")
    if earlier := [text for text in turn.earlier[-5:] if text != turn.text]:
        turn.say("\nEarlier in this session: " + " | ".join(earlier))


@attrs.define
class ScriptedAgent:
    """What outlives the agent's processes: its behaviour, its saved sessions and its record."""

    script: Script = echo
    greeting: Json = attrs.field(
        factory=lambda: {
            "protocolVersion": 1,
            "agentInfo": {"name": "scripted", "version": "1"},
            "agentCapabilities": {"loadSession": True, "sessionCapabilities": {"close": {}}},
        }
    )
    # These are added to the result of new, load and resume. Guests need a mode that asks first.
    session_fields: Json = attrs.field(
        factory=lambda: {
            "modes": {
                "currentModeId": "default",
                "availableModes": [{"id": "default", "name": "Ask first"}],
            }
        }
    )
    handlers: dict[str, Handler] = attrs.field(factory=dict)  # by method, in place of the usual
    saved: MutableMapping[str, list[str]] = attrs.field(factory=dict)
    received: list[Json] = attrs.field(factory=list)
    turns: list[AgentTurn] = attrs.field(factory=list)
    overlaps: int = 0  # prompts that came while their session was busy

    def calls(self, method: str) -> list[Json]:
        return [message["params"] for message in self.received if message.get("method") == method]


class AgentRun:
    """One process of a scripted agent."""

    def __init__(self, agent: ScriptedAgent, write: Callable[[bytes], object]) -> None:
        self.write = write
        self.open: set[str] = set()
        self.busy: dict[str, AgentTurn] = {}
        self._agent = agent
        self._ids = count()
        self._pending: dict[int, Envelope] = {}

    async def serve(self, stdin: trio.abc.ReceiveStream) -> int:
        """Returns the exit status."""
        lines, status = jsonrpc.Lines(), 0
        try:
            async with trio.open_nursery() as self.tasks:
                async for data in stdin:
                    for line in lines.feed(data):
                        assert isinstance(line, bytes)
                        self._dispatch(json.loads(line))
                self.tasks.cancel_scope.cancel()
        except* Crash:
            status = 1
        return status

    def send(self, message: Json) -> None:
        self.write(jsonrpc.encode(message))

    async def request(self, method: str, params: Json) -> Any:
        self._pending[number := next(self._ids)] = reply = Envelope(None)
        self.send({"id": number, "method": method, "params": params})
        return await reply.wait()

    def _dispatch(self, message: Json) -> None:
        self._agent.received.append(message)
        if "method" not in message:
            self._pending.pop(message["id"]).reply(message.get("result", message.get("error")))
        elif message["method"] == "session/prompt":
            self._begin_turn(message)
        elif "id" in message:
            self.tasks.start_soon(
                self._answer, message, lambda: self._handle(message["method"], message["params"])
            )
        elif (turn := self.busy.get(message["params"]["sessionId"])) and not turn.ignores_cancel:
            turn.scope.cancel()

    async def _answer(self, request: Json, work: Callable[[], Awaitable[Any]]) -> None:
        try:
            self.send({"id": request["id"], "result": await work()})
        except AgentError as error:
            self.send({"id": request["id"], "error": error.error})

    async def _handle(self, method: str, params: Json) -> Any:
        agent, id = self._agent, params.get("sessionId", "")
        if (
            method in agent.handlers
            and (result := await agent.handlers[method](params)) is not None
        ):
            return result
        match method:
            case "initialize":
                return agent.greeting
            case "session/new":
                agent.saved[id := f"session-{len(agent.saved) + 1}"] = []
                self.open.add(id)
                return {"sessionId": id, **agent.session_fields}
            case "session/load" | "session/resume" if id not in agent.saved:
                raise AgentError(-32002, "Resource not found")
            case "session/load" | "session/resume":
                for text in agent.saved[id][-5:] if method == "session/load" else ():
                    AgentTurn(id, {}, [], self).say(f"(replayed) {text}")
                self.open.add(id)
                return agent.session_fields
            case "session/close":
                self.open.discard(id)
                return {}
            case "session/set_config_option" | "session/set_model" | "session/set_mode":
                return {}
        raise AgentError(jsonrpc.METHOD_NOT_FOUND, "Method not found")

    def _begin_turn(self, request: Json) -> None:
        agent, id = self._agent, request["params"]["sessionId"]
        turn = AgentTurn(id, request["params"], list(agent.saved.get(id, ())), self)
        if id in self.busy:
            agent.overlaps += 1
        self.busy[id] = turn

        async def run() -> Json:
            try:
                if id not in self.open:
                    raise AgentError(-32002, f"Session {id} not found")
                agent.turns.append(turn)
                agent.saved[id] = [*turn.earlier, turn.text]
                reason: str | None = "cancelled"
                with turn.scope:
                    reason = await agent.script(turn)
            finally:
                self.busy.pop(id, None)
            return {
                "stopReason": reason or "end_turn",
                **({"usage": turn.usage} if turn.usage else {}),
            }

        self.tasks.start_soon(self._answer, request, run)
