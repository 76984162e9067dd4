"""The daily budget: one warning as it runs low, and then work waits for the next day."""

from buzzactors.base.clock import DAY, now, span
from buzzactors.chat.interface import Reply
from buzzactors.conversation.ledger import Ledger
from buzzactors.conversation.surroundings import Surroundings
from buzzactors.store import spending
from buzzactors.store.records import Entry

WARN_AT = 0.8


async def _used(around: Surroundings) -> tuple[float, str]:
    """The share that is gone of the tighter budget, and that in words."""
    dollars, tokens = around.options.daily_budget, around.options.daily_token_budget
    if not dollars and not tokens:
        return 0, ""
    spent = await around.store.read(spending.today)
    return max(
        (spent.cost / dollars, f"${spent.cost:.2f} of ${dollars:.2f}") if dollars else (-1, ""),
        (spent.tokens / tokens, f"{spent.tokens:,} of {tokens:,} tokens") if tokens else (-1, ""),
    )


async def summary(around: Surroundings) -> str:
    words = (await _used(around))[1]
    return words and f"Today's budget, for all conversations: {words}."


async def warn(around: Surroundings, ledger: Ledger, entry: Entry) -> None:
    share, words = await _used(around)
    if share >= WARN_AT:
        text = f"⚠️ Today's budget is running out: {words}. Past it, work waits until 00:00 UTC."
        await ledger.post(Reply(f"budget:{now() // DAY}", entry.message, text))


async def hold(around: Surroundings, ledger: Ledger, entry: Entry) -> float:
    """Returns the seconds for which this work must wait, having told its people."""
    share, words = await _used(around)
    if share < 1:
        return 0
    left = DAY - now() % DAY
    text = (
        f"⏸️ Today's budget is used up ({words}). I will answer here at 00:00 UTC, in {span(left)}."
    )
    await ledger.post(Reply(f"budget:{now() // DAY}:{entry.message.key}", entry.message, text))
    await ledger.record("hold", f"the daily budget is used up: {words}")
    return left
