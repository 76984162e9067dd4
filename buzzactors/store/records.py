"""What the store keeps, and the news that it sends after a commit."""

import json
from typing import TypeVar

import attrs
import cattrs

from buzzactors.base.text import Json, to_json

T = TypeVar("T")


@attrs.frozen
class Command:
    """Something for the bridge itself to do, in place of a turn."""

    name: str
    argument: str = ""
    urgent: bool = True  # overtakes the messages that wait before it
    thread: str = ""  # the place that it is about; empty for its whole conversation
    channel_wide: bool = False  # it may be about any conversation under its channel's key


@attrs.frozen
class Attachment:
    name: str
    mime: str
    size: int
    url: str
    sha256: str = ""


@attrs.frozen
class Following:
    """It has no mention, and is for us only if its thread has become ours."""

    root: str  # the message that opened the thread, which is also the thread's place
    involved: bool = False  # the chat already knows that it has
    shy: bool = True  # and only until another bot speaks there


@attrs.frozen
class AdmissionConditions:
    """Conditions that depend on the messages before it, and so are judged as it is stored."""

    max_bot_turns: int
    following: Following | None = None
    edited: bool = False  # an edit has added its mention


@attrs.frozen
class Message:
    """A message that the gates admitted."""

    id: str
    key: str
    author: str
    text: str
    sent_at: float
    place: str  # where its outcome appears; equal places can share one; empty for nowhere
    batch: str = ""  # waiting neighbours with the same batch share a turn; empty for none
    channel: str = ""  # the chat's id for it; of a thread, its parent's
    in_thread: bool = False
    parent_key: str = ""  # of a thread: its channel's conversation, if that can have a session
    root: str = ""  # set if replies under this message will get a session of their own
    trusted: bool = False  # the agent's tools may run for it without asking
    from_owner: bool = False
    from_bot: bool = False
    private: bool = False  # it is in a DM that no owner can read, unless as its author
    command: Command | None = None
    attachments: tuple[Attachment, ...] = ()
    late: bool = False  # of a command: it was read from history, and not heard live
    terms: AdmissionConditions | None = None
    work: str = ""  # of a root: what the agent did for it, to tell those replies' session
    detail: Json = attrs.field(factory=dict, eq=False)  # its chat's own business


@attrs.frozen
class Ignored:
    """A message that the gates refused. Its text is never stored."""

    id: str
    key: str
    reason: str
    addressed: bool = False  # its sender expects an answer, so the operator should hear of it
    from_bot: bool | None = False  # None for what is nobody's speech, or our own


@attrs.frozen
class Edited:
    id: str
    author: str
    text: str


@attrs.frozen
class Deleted:
    id: str


Arrival = Message | Ignored | Edited | Deleted


@attrs.frozen
class Entry:
    """A message that waits in the inbox for its outcome."""

    seq: int
    message: Message
    received_at: float
    attempts: int  # above 0, the agent may have seen it
    crashes: int


@attrs.frozen
class Reading:
    """The running totals that an agent last reported of one session."""

    totals: dict[str, float] = attrs.field(factory=dict)
    past_unknown: bool = False  # a total that is not here may include what was spent elsewhere
    process: str = ""  # the child that reported them
    tokens_per_call: int = 0  # of the model, in the last turn that reported totals


@attrs.frozen
class Session:
    """Everything that a conversation remembers."""

    key: str
    session_id: str | None = None
    state: str = "closed"
    turns: int = 0  # finished in this session; the first one is primed
    wipe: bool = False  # the agent may still hold history that a reset has ended
    cut_off: bool = False  # a turn began and was not seen to end
    expired: bool = False  # its people are yet to hear that it started fresh
    reset_seq: int = 0  # nothing up to this place in the inbox is ever shown again
    heard_seq: int = 0  # the session has been shown the inbox up to here
    stale_notice_at: float = 0  # when its people last heard that messages had come too late
    approval_closed_at: float = 0  # when its last request to the owners ended
    people: tuple[str, ...] = ()  # the first two whose work or choices it holds
    model: str = ""
    mode: str = ""
    starting_mode: str = ""  # in which the agent began this session
    # Only `spending` changes the rest, though a new session begins with an empty reading.
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    reading: Reading | None = None
    charges: tuple[str, ...] = ()  # the ids of the latest


@attrs.frozen
class Post:
    """An outbox row that is yet to be delivered."""

    seq: int
    key: str
    created_at: float
    payload: Json


@attrs.frozen
class InboxChanged:
    key: str


@attrs.frozen
class OutboxChanged:
    key: str


@attrs.frozen
class SessionIdsChanged:
    pass


@attrs.frozen
class Rescan:
    """The store restarted and news may have been lost."""


News = InboxChanged | OutboxChanged | SessionIdsChanged | Rescan

converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)


def dump(record: object) -> str:
    return to_json(converter.unstructure(record))


def load(stored: str, kind: type[T], **columns: object) -> T:
    return converter.structure(json.loads(stored) | columns, kind)


def chat_of(key: str) -> str:
    return key.partition(":")[0]
