"""Names and owners, from profiles. Only answers are cached, and only for a while."""

import json
from collections.abc import Iterable
from contextlib import suppress

import attrs
import trio

from buzzactors.base.cache import Cache
from buzzactors.base.text import dig, one_line
from buzzactors.buzz import attestation
from buzzactors.buzz.channels import in_groups
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.relay import Relay
from buzzactors.chat.interface import Rejected, Unavailable

FRESH_FOR = 300
ABSENT_FOR = 20  # a new bot publishes its profile within moments of its first message
NAME_TIMEOUT = 2


@attrs.frozen
class Person:
    name: str = ""
    owner: str = ""  # who attests that this key is their bot
    is_bot: bool = False


class People:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._verified: Cache[str, Person] = Cache(10_000)
        self._names: Cache[str, str] = Cache(10_000)
        self._naming: dict[str, trio.Event] = {}

    def known(self, key: str) -> Person | None:
        return self._verified.get(key)

    async def look_up(self, keys: Iterable[str]) -> None:
        """Afterwards `known` has them all. Raises Unavailable or Rejected."""
        for group in in_groups(sorted({key for key in keys if not self.known(key)}), 500):
            profiles = await self._relay.query({"kinds": [Kind.PROFILE], "authors": group})
            found = {
                event.pubkey: _person(event) for event in profiles if event.kind == Kind.PROFILE
            }
            for key in group:
                self._verified.put(
                    key, found.get(key, Person()), FRESH_FOR if key in found else ABSENT_FOR
                )
                self._names.put(key, found.get(key, Person()).name, FRESH_FOR)

    async def names(self, keys: Iterable[str]) -> dict[str, str]:
        """As many as can be had quickly. Many turns at once share one lookup."""
        keys = list(keys)
        missing = [key for key in keys if self._names.get(key) is None]
        others = [self._naming[key] for key in missing if key in self._naming]
        mine = dict.fromkeys(
            (key for key in missing if key not in self._naming), done := trio.Event()
        )
        if missing:
            self._naming |= mine
            try:
                with trio.move_on_after(NAME_TIMEOUT), suppress(Unavailable, Rejected):
                    await self.look_up(mine)
                    done.set()
                    for lookup in others:
                        await lookup.wait()
            finally:
                done.set()
                for key in mine:
                    del self._naming[key]
        return {key: self._names.last_known(key) or "" for key in keys}


def _person(profile: Event) -> Person:
    try:
        fields = json.loads(profile.content)
    except (ValueError, RecursionError):
        fields = None
    name = dig(fields, "display_name") or dig(fields, "name")
    return Person(
        one_line(name, 64) if isinstance(name, str) else "",
        attestation.owner_of(profile),
        profile.has("auth"),
    )
