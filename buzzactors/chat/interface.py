"""The contract that a chat fulfils. A new chat is a subclass of `Chat` in a folder of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs

from buzzactors.acp.messages import Briefing, Ended, Progress, Trace
from buzzactors.actors import Spec
from buzzactors.base.text import Json
from buzzactors.store.records import Message, Post, Session


@attrs.frozen
class Said:
    """An earlier message, as context."""

    id: str
    author: str
    text: str
    sent_at: float
    about: str = ""  # of our own posts: the message that it answered


@attrs.frozen
class Question:
    """All that goes into one prompt."""

    messages: Sequence[Message]
    context: Sequence[Said] = ()
    resumed: int = 0  # so many of the first messages were in a turn that did not finish
    superseded: bool = False  # that turn was cancelled for the later ones, not by a crash
    steering: bool = False  # they join a turn that is running


@attrs.frozen
class Wording:
    blocks: tuple[Json, ...]
    command: str = ""  # a slash command for the agent itself


@attrs.frozen
class Reply:
    id: str  # the same whenever the same reply is composed again
    to: Message
    text: str
    ended: Ended | None = None  # the turn, if this is its outcome
    session: Session | None = None
    began: float = 0  # when the turn's first message arrived
    asks_approval: bool = False


@attrs.frozen
class Policy:
    mid_turn: str = "queue"  # or steer, interrupt, owner-interrupt
    max_batch: int = 50
    max_batch_characters: int = 100_000
    context_limit: int = 12
    can_approve: bool = False  # there is an owner to ask
    attended: bool = True  # people wait for its replies


@attrs.frozen
class Delivered:
    receipt: str


@attrs.frozen
class Refused:
    reason: str


@attrs.frozen
class Later:
    """It may or may not have arrived; send the same again."""

    reason: str
    after: float = 0


@attrs.frozen
class Rewritten:
    """It surely has not arrived and never will; store this in its place and send that."""

    payload: Json
    reason: str


Delivery = Delivered | Refused | Later | Rewritten


class Chat(ABC):
    name: str  # the first part of its conversations' keys
    identity: str
    policy: Policy
    wants_traces = False

    def links(self) -> list[Spec]:
        """Its actors that start before the sender, and so outlast it."""
        return []

    @abstractmethod
    def listeners(self) -> list[Spec]:
        """Its actors that start once conversations can run. They write to the inbox."""

    @abstractmethod
    async def brief(self, message: Message) -> Briefing:
        """Describe the session of this message's conversation."""

    async def recall(
        self, message: Message, ids: Sequence[str] | None, *, lost: bool
    ) -> list[Said]:
        """Those messages, or with None the conversation so far; oldest first. Never raises.

        `lost` says that the conversation had a session, which the agent no longer has.
        """
        return []

    @abstractmethod
    async def word(self, question: Question) -> Wording: ...

    @abstractmethod
    async def compose(self, reply: Reply) -> list[Json]:
        """The posts of a reply, each with its whole destination and its idempotency key."""

    @abstractmethod
    async def deliver(self, post: Post) -> Delivery:
        """Send one post. It may be called again for a post that did arrive."""

    def trace(self, trace: Trace) -> None:  # noqa: B027
        """Must not block."""

    def show(self, progress: Progress) -> None:  # noqa: B027
        """Must not block."""
