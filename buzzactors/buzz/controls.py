"""Typed controls: their words, and what one is about."""

import re

import attrs

from buzzactors.buzz.origin import Origin
from buzzactors.store.records import Command, Message

_CONTROL = re.compile(r"!(cancel|rotate|shutdown|status|model)|!(model)[ \t]+(\S+)")
# A mistyped answer must be told that it does not count, and must not become a prompt.
_ANSWER = re.compile(r"!(approve|deny)\b(.*)", re.IGNORECASE | re.DOTALL)
_CODE = re.compile(r"[0-9a-f]{6}", re.IGNORECASE)


def parse(text: str) -> Command | None:
    if found := _ANSWER.fullmatch(text):
        name, rest = found[1].lower(), found[2].strip(" \t\n.,!`")
        gives_a_reason = name == "deny" and not _CODE.fullmatch(rest)
        return Command(name, "" if gives_a_reason else rest)
    if found := _CONTROL.fullmatch(text):
        name = found[1] or found[2]
        return Command("reset" if name == "rotate" else name, found[3] or "")
    return None


def placed(control: Message, command: Command) -> Message:
    """In a thread it is about that thread. At top level it opens none, and is the channel's."""
    origin = Origin.of(control)
    if origin.root or origin.is_dm:
        return attrs.evolve(control, command=attrs.evolve(command, thread=origin.root))
    command = attrs.evolve(command, channel_wide=True)
    return attrs.evolve(
        control, key=origin.channel_key, in_thread=False, parent_key="", command=command
    )
