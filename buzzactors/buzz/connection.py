"""One logged-in WebSocket to the relay: frames out, and each answer back to whoever waits."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

import trio

from buzzactors.actors import Envelope
from buzzactors.base.network import NetworkError, Socket
from buzzactors.base.text import Json, from_json, one_line, to_json
from buzzactors.buzz import refusals
from buzzactors.buzz.events import Event
from buzzactors.chat.interface import Rejected, Unavailable

log = logging.getLogger(__name__)

LOGIN_TIMEOUT = 10
PING_EVERY = 10
PONG_TIMEOUT = 10
ANSWER_TIMEOUT = 2  # HTTP is tried next, so there is no reason to wait long
SEND_TIMEOUT = 3
SUBSCRIBE_TIMEOUT = 10
MAX_UNREAD = 16 * 2**20  # characters of live events; a sweep finds what is dropped beyond it
MAX_QUERIED = 2000


class LoginRefused(NetworkError):
    pass


class Connection:
    def __init__(self, socket: Socket) -> None:
        self.closed = ""  # the reason
        self.ended = trio.Event()
        self.dropped_events = False
        self.events_limited_until = self.requests_limited_until = 0.0
        self.subscriptions: set[str] = set()
        self._socket = socket
        self._life = trio.CancelScope()
        self._numbers = count()
        self._awaiting_ok: dict[str, Envelope] = {}
        self._awaiting_end: dict[str, Envelope] = {}  # each holds the events so far
        self._unread: deque[tuple[str, object]] = deque()
        self._unread_size = 0
        self._arrived = trio.Event()

    async def log_in(self, answer: Callable[[str], Event]) -> None:
        with trio.move_on_after(LOGIN_TIMEOUT):
            login = None
            while True:
                match from_json(await self._socket.receive()):
                    case ["AUTH", str(challenge)] if login is None:
                        login = answer(challenge)
                        await self._send(["AUTH", login.to_json()])
                    case ["OK", id, True, *_] if login and id == login.id:
                        return
                    case ["OK", _, False, reason, *_] if login:
                        raise LoginRefused(one_line(str(reason), 200))
        raise NetworkError("it offered no login, so it is not a Buzz relay")

    async def run(self) -> None:
        """Returns once the link is lost or closed."""
        try:
            with self._life:
                async with trio.open_nursery() as tasks:
                    tasks.start_soon(self._probe)
                    try:
                        while True:
                            self._dispatch(await self._socket.receive())
                    except NetworkError as error:
                        self.close(str(error))
        finally:
            self.close("the link was stopped")

    def close(self, reason: str) -> None:
        self.closed = self.closed or reason
        self._life.cancel()
        self.ended.set()
        self._arrived.set()
        for waiter in (*self._awaiting_ok.values(), *self._awaiting_end.values()):
            waiter.fail(Unavailable(self.closed))

    async def publish(self, event: Event) -> None:
        self._awaiting_ok[event.id] = waiter = Envelope(None)
        try:
            await self._exchange(["EVENT", event.to_json()], waiter, ANSWER_TIMEOUT)
        finally:
            self._awaiting_ok.pop(event.id, None)

    async def subscribe(self, filters: Sequence[Json], kind: str) -> str:
        """Live events only; returns the subscription's id, which starts with `kind`."""
        id = f"{kind}-{next(self._numbers)}"
        self.subscriptions.add(id)
        try:
            await self._request(
                id, [{**one, "limit": 0} for one in filters], None, SUBSCRIBE_TIMEOUT
            )
        except BaseException:
            self.subscriptions.discard(id)
            raise
        return id

    async def unsubscribe(self, id: str) -> None:
        self.subscriptions.discard(id)
        await self._send(["CLOSE", id])

    async def query_over_socket(self, filters: Sequence[Json]) -> list[object]:
        """Stored events. An empty result proves nothing: a database error looks the same."""
        id = f"query-{next(self._numbers)}"
        found: list[object] = []
        try:
            await self._request(id, filters, found, ANSWER_TIMEOUT)
        finally:
            await self.unsubscribe(id)
        return found

    async def live_events(self) -> list[tuple[str, object]]:
        """Those that have arrived, each with its subscription; None for one that was closed."""
        while not self._unread:
            if self.closed:
                raise Unavailable(self.closed)
            self._arrived = trio.Event()
            await self._arrived.wait()
        events, self._unread_size = list(self._unread), 0
        self._unread.clear()
        return events

    async def _request(
        self, id: str, filters: Sequence[Json], found: list[object] | None, timeout: float
    ) -> None:
        self._awaiting_end[id] = waiter = Envelope(found)
        try:
            await self._exchange(["REQ", id, *filters], waiter, timeout)
        finally:
            del self._awaiting_end[id]

    async def _exchange(self, frame: list[object], waiter: Envelope, timeout: float) -> None:
        await self._send(frame)
        if self.closed:
            raise Unavailable(self.closed)
        with trio.move_on_after(timeout):
            await waiter.wait()
            return
        raise Unavailable("the relay did not answer")

    async def _send(self, frame: list[object]) -> None:
        if self.closed:
            return
        try:
            # Shielded: a caller that gives up must not leave half a frame on everyone's socket.
            with trio.fail_after(SEND_TIMEOUT, shield=True):
                await self._socket.send(to_json(frame))
        except (NetworkError, trio.TooSlowError):
            self.close("sending failed")

    async def _probe(self) -> None:
        try:
            while True:
                await trio.sleep(PING_EVERY)
                with trio.fail_after(PONG_TIMEOUT):
                    await self._socket.ping()
        except (NetworkError, trio.TooSlowError):
            self.close("the relay does not answer pings")

    def _dispatch(self, text: str | bytes) -> None:
        match from_json(text):
            case ["EVENT", str(id), event] if id in self.subscriptions:
                self._hand_over(id, event, len(text))
            case ["EVENT", str(id), event]:
                found = self._awaiting_end[id].message if id in self._awaiting_end else None
                if found is not None and len(found) < MAX_QUERIED:
                    found.append(event)
            case ["OK", str(id), bool(accepted), *words]:
                self._acknowledged(id, accepted, one_line(str(words[0]), 200) if words else "")
            case ["EOSE", str(id)]:
                if waiter := self._awaiting_end.get(id):
                    waiter.reply()
            case ["CLOSED", str(id), *words]:
                self._ended(id, one_line(str(words[0]), 200) if words else "")
            case ["NOTICE", str(words)] if refusals.quota_wait(words):
                # It does not say which event it refused.
                for id in self._awaiting_ok:
                    self._acknowledged(id, False, words)
                self._note_refusal(words)
            case ["NOTICE", str(words)]:
                log.warning("the relay says: %s", one_line(words, 200))
                self._note_refusal(words)
            case ["AUTH", str()]:
                self.close("the relay asked for a new login")
            case _:
                log.warning("skipped a malformed frame of %d bytes from the relay", len(text))

    def _hand_over(self, id: str, event: object, size: int) -> None:
        if self._unread_size + size > MAX_UNREAD:
            self.dropped_events = True
        else:
            self._unread.append((id, event))
            self._unread_size += size
            self._arrived.set()

    def _acknowledged(self, id: str, accepted: bool, words: str) -> None:
        if waiter := self._awaiting_ok.get(id):
            try:
                refusals.check_stored(accepted, words)
                waiter.reply()
            except (Unavailable, Rejected) as error:
                waiter.fail(error)
        self._note_refusal(words)

    def _ended(self, id: str, words: str) -> None:
        if wait := refusals.quota_wait(words):
            self.requests_limited_until = trio.current_time() + wait
        if waiter := self._awaiting_end.get(id):
            waiter.fail(refusals.refusal(words))
        elif id in self.subscriptions:
            self.subscriptions.remove(id)
            if words.startswith("restricted:"):
                self._hand_over(id, None, 0)
            else:
                self.close(f"the relay ended a subscription: {words}")

    def _note_refusal(self, words: str) -> None:
        if wait := refusals.quota_wait(words):
            self.events_limited_until = trio.current_time() + wait
        elif words.startswith("auth-required:"):
            self.close(words)
