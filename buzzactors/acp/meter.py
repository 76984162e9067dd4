"""Turns what an agent reports, by the turn or as running totals, into what it has spent. No I/O."""

import math
from typing import TypeGuard

import attrs

from buzzactors.acp.messages import Usage
from buzzactors.acp.quirks import Quirks
from buzzactors.base.text import Json, dig
from buzzactors.store.records import Reading

Amounts = dict[str, float]  # by the fields of Usage

USUAL_CONTEXT = 10_000  # An agent's instructions and tools take about so many tokens.
# Each call is taken to add this share of the first. It is high, since a stop can be undone.
GROWTH = 0.5

_TOTALS_IN_UPDATES = {
    "accumulatedCost": "cost",
    "accumulatedInputTokens": "input_tokens",
    "accumulatedOutputTokens": "output_tokens",
    "accumulatedTotalTokens": "total_tokens",
    "accumulatedCachedInputTokens": "cache_read_tokens",
    "accumulatedCacheWriteTokens": "cache_write_tokens",
}
_IN_RESULTS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "totalTokens": "total_tokens",
    "cachedReadTokens": "cache_read_tokens",
    "cachedWriteTokens": "cache_write_tokens",
}


class Meter:
    """One opening of one session. `last` is None if that session's past is unknown to us."""

    def __init__(self, last: Reading | None, quirks: Quirks, process: str) -> None:
        if quirks.totals_end_with_process and (last is None or last.process != process):
            last = Reading()
        self._reading = attrs.evolve(last or Reading(past_unknown=True), process=process)
        self._quirks = quirks
        self._seen: set[str] = set()  # the totals that this opening has reported
        self._on_restore: Amounts | None = {}  # None from the first prompt on
        self._uncharged: Amounts = {}
        self._turn: Amounts = {}
        # Tokens are counted as the model's calls report them, until the turn's result says more.
        self._this_call = self._provisional = 0.0
        self._context: float = USUAL_CONTEXT  # tokens, as last reported
        self._window = math.inf  # the most that the context can hold
        self._calls, self._in_tools = 0, False  # the turn's model calls that have asked for tools
        self.unreported_tokens = 0  # an estimate, for an agent that reports only as a turn ends

    def begin_turn(self) -> None:
        self._turn, self._this_call, self._provisional = {}, 0, 0
        self._calls, self._in_tools, self.unreported_tokens = 0, False, 0
        if (totals := self._on_restore) is not None:
            self._on_restore = None
            for name, total in totals.items():
                # What it has gone back to has been counted; what it has gained has not.
                self._count_total(name, total, counts=total >= self._reading.totals.get(name, 0))
            self._turn = {}

    def on_update(self, update: Json) -> None:
        if _is_amount(used := update.get("used")):
            self._context = used
        if _is_amount(size := update.get("size")) and size:
            self._window = size
        totals = _amounts(update, _TOTALS_IN_UPDATES)
        cost = update.get("cost")
        if dig(cost, "currency") in ("USD", None) and _is_amount(amount := dig(cost, "amount")):
            totals["cost"] = amount
        if self._on_restore is not None:  # It may replay its history, so only the last counts.
            self._on_restore |= totals
            return
        for name, total in totals.items():
            self._count_total(name, total)
        if self._quirks.reports_each_model_call and _is_amount(used) and used > self._this_call:
            self._provisional += used - self._this_call
            self._count("input_tokens", used - self._this_call)
            self._this_call = used

    def on_tool_start(self) -> None:
        # One call of the model may ask for several tools.
        if self._in_tools or not self._quirks.result_has_running_totals:
            return
        usual = self._reading.tokens_per_call or self._context
        self.unreported_tokens += int(min(usual * (1 + GROWTH * self._calls), self._window))
        self._calls, self._in_tools = self._calls + 1, True

    def on_tool_end(self) -> None:
        """The model is called again, so the next report is no revision of the last."""
        self._this_call, self._in_tools = 0, False

    def end_turn(self, reported: object) -> Usage | None:
        """`reported` is the usage in the prompt's result, which a failed turn does not have."""
        amounts = _with_cache_in_input(_amounts(reported, _IN_RESULTS))
        counted_by_totals = "input_tokens" in self._turn and not self._provisional
        if "input_tokens" in amounts and not counted_by_totals:
            amounts["input_tokens"] -= self._provisional
            for name, amount in amounts.items():
                if self._quirks.result_has_running_totals:
                    self._count_total(name, amount)
                else:
                    self._count(name, amount)
        turn, self._turn, self._provisional = self._turn, {}, 0
        if not turn:
            return None
        if self._quirks.result_has_running_totals:
            tokens = turn.get("input_tokens", 0) + turn.get("output_tokens", 0)
            per_call = int(tokens / (self._calls + 1))
            self._reading = attrs.evolve(self._reading, tokens_per_call=per_call)
        cost = turn.pop("cost", None)
        return Usage(cost=cost, **{name: int(amount) for name, amount in turn.items()})

    def take(self) -> tuple[Amounts, Reading] | None:
        """What has been spent since the last call, and the totals that then hold."""
        if not self._uncharged:
            return None
        spent, self._uncharged = self._uncharged, {}
        return spent, self._reading

    def _count_total(self, name: str, total: float, *, counts: bool = True) -> None:
        reading = self._reading
        before = reading.totals.get(name, total if reading.past_unknown else 0)
        first = name not in self._seen
        if not total and not first:  # A turn that failed early may report nothing at all.
            return
        if total < before and not math.isclose(total, before):  # It has started again.
            before = 0
        self._seen.add(name)
        self._reading = attrs.evolve(reading, totals=reading.totals | {name: total})
        if total or before:  # A model without a price reports 0 for ever.
            self._count(name, total - before if counts else 0)

    def _count(self, name: str, amount: float) -> None:
        self._turn[name] = self._turn.get(name, 0) + amount
        self._uncharged[name] = self._uncharged.get(name, 0) + amount


def _with_cache_in_input(amounts: Amounts) -> Amounts:
    """Most agents count cached tokens apart. The total shows it if one does not."""
    cached = amounts.get("cache_read_tokens", 0) + amounts.get("cache_write_tokens", 0)
    apart = amounts.get("input_tokens", 0) + amounts.get("output_tokens", 0) + cached
    if "input_tokens" not in amounts or amounts.get("total_tokens", apart) < apart:
        return amounts
    return amounts | {"input_tokens": amounts["input_tokens"] + cached}


def _amounts(reported: object, names: dict[str, str]) -> Amounts:
    found = {ours: dig(reported, theirs) for theirs, ours in names.items()}
    return {name: value for name, value in found.items() if _is_amount(value)}


def _is_amount(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 <= value < 2**53
