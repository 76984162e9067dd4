"""An actor's address: a bounded channel that outlives the actor's restarts."""

import math
from collections import deque
from collections.abc import Hashable
from typing import Any, Generic, TypeVar, cast

import outcome
import trio

T = TypeVar("T")


class Request(Generic[T]):
    """Base of the messages that are answered, with a `T`."""

    __slots__ = ()


class ActorDied(Exception):
    """The actor died with this request in hand, so it may or may not have been carried out."""


class Envelope:
    """A message, with one slot for its reply. The first reply counts, and none ever blocks."""

    __slots__ = ("_replied", "_reply", "is_notification", "message")

    def __init__(self, message: Any, *, is_notification: bool = False) -> None:
        self.message = message
        self.is_notification = is_notification
        self._reply: outcome.Outcome[Any] | None = None
        self._replied = trio.Event()

    def reply(self, value: object = None) -> None:
        self._settle(outcome.Value(value))

    def fail(self, error: Exception) -> None:
        self._settle(outcome.Error(error))

    def _settle(self, reply: "outcome.Outcome[Any]") -> None:
        if self._reply is None:
            self._reply = reply
            self._replied.set()

    async def wait(self) -> Any:
        await self._replied.wait()
        assert self._reply is not None
        return self._reply.unwrap()


class Mailbox:
    """Three ways in: `ask` waits for a reply, `send` for room, and `notify` for nothing.

    Asks and sends go only to actors that started earlier, so waiting forms no cycle. The
    other direction is always a notification.
    """

    def __init__(self, capacity: int = 256) -> None:
        self._inlet, self._outlet = trio.open_memory_channel[Envelope](capacity)
        self._unanswered: dict[Envelope, None] = {}
        self._notifications: set[Hashable] = set()
        self._overflow: deque[Envelope] = deque()

    def __len__(self) -> int:
        return self._inlet.statistics().current_buffer_used + len(self._overflow)

    @property
    def unanswered(self) -> int:
        return len(self._unanswered)

    async def ask(self, request: Request[T]) -> T:
        envelope = Envelope(request)
        self._unanswered[envelope] = None
        try:
            await self._put(envelope)
            return cast(T, await envelope.wait())
        finally:
            self._unanswered.pop(envelope, None)

    async def send(self, message: object) -> None:
        await self._put(Envelope(message))

    def notify(self, message: Hashable) -> None:
        """Never blocks and is never lost. Equal ones that wait together count as one."""
        if message not in self._notifications:
            self._notifications.add(message)
            self._overflow.append(Envelope(message, is_notification=True))
            self._refill()

    async def receive(self) -> Envelope:
        envelope = self._opened(await self._outlet.receive())
        self._refill()
        return envelope

    async def receive_by(self, deadline: float) -> Envelope | None:
        if deadline == math.inf:  # the usual case, and a cancel scope is not free
            return await self.receive()
        with trio.move_on_at(deadline):
            return await self.receive()
        return None

    def drain(self) -> list[Envelope]:
        """Everything that is waiting right now."""
        envelopes = [self._outlet.receive_nowait() for _ in range(len(self) - len(self._overflow))]
        envelopes += self._overflow
        self._overflow.clear()
        return [self._opened(envelope) for envelope in envelopes]

    def abandon(self) -> None:
        """The actor is gone: fail every request that it took or that waits. Never blocks."""
        for envelope in [*self.drain(), *self._unanswered]:
            envelope.fail(ActorDied())

    def _refill(self) -> None:
        """Notifications that found no room take it as it comes free, in their order."""
        while self._overflow:
            try:
                self._inlet.send_nowait(self._overflow[0])
            except trio.WouldBlock:
                return
            self._overflow.popleft()

    async def _put(self, envelope: Envelope) -> None:
        try:
            self._inlet.send_nowait(envelope)
        except trio.WouldBlock:
            await self._inlet.send(envelope)

    def _opened(self, envelope: Envelope) -> Envelope:
        if envelope.is_notification:
            self._notifications.discard(envelope.message)
        return envelope
