"""What the agent actor is asked, what it answers, and what it tells its callers unasked."""

from enum import Enum, auto
from pathlib import Path

import attrs

from buzzactors.actors import Mailbox, Request
from buzzactors.base.text import Json


class Ending(Enum):
    FINISHED = auto()
    CUT_SHORT = auto()  # by the model's own token or request limit
    DECLINED = auto()
    CANCELLED = auto()  # because the caller asked
    GAVE_UP = auto()  # the agent cancelled it, unasked
    SILENT = auto()
    OVERTIME = auto()
    TOO_LONG = auto()
    OVER_BUDGET = auto()
    SEEMS_OVER_BUDGET = auto()  # by our estimate, which its final report may correct
    NOT_FOR_GUESTS = auto()  # the model saw nothing
    STOPPED_ASKING = auto()  # in a guest's turn
    AT_COST_CAP = auto()  # the agent stopped at the cap that its session was opened with
    FAILED = auto()  # an error that trying again will not mend
    UNAVAILABLE = auto()  # an error that it may
    NOT_OPEN = auto()  # the model saw nothing; open the session again
    CRASHED = auto()  # the child died by itself
    INTERRUPTED = auto()  # we ended the child, through no fault of this turn


@attrs.frozen
class Usage:
    """What one turn used; None where the agent did not say."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cost: float | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None


@attrs.frozen
class Tool:
    title: str
    status: str  # pending, in_progress, completed or failed
    output: str = ""  # its beginning

    @property
    def running(self) -> bool:
        return self.status not in ("completed", "failed")


@attrs.frozen
class File:
    name: str
    mime: str
    base64: str = attrs.field(repr=False)


@attrs.frozen
class Ended:
    """How a turn, or a failed attempt to open its session, came to an end."""

    ending: Ending
    detail: str = ""
    text: str = ""
    tools: tuple[Tool, ...] = ()
    files: tuple[File, ...] = ()
    links: tuple[str, ...] = ()  # URIs of files that it named in place of sending them
    usage: Usage | None = None
    stop_reason: str = ""  # the agent's own word; empty if it never ended the turn itself
    model: str = ""
    agent: str = ""


@attrs.frozen
class SessionSetup:
    """What a chat has to say about a session before it opens."""

    title: str = ""
    system_prompt: tuple[str, ...] = ()  # sections of the text that holds for the whole session
    mcp_servers: tuple[Json, ...] = ()
    private_mcp_servers: tuple[
        Json, ...
    ] = ()  # no other session may reach these; they replace namesakes
    keyed: bool = True  # whether the agent is told the conversation's key
    cwd: Path | None = None
    mode: str = ""  # someone's choice, which outranks the default
    model: str = ""
    cost_cap: float = 0  # dollars from now on, for an agent that can stop itself; 0 for none


@attrs.frozen
class Choices:
    """One of a session's selectable settings."""

    current: str
    offered: tuple[str, ...]


@attrs.frozen
class Opened:
    session_id: str
    is_new: bool
    system_prompt: tuple[str, ...]  # what the agent could not take in advance, for the first prompt
    steerable: bool = False
    takes_images: bool = False
    starting_mode: str = ""


@attrs.frozen
class Open(Request[Opened | Ended]):
    """Restore `session_id`, or start a session if there is none or it is definitely gone."""

    key: str
    child: int
    caller: Mailbox
    setup: SessionSetup
    session_id: str | None
    wipe: bool = False
    cut_off: bool = False
    starting_mode: str = ""  # in which the agent began the stored session
    for_guest: bool = False  # its first turn will be a guest's


@attrs.frozen
class Prompt(Request[Ended]):
    key: str
    blocks: tuple[Json, ...]
    command: str = ""  # a slash command that is meant as one
    guest: bool = False  # its tools may run only with an owner's approval


@attrs.frozen
class CheckGuests(Request[Ended | None]):
    """Answers with the end that a guest's prompt would come to at once, if any."""

    key: str


@attrs.frozen
class Steer(Request[bool]):
    """Add to the running turn, if the agent has a way to. Answers whether it may have."""

    key: str
    blocks: tuple[Json, ...]


@attrs.frozen
class Choose(Request[Choices | None]):
    """Set an option by its category, if `value` is offered. Answers with its state afterwards."""

    key: str
    category: str
    value: str = ""


@attrs.frozen
class CancelTurn:
    key: str
    ending: Ending = Ending.CANCELLED
    detail: str = ""


@attrs.frozen
class Decide:
    key: str
    request: int
    allow: bool


@attrs.frozen
class Close(Request[None]):
    key: str
    for_good: bool = False  # nothing more that it says is wanted


@attrs.frozen
class SessionLost:
    """To a session's caller: its child is gone."""


@attrs.frozen
class PermissionAsked:
    request: int
    title: str
    listing: str = attrs.field(default="", eq=False)  # in a guest's turn: all that it would do


@attrs.frozen
class PermissionRefused:
    """A request that could be put to nobody."""

    reason: str


@attrs.frozen
class PermissionWithdrawn:
    request: int


@attrs.frozen
class UsageReported:
    """To a session's caller: the store has more of what it has spent."""


@attrs.frozen
class UsageEstimated:
    """To a session's caller: about what the running turn has used, and not reported yet."""

    tokens: int


@attrs.frozen
class LateText:
    """What the agent said in a session between turns."""

    key: str
    text: str


@attrs.frozen
class Trace:
    """A glimpse of the agent at work, for chats that show it. Nothing depends on one arriving."""

    kind: str
    key: str | None
    payload: Json
    session_id: str | None = None
    child: int | None = None


@attrs.frozen
class Progress:
    """A running turn so far. Like a Trace, only for show."""

    key: str
    text: str = ""  # its end
    tools: tuple[Tool, ...] = ()
    plan: tuple[Tool, ...] = ()
    quiet_for: float = 0
    waiting_for_slot: bool = False


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}
