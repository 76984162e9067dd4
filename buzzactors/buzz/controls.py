"""Typed controls: their words, and which conversation one is meant for."""

import re

import attrs

from buzzactors.buzz.origin import Origin
from buzzactors.store import inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Command, Message

_CONTROL = re.compile(
    r"!(?:cancel|rotate|shutdown|status|model(?:[ \t]+\S+)?"
    r"|(?:approve|deny)(?:[ \t]+[0-9A-Fa-f]{6})?)"
)


def parse(text: str) -> Command | None:
    if not _CONTROL.fullmatch(text):
        return None
    name, *argument = text.removeprefix("!").split()
    return Command("reset" if name == "rotate" else name, "".join(argument))


async def unanswered(store: Store, origin: Origin) -> list[Message]:
    """In the whole channel, newest first."""
    return await store.read(inbox.unanswered, f"{origin.channel_key}*")


async def routed(store: Store, control: Message) -> Message:
    """A control at top level opens no thread. It is about the channel, or a question in it."""
    assert control.command
    origin = Origin.of(control)
    if origin.root or origin.is_dm:
        return control
    key = origin.channel_key
    if control.command.name in ("cancel", "approve", "deny"):
        questions = [m for m in await unanswered(store, origin) if not Origin.of(m).root]
        if control.command.name == "cancel":
            questions = [m for m in questions if m.author == control.author][:1] or questions
        if len(keys := {question.key for question in questions}) == 1:
            key = keys.pop()
    return attrs.evolve(control, key=key, in_thread=False, parent_key="")
