"""WebSockets and HTTP behind one small interface, which the harness replaces with memory."""

import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

import attrs
import trio
import trio_websocket

from buzzactors.base.errors import describe

if TYPE_CHECKING:
    import httpx

CONNECT_TIMEOUT = 10
REQUEST_TIMEOUT = 10
MAX_FRAME = 16 * 2**20
MAX_BODY = 64 * 2**20


class NetworkError(Exception):
    """The peer was not reached, or went away. Whatever was sent may or may not have arrived."""

    def __init__(self, reason: str, close_code: int | None = None) -> None:
        super().__init__(reason)
        self.close_code = close_code


class TooLarge(NetworkError):
    pass


@attrs.frozen
class Response:
    status: int
    body: bytes
    headers: Mapping[str, str] = attrs.field(factory=dict)  # lower-case names


def multipart(
    fields: Mapping[str, str], files: Mapping[str, tuple[str, str, bytes]]
) -> tuple[str, bytes]:
    """The content type and body of a form. A file is its name, its type and its bytes."""
    import httpx

    encoded = {field: (name, data, mime) for field, (name, mime, data) in files.items()}
    request = httpx.Request("POST", "/", data=fields, files=encoded)
    return request.headers["content-type"], request.read()


class Socket(Protocol):
    async def send(self, text: str) -> None: ...
    async def receive(self) -> str | bytes: ...
    async def ping(self) -> None: ...


class Network(Protocol):
    def connect(self, url: str) -> AbstractAsyncContextManager[Socket]: ...

    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        *,
        limit: int = MAX_BODY,
        timeout: float = REQUEST_TIMEOUT,
    ) -> Response: ...


@attrs.frozen
class WebSocket:
    connection: trio_websocket.WebSocketConnection
    tcp: trio.SocketStream

    async def send(self, text: str) -> None:
        try:
            await self.connection.send_message(text)
        except trio_websocket.ConnectionClosed as closed:
            raise _lost(closed) from None

    async def receive(self) -> str | bytes:
        try:
            message = await self.connection.get_message()
        except trio_websocket.ConnectionClosed as closed:
            raise _lost(closed) from None
        # A peer with Nagle on holds its next frame until we acknowledge this one.
        with suppress(AttributeError, OSError):
            self.tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return message

    async def ping(self) -> None:
        try:
            await self.connection.ping()
        except trio_websocket.ConnectionClosed as closed:
            raise _lost(closed) from None


def _lost(closed: trio_websocket.ConnectionClosed) -> NetworkError:
    code = closed.reason.code if closed.reason else None
    return NetworkError(f"the connection closed with code {code}", code)


class Internet:
    """The real network. Proxy variables are ignored, for both protocols alike."""

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    @cached_property
    def _http(self) -> "httpx.AsyncClient":
        import httpx

        return httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None)

    @asynccontextmanager
    async def connect(self, url: str) -> AsyncIterator[Socket]:
        parts = urlsplit(url)
        secure = parts.scheme == "wss"
        resource = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        async with trio.open_nursery() as reader:
            tcp = None
            try:
                try:
                    with trio.fail_after(CONNECT_TIMEOUT):
                        port = parts.port or (443 if secure else 80)
                        tcp = await trio.open_tcp_stream(parts.hostname or "", port)
                        connection = await trio_websocket.wrap_client_stream(
                            reader,
                            trio.SSLStream(tcp, self._tls, server_hostname=parts.hostname)
                            if secure
                            else tcp,
                            parts.netloc,
                            resource,
                            message_queue_size=64,
                            max_message_size=MAX_FRAME,
                            receive_buffer_size=2**16,
                        )
                except trio.TooSlowError:
                    raise NetworkError(f"no WebSocket within {CONNECT_TIMEOUT} s") from None
                except (OSError, trio_websocket.ConnectionClosed) as error:
                    raise NetworkError(describe(error)) from None
                try:
                    yield WebSocket(connection, tcp)
                finally:
                    reader.cancel_scope.cancel()
            except* trio_websocket.HandshakeError as errors:
                raise NetworkError(describe(errors)) from None
            finally:
                # No closing handshake: on a dead link it would only make us wait.
                if tcp:
                    tcp.socket.close()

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
        import httpx

        received = bytearray()
        try:
            with trio.fail_after(timeout):
                async with self._http.stream(method, url, headers=headers, content=body) as answer:
                    async for piece in answer.aiter_bytes():
                        received += piece
                        if len(received) > limit:
                            break
        except trio.TooSlowError:
            raise NetworkError(f"no answer within {timeout} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
            raise NetworkError(describe(error)) from None
        if len(received) > limit:
            raise TooLarge(f"the answer is over {limit} bytes")
        return Response(answer.status_code, bytes(received), dict(answer.headers))
