"""WebSockets and HTTP behind one small interface, which the harness replaces with memory."""

import re
import socket
import ssl
import string
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Protocol
from urllib.parse import quote, urlsplit

import attrs
import trio
import trio_websocket

from buzzactors.base.errors import describe, first_cause
from buzzactors.base.text import one_line

if TYPE_CHECKING:
    import httpx

CONNECT_TIMEOUT = 10
REQUEST_TIMEOUT = 10
MAX_FRAME = 16 * 2**20
MAX_BODY = 64 * 2**20
MAX_HEADERS = 2**16
MAX_HOST = 260  # the longest name in DNS, and a port

_STATUS_LINE = re.compile(rb"HTTP/\d\.\d (\d{3})([^\r\n]*)")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")


class NetworkError(Exception):
    """The peer was not reached, or went away. Whatever was sent may or may not have arrived."""

    def __init__(self, reason: str, close_code: int | None = None) -> None:
        super().__init__(reason)
        self.close_code = close_code


class HandshakeFailed(NetworkError):
    """Something took the connection at that address, but no WebSocket came of it."""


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
    if closed.reason is None:
        return NetworkError("the peer broke the WebSocket protocol")
    code, words = closed.reason.code, one_line(closed.reason.reason or "", 200)
    detail = f" ({words})" if words else ""
    return NetworkError(f"the connection closed with code {code}{detail}", code)


@attrs.frozen
class _Address:
    secure: bool
    host: str
    port: int
    authority: str
    resource: str

    @classmethod
    def parse(cls, url: str) -> "_Address":
        """Discord hands out its gateway's address, so this may be any text."""
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("ws", "wss") or not parts.hostname or parts.port == 0:
                raise ValueError
            if len(parts.netloc) > MAX_HOST or re.search(r"[\x00-\x20\x7f@]", parts.netloc):
                raise ValueError
            parts.hostname.encode("idna")
            secure = parts.scheme == "wss"
            resource = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            return cls(
                secure=secure,
                host=parts.hostname,
                port=parts.port or (443 if secure else 80),
                authority=parts.netloc,
                resource=quote(resource, safe=string.punctuation),
            )
        except ValueError:
            raise NetworkError(f"`{one_line(url, 100)}` is not a WebSocket address") from None


class _CheckedStream(trio.abc.Stream):
    """Lets only a whole 101 reply through to trio-websocket.

    That library buffers a refusal's body without limit, and waits for ever if the peer hangs up.
    """

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._upgraded = False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError as error:
            if self._upgraded:
                raise
            raise HandshakeFailed(_why_no_handshake(error)) from None

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if self._upgraded:
            return await self._stream.receive_some(max_bytes)
        try:
            reply = await self._receive_upgrade()
        except trio.BrokenResourceError as error:
            raise HandshakeFailed(_why_no_handshake(error)) from None
        self._upgraded = True
        return reply

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def _receive_upgrade(self) -> bytes:
        reply = bytearray()
        while data := await self._stream.receive_some():
            searched = max(len(reply) - 2, 0)
            reply += data
            if not b"HTTP/".startswith(reply[:5]) or b"\n" in data:
                _check_status(reply)
            if _END_OF_HEADERS.search(reply, searched, MAX_HEADERS):
                return bytes(reply)
            if len(reply) >= MAX_HEADERS:
                raise HandshakeFailed(f"the reply's headers are over {MAX_HEADERS >> 10} KiB")
        if _STATUS_LINE.match(reply):
            _check_status(reply)
        raise HandshakeFailed("the connection closed during the handshake")


def _check_status(reply: bytearray) -> None:
    if not (found := _STATUS_LINE.match(reply, 0, 100)):
        raise HandshakeFailed(f"the reply is not HTTP: {bytes(reply[:20])!r}")
    if found[1] != b"101":
        status = one_line((found[1] + found[2]).decode(errors="replace"), 100)
        raise HandshakeFailed(f"the handshake was answered with HTTP {status}")


def _why_no_handshake(error: BaseException) -> str:
    if isinstance(error, HandshakeFailed):
        return str(error)
    if isinstance(error, trio.TooSlowError):
        return f"no reply to the handshake within {CONNECT_TIMEOUT} s"
    if isinstance(error.__cause__, ssl.SSLError):
        return f"TLS failed: {describe(error)}"
    if isinstance(error, trio.BrokenResourceError):
        return f"the connection broke during the handshake: {describe(error)}"
    # trio-websocket fails while it tries to refuse a bad 101, so the cause is the earliest error.
    while error.__context__ is not None:
        error = error.__context__
    return f"the reply to the handshake is invalid: {one_line(describe(error), 200)}"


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
        address, deadline = _Address.parse(url), trio.current_time() + CONNECT_TIMEOUT
        try:
            with trio.fail_at(deadline):
                tcp = await trio.open_tcp_stream(address.host, address.port)
        except trio.TooSlowError:
            raise NetworkError(f"no connection within {CONNECT_TIMEOUT} s") from None
        except (OSError, ValueError) as error:
            raise NetworkError(describe(error)) from None
        try:
            async with trio.open_nursery() as reader:
                opened = await reader.start(self._read_socket, address, tcp, deadline)
                if isinstance(opened, WebSocket):
                    yield opened
                    reader.cancel_scope.cancel()
        finally:
            # No closing handshake: on a dead link it would only make us wait.
            tcp.socket.close()
        if isinstance(opened, HandshakeFailed):
            raise opened  # raised here so that no nursery wraps it in a group

    async def _read_socket(
        self,
        address: _Address,
        tcp: trio.SocketStream,
        deadline: float,
        *,
        task_status: trio.TaskStatus[WebSocket | HandshakeFailed],
    ) -> None:
        """Hosts trio-websocket's reader, which a peer can make raise almost anything."""
        connection = None
        try:
            stream: trio.abc.Stream = tcp
            if address.secure:
                stream = trio.SSLStream(tcp, self._tls, server_hostname=address.host)
            async with trio.open_nursery() as tasks:
                with trio.fail_at(deadline):
                    connection = await trio_websocket.wrap_client_stream(
                        tasks,
                        _CheckedStream(stream),  # type: ignore[arg-type]
                        address.authority,
                        address.resource,
                        message_queue_size=64,
                        max_message_size=MAX_FRAME,
                        receive_buffer_size=2**16,
                    )
                task_status.started(WebSocket(connection, tcp))
        except* Exception as errors:
            # After the handshake, the socket's user learns of the failure from its next call.
            tcp.socket.close()
            if connection is None:
                task_status.started(HandshakeFailed(_why_no_handshake(first_cause(errors))))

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
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError, UnicodeError) as error:
            raise NetworkError(one_line(describe(error), 200)) from None
        if len(received) > limit:
            raise TooLarge(f"the answer is over {limit} bytes")
        return Response(answer.status_code, bytes(received), dict(answer.headers))
