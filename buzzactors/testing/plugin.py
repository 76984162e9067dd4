"""The pytest fixture. Name this module in `pytest_plugins`, and set `trio_mode = true`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import pytest
import trio
import trio.testing

from buzzactors.testing.chaos import seeded_scheduling
from buzzactors.testing.harness import Harness, open_harness


@pytest.fixture
async def harness(tmp_path: Path) -> AsyncIterator[Harness]:
    async with open_harness(tmp_path) as opened:
        yield opened


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # pytest-trio takes a clock only from a test's own arguments, but any runner from a mark.
    for item in items:
        if "harness" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.trio(run=_run_on_a_virtual_clock))


def _run_on_a_virtual_clock(test: Callable[[], Awaitable[Any]], **options: Any) -> Any:
    options["clock"] = trio.testing.MockClock(autojump_threshold=0)
    with seeded_scheduling(0):
        return trio.run(test, **options)
