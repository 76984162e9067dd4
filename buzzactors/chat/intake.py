"""Where a listener puts what its gates decided."""

import logging
from collections.abc import Sequence

import attrs

from buzzactors.base import setting as s
from buzzactors.base.setting import setting
from buzzactors.store import admission
from buzzactors.store.actor import Store
from buzzactors.store.records import Arrival, Ignored, Message

log = logging.getLogger(__name__)

ROWS_AT_A_TIME = 200


@attrs.frozen
class ReplyPolicy:
    """Settings for when to speak, on any chat."""

    follow_threads: bool = setting(
        False, s.switch, "In a thread where the bot has answered, admitted people need no mention."
    )
    max_bot_turns: int = setting(
        0, s.whole(1), "Turns that bots may start before a person speaks. Unset: 10 on Buzz."
    )


async def admit(
    store: Store, arrivals: Sequence[Arrival], *, late: bool = False
) -> list[Message | Ignored]:
    """Returns the new ones, once all are on disk. `late` ones come from a catch-up."""
    if late:
        arrivals = [_in_its_turn(arrival) for arrival in arrivals]
    decisions = []
    for start in range(0, len(arrivals), ROWS_AT_A_TIME):
        decisions += await store.write(admission.admit, arrivals[start : start + ROWS_AT_A_TIME])
    for decision in decisions:
        where = {"key": decision.key}
        if isinstance(decision, Ignored):
            level = logging.INFO if decision.addressed else logging.DEBUG
            log.log(level, "ignored %s: %s", decision.id, decision.reason, extra=where)
        else:
            log.info("received %s", decision.id, extra=where)
            log.debug("%s says: %s", decision.id, decision.text, extra=where)
    return decisions


def _in_its_turn(arrival: Arrival) -> Arrival:
    """A reset that we missed comes after the questions before it, as its sender expected."""
    if not isinstance(arrival, Message) or not (command := arrival.command):
        return arrival
    if command.name == "reset":
        command = attrs.evolve(command, urgent=False)
    return attrs.evolve(arrival, command=command, late=True)
