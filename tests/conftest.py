import os
from contextlib import nullcontext

import pytest
from hypothesis import settings

from buzzactors.testing.live import LiveService, agent_settings, live_relay
from buzzactors.testing.users import User

pytest_plugins = ["buzzactors.testing.plugin"]

settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None
)
settings.load_profile("seeded")


@pytest.fixture
async def relay_url():
    """The stand-in on a real port, or the real relay that BUZZACTORS_TEST_RELAY names."""
    real = os.environ.get("BUZZACTORS_TEST_RELAY")
    async with nullcontext(real) if real else live_relay() as url:
        yield url


@pytest.fixture
async def owner(relay_url):
    return User(relay_url)


@pytest.fixture
async def live(owner, tmp_path):
    """The service as a real process with the echo agent, not yet started."""
    async with LiveService(owner, tmp_path, agent_settings(tmp_path)) as service:
        yield service


@pytest.fixture
async def room(harness):
    """A channel, with the service running."""
    channel = await harness.channel()
    await harness.start()
    return channel


@pytest.fixture(params=["buzz", "discord"])
async def side(request, harness):
    if request.param == "discord":
        harness.use_discord()
    return harness.sides[request.param]


@pytest.fixture
async def place(harness, side):
    """A conversation on each chat in turn, with the service running."""
    made = await side.place()
    await harness.start()
    return made
