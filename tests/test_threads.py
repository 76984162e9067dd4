"""Which session a mention and the thread under it run in, and how a shared one stays coherent."""

import pytest
import trio

from buzzactors.testing.agent import AgentTurn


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
