"""Who gets a session and a turn, in which child, and who makes room. No I/O."""

import math

import attrs

from buzzactors.conversation.lifecycle import Evict
from buzzactors.conversation.verdicts import MAX_CRASHES

# Turns that the child died under this often run one at a time, so that blame lands on one.
SUSPECT_AT = 2
# For so long after such a death other turns hold back. Any longer would punish them.
QUARANTINE = 10


@attrs.frozen(eq=False)
class Needs:
    """All that a conversation holds and wants. It ends any turn that the conversation had."""

    key: str
    session: bool = False  # it has one open
    turn: bool = False
    crashes: int = 0
    seq: int = 0  # of the message that the turn is for
    at: float = 0
    trials_outlasted: int = 0


@attrs.frozen
class Granted:
    needs: Needs
    child: int


@attrs.frozen
class Excused:
    """This turn is not alone in the child, and is not to blame if that dies."""

    needs: Needs
    outlasted_trial: bool = False


@attrs.frozen
class Paused:
    """A turn that waits for a person takes up no seat meanwhile."""

    key: str
    paused: bool


@attrs.frozen
class Convicted:
    """The message that kept killing the child is known, so the other suspects are cleared."""


Order = tuple[str, Granted | Excused | Evict]  # what to tell which conversation


class Seats:
    def __init__(self, children: int, sessions: int, turns: int) -> None:
        self._max_sessions, self._max_turns = sessions, min(turns or sessions, sessions)
        self._open: list[dict[str, None]] = [{} for _ in range(children)]  # oldest use first
        self._child_of: dict[str, int] = {}
        self._leaving: set[str] = set()
        self._paused: set[str] = set()
        self._suspects: dict[str, Needs] = {}
        self._trial_ends = -math.inf
        self.running: dict[str, Needs] = {}
        self.waiting: dict[str, Needs] = {}

    def update(self, change: Needs | Paused | Convicted) -> None:
        match change:
            case Convicted():
                self._suspects.clear()
            case Paused(key, True) if key in self.running:
                self._paused.add(key)
            case Paused(key):
                self._paused.discard(key)
            case Needs():
                self._restate(change)

    def _restate(self, needs: Needs) -> None:
        key = needs.key
        had_turn = self.running.pop(key, None)
        self._paused.discard(key)
        self._suspects.pop(key, None)
        if key in self._child_of and (had_turn or not needs.session):
            seats = self._open[self._child_of[key]]
            del seats[key]
            if needs.session:
                seats[key] = None
            else:
                del self._child_of[key]
                self._leaving.discard(key)
        if not needs.turn:
            self.waiting.pop(key, None)
            return
        self.waiting[key] = needs
        if needs.crashes >= SUSPECT_AT:
            self._suspects[key] = needs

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
        promised = set(self._leaving)  # seats that come free, and that nobody has counted on yet
        for needs in self._candidates(now):
            if min(turns) >= self._max_turns:
                break
            if not (children := self._children_for(needs.key, turns, now)):
                continue
            home = self._child_of.get(needs.key)
            child = next((n for n in children if n == home or self._has_room(n)), None)
            if child is not None:
                orders += self._grant(needs, child, now, in_company=turns[child] > 0)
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

    def _grant(self, needs: Needs, child: int, now: float, *, in_company: bool) -> list[Order]:
        key = needs.key
        self.running[key] = self.waiting.pop(key)
        self._child_of[key], self._open[child][key] = child, None
        orders: list[Order] = [(key, Granted(needs, child))]
        if key in self._suspects:
            # Each trial is longer, or a slow poison would outlast them all.
            self._trial_ends = now + QUARANTINE * 3**needs.trials_outlasted
            if in_company and needs.crashes == MAX_CRASHES - 1:
                orders.append((key, Excused(needs)))  # nobody is convicted in company
        return orders

    def _quarantine_end(self) -> float:
        return max(needs.at for needs in self._suspects.values()) + QUARANTINE

    def _on_trial(self) -> Needs | None:
        return next((needs for key, needs in self._suspects.items() if key in self.running), None)

    def _end_long_trial(self, now: float) -> Needs | None:
        """A suspect that runs on and on must not keep the others waiting."""
        on_trial = self._on_trial()
        if on_trial and now >= self._trial_ends and (self.waiting or len(self.running) > 1):
            return self._suspects.pop(on_trial.key)
        return None

    def _candidates(self, now: float) -> list[Needs]:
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
                needs
                for key, needs in self.waiting.items()
                if key not in self._suspects and not (last_chance and needs.crashes)
            ]
        return candidates

    def _has_room(self, child: int) -> bool:
        seats = self._open[child]
        return len(seats) - len(self._paused & seats.keys()) < self._max_sessions

    def _victim(self, children: list[int], promised: set[str]) -> str | None:
        idle = [key for n in children for key in self._open[n] if key not in self.running]
        staying = [key for key in idle if key not in self._leaving]
        choices = (
            [key for key in idle if key in promised]
            or [key for key in staying if key not in self.waiting]
            or staying
        )
        return choices[0] if choices else None
