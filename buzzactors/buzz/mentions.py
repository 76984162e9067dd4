"""Turns `@Name` in an answer into a real mention, where it names exactly one member."""

import re
from collections import Counter, defaultdict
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
_WORD = re.compile(r"[\w-]+")


async def members_by_name(relay: Relay, people: People, channel: str, text: str) -> dict[str, str]:
    """Asks the relay only if the text could hold a mention."""
    names: dict[str, str] = {}
    if "@" in text and _AT.search(_CODE.sub(" ", text)):
        with trio.move_on_after(TIMEOUT), suppress(Unavailable, Rejected):
            lists = await relay.query_over_socket({"kinds": [Kind.MEMBERS], "#d": [channel]})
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
    # Names are looked up by their first word, so that a large channel costs no more at each `@`.
    lengths: defaultdict[str, set[int]] = defaultdict(set)
    for name in members:
        if word := _WORD.match(name):
            lengths[word[0]].add(len(name))
    text, end = _CODE.sub(" ", text).lower(), 0
    found: dict[str, None] = {}
    for at in _AT.finditer(text):
        start = at.end()
        if at.start() < end or not (word := _WORD.match(text, start)):
            continue
        for length in sorted(lengths.get(word[0], ()), reverse=True):
            name, stop = text[start : start + length], start + length
            if name in members and not _WORD.match(text, stop, stop + 1):
                found[members[name]], end = None, stop
                break
    return list(found)[:MAX_MENTIONS]
