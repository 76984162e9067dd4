"""Wall time, which the harness can tie to trio's virtual clock, and back-off."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

import trio

T = TypeVar("T")

DAY = 86400

_epoch: trio.lowlevel.RunVar[float | None] = trio.lowlevel.RunVar("epoch", default=None)


def now() -> float:
    epoch = _epoch.get() if trio.lowlevel.in_trio_run() else None
    return time.time() if epoch is None else epoch + trio.current_time()


def follow_trio_clock(starting_at: float) -> None:
    """For the rest of this `trio.run`, wall time advances only as trio's clock does."""
    _epoch.set(starting_at - trio.current_time())


async def in_background(work: Callable[..., T], *args: object) -> T:
    """Runs slow work in a thread; or in place on a virtual clock, which would race past one."""
    if _epoch.get() is not None:
        return work(*args)
    return await trio.to_thread.run_sync(work, *args, abandon_on_cancel=True)


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def backoff(failures: int, *, first: float = 0.25, longest: float = 15.0) -> float:
    """Seconds to wait after the given number of failures in a row."""
    return min(first * 2.0 ** min(failures - 1, 20), longest)


def span(seconds: float) -> str:
    """A duration as people say it."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
