"""Commands that leave the lifecycle alone. Each returns the words that confirm it."""

from contextlib import suppress

from buzzactors.acp.messages import Choose
from buzzactors.actors import ActorDied
from buzzactors.base.text import one_line
from buzzactors.conversation.approvals import Approvals
from buzzactors.conversation.ledger import Ledger
from buzzactors.conversation.lifecycle import State
from buzzactors.conversation.surroundings import Surroundings
from buzzactors.store import inbox
from buzzactors.store.records import Entry

NEED_A_SESSION = ("model",)
MAX_LISTED = 40

_DOING = {
    State.CLOSED: "idle, with its session closed",
    State.OPENING: "opening its session",
    State.READY: "idle",
    State.BUSY: "working",
}


async def carry_out(
    entry: Entry, around: Surroundings, ledger: Ledger, state: State, approvals: Approvals | None
) -> str:
    command = entry.message.command
    assert command
    match command.name:
        case "say":
            return command.argument
        case "overflow":
            return (
                f"⚠️ {inbox.MAX_WAITING:,} messages already wait here, which is the limit, "
                "so this one was not taken. Send it again later."
            )
        case "approve" | "deny":
            allow = command.name == "approve"
            if approvals and await approvals.answer(entry, allow):
                return "Approved." if allow else "Denied."
            return "Nothing here is waiting for approval."
        case "shutdown" if is_from_before_start(entry, around):
            return "That shutdown was asked for before I started, so I am staying. Send it again."
        case "shutdown":
            return "Shutting down."
        case "model":
            return await _choose_model(around, ledger, command.argument)
        case "status":
            return await _status(around, ledger, state)
    raise ValueError(f"unknown command {command.name}")


def is_from_before_start(entry: Entry, around: Surroundings) -> bool:
    return entry.received_at < around.started_at or entry.message.sent_at < int(around.started_at)


async def _choose_model(around: Surroundings, ledger: Ledger, model: str) -> str:
    choices = None
    with suppress(ActorDied):
        choices = await around.agent.mailbox.ask(Choose(ledger.session.key, "model", model))
    if choices is None:
        return "The agent offers no choice of model."
    if model == choices.current:
        ledger.change(model=model)
        return f"This conversation now uses `{model}`."
    offered = ", ".join(f"`{name}`" for name in choices.offered[:MAX_LISTED])
    refusal = f"⚠️ The agent did not switch to `{one_line(model, 80)}`. " if model else ""
    return f"{refusal}The model is `{choices.current}`. Available: {offered}."


async def _status(around: Surroundings, ledger: Ledger, state: State) -> str:
    session = ledger.session
    waiting = len(await around.store.read(inbox.waiting, session.key))
    lines = [
        f"This conversation is {_DOING[state]}; {waiting} unanswered.",
        f"Session: `{session.session_id or 'none yet'}`, after {session.turns} turns.",
        f"Model: `{model}`." if (model := session.model or around.agent.options.model) else "",
        f"Used: {session.input_tokens:,} tokens in, {session.output_tokens:,} out, "
        f"${session.cost:.2f}.",
    ]
    return "\n".join(filter(None, lines))
