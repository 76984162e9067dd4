"""Faults that only a real process and a real disk can have. They keep the harness honest."""

import random
import re
import resource
import sys
from collections import Counter

import pytest
import trio

from tests.helpers import eventually, live_answer


@pytest.mark.slow
async def test_1000_messages_through_50_sigkills(owner, live):
    rng, asked = random.Random(1), []
    rooms = [await owner.create_channel(str(n), live.bot.public) for n in range(50)]
    await live.start()
    for kill in range(50):
        for _ in range(20):
            text = f"number-{len(asked)} sleep:{rng.choice((0, 0.05, 0.2))}"
            asked.append(await owner.say(rng.choice(rooms), text, to=live.bot.public))
        await trio.sleep(rng.uniform(0, 0.3))
        if kill % 3:
            await live.kill()
            await (live.start() if kill % 5 else live.launch())
        else:
            await live.kill_agent()
    for message in asked[-100:]:
        await live_answer(owner, message, within=60)
    await trio.sleep(2)
    posts = [e for room in rooms for e in await owner.messages(room) if e.pubkey == live.bot.public]
    said = [post.content.partition("Earlier in")[0] for post in posts]
    answered = Counter(re.findall(r"number-\d+", " ".join(said)))
    assert answered == Counter(f"number-{n}" for n in range(1000))
    assert " continue " in live.log


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_a_disk_that_takes_no_more_is_outlived(owner, live):
    room = await owner.create_channel("c", live.bot.public)
    await live.start()
    first = await live_answer(owner, await owner.say(room, "plum", to=live.bot.public))
    unlimited = resource.RLIM_INFINITY
    try:
        # The log is still shorter than this, and the write-ahead log longer.
        resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE, (8000, unlimited))
    except PermissionError:
        pytest.skip("this user may not set another process's limits")
    asked = await owner.say(room, "while full", to=live.bot.public, under=first)
    await eventually(lambda: "cannot write to the disk" in live.log)
    assert await owner.replies_to(asked) == []
    resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert (await live_answer(owner, asked)).content.endswith("plum")
