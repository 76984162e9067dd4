"""Commands that leave the lifecycle alone. Each returns the words that confirm it."""

from contextlib import suppress

from buzzactors.acp.messages import Choices, Choose
from buzzactors.actors import ActorDied
from buzzactors.base.text import one_line
from buzzactors.conversation import budget, roles
from buzzactors.conversation.conversation_store import ConversationStore
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.lifecycle import State
from buzzactors.conversation.retry_policy import FinalOutcome
from buzzactors.store import admission, inbox
from buzzactors.store.records import Entry, Message

# Commands that choose a setting, with the categories that agents file it under.
CHOOSERS = {"model": ("model",), "mode": ("agent", "mode")}
MAX_LISTED = 40

_DOING = {
    State.CLOSED: "idle, with its session closed",
    State.OPENING: "opening its session",
    State.READY: "idle",
    State.BUSY: "working",
}


async def carry_out(
    entry: Entry, deps: Dependencies, own_store: ConversationStore, state: State
) -> FinalOutcome:
    command = entry.message.command
    assert command
    if command.name in CHOOSERS:
        return await _choose(deps, own_store, entry.message)
    return FinalOutcome("obeyed", await _words(entry, deps, own_store, state))


async def _words(
    entry: Entry, deps: Dependencies, own_store: ConversationStore, state: State
) -> str:
    command = entry.message.command
    assert command
    match command.name:
        case "say":
            return command.argument
        case "overflow":
            return (
                f"⚠️ {admission.MAX_WAITING:,} messages already wait here, which is the limit, "
                "so this one was not taken. Send it again later."
            )
        case "shutdown" if is_from_before_start(entry, deps):
            return "That shutdown was asked for before I started, so I am staying. Send it again."
        case "shutdown":
            return "Shutting down."
        case "status":
            return await _status(deps, own_store, state)
    raise ValueError(f"unknown command {command.name}")


def is_from_before_start(entry: Entry, deps: Dependencies) -> bool:
    return entry.received_at < deps.started_at or entry.message.sent_at < int(deps.started_at)


async def _choose(
    deps: Dependencies, own_store: ConversationStore, control: Message
) -> FinalOutcome:
    assert control.command
    what, value, author = control.command.name, control.command.argument, control.author
    choices: Choices | None = None
    with suppress(ActorDied):
        for category in CHOOSERS[what]:
            choices = choices or await deps.agent.mailbox.ask(
                Choose(own_store.session.key, category, value)
            )
    if choices is None:
        return FinalOutcome("obeyed", f"The agent offers no choice of {what}.")
    if value and value == choices.current:
        own_store.change(**{what: value}, people=roles.with_people(own_store.session, [author]))
        return FinalOutcome("obeyed", f"This conversation now uses `{value}`.", public=True)
    offered = ", ".join(f"`{name}`" for name in choices.offered[:MAX_LISTED])
    refusal = f"⚠️ The agent did not switch to `{one_line(value, 80)}`. " if value else ""
    words = f"{refusal}The {what} is `{choices.current or 'its default'}`. Available: {offered}."
    return FinalOutcome("obeyed", words, choices=choices)


async def _status(deps: Dependencies, own_store: ConversationStore, state: State) -> str:
    await own_store.read_usage()
    session = own_store.session
    waiting = await deps.store.read(inbox.depth, session.key) - 1  # less this command
    lines = [
        f"This conversation is {_DOING[state]}; {waiting} unanswered.",
        f"Session: `{session.session_id or 'none yet'}`, after {session.turns} turns.",
        f"Model: `{model}`." if (model := session.model or deps.agent.options.model) else "",
        f"Used: {session.input_tokens:,} tokens in, {session.output_tokens:,} out, "
        f"${session.cost:.2f}.",
    ]
    return "\n".join(filter(None, [*lines, await budget.summary(deps)]))
