"""The daily budget: a warning as it runs low, then work waits, and a runaway turn is stopped."""

import attrs

from buzzactors.acp.messages import Ended, Ending, Usage
from buzzactors.acp.quirks import Quirks
from buzzactors.base.clock import DAY, now, span
from buzzactors.base.errors import Misconfigured
from buzzactors.chat.interface import Reply
from buzzactors.conversation.conversation_store import ConversationStore
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.options import ConversationOptions
from buzzactors.store import spending
from buzzactors.store.records import Entry

WARN_AT = 0.8
STOP_AT = 1.5  # Up to this share, a turn that has begun may finish.


@attrs.frozen
class Metered:
    """To the host: whether a finished turn reported what each budget counts."""

    cost: bool
    tokens: bool


def check_can_work(options: ConversationOptions, agent: str, quirks: Quirks) -> None:
    """Raises for a budget that this agent is known to give us no way to count."""
    if options.daily_budget and quirks.no_cost:
        fault = f"--daily-budget cannot work, since {agent} {quirks.no_cost}"
        cure = "give --daily-token-budget in its place"
    elif options.daily_token_budget and quirks.no_tokens:
        fault = f"--daily-token-budget cannot work, since {agent} {quirks.no_tokens}"
        cure = "give --daily-budget in its place"
    else:
        return
    if quirks.no_cost and quirks.no_tokens:
        cure = "remove it, and set a limit at the model's provider"
    raise Misconfigured(f"{fault}; {cure}")


def trouble(options: ConversationOptions, seen: Metered) -> str:
    """For health, given what any finished turn has reported so far."""
    if options.daily_budget and not seen.cost:
        return "--daily-budget is not enforced: the agent's usage reports have no cost in dollars"
    if options.daily_token_budget and not seen.tokens:
        return "--daily-token-budget is not enforced: the agent's usage reports have no tokens"
    return ""


async def _used(deps: Dependencies, more_tokens: int = 0) -> tuple[float, str]:
    """The share that is gone of the tighter budget, and that in words."""
    dollars, tokens = deps.options.daily_budget, deps.options.daily_token_budget
    if not dollars and not tokens:
        return 0, ""
    spent = await deps.store.read(spending.today)
    spent = attrs.evolve(spent, tokens=spent.tokens + more_tokens)
    return max(
        (spent.cost / dollars, f"${spent.cost:.2f} of ${dollars:.2f}") if dollars else (-1, ""),
        (spent.tokens / tokens, f"{spent.tokens:,} of {tokens:,} tokens") if tokens else (-1, ""),
    )


async def overrun(deps: Dependencies, unreported_tokens: int) -> str:
    """What has been spent, in words, if running turns have to stop."""
    share, words = await _used(deps, unreported_tokens)
    return words if share >= STOP_AT else ""


async def cost_cap(deps: Dependencies) -> float:
    """For an agent that reports a turn's cost only at its end, but can stop itself."""
    if not (dollars := deps.options.daily_budget):
        return 0
    return STOP_AT * dollars - min((await deps.store.read(spending.today)).cost, dollars)


async def at_cost_cap(deps: Dependencies, ended: Ended) -> Ended:
    """A session that has been open for days can reach its cap while today has room."""
    if not deps.options.daily_budget:  # The cap is the operator's own.
        return attrs.evolve(ended, ending=Ending.FAILED)
    return await _go_on_if_there_is_room(deps, ended)


async def after_estimate(deps: Dependencies, ended: Ended) -> Ended:
    """Without a report to correct it, the estimate stands."""
    return await _go_on_if_there_is_room(deps, ended) if ended.usage else ended


async def _go_on_if_there_is_room(deps: Dependencies, ended: Ended) -> Ended:
    share, words = await _used(deps)
    if share < 1:
        return attrs.evolve(ended, ending=Ending.INTERRUPTED)
    return attrs.evolve(ended, ending=Ending.OVER_BUDGET, detail=words)


def tell_what_was_metered(deps: Dependencies, ended: Ended) -> None:
    options, usage = deps.options, ended.usage or Usage()
    if ended.ending is Ending.FINISHED and (options.daily_budget or options.daily_token_budget):
        tokens = bool(usage.input_tokens or usage.output_tokens)
        deps.host.notify(Metered(cost=usage.cost is not None, tokens=tokens))


async def summary(deps: Dependencies) -> str:
    words = (await _used(deps))[1]
    return words and f"Today's budget, for all conversations: {words}."


async def warn(deps: Dependencies, own_store: ConversationStore, entry: Entry) -> None:
    share, words = await _used(deps)
    if share >= WARN_AT:
        text = f"⚠️ Today's budget is running out: {words}. Past it, work waits until 00:00 UTC."
        await own_store.post(Reply(f"budget:{now() // DAY}", entry.message, text))


async def hold(deps: Dependencies, own_store: ConversationStore, entry: Entry) -> float:
    """Returns the seconds for which this work must wait, having told its people."""
    share, words = await _used(deps)
    if share < 1:
        return 0
    left = DAY - now() % DAY
    text = (
        f"⏸️ Today's budget is used up ({words}). I will answer here at 00:00 UTC, in {span(left)}."
    )
    await own_store.post(Reply(f"budget:{now() // DAY}:{entry.message.key}", entry.message, text))
    await own_store.record("hold", f"the daily budget is used up: {words}")
    return left
