"""The contract that a chat fulfils. A new chat is a subclass of `Chat` in a folder of its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import attrs

from buzzactors.acp.messages import Choices, Ended, File, Progress, SessionSetup, Trace
from buzzactors.actors import Spec
from buzzactors.base.clock import iso
from buzzactors.base.text import Json
from buzzactors.store.records import Attachment, Message, Post, Session


@attrs.frozen
class HistoryMessage:
    """An earlier message, as context."""

    id: str
    author: str
    text: str
    sent_at: float
    about: str = ""  # of our own posts: the message that it answered

    def to_json(self) -> Json:
        author = "you" if self.about else self.author
        return {"author": author, "time": iso(self.sent_at), "text": self.text}


@attrs.frozen
class AttachmentBlocks:
    """A message's attachments, as the agent gets them."""

    before: tuple[Json, ...] = ()  # blocks that lead its text
    after: tuple[Json, ...] = ()
    remarks: tuple[str, ...] = ()  # lines for the thread: what was skipped, or heard


@attrs.frozen
class PromptInput:
    """All that goes into one prompt."""

    messages: Sequence[Message]
    context: Sequence[HistoryMessage] = ()
    resumed: int = 0  # so many of the first messages were in a turn that did not finish
    superseded: bool = False  # that turn was cancelled for the later ones, not by a crash
    steering: bool = False  # they join a turn that is running
    attachment_blocks: Mapping[str, AttachmentBlocks] = attrs.field(
        factory=dict
    )  # by message, if it has any


@attrs.frozen
class BuiltPrompt:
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
    covers: tuple[str, ...] = ()  # the messages whose outcome it is
    from_agent: bool = False  # its words, not the bridge's
    files: tuple[File, ...] = ()
    reaction: str = ""  # an emoji to put on the message, in place of a post
    choices: Choices | None = None  # what a command offers, for chats that have menus
    public: bool = False  # it must show in the conversation, even if its command was private
    asks_approval: str = ""  # the code of the request
    exact: bool = False  # a file that the chat refuses fails it, and gets no notice in its place
    replaces: str = ""  # an earlier reply of one post, whose text and buttons this takes over


@attrs.frozen
class Policy:
    mid_turn: str = "queue"  # or steer, interrupt, owner-interrupt
    max_batch: int = 50
    max_batch_characters: int = 100_000
    context_limit: int = 12
    can_approve: bool = False  # there is an owner to ask
    approval_hint: str = "The owner can answer `!approve` or `!deny`, with or without `{code}`."
    post_size: int = 60_000  # bytes that surely fit one post, beside that hint or a verdict
    longest_listing: int = 240_000  # characters of a request; a longer one is attached
    longest_fence: int = 20  # backticks around a code block
    image_side: int = 8000  # pixels; larger images are scaled down for the agent
    attended: bool = True  # people wait for its replies


@attrs.frozen
class Delivered:
    receipt: str


@attrs.frozen
class Rewritten:
    """It surely has not arrived and never will; store this in its place and send that."""

    payload: Json
    reason: str


Delivery = Delivered | Rewritten


class Unavailable(Exception):
    """No answer, or one that may be different later. What was sent may have arrived."""

    def __init__(self, reason: str, after: float = 0) -> None:
        super().__init__(reason)
        self.after = after


class Rejected(Exception):
    """The same request will never succeed."""

    def __init__(self, reason: str, code: int = 0) -> None:
        super().__init__(reason)
        self.code = code


class Chat(ABC):
    name: str  # the first part of its conversations' keys
    identity: str  # empty if it is not known before logging in
    policy: Policy
    wants_traces = False

    def __init__(self) -> None:
        # For show only: a conversation with no entry here is doing nothing worth telling.
        self.progress: dict[str, Progress] = {}

    def links(self) -> list[Spec]:
        """Its actors that start before the sender, and so outlast it."""
        return []

    @abstractmethod
    def listeners(self) -> list[Spec]:
        """Its actors that start once conversations can run. They write to the inbox."""

    @abstractmethod
    async def session_setup(self, message: Message) -> SessionSetup:
        """Describe the session of this message's conversation."""

    async def fetch_history(
        self, message: Message, ids: Sequence[str] | None, *, lost: bool
    ) -> list[HistoryMessage]:
        """Those messages, or with None the conversation so far; oldest first. Never raises.

        `lost` says that the conversation had a session, which the agent no longer has.
        """
        return []

    async def name_author(self, message: Message) -> str:
        """In Markdown, and so that nobody can pass for another. Never raises."""
        return message.author

    async def fetch(self, message: Message, attachment: Attachment) -> bytes:
        """At most its stated size, from the chat's own hosts. Raises Unavailable or Rejected."""
        raise Rejected("this chat has no files")

    async def transcribe(self, attachment: Attachment, audio: bytes) -> AttachmentBlocks | None:
        """A voice message as text, if the chat is set up for that."""
        return None

    @abstractmethod
    async def build_prompt(self, prompt_input: PromptInput) -> BuiltPrompt: ...

    @abstractmethod
    async def compose(self, reply: Reply) -> list[Json]:
        """The posts of a reply, each with its whole destination and its idempotency key."""

    @abstractmethod
    async def deliver(self, post: Post) -> Delivery:
        """Send one post, perhaps again. May also raise Unavailable or Rejected."""

    def trace(self, trace: Trace) -> None:  # noqa: B027
        """Must not block."""
