"""One outcome for every message, whatever the network, the disk or the clock do. On every chat."""

import re

import pytest
import trio

from buzzactors.store import admission
from tests.helpers import audit, started, when


async def test_fault_3_messages_during_downtime_are_answered_once_oldest_first(harness, side):
    place = await side.place()
    too_early = await side.send(place, "before the first start")
    await trio.sleep(2)
    await harness.start()
    await side.ask(place, "hello")
    await harness.crash()
    sent = []
    for number in range(20):
        await trio.sleep(3000)
        sent.append(await side.send(place, f"number {number}."))
    await harness.start()
    await side.answer(sent[-1])
    await harness.crash()
    await harness.start()
    await trio.sleep(400)
    heard = re.findall(r"number (\d+)\.", " ".join(turn.text for turn in harness.agent.turns))
    assert heard == [str(number) for number in range(20)]
    assert [len(side.replies(one)) for one in (too_early, *sent)] == [0] + [1] * 20
    assert len(side.posts(place)) == 21


async def test_conversations_that_began_during_downtime_are_found(harness, side):
    await harness.start()
    await harness.stop()
    await trio.sleep(5000)
    sent = [await side.send(await side.place(), f"new {number}") for number in range(2)]
    await trio.sleep(5000)
    await harness.start()
    assert [await side.answer(one) for one in sent] == ["You said: new 0", "You said: new 1"]


async def test_stale_messages_get_one_notice_and_fresh_ones_their_answer(harness, side, place):
    await harness.stop()
    for _ in range(450):
        await trio.sleep(1)
        await side.send(place, "stale")
    await trio.sleep(40 * 86400)
    fresh = await side.send(place, "fresh")
    await harness.start()
    await side.answer(fresh)
    await trio.sleep(400)
    await harness.crash()
    await harness.start()
    await trio.sleep(100)
    notice, answer = sorted((post.text for post in side.posts(place)), reverse=True)
    assert "over 24 h old" in notice
    assert answer == "You said: fresh"


async def test_waiting_behind_other_work_makes_nothing_stale(harness, side):
    place = await side.place()
    await harness.start(max_message_age=10)
    await side.send(place, "sleep:60")
    await started(harness)
    assert "You said: next" in await side.ask(place, "next", within=100)


@pytest.mark.parametrize("victim", ["service", "child", "agent", "conversation", "conversations"])
async def test_an_interrupted_turn_is_continued_and_told_so(harness, side, place, victim):
    sent = await side.send(place, "sleep:5")
    await started(harness)
    if victim == "service":
        await harness.crash()
        await harness.start()
    elif victim == "child":
        harness.kill_child()
    else:
        harness.kill(place.key if victim == "conversation" else victim)
    await trio.sleep(30)
    assert side.replies(sent) == [post.text for post in side.posts(place)] == ["You said: sleep:5"]
    first, second = harness.agent.turns
    assert "interrupted" not in first.prompt
    assert "interrupted" in second.prompt
    assert first.session_id == second.session_id


@pytest.mark.parametrize("away", [0, 3600])
@pytest.mark.parametrize("stored", [True, False])
async def test_a_lost_acknowledgement_and_an_outage_give_one_copy(
    harness, side, place, away, stored
):
    async def script(turn):
        turn.say("the answer")
        if stored:
            harness.network.answers_to_lose = 99
        else:
            harness.network.go_down()

    harness.agent.script = script
    sent = await side.send(place, "hi")
    await trio.sleep(0.3)
    assert len(side.posts(place)) == stored
    harness.network.go_down()
    await trio.sleep(away)
    harness.network.answers_to_lose = 0
    harness.network.come_back()
    await harness.until(
        lambda: not harness.rows("SELECT 1 FROM outbox WHERE state = 'pending'"), within=17
    )
    await harness.until(lambda: harness.network.sockets, within=15)
    await trio.sleep(1000)
    assert side.replies(sent) == [post.text for post in side.posts(place)] == ["the answer"]
    assert len(harness.agent.turns) == 1


@pytest.mark.parametrize("fault", ["frozen", "deaf"])
async def test_a_link_that_only_looks_alive_is_found_within_30_seconds(harness, side, place, fault):
    await side.ask(place, "hello")
    await trio.sleep(3601)
    connects = harness.network.connects
    assert connects == len(harness.network.sockets), "a quiet healthy link is left alone"
    for socket in harness.network.sockets:
        setattr(socket, fault, True)
    await side.ask(place, "anyone there?", within=30)
    await trio.sleep(5)
    await side.ask(place, "and now?", within=1)


async def test_fault_11_a_long_answer_comes_in_order_with_fences_whole(harness, side, place):
    code = "".join(f"print('строка {n} 👩‍👩‍👧')\n" for n in range(7000))

    async def script(turn):
        turn.say(f"Here:\n```python\n{code}```\nDone.")

    harness.agent.script = script
    sent = await side.send(place, "a lot, please")
    await trio.sleep(600)
    parts = side.replies(sent)
    assert len(parts) > 4
    assert all(len(part.encode(side.encoding)) <= side.part_limit for part in parts)
    assert all(part.count("```") % 2 == 0 for part in parts)
    assert "".join(re.findall(r"```python\n(.*?)```", "".join(parts), re.DOTALL)) == code
    assert len(side.posts(place)) == len(parts)


async def test_a_reply_refused_for_good_is_recorded_and_blocks_nothing(harness, side, place):
    await side.place()
    other = await side.place()
    sent = [await side.send(place, "sleep:1") for _ in range(2)]
    await side.forbid_posting(place)
    assert await side.ask(other, "hi") == "You said: hi"
    await trio.sleep(10)
    assert "refused" in audit(harness, place.key)
    assert harness.rows("SELECT 1 FROM outbox WHERE state = 'pending'") == []
    assert [side.replies(one) for one in sent] == [[], []]


async def test_fault_10_text_after_a_turn_is_posted_in_its_own_conversation(harness, side, place):
    async def talks_late(turn):
        turn.say("first")
        turn.later(2, lambda: turn.say("an after"))
        turn.later(2.1, lambda: turn.say("thought"))

    harness.agent.script = when("late", talks_late)
    other = await side.place()
    await side.ask(place, "late")
    assert await side.ask(other, "sleep:5") == "You said: sleep:5"
    assert [post.text for post in side.posts(place)] == ["first", "an afterthought"]


async def test_a_full_disk_loses_nothing_says_why_and_is_outlived(harness, side, place):
    running = await side.send(place, "sleep:2")
    await started(harness)
    harness.disk.full = True
    waiting = await side.send(other := await side.place(), "while full")
    await trio.sleep(120)
    assert "disk is full" in harness.node("store").trouble
    assert side.replies(running) == list(side.posts(other)) == []
    harness.disk.full = False
    await trio.sleep(30)
    assert [len(side.replies(one)) for one in (running, waiting)] == [1, 1]
    assert harness.node("store").trouble == ""
    assert len(harness.agent.turns) == 2


async def test_past_the_queues_limit_the_sender_is_told_at_once(harness, side, place, monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITING", 3)
    for _ in range(3):
        await side.send(place, "sleep:100")
    assert "already wait here" in await side.ask(place, "one too many", within=1)


async def test_old_rows_are_pruned_and_sessions_are_not(harness, side):
    place = await side.place()
    await harness.start(retention_days=1)
    await side.ask(place, "plum")
    await harness.stop()
    await trio.sleep(2 * 86400)
    await harness.start()
    await trio.sleep(100)
    assert harness.rows("SELECT * FROM inbox") == harness.rows("SELECT * FROM outbox") == []
    assert harness.rows("SELECT event FROM audit") == [("start",)]
    assert "plum" in await side.ask(place, "again")
