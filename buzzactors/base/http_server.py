"""Just enough of an HTTP/1.1 server for health checks and stand-ins."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import attrs
import h11
import trio

from buzzactors.base.network import Response


@attrs.frozen
class HttpRequest:
    method: str
    path: str
    headers: Mapping[str, str]  # lower-case names
    body: bytes


async def serve_http(
    stream: trio.abc.Stream,
    answer: Callable[[HttpRequest], Awaitable[Response]],
    *,
    max_body: int = 0,
    patience: float = 10,
) -> None:
    """Serves one connection. A client that is slow, rude or gone is simply dropped."""
    http = h11.Connection(h11.SERVER)
    with suppress(h11.ProtocolError, trio.BrokenResourceError, trio.TooSlowError):
        while True:
            with trio.fail_after(patience):
                request = await _read(http, stream, max_body)
            if request is None:
                return
            response = await answer(request)
            headers = {"content-type": "application/json"} if response.body else {}
            headers |= response.headers
            headers["content-length"] = str(len(response.body))
            head = http.send(h11.Response(status_code=response.status, headers=[*headers.items()]))
            body = b"" if request.method == "HEAD" else http.send(h11.Data(response.body))
            with trio.fail_after(patience):
                await stream.send_all(head + body + http.send(h11.EndOfMessage()))
            http.start_next_cycle()


async def _read(http: h11.Connection, stream: trio.abc.Stream, max_body: int) -> HttpRequest | None:
    head, body = None, bytearray()
    while len(body) <= max_body:
        match event := http.next_event():
            case h11.NEED_DATA:
                http.receive_data(bytes(await stream.receive_some()))
            case h11.Request():
                head = event
            case h11.Data():
                body += event.data
            case h11.EndOfMessage() if head:
                headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
                return HttpRequest(head.method.decode(), head.target.decode(), headers, bytes(body))
            case _:
                break
    return None
