"""What is counted equals what the agent reported, and a budget works or says why not."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzactors.acp import quirks
from buzzactors.acp.meter import Meter
from buzzactors.base.errors import Misconfigured
from buzzactors.store import spending
from buzzactors.store.records import Reading
from buzzactors.testing.agent import AgentError, AgentTurn, Crash, echo
from buzzactors.testing.chaos import seeded_scheduling
from buzzactors.testing.harness import open_harness
from tests.helpers import key_of

CLAUDE = "@agentclientprotocol/claude-agent-acp"


def report(turn, dollars):
    turn.update("usage_update", cost={"amount": dollars, "currency": "USD"})


async def today(harness):
    return await harness.service.store.read(spending.today)


TURNS = (
    "answer",
    "error",
    "crash the child",
    "kill the service",
    "kill the actor",
    "cancel",
    "late",
)
BETWEEN = ("nothing", "reset", "restart", "kill", "idle", "lose the session")


async def spend(folder, steps, imported):
    async with open_harness(folder) as harness:
        room, totals, spent = await harness.channel(), defaultdict(int), {"cost": 0, "tokens": 0}
        unplayed = []

        def charge(turn, dollars):
            totals[turn.session_id] += dollars
            spent["cost"] += dollars
            report(turn, totals[turn.session_id])

        async def script(turn):
            how, dollars = unplayed.pop() if unplayed else ("answer", 1)
            charge(turn, dollars)
            await trio.sleep(0.1)
            if how == "error":
                raise AgentError(-32603, "the model said no")
            if how == "crash the child":
                raise Crash
            if how in ("kill the service", "kill the actor", "cancel"):
                await trio.sleep_forever()
            if how == "late":
                turn.later(1, lambda: charge(turn, dollars))
            turn.usage = {"inputTokens": 10, "outputTokens": 1, "cachedReadTokens": 5}
            spent["tokens"] += 16
            await echo(turn)

        async def load(params):
            """It says what a session has cost so far, as an agent may."""
            if params["sessionId"] == "imported":
                run = harness.launcher.alive[0].run
                report(AgentTurn("imported", {}, [], run), totals["imported"])

        if imported:
            harness.state_dir.mkdir()
            (harness.state_dir / "thread_map.json").write_text(
                json.dumps({key_of(room): "imported"})
            )
            harness.agent.saved["imported"], totals["imported"] = [], 500
        harness.agent.script, harness.agent.handlers["session/load"] = script, load
        await harness.start(session_ttl=20)
        for how, dollars, between in steps:
            unplayed.append((how, dollars))
            asked = await harness.mention(room, "hi")
            await trio.sleep(0.5)
            if how == "kill the service":
                await harness.crash()
                await harness.start()
            elif how == "kill the actor":
                harness.kill(key_of(room))
            elif how == "cancel":
                await harness.mention(room, "!cancel")
            await harness.answer(asked)
            await trio.sleep(2)
            if between == "reset":
                await harness.ask(room, "!rotate")
            elif between == "idle":
                await trio.sleep(30)
            elif between != "nothing":
                await (harness.stop() if between == "restart" else harness.crash())
                if between == "lose the session":
                    harness.agent.saved = {f"gone-{n}": [] for n in range(len(harness.agent.saved))}
                await harness.start()
        counted = await today(harness)
        assert (counted.cost, counted.tokens) == (spent["cost"], spent["tokens"])
        assert f"${spent['cost']:.2f}." in await harness.ask(room, "!status")


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(TURNS), st.integers(0, 40), st.sampled_from(BETWEEN)),
        min_size=1,
        max_size=6,
    ),
    st.booleans(),
)
def test_what_is_counted_equals_what_the_agent_reported(steps, imported):
    clock = trio.testing.MockClock(autojump_threshold=0)
    with tempfile.TemporaryDirectory() as folder, seeded_scheduling(0):
        trio.run(spend, Path(folder), steps, imported, clock=clock)


def cost_of_turns(agent, last, *totals, process="p"):
    """Returns each turn's cost, and the reading that is stored afterwards."""
    meter, costs = Meter(last, quirks.of(agent, 1), process), []
    for total in totals:
        meter.begin_turn()
        meter.on_update({"cost": {"amount": total, "currency": "USD"}})
        costs.append(meter.end_turn(None).cost)
    return costs, meter.take()[1]


def test_the_past_of_an_imported_session_is_not_charged():
    assert cost_of_turns("any", None, 101, 103)[0] == [0, 2]


def test_a_total_that_falls_has_started_again():
    assert cost_of_turns("any", Reading({"cost": 30}), 2, 5)[0] == [2, 3]


@pytest.mark.parametrize("dollars", [6, 12, 20])
async def test_claudes_cost_is_exact_after_an_import_and_after_a_kill(harness, dollars):
    async def claude(turn):
        nonlocal total
        if turn.text != "/model":
            report(turn, total := total + dollars)
        elif "emitRawSDKMessages" in harness.agent.calls("session/load")[-1]["_meta"]["claudeCode"]:
            result = {"sessionId": turn.session_id, "message": {"total_cost_usd": total}}
            turn.run.send({"method": "_claude/sdkMessage", "params": result})
        await echo(turn)

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = CLAUDE, claude
    room, harness.agent.saved["imported"] = await harness.channel(), []
    harness.state_dir.mkdir()
    (harness.state_dir / "thread_map.json").write_text(json.dumps({key_of(room): "imported"}))
    for turns in (1, 2, 3):
        total = 80  # It was last saved at this.
        await harness.start()
        assert (await harness.ask(room, "hi")).startswith("You said: hi")
        assert (await today(harness)).cost == turns * dollars
        await harness.crash()


def test_hermes_reports_totals_that_start_again_with_its_process():
    last, counted = None, []
    for process, totals in (("a", [10, 25]), ("a", [30]), ("b", [40])):
        meter = Meter(last, quirks.of("hermes-agent", 1), process)
        for total in totals:
            meter.begin_turn()
            counted.append(meter.end_turn({"inputTokens": total}).input_tokens)
        last = meter.take()[1]
    assert counted == [10, 15, 5, 40]


def test_tokens_in_running_totals_are_not_counted_again_from_the_result():
    meter = Meter(Reading(), quirks.of("goose", 1), "p")
    meter.begin_turn()
    meter.on_update({"accumulatedInputTokens": 300, "accumulatedOutputTokens": 30})
    meter.end_turn({"inputTokens": 200, "outputTokens": 20})
    assert meter.take()[0] == {"input_tokens": 300, "output_tokens": 30}


async def test_a_turn_that_runs_far_past_the_budget_is_stopped_and_told_why(harness, side):
    async def runaway(turn):
        turn.say("So far, so good.")
        for dollars in range(1, 41):
            report(turn, dollars)
            await trio.sleep(1)

    harness.agent.script, place = runaway, await side.thread()
    await harness.start(daily_budget=2)
    told = await side.ask(place, "go")
    assert told.startswith("So far, so good.")
    assert "stopped, as today's budget is used up ($3.00 of $2.00)" in told
    assert (await today(harness)).cost == 3


async def test_an_answer_whose_cost_comes_only_at_its_end_is_delivered(harness):
    async def costly(turn):
        turn.say("The answer.")
        report(turn, 40)

    harness.agent.script, room = costly, await harness.channel()
    await harness.start(daily_budget=2)
    assert await harness.ask(room, "go") == "The answer."


async def test_the_tokens_of_each_model_call_stop_a_turn_and_are_counted(harness):
    async def runaway(turn):
        for call in range(100):
            for used in (901 + call, 1000 + call):  # It reports a call's start, and then its end.
                turn.update("usage_update", used=used, size=200_000)
            turn.update("tool_call", toolCallId=str(call), status="completed")
            await trio.sleep(1)

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = CLAUDE, runaway
    room = await harness.channel()
    await harness.start(daily_token_budget=2000)
    assert "(3,003 of 2,000 tokens)" in await harness.ask(room, "go")
    assert (await today(harness)).tokens == 3003


@pytest.mark.parametrize(
    ("tokens_a_call", "growth", "told", "counted"),
    [
        (1000, 0, "used up (3,000 of 2,000 tokens)", 3000),
        (200, 100, "used up (2,900 of 2,000 tokens)", 2900),
        (10, 0, "Done.", 230),
        (0, 0, "budget (about 4,500 of 2,000 tokens)", 0),
    ],
)
async def test_where_tokens_come_only_at_the_end_a_turn_is_stopped_on_an_estimate(
    harness, tokens_a_call, growth, told, counted
):
    total = 0

    async def hermes(turn):
        nonlocal total
        turn.update("usage_update", used=1000, size=200_000)
        for call in range(20):
            total += tokens_a_call + growth * call
            turn.usage = {"inputTokens": total}
            for kind, status in (("tool_call", "pending"), ("tool_call_update", "completed")):
                for tool in "ab":
                    turn.update(kind, toolCallId=f"{call}{tool}", status=status)
            await trio.sleep(1)
        turn.say("Done.")

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = "hermes-agent", hermes
    room = await harness.channel()
    await harness.start(daily_token_budget=2000)
    assert told in await harness.ask(room, "go")
    assert (await today(harness)).tokens == counted


@pytest.mark.parametrize(("cost", "told"), [(3, "budget is used up"), (1, "You said")])
async def test_claude_is_given_a_cap_and_goes_on_if_today_has_room(harness, cost, told):
    async def capped(turn):
        if len(harness.agent.turns) > 1:
            return await echo(turn)
        report(turn, cost)
        raise AgentError(-32603, "Internal error: Reached maximum budget ($3)")

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = CLAUDE, capped
    room = await harness.channel()
    await harness.start(daily_budget=2)
    assert told in await harness.ask(room, "go")
    meta = harness.agent.calls("session/new")[0]["_meta"]
    assert meta["claudeCode"]["options"]["maxBudgetUsd"] == 3


@pytest.mark.parametrize(
    ("command", "name", "budget"),
    [
        ("openclaw", "scripted", "daily_budget"),
        ("wrapper", "openclaw-acp", "daily_token_budget"),
        ("codex-acp", "scripted", "daily_budget"),
        ("wrapper", "hermes-agent", "daily_budget"),
        ("opencode", "scripted", "daily_token_budget"),
    ],
)
async def test_a_budget_that_is_known_not_to_work_is_a_wrong_setting(
    harness, command, name, budget
):
    harness.agent.greeting["agentInfo"]["name"] = name
    with pytest.raises(Misconfigured, match=f"--{budget.replace('_', '-')} cannot work"):
        await harness.start(agent_command=command, **{budget: 5})


async def test_a_budget_is_a_wrong_setting_if_opencode_keeps_our_plugin_out(harness):
    harness.launcher.argv = ["opencode", "acp", "--pure"]
    with pytest.raises(Misconfigured, match="cannot stop a turn, since --pure"):
        await harness.start(daily_budget=5)


async def test_a_budget_that_an_unknown_agent_gives_nothing_to_count_shows_in_health(harness):
    async def priced(turn):
        report(turn, 0.1)
        await echo(turn)

    room = await harness.channel()
    await harness.start(daily_budget=5)
    assert await harness.service.health.why_not_ready() == {}
    await harness.ask(room, "hi")
    assert "--daily-budget is not enforced" in str(await harness.service.health.why_not_ready())
    harness.agent.script = priced
    await harness.ask(room, "hi")
    assert await harness.service.health.why_not_ready() == {}


def test_cached_tokens_that_are_already_in_the_input_are_counted_once():
    meter = Meter(Reading(), quirks.of("hermes-agent", 1), "p")
    meter.begin_turn()
    reported = {
        "inputTokens": 1000,
        "outputTokens": 5,
        "cachedReadTokens": 900,
        "totalTokens": 1005,
    }
    assert meter.end_turn(reported).input_tokens == 1000


async def test_a_calls_tokens_outlast_a_kill_and_are_not_counted_again_in_the_result(harness):
    async def script(turn):
        turn.update("usage_update", used=1000, size=200_000)
        await trio.sleep(5)
        turn.usage = {"inputTokens": 900, "outputTokens": 100}
        await echo(turn)

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = CLAUDE, script
    room = await harness.channel()
    await harness.start()
    asked = await harness.mention(room, "go")
    await trio.sleep(1)
    await harness.crash()
    await harness.start()
    await harness.answer(asked)
    assert (await today(harness)).tokens == 2000
