"""Where a listener puts what its gates decided."""

import logging
from collections.abc import Sequence

import attrs

from buzzactors.store import inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Ignored, Message

log = logging.getLogger(__name__)

ROWS_AT_A_TIME = 200


async def admit(store: Store, arrivals: Sequence[Message | Ignored], *, late: bool = False) -> None:
    """Returns once they are on disk. Repeats are harmless. `late` ones come from a catch-up."""
    if late:
        arrivals = [_in_its_turn(arrival) for arrival in arrivals]
    for start in range(0, len(arrivals), ROWS_AT_A_TIME):
        for arrival in await store.write(inbox.admit, arrivals[start : start + ROWS_AT_A_TIME]):
            where = {"key": arrival.key}
            if isinstance(arrival, Ignored):
                level = logging.INFO if arrival.addressed else logging.DEBUG
                log.log(level, "ignored %s: %s", arrival.id, arrival.reason, extra=where)
            else:
                log.info("received %s", arrival.id, extra=where)
                log.debug("%s says: %s", arrival.id, arrival.text, extra=where)


def _in_its_turn(arrival: Message | Ignored) -> Message | Ignored:
    """A reset that we missed comes after the questions before it, as its sender expected."""
    if isinstance(arrival, Message) and arrival.command and arrival.command.name == "reset":
        return attrs.evolve(arrival, command=attrs.evolve(arrival.command, urgent=False))
    return arrival
