"""A conversation's lifecycle as one table. No I/O: the actor performs the effects, in order."""

from enum import Enum, auto

import attrs

from buzzactors.acp.messages import Ended, Opened, SessionLost
from buzzactors.store.records import Entry


class State(Enum):
    CLOSED = auto()  # no session is open, though one may be stored
    OPENING = auto()
    READY = auto()
    BUSY = auto()
    ENDED = auto()


@attrs.frozen
class Create:
    """Work has arrived and a slot is free, but no session is open."""


@attrs.frozen
class OpenFailed:
    ended: Ended


@attrs.frozen
class StartTurn:
    pass


@attrs.frozen
class TurnEnded:
    ended: Ended


@attrs.frozen
class Evict:
    """Another conversation needs the slot."""


@attrs.frozen
class Idle:
    pass


@attrs.frozen
class Shutdown:
    deadline: float


@attrs.frozen
class Cancel:
    command: Entry
    targets: frozenset[int]  # their places in the inbox


@attrs.frozen
class Reset:
    command: Entry | None  # None when the session has merely had its share of turns


Event = (
    Create | Opened | OpenFailed | StartTurn | TurnEnded | SessionLost
    | Evict | Idle | Shutdown | Cancel | Reset
)  # fmt: skip


class Effect(Enum):
    OPEN = auto()  # restore the stored session, or start one
    REMEMBER = auto()  # store its id, which the turn's commit makes durable before any prompt
    RUN = auto()  # commit the attempt, then prompt
    CONCLUDE = auto()  # commit the outcome, or arrange another attempt
    INTERRUPT = auto()  # ask the running turn to stop
    DRAIN = auto()  # the same, but not before the deadline is near
    ABORT = auto()  # stop waiting for the session to open
    CLOSE = auto()  # close the session at the agent
    SUSPEND = auto()  # store that it is closed; its id is kept
    DROP = auto()  # settle the messages at the front as cancelled
    FORGET = auto()  # the same, and remove the stored id in that one commit
    POSTPONE = auto()  # take the message up again in the next state


S, E = State, Effect

TABLE: dict[tuple[State, type], tuple[State, tuple[Effect, ...]]] = {
    (S.CLOSED,  Create):      (S.OPENING, (E.OPEN,)),
    (S.CLOSED,  Cancel):      (S.CLOSED,  (E.DROP,)),
    (S.CLOSED,  Reset):       (S.CLOSED,  (E.FORGET, E.CLOSE)),
    (S.CLOSED,  Idle):        (S.ENDED,   ()),
    (S.CLOSED,  Shutdown):    (S.ENDED,   ()),
    # These four are about a session that has gone since they were sent.
    (S.CLOSED,  Opened):      (S.CLOSED,  ()),
    (S.CLOSED,  OpenFailed):  (S.CLOSED,  ()),
    (S.CLOSED,  Evict):       (S.CLOSED,  ()),
    (S.CLOSED,  SessionLost): (S.CLOSED,  ()),

    (S.OPENING, Opened):      (S.READY,   (E.REMEMBER,)),
    (S.OPENING, OpenFailed):  (S.CLOSED,  (E.CONCLUDE,)),
    (S.OPENING, Cancel):      (S.CLOSED,  (E.ABORT, E.DROP)),
    (S.OPENING, Reset):       (S.CLOSED,  (E.ABORT, E.FORGET)),
    (S.OPENING, Shutdown):    (S.OPENING, (E.POSTPONE,)),
    (S.OPENING, Evict):       (S.OPENING, (E.POSTPONE,)),
    (S.OPENING, Idle):        (S.OPENING, ()),
    (S.OPENING, SessionLost): (S.OPENING, ()),

    (S.READY,   StartTurn):   (S.BUSY,    (E.RUN,)),
    (S.READY,   Cancel):      (S.READY,   (E.DROP,)),
    (S.READY,   Reset):       (S.CLOSED,  (E.FORGET, E.CLOSE)),
    (S.READY,   Evict):       (S.CLOSED,  (E.CLOSE, E.SUSPEND)),
    (S.READY,   Idle):        (S.ENDED,   (E.CLOSE, E.SUSPEND)),
    (S.READY,   Shutdown):    (S.ENDED,   (E.SUSPEND,)),
    (S.READY,   SessionLost): (S.CLOSED,  (E.SUSPEND,)),

    (S.BUSY,    TurnEnded):   (S.READY,   (E.CONCLUDE,)),
    (S.BUSY,    Cancel):      (S.BUSY,    (E.INTERRUPT, E.POSTPONE)),
    (S.BUSY,    Reset):       (S.BUSY,    (E.INTERRUPT, E.POSTPONE)),
    (S.BUSY,    Shutdown):    (S.BUSY,    (E.DRAIN, E.POSTPONE)),
    (S.BUSY,    Evict):       (S.BUSY,    (E.POSTPONE,)),
    (S.BUSY,    SessionLost): (S.BUSY,    (E.POSTPONE,)),
    (S.BUSY,    Idle):        (S.BUSY,    ()),
}  # fmt: skip


class IllegalMove(Exception):
    pass


def step(state: State, event: Event) -> tuple[State, tuple[Effect, ...]]:
    try:
        return TABLE[state, type(event)]
    except KeyError:
        raise IllegalMove(f"{type(event).__name__} cannot happen in {state.name}") from None
