"""What follows from the way an attempt ended: an answer, a notice, or another attempt. No I/O."""

import attrs

from buzzactors.acp.messages import Choices, Ended, Ending
from buzzactors.base.clock import backoff

MAX_CRASHES = 4  # of the child, under one message
MAX_FAILURES = 5  # errors in a row that looked as if they would pass
MAX_ATTEMPTS = 20  # of any kind, so that a message that kills the service itself ends too

ASK_AGAIN = "The conversation is kept; send the message again to retry."
NOT_FOR_GUESTS = (
    "⚠️ I cannot work for guests here, because my agent is not set up to ask an owner first and to "
    "keep out of my secrets. An owner or member can ask for you, and `buzzactors doctor` tells the "
    "operator what to change."
)
EXPIRED = "⚠️ _Session expired, starting fresh..._"

# After these the session has to be opened again.
CLOSING = (
    Ending.AT_COST_CAP,
    Ending.NOT_OPEN,
    Ending.UNAVAILABLE,
    Ending.CRASHED,
    Ending.INTERRUPTED,
)

_NOTICES = {
    Ending.FINISHED: "The agent ended its turn without an answer. Its model may be refusing "
    "requests: check its login and quota. " + ASK_AGAIN,
    Ending.CUT_SHORT: "The agent reached its limit for one turn. Ask it to continue.",
    Ending.DECLINED: "The agent refused this request, and it will not be retried.",
    Ending.GAVE_UP: "The agent cancelled the turn by itself. " + ASK_AGAIN,
    Ending.SILENT: "The agent was silent for {detail}, so the turn was stopped. " + ASK_AGAIN,
    Ending.OVERTIME: "The turn reached its time limit of {detail} and was stopped. "
    "Ask the agent to continue.",
    Ending.TOO_LONG: "The answer passed the limit of {detail} and was cut off. "
    "Ask for less, or for a file.",
    Ending.OVER_BUDGET: "The turn was stopped, as today's budget is used up ({detail}). Ask the "
    "agent to continue, and it will at 00:00 UTC.",
    Ending.SEEMS_OVER_BUDGET: "The turn was stopped, as it seemed to run far past today's budget "
    "(about {detail}). The agent did not say what it had used, so none of that is counted.",
    Ending.STOPPED_ASKING: "The agent {detail}, so this guest's turn was stopped. " + ASK_AGAIN,
    Ending.FAILED: "The agent reported an error: {detail}. " + ASK_AGAIN,
    Ending.UNAVAILABLE: "The agent is not available: {detail}. " + ASK_AGAIN,
    Ending.NOT_OPEN: "The agent keeps losing this session: {detail}. " + ASK_AGAIN,
    Ending.INTERRUPTED: "The agent was interrupted again and again: {detail}. " + ASK_AGAIN,
    Ending.CRASHED: f"The agent crashed {MAX_CRASHES} times on this message ({{detail}}), so it "
    "will not be tried again. The conversation is kept; try other words.",
}


@attrs.frozen
class Retry:
    after: float = 0


@attrs.frozen
class FinalOutcome:
    state: str
    text: str
    reason: str = ""
    choices: Choices | None = None
    public: bool = False  # everyone in the conversation must see it, not only a control's sender


def next_step(ended: Ended, *, crashes: int, failures: int) -> Retry | FinalOutcome:
    """The counts include this attempt."""
    match ended.ending:
        case Ending.FINISHED if ended.text or ended.files:
            return FinalOutcome("answered", ended.text)
        case Ending.NOT_FOR_GUESTS:  # The detail names paths and settings, and is the operator's.
            return FinalOutcome("failed", NOT_FOR_GUESTS, f"guests are not served: {ended.detail}")
        case Ending.CANCELLED:
            return Retry()  # whatever asked for the cancel decides what becomes of the messages
        case Ending.CRASHED if crashes < MAX_CRASHES:
            return Retry()  # the child's own restart backs off
        case Ending.INTERRUPTED if failures < MAX_ATTEMPTS:
            return Retry()
        case Ending.NOT_OPEN if failures < 2:
            return Retry()
        case Ending.UNAVAILABLE if failures < MAX_FAILURES:
            return Retry(backoff(failures, first=1))
    notice = _NOTICES[ended.ending].format(detail=ended.detail.rstrip("."))
    text = "\n\n".join(filter(None, [_closed(ended.text), f"⚠️ {notice}"]))
    return FinalOutcome("failed", text, notice.partition(". ")[0])


def _closed(partial: str) -> str:
    """Text that was cut off may be inside a code block, which would swallow the notice."""
    fences = sum(line.startswith("```") for line in partial.split("\n"))
    return partial + "\n```" * (fences % 2)
