"""Who gets a slot, in which child, and who makes room. No I/O.

A slot is the right to keep a session open in a child, and to run a turn in it.
"""

import math

import attrs

from buzzactors.conversation.lifecycle import Evict
from buzzactors.conversation.retry_policy import MAX_CRASHES

# Turns that the child died under this often run one at a time, so that blame lands on one.
SUSPECT_AT = 2
# For so long after such a death other turns hold back. Any longer would punish them.
QUARANTINE = 10


@attrs.frozen(eq=False)
class SlotRequest:
    """All that a conversation holds and wants. It ends any turn that the conversation had."""

    key: str
    session: bool = False  # it has one open
    turn: bool = False
    crashes: int = 0
    seq: int = 0  # of the message that the turn is for
    at: float = 0
    trials_outlasted: int = 0


@attrs.frozen
class SlotGranted:
    request: SlotRequest
    child: int


@attrs.frozen
class Excused:
    """This turn is not alone in the child, and is not to blame if that dies."""

    request: SlotRequest
    outlasted_trial: bool = False


@attrs.frozen
class Paused:
    """A turn that waits for a person takes up no slot meanwhile."""

    key: str
    paused: bool


@attrs.frozen
class Convicted:
    """The message that kept killing the child is known, so the other suspects are cleared."""


Order = tuple[str, SlotGranted | Excused | Evict]  # what to tell which conversation


class Scheduler:
    def __init__(self, children: int, sessions: int, turns: int) -> None:
        self._max_sessions, self._max_turns = sessions, min(turns or sessions, sessions)
        self._open: list[dict[str, None]] = [{} for _ in range(children)]  # oldest use first
        self._child_of: dict[str, int] = {}
        self._leaving: set[str] = set()
        self._paused: set[str] = set()
        self._suspects: dict[str, SlotRequest] = {}
        self._trial_ends = -math.inf
        self.running: dict[str, SlotRequest] = {}
        self.waiting: dict[str, SlotRequest] = {}

    def update(self, change: SlotRequest | Paused | Convicted) -> None:
        match change:
            case Convicted():
                self._suspects.clear()
            case Paused(key, True) if key in self.running:
                self._paused.add(key)
            case Paused(key):
                self._paused.discard(key)
            case SlotRequest():
                self._restate(change)

    def _restate(self, request: SlotRequest) -> None:
        key = request.key
        had_turn = self.running.pop(key, None)
        self._paused.discard(key)
        self._suspects.pop(key, None)
        if key in self._child_of and (had_turn or not request.session):
            sessions = self._open[self._child_of[key]]
            del sessions[key]
            if request.session:
                sessions[key] = None
            else:
                del self._child_of[key]
                self._leaving.discard(key)
        if not request.turn:
            self.waiting.pop(key, None)
            return
        self.waiting[key] = request
        if request.crashes >= SUSPECT_AT:
            self._suspects[key] = request

    def next_change(self, now: float) -> float:
        """When to assign again even if nothing happens."""
        moments = (self._quarantine_end(), self._trial_ends) if self._suspects else ()
        return min((moment for moment in moments if moment > now), default=math.inf)

    def assign(self, now: float) -> list[Order]:
        orders: list[Order] = []
        if excused := self._end_long_trial(now):
            orders.append((excused.key, Excused(excused, outlasted_trial=True)))
        turns = [0] * len(self._open)  # in each child, with those that an eviction is clearing for
        for key in self.running.keys() - self._paused:
            turns[self._child_of[key]] += 1
        promised = set(self._leaving)  # slots that come free, and that nobody has counted on yet
        for request in self._candidates(now):
            if min(turns) >= self._max_turns:
                break
            if not (children := self._children_for(request.key, turns, now)):
                continue
            home = self._child_of.get(request.key)
            child = next((n for n in children if n == home or self._has_room(n)), None)
            if child is not None:
                orders += self._grant(request, child, now, child_is_shared=turns[child] > 0)
            elif victim := self._victim(children, promised):
                child = self._child_of[victim]
                if victim not in self._leaving:
                    orders.append((victim, Evict()))
                self._leaving.add(victim)
                promised.discard(victim)
            else:
                continue
            turns[child] += 1
        return orders

    def _children_for(self, key: str, turns: list[int], now: float) -> list[int]:
        home = self._child_of.get(key)
        free = [n for n, count in enumerate(turns) if count < self._max_turns and home in (n, None)]
        if key in self._suspects:
            empty = [n for n in free if not turns[n]]
            free = empty if empty or now < self._quarantine_end() else free
        return [] if key in self._leaving else free

    def _grant(
        self, request: SlotRequest, child: int, now: float, *, child_is_shared: bool
    ) -> list[Order]:
        key = request.key
        self.running[key] = self.waiting.pop(key)
        self._child_of[key], self._open[child][key] = child, None
        orders: list[Order] = [(key, SlotGranted(request, child))]
        if key in self._suspects:
            # Each trial is longer, or a slow poison would outlast them all.
            self._trial_ends = now + QUARANTINE * 3**request.trials_outlasted
            # The last crash is not counted against a message while other turns share its child.
            if child_is_shared and request.crashes == MAX_CRASHES - 1:
                orders.append((key, Excused(request)))
        return orders

    def _quarantine_end(self) -> float:
        return max(request.at for request in self._suspects.values()) + QUARANTINE

    def _on_trial(self) -> SlotRequest | None:
        return next(
            (request for key, request in self._suspects.items() if key in self.running), None
        )

    def _end_long_trial(self, now: float) -> SlotRequest | None:
        """A suspect that runs on and on must not keep the others waiting."""
        on_trial = self._on_trial()
        if on_trial and now >= self._trial_ends and (self.waiting or len(self.running) > 1):
            return self._suspects.pop(on_trial.key)
        return None

    def _candidates(self, now: float) -> list[SlotRequest]:
        if not self._suspects:
            return list(self.waiting.values())
        quarantined, on_trial = now < self._quarantine_end(), self._on_trial()
        candidates = []
        if not on_trial:
            # The newest message is the likeliest cause.
            candidates.append(
                max(self._suspects.values(), key=lambda n: (-n.trials_outlasted, n.crashes, n.seq))
            )
        if not quarantined:
            last_chance = on_trial and on_trial.crashes == MAX_CRASHES - 1
            candidates += [
                request
                for key, request in self.waiting.items()
                if key not in self._suspects and not (last_chance and request.crashes)
            ]
        return candidates

    def _has_room(self, child: int) -> bool:
        sessions = self._open[child]
        return len(sessions) - len(self._paused & sessions.keys()) < self._max_sessions

    def _victim(self, children: list[int], promised: set[str]) -> str | None:
        idle = [key for n in children for key in self._open[n] if key not in self.running]
        staying = [key for key in idle if key not in self._leaving]
        choices = (
            [key for key in idle if key in promised]
            or [key for key in staying if key not in self.waiting]
            or staying
        )
        return choices[0] if choices else None
