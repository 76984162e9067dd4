"""What the gates have to ask the relay: who a key is, and what an edit refers to."""

from collections.abc import Sequence

from buzzactors.base.cache import Cache
from buzzactors.buzz.channels import in_groups
from buzzactors.buzz.events import Event
from buzzactors.buzz.people import People, Person
from buzzactors.buzz.relay import Relay


class NeedsLookup(Exception):
    """The gate's decision depends on something that has not been looked up."""

    def __init__(self, *, profile: str = "", event_id: str = "") -> None:
        self.profile, self.event_id = profile, event_id


class Lookups:
    def __init__(self, relay: Relay, people: People) -> None:
        self._relay = relay
        self._people = people
        self._events: Cache[str, list[Event]] = Cache(5000)

    def person(self, key: str) -> Person | None:
        return self._people.known(key)

    def event(self, id: str) -> list[Event] | None:
        """Empty if there is no such event, and None if that is not known."""
        return self._events.get(id)

    async def satisfy(self, needs: Sequence[NeedsLookup]) -> None:
        await self._people.look_up(need.profile for need in needs if need.profile)
        for ids in in_groups(sorted({need.event_id for need in needs if need.event_id})):
            found = await self._relay.query({"ids": ids})
            for id in ids:
                self._events.put(id, [event for event in found if event.id == id], 60)
