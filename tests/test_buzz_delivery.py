"""The relay's quotas and traps."""

import pytest
import trio

from buzzactors.base.clock import now
from buzzactors.base.network import Response
from buzzactors.buzz import refusals
from buzzactors.buzz.events import Kind
from buzzactors.chat.interface import Rejected
from buzzactors.testing.relay import Quotas
from tests.helpers import started


def hold_the_bot_to_default_quotas(harness):
    harness.relay.quotas, harness.relay.rationed = Quotas(), {harness.bot.public}


@pytest.mark.parametrize("threaded", [True, False])
async def test_120_mentions_in_half_a_minute_at_the_default_quotas(harness, threaded):
    rooms = [await harness.channel(str(n)) for n in range(40)]
    hold_the_bot_to_default_quotas(harness)
    await harness.start()
    waits = []

    async def ask(room):
        root = await harness.owner.say(room, "a topic") if threaded else None
        began = now()
        await harness.ask(room, "sleep:2", under=root)
        waits.append(now() - began)

    async with trio.open_nursery() as people:
        for number in range(120):
            people.start_soon(ask, rooms[number % 40])
            await trio.sleep(0.25)
    assert max(waits) < 3
    await trio.sleep(130)
    assert harness.relay.store.find({"kinds": [Kind.REACTION]}, harness.owner.public) == []


@pytest.mark.parametrize("modern", [True, False])
async def test_300_channels_are_heard_at_the_default_quotas_on_old_relays_too(harness, modern):
    rooms = [await harness.channel(str(n)) for n in range(300)]
    harness.relay.delivers_to_groups = modern
    hold_the_bot_to_default_quotas(harness)
    await harness.start()
    for room in rooms[::100]:
        await harness.answer(await harness.mention(room, "early"), within=1 if modern else 20)
    await trio.sleep(100)
    await harness.answer(await harness.mention(rooms[-1], "later"), within=1)
    before = harness.relay.calls[harness.bot.public, "/query"]
    await trio.sleep(600)
    assert harness.relay.calls[harness.bot.public, "/query"] - before < 150
    assert (harness.network.connects, harness.relay.calls[harness.bot.public, "refused"]) == (1, 0)


async def test_being_added_to_300_channels_in_a_row_uses_up_no_quota(harness):
    hold_the_bot_to_default_quotas(harness)
    await harness.start()
    for number in range(300):
        room = await harness.channel(str(number))
        await trio.sleep(0.05)
    await harness.answer(await harness.mention(room, "hi"), within=3)
    assert harness.relay.calls[harness.bot.public, "refused"] == 0


async def test_fault_3_odd_dates_hide_nothing(harness, room):
    await trio.sleep(2000)
    await harness.ask(room, "from the future", at=now() + 800)
    await trio.sleep(400)
    await harness.crash()
    backdated = await harness.mention(room, "from the past", at=now() - 890)
    await harness.start()
    await harness.answer(backdated)
    assert len(harness.agent.turns) == 2


async def test_a_failing_history_moves_no_position(harness, room):
    await harness.crash()
    missed = await harness.mention(room, "missed")
    await trio.sleep(5000)
    harness.network.intercept = lambda _, path, body: Response(500, b"") if b"#h" in body else None
    await harness.start()
    await trio.sleep(100)
    assert "cannot read history" in harness.node("buzz.listener").trouble
    await harness.crash()
    harness.network.intercept = lambda *_: None
    await harness.start()
    assert (await harness.answer(missed)).content == "You said: missed"


@pytest.mark.parametrize("deleted", ["question", "root", "both"])
async def test_an_answer_finds_a_place_when_its_thread_is_deleted(harness, room, deleted):
    root = await harness.owner.say(room, "root")
    asked = await harness.mention(room, "sleep:2", under=root)
    await started(harness)
    for event in {"question": [asked], "root": [root], "both": [asked, root]}[deleted]:
        await harness.owner.publish(Kind.DELETION, [["e", event.id]])
    await trio.sleep(10)
    (reply,) = harness.replies(asked)
    assert reply.thread_root == ("" if deleted == "both" else root.id)


async def test_a_stored_reply_that_someone_deleted_is_not_posted_again(harness, room):
    harness.network.answers_to_lose = 99
    reply = await harness.answer(asked := await harness.mention(room, "hi"))
    harness.network.go_down()
    await harness.owner.publish(Kind.MODERATOR_DELETION, [["h", room], ["e", reply.id]])
    await trio.sleep(2000)
    harness.network.answers_to_lose = 0
    harness.network.come_back()
    await trio.sleep(60)
    assert harness.replies(asked) == []
    assert harness.rows("SELECT state FROM outbox") == [("delivered",)]


async def test_a_relay_that_once_worked_is_waited_for_at_the_start(harness, room):
    await harness.stop()
    harness.network.go_down()
    await harness.start()
    assert "cannot reach" in harness.node("buzz.link").trouble
    asked = await harness.mention(room, "hi")
    harness.network.come_back()
    await harness.answer(asked, within=16)


@pytest.mark.parametrize(
    ("text", "status", "final"),
    [
        ("rate-limited: quota exceeded; retry in 0s", 429, False),
        ("invalid: db error: gone", 400, False),
        ("NIP-98: replay detected", 401, False),
        ("internal server error", 500, False),
        ("restricted: you are timed out until 99", 403, False),
        ("restricted: not a channel member", 400, True),
        ("invalid: channel is archived", 400, True),
        ("blocked: you are banned from this community", 403, True),
        ("error: frame too large", 400, True),
    ],
)
def test_which_refusals_are_final(text, status, final):
    assert isinstance(refusals.refusal(text, status), Rejected) == final
