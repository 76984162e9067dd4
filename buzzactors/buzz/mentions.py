"""Turns `@Name` in an answer into a real mention, where it names exactly one member."""

import re
from collections import Counter
from contextlib import suppress

import trio

from buzzactors.buzz import keys
from buzzactors.buzz.events import Kind
from buzzactors.buzz.people import People
from buzzactors.buzz.relay import Relay
from buzzactors.chat.interface import Rejected, Unavailable

MAX_MENTIONS = 50
TIMEOUT = 3

_CODE = re.compile(r"^[ \t]*(`{3,}|~{3,}).*?(?:^[ \t]*\1|\Z)|`[^`\n]+`", re.DOTALL | re.MULTILINE)
_AT = re.compile(r"(?<![\w@/.])@(?=\w)")


async def members_by_name(relay: Relay, people: People, channel: str, text: str) -> dict[str, str]:
    """Asks the relay only if the text could hold a mention."""
    names: dict[str, str] = {}
    if "@" in text and _AT.search(_CODE.sub(" ", text)):
        with trio.move_on_after(TIMEOUT), suppress(Unavailable, Rejected):
            lists = await relay.glance({"kinds": [Kind.MEMBERS], "#d": [channel]})
            members = [
                key for event in lists[-1:] for key in event.values("p") if keys.is_hex_id(key)
            ]
            names = await people.names(key for key in members if key != relay.keys.public)
    namesakes = Counter(name.lower() for name in names.values())
    return {
        name.lower(): key for key, name in names.items() if name and namesakes[name.lower()] == 1
    }


def mentioned(text: str, members: dict[str, str]) -> list[str]:
    if not members:
        return []
    names = "|".join(map(re.escape, sorted(members, key=len, reverse=True)))
    found = re.findall(rf"{_AT.pattern}({names})(?![\w-])", _CODE.sub(" ", text).lower())
    return list(dict.fromkeys(members[name] for name in found))[:MAX_MENTIONS]
