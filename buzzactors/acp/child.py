"""One running agent process, spoken to in JSON-RPC."""

import logging
import math
import re
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, Protocol

import trio

from buzzactors import __version__
from buzzactors.acp import jsonrpc, quirks
from buzzactors.acp.jsonrpc import Lines, Overlong, RpcError
from buzzactors.acp.messages import Ending, Trace
from buzzactors.acp.process import Process
from buzzactors.actors import Envelope
from buzzactors.base.text import Json, dig, one_line

log = logging.getLogger(__name__)

REQUEST_TIMEOUT = 60
MAX_UNWRITTEN = 128 * 2**20
MAX_STDERR_LINE = 8192
_READ_SIZE = 2**14  # small, so that a flood of chunks cannot hold the event loop
_SESSION_ID = re.compile(rb'"sessionId"\s*:\s*"([^"]+)"')

_INITIALIZE = {
    "protocolVersion": 1,
    "clientInfo": {"name": "buzzactors", "version": __version__},
    "clientCapabilities": {
        "auth": {"terminal": True},
        "_meta": {"terminal-auth": True, "goose": {"customNotifications": True}},
    },
}


class ChildGone(Exception):
    def __init__(self, ending: Ending, reason: str) -> None:
        super().__init__(reason)
        self.ending = ending


class Route(Protocol):
    """Where one session's incoming messages go. Nothing here may block the reader."""

    key: str

    def on_update(self, update: Json) -> None: ...
    def on_permission(self, request_id: object, params: Json) -> None: ...
    def on_withdrawal(self, request_id: object) -> None: ...
    def on_overflow(self) -> None: ...
    async def on_hook(self, event: Json) -> bool: ...


class Child:
    def __init__(
        self, process: Process, number: int, trace: Callable[[Trace], None] | None
    ) -> None:
        self.number = number
        self.token = secrets.token_hex(4)  # tells this process from all others
        self.routes: dict[str, Route] = {}
        self.stuck_sessions: set[str] = set()  # that it wrongly takes to be busy
        self.greeting: Json = {}  # the result of `initialize`
        self.quirks = quirks.Quirks()
        self.gone: ChildGone | None = None
        self.unresponsive_since: dict[int, float] = {}  # requests that we gave up waiting for
        self.troubled = trio.Event()  # set when it ends, or one of those is added
        self.last_words: deque[str] = deque(maxlen=3)
        self._process = process
        self._trace = trace
        self._ids = count()
        self._pending: dict[int, Envelope] = {}
        self._to_write, self._unwritten = trio.open_memory_channel[bytes](math.inf)
        self._unwritten_bytes = 0
        self._life = trio.CancelScope()
        self._ended = trio.Event()

    @property
    def name(self) -> str:
        return str(dig(self.greeting, "agentInfo", "name") or "agent")

    @property
    def takes_steering(self) -> bool:
        return dig(self.greeting, "_meta", "steering", "supported") is True

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def can(self, *capability: str) -> bool:
        # Some are advertised as true and some as {}, which is falsy.
        return dig(self.greeting, "agentCapabilities", *capability) not in (None, False)

    async def initialize(self) -> None:
        greeting = await self.request("initialize", _INITIALIZE)
        self.greeting = greeting if isinstance(greeting, dict) else {}
        version = self.greeting.get("protocolVersion")
        self.quirks = quirks.of(self.name, version if isinstance(version, int) else 1)

    async def run(self) -> None:
        """Pump the pipes until the process ends or is killed. Leaves nothing of it behind."""
        try:
            with self._life:
                async with trio.open_nursery() as pumps:
                    pumps.start_soon(self._write)
                    pumps.start_soon(self._read)
                    pumps.start_soon(self._read_stderr)
                    status = await self._process.wait()
                    self._to_write.close()
                    self._crashed(f"signal {-status}" if status < 0 else f"status {status}")
                    # Read its last words, though a grandchild may hold the pipes open for ever.
                    self._life.deadline = trio.current_time() + 0.1
        finally:
            self.kill("it was stopped")
            assert self.gone
            self._process.destroy()
            self._to_write.close()
            self._unwritten.close()
            for reply in self._pending.values():
                reply.fail(ChildGone(self.gone.ending, str(self.gone)))
            self._ended.set()
            self.troubled.set()

    async def wait_until_ended(self) -> None:
        await self._ended.wait()

    def kill(self, reason: str) -> None:
        self.gone = self.gone or ChildGone(Ending.INTERRUPTED, reason)
        self._life.cancel()

    async def stop(self, within: float) -> None:
        """Closing stdin lets an agent abort its runs properly, so that comes first."""
        self.gone = self.gone or ChildGone(Ending.INTERRUPTED, "it was stopped")
        self._to_write.close()
        for escalate in (self._process.terminate, self._life.cancel):
            with trio.move_on_after(within / 2):
                return await self._ended.wait()
            escalate()
        await self._ended.wait()

    def begin(self, method: str, params: Json, key: str | None = None) -> tuple[int, Envelope]:
        """Send a request; the envelope gets its result, an RpcError or ChildGone."""
        if self.gone:
            raise ChildGone(Ending.INTERRUPTED, str(self.gone))
        number = next(self._ids)
        self._pending[number] = reply = Envelope(key)
        self.send({"id": number, "method": method, "params": params}, key)
        return number, reply

    async def request(
        self, method: str, params: Json, key: str | None = None, timeout: float = REQUEST_TIMEOUT
    ) -> Any:
        number, reply = self.begin(method, params, key)
        with trio.move_on_after(timeout):
            return await reply.wait()
        self.give_up_on(number)
        raise RpcError({"message": f"no answer to {method} within {timeout:.0f} s"}, timed_out=True)

    def give_up_on(self, number: int) -> None:
        if number in self._pending:
            self.unresponsive_since[number] = trio.current_time()
            self.troubled.set()

    def send(self, message: Json, key: str | None) -> None:
        line = jsonrpc.encode(message)
        self._unwritten_bytes += len(line)
        if self._unwritten_bytes > MAX_UNWRITTEN:
            self.kill("it stopped reading its input")
        with suppress(trio.ClosedResourceError):
            self._to_write.send_nowait(line)
        self.trace("acp_write", key, message)

    def trace(self, kind: str, key: str | None, payload: Json) -> None:
        if self._trace:
            session_id = dig(payload, "params", "sessionId") or payload.get("sessionId")
            if kind == "acp_write":
                payload = {"jsonrpc": "2.0", **payload}
            self._trace(Trace(kind, key, payload, session_id, self.number))

    def _crashed(self, how: str) -> None:
        self.gone = self.gone or ChildGone(Ending.CRASHED, f"it exited with {how}")

    async def _write(self) -> None:
        try:
            async for line in self._unwritten:
                await self._process.stdin.send_all(line)
                self._unwritten_bytes -= len(line)
            await self._process.stdin.aclose()
        except trio.BrokenResourceError:
            await self._pipe_closed()

    async def _read(self) -> None:
        lines = Lines()
        while data := await self._process.stdout.receive_some(_READ_SIZE):
            for line in lines.feed(data):
                if isinstance(line, Overlong):
                    self._skip_overlong(line)
                elif line.strip() and not self._dispatch(jsonrpc.decode(line)):
                    log.warning("skipped a malformed line of %d bytes from the agent", len(line))
                    self.trace("acp_parse_error", None, {"error": "not a JSON-RPC message"})
        await self._pipe_closed()

    async def _pipe_closed(self) -> None:
        if not self.gone:
            await trio.sleep(0.1)  # its exit status usually follows, and says more
        if not self.gone:
            self._crashed("a closed pipe")
            self._life.cancel()

    async def _read_stderr(self) -> None:
        lines = Lines(MAX_STDERR_LINE)
        while data := await self._process.stderr.receive_some(_READ_SIZE):
            for line in lines.feed(data):
                self._log_stderr(line.head if isinstance(line, Overlong) else line)
        for line in lines.feed(b"\n"):
            assert isinstance(line, bytes)
            self._log_stderr(line)

    def _log_stderr(self, line: bytes) -> None:
        if text := line.decode(errors="replace").rstrip():
            self.last_words.append(one_line(text, 300))
            log.info("child %d stderr: %s", self.number, text)

    def _skip_overlong(self, line: Overlong) -> None:
        log.warning("skipped a line of over %d MiB from the agent", jsonrpc.MAX_LINE >> 20)
        found = _SESSION_ID.search(line.head)
        route = found and self.routes.get(found[1].decode(errors="replace"))
        if route and b"agent_message_chunk" in line.head:
            route.on_overflow()

    def _dispatch(self, message: Json | None) -> bool:
        """Returns whether it was well formed."""
        if message is None:
            return False
        method, params = message.get("method"), message.get("params")
        if method is None:
            return self._resolve(message)
        session_id = dig(params, "sessionId")
        route = self.routes.get(session_id) if isinstance(session_id, str) else None
        key = route.key if route else None
        self.trace("acp_read", key, message)
        if "id" in message:
            if method != "session/request_permission":
                error = {"code": jsonrpc.METHOD_NOT_FOUND, "message": "Method not found"}
                self.send({"id": message["id"], "error": error}, key)
            elif route:
                route.on_permission(message["id"], message["params"])
            else:
                self.send(
                    {"id": message["id"], "result": {"outcome": {"outcome": "cancelled"}}}, key
                )
        elif method in quirks.UPDATES:
            if not isinstance(update := quirks.update_in(method, params), dict):
                return False
            if route:
                route.on_update(update)
        elif method == "$/cancel_request":
            for route in self.routes.values():
                route.on_withdrawal(dig(params, "requestId"))
        return True

    def _resolve(self, response: Json) -> bool:
        number = response.get("id")
        if type(number) is not int or not {"result", "error"} & response.keys():
            return False
        if (reply := self._pending.pop(number, None)) is None:
            return False
        self.unresponsive_since.pop(number, None)
        self.trace("acp_read", reply.message, response)
        if response.get("error") is not None:
            reply.fail(RpcError(response["error"]))
        else:
            reply.reply(response.get("result"))
        return True
