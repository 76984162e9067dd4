"""Whatever the agent does wrong, its conversation is told and no other suffers."""

import pytest
import trio

from buzzactors.acp import jsonrpc, transcript
from buzzactors.conversation.turn import Turn
from buzzactors.testing.agent import AgentError, Crash, echo
from tests.helpers import failing, hang, key_of, started, texts, when


async def crash(_):
    await trio.sleep(0.5)
    raise Crash


def stops_with(reason, text=""):
    async def script(turn):
        turn.say(text)
        return reason

    return script


@pytest.mark.parametrize("poison_first", [True, False])
@pytest.mark.parametrize("others_take", [3, 600])
async def test_poison_gets_four_attempts_and_a_notice_and_nobody_else_is_blamed(
    harness, poison_first, others_take
):
    rooms = [await harness.channel(str(n)) for n in range(3)]
    harness.agent.script = when("poison", crash)
    await harness.start()
    texts = ["poison", f"sleep:{others_take}", f"sleep:{others_take}"][:: 1 if poison_first else -1]
    asked = []
    for room, text in zip(rooms, texts, strict=True):
        asked.append(await harness.mention(room, text))
        await trio.sleep(0.05)
    poison = asked.pop(texts.index("poison"))
    assert "crashed 4 times" in (await harness.answer(poison, within=30)).content
    for innocent in asked:
        assert (await harness.answer(innocent, within=others_take + 30)).content.startswith(
            "You said"
        )
    assert sum(turn.text == "poison" for turn in harness.agent.turns) == 4
    assert len(harness.replies(poison)) == 1
    assert "poison" in await harness.ask(poison.value("h"), "the session is kept")
    assert harness.node("agent").restarts == 0


async def test_a_slow_poison_is_told_from_a_long_turn_beside_it(harness, room):
    async def slow_crash(turn):
        await trio.sleep(15)
        raise Crash

    harness.agent.script = when("poison", slow_crash)
    poison = await harness.mention(room, "poison")
    innocent = await harness.mention(await harness.channel("other"), "sleep:800")
    assert "crashed" in (await harness.answer(poison, within=400)).content
    assert (await harness.answer(innocent, within=1100)).content.startswith("You said")


async def test_poison_takes_no_neighbour_of_its_own_turn_with_it(harness, room):
    harness.agent.script = when("poison", crash)
    root = await harness.mention(room, "topic")
    await harness.mention(room, "sleep:2", under=root)
    await started(harness, 2)
    poison, innocent = [
        await harness.mention(room, text, under=root) for text in ("poison", "fine")
    ]
    assert "crashed" in (await harness.answer(poison)).content
    assert (await harness.answer(innocent)).content.startswith("You said: fine")


@pytest.mark.parametrize(
    "restore", [hang, crash, failing(-32603, "Internal error"), failing(-32000, "Log in")]
)
async def test_a_restore_that_goes_wrong_keeps_the_id(harness, room, restore):
    await harness.ask(room, "plum")
    harness.agent.handlers["session/load"] = restore
    harness.kill_child()
    await trio.sleep(1)
    assert "⚠️" in (await harness.answer(await harness.mention(room, "hi"), within=400)).content
    assert harness.thread_map() == {key_of(room): "session-1"}
    del harness.agent.handlers["session/load"]
    assert await harness.ask(room, "again") == "You said: again\nEarlier in this session: plum"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (failing(-32000, "Authentication required"), "Authentication required"),
        (failing(-32603, "Internal error", {"details": "quota {exceeded}"}), "quota {exceeded}"),
        (stops_with("refusal"), "refused"),
        (stops_with("end_turn", " \n"), "without an answer"),
        (stops_with("cancelled"), "cancelled the turn by itself"),
        (stops_with("max_tokens", "```\nhalf"), "half\n```\n\n⚠️ The agent reached its limit"),
        (stops_with("who knows"), "who knows"),
    ],
)
async def test_fault_13_a_turn_without_an_answer_is_told_at_once(harness, room, script, words):
    harness.agent.script = when("bad", script)
    asked = await harness.mention(room, "bad")
    assert words in (await harness.answer(asked, within=1)).content
    assert await harness.ask(room, "next") == "You said: next\nEarlier in this session: bad"
    assert len(harness.replies(asked)) == 1


async def test_a_prompt_on_a_dropped_session_restores_it_and_is_not_called_interrupted(
    harness, room
):
    await harness.ask(room, "plum")
    harness.launcher.alive[0].run.open.clear()
    assert "plum" in await harness.ask(room, "again")
    assert "interrupted" not in harness.agent.turns[-1].prompt


async def test_silence_is_a_hang_except_inside_a_tool_call(harness):
    async def script(turn):
        if "tool" in turn.text:
            turn.update("tool_call", toolCallId="1", title="build")
        await hang(turn)

    harness.agent.script = script
    a, b = await harness.channel("a"), await harness.channel("b")
    await harness.start(idle_timeout=10, max_turn_duration=100)
    quiet, building = await harness.mention(a, "quiet"), await harness.mention(b, "tool")
    assert "silent for 10 s" in (await harness.answer(quiet, within=12)).content
    await trio.sleep(80)
    assert harness.replies(building) == []
    assert "time limit of 100 s" in (await harness.answer(building, within=12)).content
    assert len(harness.launcher.processes) == 1


async def test_an_ignored_cancel_is_told_and_the_child_replaced_once_others_are_done(harness, room):
    async def deaf(turn):
        turn.ignores_cancel = True
        while True:
            turn.say("still here")
            await trio.sleep(1)

    harness.agent.script = when("deaf", deaf)
    bystander = await harness.mention(await harness.channel("other"), "sleep:20")
    asked = await harness.mention(room, "deaf")
    await started(harness, 2)
    await harness.mention(room, "!cancel")
    assert "Cancelled" in (await harness.answer(asked, within=6)).content
    assert await harness.ask(room, "next") == "You said: next\nEarlier in this session: deaf"
    assert len(harness.replies(bystander)) == len(harness.replies(asked)) == 1
    assert texts(harness).count("sleep:20") == 1
    assert (len(harness.launcher.processes), harness.agent.overlaps) == (2, 0)


@pytest.mark.parametrize("in_one_line", [True, False])
async def test_an_endless_answer_is_cut_off_with_a_notice(harness, room, monkeypatch, in_one_line):
    monkeypatch.setattr(transcript, "MAX_ANSWER", 1000)

    async def script(turn):
        while True:
            turn.say("x" * (jsonrpc.MAX_LINE + 1 if in_one_line else 100))
            await trio.sleep(0.1)

    harness.agent.script = script
    told = await harness.ask(room, "go")
    assert "passed the limit" in told
    assert len(told) < 1300


async def test_text_that_the_chat_would_refuse_is_mended(harness, room):
    async def script(turn):
        for chunk in ("a\0b ", "\ud83d", "\ude00", " \udc00"):
            turn.say(chunk)
        turn.update("tool_call", toolCallId="1", title="look")
        turn.say("after")

    harness.agent.script = script
    assert await harness.ask(room, "go") == "ab 😀 \ufffd\n\nafter"


async def test_openclaw_is_told_to_stop_its_old_run_before_a_continuation(harness):
    harness.agent.greeting["agentInfo"]["name"] = "openclaw-acp"
    room = await harness.channel()
    await harness.start()
    asked = await harness.mention(room, "sleep:5")
    await started(harness)
    harness.kill_child()
    assert (await harness.answer(asked)).content.startswith("You said: sleep:5")
    assert texts(harness) == ["sleep:5", "/stop", "sleep:5"]


async def test_an_agent_that_rations_sessions_is_waited_for(harness, room):
    async def rationed(_):
        if trio.current_time() < 45:
            raise AgentError(
                -32603,
                "Internal error",
                {"details": "ACP session creation rate limit exceeded; retry after 10s."},
            )

    harness.agent.handlers["session/new"] = rationed
    assert await harness.ask(room, "hi") == "You said: hi"


async def test_fault_12_an_agent_that_cannot_start_again_ends_the_service(harness, room):
    harness.agent.handlers["initialize"] = crash
    harness.kill_child()
    await trio.sleep(1)
    assert "cannot start" in await harness.ask(room, "hi")
    await harness.until(lambda: not harness.running, within=120)
    assert (harness.failure.status, "agent keeps failing" in str(harness.failure)) == (1, True)


async def test_a_conversation_that_keeps_crashing_is_parked_alone(harness, room, monkeypatch):
    run, other = Turn.run, await harness.channel("other")

    async def buggy(self, *args, **more):
        assert self.entries[0].message.text != "trips a bug"
        return await run(self, *args, **more)

    monkeypatch.setattr(Turn, "run", buggy)
    assert "parked" in await harness.ask(room, "trips a bug")
    assert await harness.ask(other, "hi") == await harness.ask(room, "hi") == "You said: hi"
    assert len(harness.crashes) == 6
    harness.crashes.clear()


def act_as_hermes(harness, first_turn):
    """After that turn, it takes the session to be busy for as long as its process lasts."""

    async def script(turn):
        if len(harness.agent.turns) == 1:
            await first_turn(turn)
            raise AgentError(-32603, "Internal error")
        first = harness.agent.turns[0]
        if (turn.run, turn.session_id) == (first.run, first.session_id):
            return turn.say("Queued for the next turn.")
        await echo(turn)

    async def fork(params):
        harness.agent.saved["fork"] = harness.agent.saved[params["sessionId"]]
        harness.launcher.alive[0].run.open.add("fork")
        return {"sessionId": "fork"}

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = "hermes-agent", script
    harness.agent.handlers["session/fork"] = fork


@pytest.mark.parametrize(("can_fork", "children"), [(True, 1), (False, 2)])
async def test_a_session_that_hermes_takes_to_be_busy_goes_on(harness, can_fork, children):
    act_as_hermes(harness, echo)
    if not can_fork:
        del harness.agent.handlers["session/fork"]
    room = await harness.channel()
    await harness.start()
    assert "Internal error" in await harness.ask(room, "one")
    assert await harness.ask(room, "two") == "You said: two\nEarlier in this session: one"
    assert len(harness.launcher.processes) == children
    await harness.crash()
    await harness.start()
    assert (await harness.ask(room, "three")).endswith("one | two")


async def test_an_error_that_hermes_gives_long_after_a_cancel_leads_to_a_fork_too(harness):
    async def slow_to_stop(turn):
        turn.ignores_cancel = True
        await trio.sleep(10)

    act_as_hermes(harness, slow_to_stop)
    room, other = await harness.channel("a"), await harness.channel("b")
    await harness.start()
    await harness.mention(room, "one")
    await started(harness)
    await harness.mention(other, "sleep:20")
    await harness.ask(room, "!cancel")
    assert (await harness.ask(room, "two")).startswith("You said: two")
