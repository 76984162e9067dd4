"""Which session a mention and the thread under it run in, and how a shared one stays coherent."""

import pytest
import trio

from buzzactors.testing.agent import AgentTurn
from tests.helpers import started


def texts(harness):
    return [turn.text for turn in harness.agent.turns]


def take_steering(harness):
    """Returns the list that the steered words go into."""
    steered = []

    async def steering(params):
        steered.append(AgentTurn("", params, [], None).text)
        return {"outcome": "injected"}

    harness.agent.greeting["_meta"] = {"steering": {"supported": True}}
    harness.agent.handlers["_session/steering"] = steering
    return steered


@pytest.mark.parametrize("policy", ["thread", "conversation", "channel"])
@pytest.mark.parametrize("mode", ["steer", "queue", "interrupt", "owner-interrupt"])
async def test_one_persons_two_topics_each_get_their_own_answer(harness, policy, mode):
    steered, room = take_steering(harness), await harness.channel()
    await harness.start(session_policy=policy, multiple_event_handling=mode)
    first = await harness.mention(room, "sleep:9 apples")
    await trio.sleep(3)
    second = await harness.mention(room, "pears")
    for asked in (first, second):
        answer = await harness.answer(asked)
        assert answer.thread_root == asked.id
        assert answer.content.startswith(f"You said: {asked.content}")
    assert steered == []
    assert texts(harness) == ["sleep:9 apples", "pears"]


async def test_a_reply_under_a_running_question_joins_its_turn_past_other_topics(harness):
    steered, room = take_steering(harness), await harness.channel()
    await harness.start(session_policy="conversation")
    asked = await harness.mention(room, "sleep:9 build it")
    await started(harness)
    other = await harness.mention(room, "another topic")
    reply = await harness.mention(room, "Stop!", under=asked)
    assert (await harness.answer(reply)).thread_root == asked.id
    assert (await harness.answer(other)).thread_root == other.id
    assert steered == ["Stop!"]
    assert texts(harness) == ["sleep:9 build it", "another topic"]


async def test_replies_that_cannot_be_steered_wait_for_the_question_in_its_session(harness, room):
    asked = await harness.mention(room, "sleep:5 plum")
    await started(harness)
    await harness.mention(room, "sleep:5 pear", under=asked)
    await started(harness, 2)
    answer = await harness.ask(room, "which?", under=asked)
    assert answer.endswith("Earlier in this session: sleep:5 plum | sleep:5 pear")
    assert len(harness.agent.calls("session/new")) == 1


async def test_a_control_under_a_running_question_is_about_its_turn(harness, room):
    asked = await harness.mention(room, "sleep:50")
    await started(harness)
    assert "is working" in await harness.ask(room, "!status", under=asked)
