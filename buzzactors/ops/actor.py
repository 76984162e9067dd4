"""The ops actor: the control socket, the HTTP endpoints and systemd's notify socket."""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

import attrs
import trio

from buzzactors.actors import Node, Spec
from buzzactors.base import unix_socket
from buzzactors.base.errors import Fatal, describe
from buzzactors.base.http_server import HttpRequest, serve_http
from buzzactors.base.network import Response
from buzzactors.ops import control, control_socket
from buzzactors.ops.health import Health
from buzzactors.ops.metrics import Metrics
from buzzactors.ops.options import ServiceOptions
from buzzactors.ops.systemd import Systemd

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64


@attrs.frozen
class Ops:
    options: ServiceOptions
    health: Health
    metrics: Metrics
    systemd: Systemd

    def spec(self) -> Spec:
        return Spec("ops", self._run)

    async def _run(self, node: Node) -> None:
        with ExitStack() as sockets:
            directory = self.health.store.directory
            commands = sockets.enter_context(
                unix_socket.listening(directory, control_socket.FILE_NAME)
            )
            web = await self._open_http()
            for listener in web:
                sockets.enter_context(listener.socket)
            async with trio.open_nursery() as tasks:
                tasks.start_soon(_serve, partial(control.serve, self.health), [commands])
                if web:
                    tasks.start_soon(_serve, partial(serve_http, answer=self._answer), web)
                node.ready()
                tasks.start_soon(self.systemd.keep_informed, self.health)

    async def _open_http(self) -> list[trio.SocketListener]:
        if not self.options.http:
            return []
        host, port = self.options.http
        try:
            listeners = await trio.open_tcp_listeners(port, host=host)
        except OSError as error:
            raise Fatal(
                f"--http {host}:{port}: {describe(error)}; give a free address of this machine"
            ) from None
        log.info(
            "health and metrics are at http://%s:%d", host, listeners[0].socket.getsockname()[1]
        )
        return listeners

    async def _answer(self, request: HttpRequest) -> Response:
        match request.method in ("GET", "HEAD") and request.path.partition("?")[0]:
            case "/metrics":
                text = await self.metrics.render(self.health)
                return Response(200, text.encode(), {"content-type": "text/plain; version=0.0.4"})
            case "/healthz":
                reasons = await self.health.why_not_alive()
            case "/readyz":
                reasons = await self.health.why_not_ready()
            case _:
                return Response(404, b'{"error": "try GET /healthz, /readyz or /metrics"}\n')
        body = json.dumps({"ok": not reasons, "reasons": reasons})
        return Response(503 if reasons else 200, f"{body}\n".encode())


async def _serve(
    handler: Callable[[trio.SocketStream], Awaitable[None]], listeners: list[trio.SocketListener]
) -> None:
    slots = trio.CapacityLimiter(MAX_CONNECTIONS)

    async def handle(stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            if slots.available_tokens:
                async with slots:
                    await handler(stream)

    await trio.serve_listeners(handle, listeners)
