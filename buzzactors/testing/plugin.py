"""The pytest fixture. Name this module in `pytest_plugins`, and set `trio_mode = true`."""

from collections.abc import AsyncIterator
from pathlib import Path

import pytest
import trio
import trio.testing

from buzzactors.testing.harness import Harness, open_harness

# A deadlock would otherwise hang for ever. No test needs more virtual time than this.
LONGEST_TEST = 90 * 86400


@pytest.fixture
async def harness(tmp_path: Path, autojump_clock: trio.testing.MockClock) -> AsyncIterator[Harness]:
    with trio.fail_after(LONGEST_TEST):
        async with open_harness(tmp_path) as opened:
            yield opened
