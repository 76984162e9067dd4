"""Two ways to reach a stand-in server: through memory, with faults, or on a loopback port."""

import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Protocol
from urllib.parse import urlsplit

import h11
import trio
import trio_websocket

from buzzactors.base.http_server import HttpRequest, serve_http
from buzzactors.base.network import (
    MAX_BODY,
    REQUEST_TIMEOUT,
    NetworkError,
    Response,
    Socket,
    TooLarge,
)


class ServerPeer(Protocol):
    def receive(self, text: str | bytes) -> None: ...
    def close(self) -> None: ...


class Server(Protocol):
    """A stand-in with no I/O of its own. To close a socket, it sends a close code."""

    def connect(self, send: Callable[[str | int], None]) -> ServerPeer: ...
    def http(self, method: str, path: str, headers: Mapping[str, str], body: bytes) -> Response: ...


class MemorySocket:
    def __init__(self, network: "MemoryNetwork", server: Server) -> None:
        self.frozen = False  # takes everything, and answers nothing
        self.deaf = False  # answers, but delivers no live events
        self._network = network
        self._inlet, self._outlet = trio.open_memory_channel[str | int](math.inf)
        self.peer = server.connect(self.deliver)

    def deliver(self, text: str | int) -> None:
        head = text[:40] if isinstance(text, str) else ""
        live = ('"EVENT"' in head and '"query-' not in head) or '"MESSAGE_' in head
        if isinstance(text, str) and text.startswith('["OK"') and self._network.lose_an_answer():
            return
        if not self.frozen and not (self.deaf and live):
            self._inlet.send_nowait(text)

    def cut(self) -> None:
        self.frozen = True
        self._inlet.send_nowait(1006)

    async def send(self, text: str) -> None:
        await trio.lowlevel.checkpoint()
        if not self.frozen:
            self.peer.receive(text)

    async def receive(self) -> str:
        if isinstance(text := await self._outlet.receive(), int):
            raise NetworkError(f"the connection closed with code {text}", text)
        return text

    async def ping(self) -> None:
        await trio.sleep(math.inf if self.frozen else 0)


class MemoryNetwork:
    """One client's way to the stand-ins, by host name. Its attributes are the faults."""

    def __init__(self, servers: Mapping[str, Server]) -> None:
        self.sockets: list[MemorySocket] = []
        self.connects = 0
        self.answers_to_lose = 0  # the write happens, and its acknowledgement does not arrive
        self.intercept: Callable[[str, str, bytes], Response | None] = lambda method, path, body: (
            None
        )
        self._servers = servers
        self._down = False

    def go_down(self) -> None:
        self._down = True
        for socket in self.sockets:
            socket.cut()

    def come_back(self) -> None:
        self._down = False

    def lose_an_answer(self) -> bool:
        lose = self.answers_to_lose > 0
        self.answers_to_lose -= lose
        return lose

    @asynccontextmanager
    async def connect(self, url: str) -> AsyncIterator[Socket]:
        self.connects += 1
        socket = MemorySocket(self, await self._reach(url))
        self.sockets.append(socket)
        try:
            yield socket
        finally:
            self.sockets.remove(socket)
            socket.peer.close()

    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        *,
        limit: int = MAX_BODY,
        timeout: float = REQUEST_TIMEOUT,
    ) -> Response:
        server, parts = await self._reach(url), urlsplit(url)
        path = parts.path + (f"?{parts.query}" if parts.query else "")
        response = self.intercept(method, path, body) or server.http(method, path, headers, body)
        await trio.lowlevel.checkpoint()
        if method != "GET" and path != "/query" and self.lose_an_answer():
            raise NetworkError("the answer was lost")
        if len(response.body) > limit:
            raise TooLarge(f"the answer is over {limit} bytes")
        return response

    async def _reach(self, url: str) -> Server:
        await trio.lowlevel.checkpoint()
        server = self._servers.get(urlsplit(url).netloc)
        if self._down or server is None:
            raise NetworkError("connection refused")
        return server


@asynccontextmanager
async def on_loopback(make: Callable[[str], Server]) -> AsyncIterator[str]:
    """Serves WebSockets and HTTP on one free port. `make` and the caller get its `host:port`."""
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    address = f"127.0.0.1:{listener.socket.getsockname()[1]}"
    server = make(address)

    async def serve(stream: trio.SocketStream) -> None:
        try:
            head = await stream.socket.recv(4096, trio.socket.MSG_PEEK)
            await (_serve_socket if b"upgrade: websocket" in head.lower() else _serve_http)(
                server, stream
            )
        except* (
            OSError,
            trio.BrokenResourceError,
            trio_websocket.ConnectionClosed,
            h11.ProtocolError,
        ):
            pass

    async with trio.open_nursery() as tasks:
        tasks.start_soon(trio.serve_listeners, serve, [listener])
        yield address
        tasks.cancel_scope.cancel()


async def _serve_socket(server: Server, stream: trio.SocketStream) -> None:
    inlet, outlet = trio.open_memory_channel[str | int](math.inf)

    async def write() -> None:
        while isinstance(text := await outlet.receive(), str):
            await socket.send_message(text)
        await socket.aclose(text)

    async with trio.open_nursery() as tasks:
        socket = await (await trio_websocket.wrap_server_stream(tasks, stream)).accept()
        peer = server.connect(inlet.send_nowait)
        tasks.start_soon(write)
        try:
            while True:
                peer.receive(await socket.get_message())
        finally:
            peer.close()


async def _serve_http(server: Server, stream: trio.SocketStream) -> None:
    async def answer(request: HttpRequest) -> Response:
        return server.http(request.method, request.path, request.headers, request.body)

    await serve_http(stream, answer, max_body=128 * 2**20, patience=math.inf)
