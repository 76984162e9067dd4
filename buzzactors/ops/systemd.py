"""sd_notify: readiness, a line of status, and a watchdog that is fed only while we are alive."""

import logging
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

import trio

from buzzactors.base.text import one_line
from buzzactors.ops.health import Health

log = logging.getLogger(__name__)

STATUS_EVERY = 5


class Systemd:
    def __init__(self, env: Mapping[str, str]) -> None:
        address = env.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        ours = env.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        microseconds = env.get("WATCHDOG_USEC", "")
        self._watchdog = int(microseconds) / 1e6 if ours and microseconds.isdecimal() else 0

    def notify(self, *lines: str) -> None:
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
                sock.setblocking(False)
                sock.sendto("\n".join(lines).encode(), self._address)

    async def keep_informed(self, health: Health) -> None:
        self.notify("READY=1")
        while self._address:
            dead = await health.why_not_alive()
            troubles = "; ".join(
                f"{name}: {why}" for name, why in (health.troubles() | dead).items()
            )
            running = health.root.children["conversations"].figures.get("turns_running", 0)
            status = one_line(troubles, 300) or f"Serving; turns running: {running}"
            self.notify(
                f"STATUS={status}", *(["WATCHDOG=1"] if self._watchdog and not dead else [])
            )
            if dead:
                log.error("not feeding the watchdog: %s", troubles)
            await trio.sleep(min(STATUS_EVERY, self._watchdog / 3 or STATUS_EVERY))
