"""Every state and message pair: first in the table, then through the running actors."""

import itertools
import typing
from unittest.mock import Mock

import pytest
import trio

from buzzactors.acp.messages import Opened, SessionLost
from buzzactors.conversation import lifecycle as life
from buzzactors.conversation.lifecycle import Effect, State
from tests.helpers import audit, failing, hang, key_of, started, texts

EVENTS = typing.get_args(life.Event)
# Rows are states. A cell is the next state's initial, = for no change, or . for impossible.
#            Create Opened OpenFailed StartTurn TurnEnded Lost Evict Idle Shutdown Cancel Reset
EXPECTED = {
    State.CLOSED:  "O = = . . = = E E = =",
    State.OPENING: ". R C . . = = = = C C",
    State.READY:   ". . . B . C C E E = C",
    State.BUSY:    ". . . . R = = = = = =",
    State.ENDED:   ". . . . . . . . . . .",
}  # fmt: skip


@pytest.mark.parametrize(("state", "kind"), list(itertools.product(State, EVENTS)))
def test_the_table(state, kind):
    expected, event = EXPECTED[state].split()[EVENTS.index(kind)], kind.__new__(kind)
    if expected == ".":
        with pytest.raises(
            life.IllegalMove, match=f"{kind.__name__} cannot happen in {state.name}"
        ):
            life.step(state, event)
    else:
        after, effects = life.step(state, event)
        assert after.name[0] == expected.replace("=", state.name[0])
        assert (Effect.FORGET in effects) == (kind is life.Reset and state is not State.BUSY)


async def conversation_in(harness, state):
    """Holds a conversation that has a stored session in the given state."""
    channel = await harness.channel()
    other = await harness.channel("other")
    await harness.start(max_concurrent_turns=1)
    await harness.ask(channel, "first")
    asked = None
    if state is not State.READY:
        if state is not State.BUSY:
            harness.kill_child()
            await trio.sleep(1)
        if state is State.CLOSED:
            await harness.mention(other, "sleep:20")
            await started(harness, 2)
        if state is State.OPENING:
            harness.agent.handlers["session/load"] = lambda _: trio.sleep(3)
        asked = await harness.mention(channel, "sleep:3")
        await trio.sleep(1)
    assert harness.node(key_of(channel)).state in (
        state.name.lower(),
        "running" * (state is State.CLOSED),
    )
    return channel, asked


@pytest.mark.parametrize("state", [State.CLOSED, State.OPENING, State.READY, State.BUSY])
@pytest.mark.parametrize("what", ["evict", "idle", "lost", "shutdown", "!cancel", "!rotate"])
async def test_each_message_in_each_state_keeps_the_session_unless_it_is_a_reset(
    harness, state, what
):
    channel, asked = await conversation_in(harness, state)
    if what == "shutdown":
        await harness.stop()
        await harness.start()
    elif what.startswith("!"):
        await harness.ask(channel, what)
    else:
        event = {"evict": life.Evict(), "idle": life.Idle(), "lost": SessionLost()}[what]
        harness.node(key_of(channel)).spec.mailbox.notify(event)
    await trio.sleep(40)
    if asked:
        (reply,) = harness.replies(asked)
        assert reply.content.startswith("You said") != what.startswith("!")
    assert ("first" in await harness.ask(channel, "last")) == (what != "!rotate")
    assert harness.agent.overlaps == 0


@pytest.mark.parametrize("stale", [Opened("other", True, ()), life.OpenFailed(Mock())])
async def test_news_of_an_abandoned_opening_changes_nothing(harness, stale):
    channel, asked = await conversation_in(harness, State.CLOSED)
    harness.node(key_of(channel)).spec.mailbox.notify(stale)
    assert "first" in (await harness.answer(asked)).content


async def test_create_commits_the_id_before_the_first_prompt(harness, room):
    async def script(turn):
        turn.say(repr(harness.rows("SELECT session_id FROM sessions")))

    harness.agent.script = script
    assert await harness.ask(room, "hi") == "[('session-1',)]"


@pytest.mark.parametrize("bad_id", ["", " ", None, 7, "\ud800"])
async def test_an_unusable_id_is_never_stored(harness, room, bad_id):
    async def new(_):
        return {"sessionId": bad_id}

    harness.agent.handlers["session/new"] = new
    assert "without a usable id" in await harness.ask(room, "hi")
    assert harness.rows("SELECT session_id FROM sessions") == [(None,)]


async def test_evict_takes_the_least_recently_used_that_is_not_in_a_turn(harness):
    a, b, c, d = [await harness.channel(name) for name in "abcd"]
    await harness.start(max_sessions=3)
    busy = await harness.mention(a, "sleep:30")
    await started(harness)
    for channel in (b, c, b):
        await harness.ask(channel, f"in {channel}")
    await harness.ask(d, "needs a slot")
    assert harness.agent.calls("session/close") == [{"sessionId": "session-3"}]
    assert audit(harness, key_of(c)) == ["create", "turn", "answered", "evict"]
    assert f"Earlier in this session: in {c}" in await harness.ask(c, "back")
    assert (await harness.answer(busy)).content == "You said: sleep:30"


async def test_when_every_slot_is_in_a_turn_work_waits_in_order(harness):
    channels = [await harness.channel(str(n)) for n in range(6)]
    await harness.start(max_sessions=2)
    most = 0

    async def script(turn):
        nonlocal most
        most = max(most, len(turn.run.open))
        await trio.sleep(5)
        turn.say("done")

    harness.agent.script = script
    for channel in channels:
        asked = await harness.mention(channel, channel)
        await trio.sleep(0.5)
    await harness.answer(asked)
    assert texts(harness) == channels
    assert most == 2


async def test_idle_closes_the_session_and_ends_the_actor_whatever_status_is_asked(harness, room):
    await harness.ask(room, "first")
    await trio.sleep(4 * 3600 - 100)
    await harness.ask(room, "!status")
    await trio.sleep(101)
    assert audit(harness, key_of(room))[-1] == "idle"
    assert harness.node("conversations").children == {}
    assert len(harness.agent.calls("session/close")) == 1
    assert "first" in await harness.ask(room, "again")


async def test_shutdown_drains_short_turns_and_leaves_long_ones_for_the_next_start(harness, room):
    other = await harness.channel("other")
    short, long = await harness.mention(room, "sleep:3"), await harness.mention(other, "sleep:60")
    await started(harness, 2)
    began = trio.current_time()
    await harness.stop()
    assert trio.current_time() - began < 10
    assert (len(harness.replies(short)), len(harness.replies(long))) == (1, 0)
    assert len(harness.agent.calls("session/cancel")) == 1
    assert audit(harness, key_of(other))[-1] == "shutdown"
    assert len(harness.thread_map()) == 2
    await harness.start()
    await harness.answer(long, within=100)
    assert "interrupted" in harness.agent.turns[-1].prompt


async def test_fault_18_a_reset_wipes_once_primes_nothing_and_survives_a_kill(harness, room):
    root = await harness.mention(room, "SECRET in the root")
    await harness.answer(root)
    await harness.ask(room, "SECRET in the thread", under=root)
    await harness.owner.say(room, "SECRET overheard", under=root)
    await harness.ask(room, "!rotate", under=root)
    await harness.crash()
    await harness.start()
    await harness.ask(room, "fresh", under=root)
    assert "SECRET" not in harness.agent.turns[-1].prompt
    assert "SECRET in the root" in await harness.ask(room, "the channel is untouched")
    harness.kill_child()
    await harness.ask(room, "restored", under=root)
    opened = [
        m for m in harness.agent.received if m.get("method") in ("session/new", "session/load")
    ]
    assert ["resetSession" in m["params"]["_meta"] for m in opened] == [
        False,
        False,
        True,
        False,
        False,
    ]


async def test_a_failed_opening_is_tried_again_and_then_told(harness, room):
    harness.agent.handlers["session/new"] = failing(
        -32603, "Internal error", {"details": "gateway not connected"}
    )
    assert "gateway not connected" in await harness.ask(room, "hi")
    assert len(harness.agent.calls("session/new")) == 5


async def test_a_reset_does_not_wait_for_an_opening_that_hangs(harness, room):
    harness.agent.handlers["session/new"] = hang
    await harness.mention(room, "stuck")
    await trio.sleep(1)
    await harness.answer(await harness.mention(room, "!rotate"), within=1)
    assert audit(harness, key_of(room)) == ["reset"]
