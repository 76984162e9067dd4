"""Which session a mention and the thread under it run in, and how a shared one stays coherent."""

import pytest
import trio

from buzzactors.testing.agent import AgentTurn
from tests.helpers import key_of, offer_settings, started, texts, when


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


async def test_by_default_a_mention_and_all_under_it_are_one_session(harness):
    room = await harness.channel()
    await harness.start(agent_args="acp")
    asked, other = await harness.mention(room, "plum"), await harness.mention(room, "pear")
    answer = await harness.answer(asked)
    assert (await harness.answer(other)).content == "You said: pear"
    assert await harness.ask(room, "which?", under=answer) == (
        "You said: which?\nEarlier in this session: plum"
    )
    await trio.sleep(1)
    assert harness.thread_map().keys() == {key_of(room, asked), key_of(room, other)}


async def test_a_thread_in_a_dm_keeps_a_session_that_it_has(harness):
    dm = await harness.owner.open_dm(harness.bot.public)
    await harness.start(agent_args="acp", session_policy="conversation")
    old, new = await harness.mention(dm, "one"), await harness.mention(dm, "two")
    await harness.answer(new)
    await harness.ask(dm, "plum", under=old)
    await harness.stop()
    await harness.start(session_policy="")
    assert (await harness.ask(dm, "again", under=old)).endswith("session: plum")
    assert "two" in await harness.ask(dm, "again", under=new)


async def test_a_thread_inherits_the_channels_model_and_keeps_it(harness, room):
    offer_settings(harness)
    await harness.ask(room, "!model large")
    asked = await harness.mention(room, "hi")
    await harness.answer(asked)
    await harness.ask(room, "more", under=asked)
    await harness.ask(room, "!model tiny")
    await harness.crash()
    await harness.start()
    assert "The model is `large`" in await harness.ask(room, "!model", under=asked)


async def uses_a_tool(turn):
    turn.update("tool_call", toolCallId="1", title="cat rota.txt")
    output = [{"type": "content", "content": {"type": "text", "text": "Tuesday: free"}}]
    turn.update("tool_call_update", toolCallId="1", status="completed", content=output)
    turn.say("I have read it.")


@pytest.mark.parametrize("in_dm", [False, True])
async def test_a_thread_is_told_once_what_the_first_turn_did(harness, room, in_dm):
    harness.agent.script = when("read", uses_a_tool)
    if in_dm:
        room = await harness.owner.open_dm(harness.bot.public)
    asked, elsewhere = await harness.mention(room, "read"), await harness.owner.say(room, "topic")
    await trio.sleep(2)
    await harness.crash()
    await harness.start()
    await harness.ask(room, "and?", under=asked)
    assert "cat rota.txt (completed)\nTuesday: free" in harness.agent.turns[-1].prompt
    assert "I have read it." in harness.agent.turns[-1].prompt
    await harness.ask(room, "next", under=asked)
    assert "Tuesday" not in harness.agent.turns[-1].prompt
    await harness.ask(room, "!rotate", under=asked)
    await harness.ask(room, "afresh", under=asked)
    assert "Tuesday" not in harness.agent.turns[-1].prompt
    if not in_dm:
        await harness.ask(room, "unrelated", under=elsewhere)
        assert "Tuesday" not in harness.agent.turns[-1].prompt


async def test_a_thread_whose_only_session_is_lost_is_primed_with_its_first_message(harness):
    room = await harness.channel()
    await harness.start(agent_args="acp")
    asked = await harness.mention(room, "plum")
    await harness.answer(asked)
    await harness.crash()
    harness.agent.saved = dict.fromkeys("abc", ())
    await harness.start()
    assert "Session expired" in await harness.ask(room, "again", under=asked)
    assert "You said: plum" in harness.agent.turns[-1].prompt


async def test_a_thread_is_told_what_a_cancelled_first_turn_did(harness, room):
    async def slow(turn):
        await uses_a_tool(turn)
        await trio.sleep(50)

    harness.agent.script = when("read", slow)
    asked = await harness.mention(room, "read")
    await trio.sleep(1)
    await harness.ask(room, "!cancel", under=asked)
    await harness.ask(room, "what did you do?", under=asked)
    assert "cat rota.txt (completed)" in harness.agent.turns[-1].prompt
