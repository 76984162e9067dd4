"""Discord's gateway: one WebSocket of events, resumed when it drops."""

import logging
import sys
from collections.abc import Callable

import trio

from buzzactors.base.clock import backoff, now
from buzzactors.base.errors import Misconfigured, describe, first_cause
from buzzactors.base.network import NetworkError, Socket
from buzzactors.base.text import Json, dig, from_json, one_line, to_json
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.discord.rest import BAD_TOKEN, Rest

log = logging.getLogger(__name__)

INTENTS = 1 << 0 | 1 << 9 | 1 << 12 | 1 << 15  # guilds, their messages, DMs, message content


class Op:
    DISPATCH, HEARTBEAT, IDENTIFY, RESUME, RECONNECT, INVALID, HELLO, ACK = 0, 1, 2, 6, 7, 9, 10, 11


IDENTIFY_EVERY = 5
IDENTIFY_RESERVE = 5  # Discord resets the token of a bot that uses up its day's identifies
GREETING_TIMEOUT = 20
PING_EVERY = 10
STEADY_AFTER = 20
LONGEST_HEARTBEAT_MS = 3600_000

_SESSION_ENDED = (1000, 1001, 4007, 4009)
_FATAL = {
    4004: BAD_TOKEN,
    4010: "Discord wants this bot sharded, which buzzactors does not do",
    4011: "Discord wants this bot sharded, which buzzactors does not do",
    4012: "Discord no longer speaks version 10 of its gateway; upgrade buzzactors",
    4013: "Discord calls our intents invalid; upgrade buzzactors",
    4014: "Discord refused our intents; turn on Message Content Intent in the developer portal",
}


class Gateway:
    def __init__(
        self,
        rest: Rest,
        token: str,
        on_event: Callable[[str, Json], None],
        on_trouble: Callable[[str], None],
    ) -> None:
        self._rest = rest
        self._token = token
        self._on_event = on_event
        self._on_trouble = on_trouble
        self._session: tuple[str, str] | None = None  # its id, and where to resume it
        self._seq: int | None = None
        self._identified_at = float("-inf")
        self._link = trio.CancelScope()

    def reconnect(self) -> None:
        self._link.cancel()

    async def run(self) -> None:
        failures = 0
        while True:
            began, reason = trio.current_time(), "the link did not deliver everything"
            try:
                url = self._session[1] if self._session else await self._permission_to_identify()
                with trio.CancelScope() as self._link:
                    async with self._rest.network.connect(
                        f"{url.rstrip('/')}/?v=10&encoding=json"
                    ) as socket:
                        await self._converse(socket, url)
            except* (NetworkError, Unavailable, Rejected, trio.TooSlowError) as errors:
                code, reason = getattr(first_cause(errors), "close_code", None), describe(errors)
                if code in _FATAL:
                    raise Misconfigured(_FATAL[code]) from None
                if code in _SESSION_ENDED:
                    self._session = None
            failures = 1 if trio.current_time() - began > STEADY_AFTER else failures + 1
            if failures > 10:
                self._session = None  # its address may be what is gone
            self._on_trouble(f"no link to Discord: {reason}")
            await trio.sleep(backoff(failures, first=0.1, longest=10))

    async def _permission_to_identify(self) -> str:
        await trio.sleep_until(self._identified_at + IDENTIFY_EVERY)
        while True:
            answer = await self._rest.call("GET", "/gateway/bot")
            match answer:
                case {"session_start_limit": {"remaining": int(left), "reset_after": int(ms)}} if (
                    left <= IDENTIFY_RESERVE
                ):
                    self._on_trouble(
                        f"only {left} identifies are left today; waiting {ms // 1000} s"
                    )
                    await trio.sleep(min(max(ms, 0), 599_000) / 1000 + 1)
                case {"url": str(url)}:
                    return url
                case _:
                    raise Unavailable("it named no gateway")

    async def _converse(self, socket: Socket, url: str) -> None:
        self._acknowledged = True
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._probe, socket)
            with trio.move_on_after(GREETING_TIMEOUT) as greeting:
                while True:
                    match from_json(await socket.receive()):
                        case {"op": Op.DISPATCH, "t": str(name), "d": data, **rest}:
                            self._seq = seq if isinstance(seq := rest.get("s"), int) else self._seq
                            if name == "READY":
                                self._session = (
                                    one_line(str(dig(data, "session_id")), 1000),
                                    str(dig(data, "resume_gateway_url") or url),
                                )
                            greeting.deadline = float("inf")
                            self._on_event(name, data if isinstance(data, dict) else {})
                        case {"op": Op.HELLO, "d": {"heartbeat_interval": int(ms) | float(ms)}} if (
                            0 < ms <= LONGEST_HEARTBEAT_MS
                        ):
                            tasks.start_soon(self._beat, socket, ms / 1000)
                            await self._introduce(socket)
                        case {"op": Op.ACK}:
                            self._acknowledged = True
                        case {"op": Op.HEARTBEAT}:
                            await _send(socket, Op.HEARTBEAT, self._seq)
                        case {"op": Op.RECONNECT | Op.INVALID as op, **rest}:
                            if op == Op.INVALID and not rest.get("d"):
                                self._session = None
                            raise NetworkError("Discord asked for a new connection")
                        case _:
                            log.warning("skipped a malformed frame from Discord")
            raise NetworkError(f"no session began within {GREETING_TIMEOUT} s")

    async def _introduce(self, socket: Socket) -> None:
        if self._session:
            return await _send(
                socket,
                Op.RESUME,
                {"token": self._token, "session_id": self._session[0], "seq": self._seq},
            )
        self._identified_at, self._seq = trio.current_time(), None
        properties = {"os": sys.platform, "browser": "buzzactors", "device": "buzzactors"}
        await _send(
            socket,
            Op.IDENTIFY,
            {"token": self._token, "intents": INTENTS, "properties": properties},
        )

    async def _beat(self, socket: Socket, interval: float) -> None:
        await trio.sleep(interval * (now() % 1))  # the jitter that Discord asks for
        while self._acknowledged:
            self._acknowledged = False
            await _send(socket, Op.HEARTBEAT, self._seq)
            await trio.sleep(interval)
        raise NetworkError("a heartbeat was not acknowledged")

    async def _probe(self, socket: Socket) -> None:
        """Heartbeats are over 40 s apart, which is long to be deaf."""
        while True:
            await trio.sleep(PING_EVERY)
            with trio.fail_after(PING_EVERY):
                await socket.ping()


async def _send(socket: Socket, op: int, data: object) -> None:
    with trio.fail_after(PING_EVERY):
        await socket.send(to_json({"op": op, "d": data}))
