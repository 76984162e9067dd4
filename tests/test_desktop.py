"""Reactions, typing, presence, and what Buzz Desktop needs. nostr-sdk checks our cryptography."""

import json

import nostr_sdk
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from buzzactors.base.clock import now
from buzzactors.buzz import events, keys, nip44
from buzzactors.buzz.events import Kind
from buzzactors.buzz.keys import Keys
from buzzactors.testing.agent import echo
from tests.helpers import offer_settings, started

ALICE, BOB = Keys(b"a" * 32), Keys(b"b" * 32)


def sdk_pair(mine, theirs):
    return nostr_sdk.SecretKey.parse(mine.nsec), nostr_sdk.PublicKey.parse(keys.npub(theirs))


@given(st.text(min_size=1), st.integers(1, 300))
def test_events_and_nip44_agree_with_an_independent_library(text, repeats):
    event = events.sign(ALICE, 9, [["t", "é\u2028"]], text)
    assert nostr_sdk.Event.from_json(json.dumps(event.to_json())).verify()
    text, key = (text * repeats)[:15000], nip44.conversation_key(ALICE, BOB.public)
    assert nostr_sdk.nip44_decrypt(*sdk_pair(BOB, ALICE.public), nip44.encrypt(key, text)) == text
    sealed = nostr_sdk.nip44_encrypt(*sdk_pair(BOB, ALICE.public), text, nostr_sdk.Nip44Version.V2)
    assert nip44.decrypt(key, sealed) == text


def opened(harness, event):
    return json.loads(
        nostr_sdk.nip44_decrypt(*sdk_pair(harness.owner.keys, harness.bot.public), event.content)
    )


def ephemeral(harness, kind):
    return [e for e in harness.relay.ephemeral if e.kind == kind and e.pubkey == harness.bot.public]


def reactions(harness):
    return sorted(
        e.content
        for e in harness.relay.store.find({"kinds": [Kind.REACTION]}, harness.owner.public)
    )


def observed(harness, kind=None):
    frames = [opened(harness, event) for event in ephemeral(harness, Kind.OBSERVER)]
    flat = [e for f in frames for e in (f["payload"]["events"] if f["kind"] == "batch" else [f])]
    return [event for event in flat if kind in (None, event["kind"])]


async def control(harness, by=None, at=None, **payload):
    by = by or harness.owner
    sealed = nip44.encrypt(nip44.conversation_key(by.keys, harness.bot.public), json.dumps(payload))
    tags = [["p", harness.bot.public], ["agent", harness.bot.public], ["frame", "control"]]
    await by.publish(Kind.OBSERVER, tags, sealed, at)
    await trio.sleep(3)


async def test_fault_21_a_quick_warm_turn_costs_one_relay_call(harness, room):
    root = await harness.owner.say(room, "topic")
    await harness.ask(room, "warm up", under=root)
    before = harness.relay.calls.copy()
    await harness.ask(room, "sleep:0.4", under=root)
    await trio.sleep(2)
    ours = {
        what: n
        for (key, what), n in (harness.relay.calls - before).items()
        if key == harness.bot.public
    }
    assert ours == {"EVENT": 1}


async def test_a_slow_turn_shows_reactions_and_typing_and_a_crash_strands_none(harness, room):
    asked = await harness.mention(room, "sleep:10")
    await harness.mention(room, "waiting")
    await trio.sleep(7)
    assert reactions(harness) == ["👀", "👀", "💬"]
    assert [e.thread_root for e in ephemeral(harness, Kind.TYPING)] == [asked.id] * 3
    await harness.crash()
    await harness.start()
    await trio.sleep(12)
    assert reactions(harness) == []


async def test_fault_23_under_desktop_a_stop_takes_under_a_second_and_goes_offline(harness):
    async def deaf(turn):
        turn.ignores_cancel = True
        await echo(turn)

    harness.env["BUZZ_MANAGED_AGENT"], harness.agent.script = "1", deaf
    room = await harness.channel()
    await harness.start()
    asked = await harness.mention(room, "sleep:100")
    await trio.sleep(70)
    began = now()
    await harness.stop()
    assert now() - began < 0.7
    assert [e.content for e in ephemeral(harness, Kind.PRESENCE)] == ["online", "online", "offline"]
    assert reactions(harness) == []
    await harness.start()
    await harness.answer(asked, within=110)


async def test_presence_and_typing_can_be_turned_off(harness):
    room = await harness.channel()
    await harness.start(no_presence=True, no_typing=True)
    await harness.ask(room, "sleep:10")
    await harness.stop()
    assert harness.relay.ephemeral == []


async def test_the_observer_sees_a_turn_and_no_key(harness):
    async def script(turn):
        for chunk in ("a", "b", "c"):
            turn.say(chunk)
        turn.update(
            "tool_call", toolCallId="1", title="x", rawInput={str(n): "y" * 9000 for n in range(50)}
        )
        await trio.sleep(25)

    harness.agent.script, room = script, await harness.channel()
    await harness.start(
        relay_observer=True, lazy_pool=True, start_nonce="n1", share_key=True, mcp_command="mcp"
    )
    asked = await harness.mention(room, "hi")
    await trio.sleep(30)
    lifecycle = [e["payload"] for e in observed(harness, "managed_agent_runtime_lifecycle")]
    assert [(p["lifecycle"], p["startNonce"]) for p in lifecycle] == [
        (s, "n1") for s in ("listening", "waking", "ready")
    ]
    turn = [e for e in observed(harness) if e["kind"].startswith("turn_")]
    assert [e["kind"] for e in turn] == [
        "turn_started",
        "turn_liveness",
        "turn_liveness",
        "turn_completed",
    ]
    assert {(e["channelId"], e["sessionId"], e["turnId"]) for e in turn} == {
        (room, "session-1", turn[0]["turnId"])
    }
    assert turn[0]["payload"] == {"source": "channel", "triggeringEventIds": [asked.id]}
    everything = json.dumps(observed(harness))
    assert '"text": "abc"' in everything
    assert "[redacted]" in everything
    assert harness.bot.keys.nsec not in everything
    dates = [event.created_at for event in ephemeral(harness, Kind.OBSERVER)]
    assert len(dates) == len(set(dates))


async def test_observer_controls(harness):
    offer_settings(harness)
    room = await harness.channel()
    await harness.start(relay_observer=True)
    asked = await harness.mention(room, "sleep:100")
    await started(harness)
    await control(harness, by=harness.new_user(), type="cancel_turn", channelId=room)
    await control(harness, at=now() - 400, type="cancel_turn", channelId=room)
    await control(harness, type="unknown")
    assert harness.replies(asked) == []
    for _ in range(2):
        await control(harness, type="cancel_turn", channelId=room)
    for model in ("nope", "large"):
        await control(harness, type="switch_model", channelId=room, modelId=model, requestId="r")
    for kind in (1, 30617):
        announcement = {"kind": kind, "content": "", "tags": [["d", "repo"]]}
        await control(
            harness, type="publish_project_owner_announcements", announcements=[announcement]
        )
    statuses = [event["payload"]["status"] for event in observed(harness, "control_result")]
    assert statuses == ["sent", "no_active_turn", "unsupported_model", "switched", "error", "ok"]
    assert "Cancelled" in harness.replies(asked)[0].content
    await harness.ask(room, "a new thread", under=asked)
    assert [call["value"] for call in harness.agent.calls("session/set_config_option")] == [
        "large"
    ] * 2


async def test_usage_goes_to_the_owner(harness, room):
    async def script(turn):
        turn.usage = {"inputTokens": 10, "outputTokens": 5, "cachedReadTokens": 90}
        turn.update(
            "usage_update", cost={"amount": 0.25 * len(harness.agent.turns), "currency": "USD"}
        )
        turn.say("done")

    harness.agent.script = script
    for _ in range(2):
        await harness.ask(room, "hi")
        await trio.sleep(1)
    latest = harness.relay.store.find({"kinds": [Kind.TURN_METRIC]}, harness.owner.public)[0]
    metric = opened(harness, latest)
    assert (latest.tags, metric["turnSeq"]) == (
        [["p", harness.owner.public], ["agent", harness.bot.public]],
        2,
    )
    assert metric["turn"] == {
        "inputTokens": 100,
        "outputTokens": 5,
        "totalTokens": None,
        "costUsd": 0.25,
        "cacheReadTokens": 90,
    }
    assert metric["cumulative"] == {
        "inputTokens": 200,
        "outputTokens": 10,
        "totalTokens": None,
        "costUsd": 0.5,
    }
    assert "200 tokens in, 10 out, $0.50" in await harness.ask(room, "!status")


@pytest.mark.parametrize("surface", ["missing_binary", "from the future"])
async def test_fault_22_setup_mode_takes_any_surface_and_starts_no_child(harness, surface):
    payload = {"agent_name": "Mo", "requirements": [{"surface": surface, "command": "goose"}]}
    room = await harness.channel()
    await harness.start(setup_payload=json.dumps(payload))
    reply = await harness.answer(asked := await harness.mention(room, "hi"))
    assert (reply.thread_root, reply.values("p")) == (asked.id, [harness.owner.public])
    assert (
        json.loads(reply.content.partition("```buzz:config-nudge\n")[2].removesuffix("```"))
        == payload
    )
    assert harness.launcher.processes == []
