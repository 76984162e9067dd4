"""Who and what starts a turn on Buzz. "Fault n" numbers a fault of buzz-acp; docs lists them."""

import json

import pytest
import trio

from buzzactors.base.network import Response
from buzzactors.buzz import attestation, events, rules
from buzzactors.buzz.events import Event
from buzzactors.buzz.keys import Keys
from buzzactors.testing.users import User
from tests.helpers import ignored_because, inbox_state, key_of, started


async def cast(harness):
    people = {name: harness.new_user() for name in ("sibling", "listed", "stranger", "foreign bot")}
    await people["sibling"].set_name(
        "Korg", attestation.attest(harness.owner.keys, people["sibling"].public)
    )
    await people["foreign bot"].set_name(
        "X", attestation.attest(people["stranger"].keys, people["foreign bot"].public)
    )
    return people | {"owner": harness.owner}


@pytest.mark.parametrize(
    ("respond_to", "allow_dms", "in_channels", "in_dms"),
    [
        ("owner-only", "yes", "owner sibling", "owner sibling"),
        ("allowlist", "no", "listed owner sibling", "owner sibling"),
        ("allowlist", "yes", "listed owner sibling", "listed owner sibling"),
        ("anyone", "no", "foreign bot listed owner sibling stranger", "owner sibling"),
        ("anyone", "yes", *["foreign bot listed owner sibling stranger"] * 2),
        ("nobody", "yes", "", ""),
    ],
)
async def test_fault_19_who_is_admitted_and_every_refusal_has_a_reason(
    harness, respond_to, allow_dms, in_channels, in_dms
):
    people, room = await cast(harness), await harness.channel()
    await harness.start(
        respond_to=respond_to,
        respond_to_allowlist=people["listed"].public.upper(),
        allow_dms=allow_dms,
    )
    asked = {name: await harness.mention(room, "hi", by=user) for name, user in people.items()}
    direct = {
        name: await user.say(await user.open_dm(harness.bot.public), "hi")
        for name, user in people.items()
    }
    await trio.sleep(5)
    for messages, expected in ((asked, in_channels), (direct, in_dms)):
        assert (
            " ".join(sorted(name for name, event in messages.items() if harness.replies(event)))
            == expected
        )
        assert all(
            harness.replies(event) or inbox_state(harness, event)[1] for event in messages.values()
        )


async def test_the_auth_tag_names_the_owner(harness):
    room, boss = await harness.channel(), harness.new_user()
    await harness.start(auth_tag=json.dumps(attestation.attest(boss.keys, harness.bot.public)))
    assert await harness.ask(room, "hi", by=boss) == "You said: hi"
    assert "not admitted" in await ignored_because(harness, await harness.mention(room, "hi"))


async def test_fault_20_a_failed_lookup_is_not_remembered_and_stalls_nobody(harness, room):
    sibling = (await cast(harness))["sibling"]
    harness.network.intercept = lambda _, path, body: (
        Response(500, b"") if b'"kinds":[0]' in body else None
    )
    asked = await harness.mention(room, "from a sibling", by=sibling)
    await harness.answer(await harness.mention(room, "from the owner"), within=1)
    await trio.sleep(2000)
    await harness.crash()
    harness.network.intercept = lambda *_: None
    await harness.start()
    await harness.answer(asked)
    await harness.owner.publish(9002, [["h", room], ["name", "renamed"]])
    await trio.sleep(1)
    await harness.ask(room, "again")
    assert "Channel: renamed" in harness.agent.turns[-1].prompt


async def test_a_workflow_speaks_for_its_owner_only_under_the_relays_key(harness, room):
    tags = [["buzz:workflow", "true"], ["buzz:workflow-owner", harness.owner.public]]
    relay = User(harness.relay.url, harness.owner.relay.network, harness.relay.store.keys)
    assert await harness.ask(room, "!shutdown", by=relay, tags=tags) == "You said: !shutdown"
    forged = await harness.mention(room, "hi", by=harness.new_user(), tags=tags)
    assert "not admitted" in await ignored_because(harness, forged)


async def test_fault_24_rules_match_in_order_whatever_the_case_of_a_uuid(harness, tmp_path):
    ops, other = await harness.channel("ops"), await harness.channel("other")
    (config := tmp_path / "rules.toml").write_text(f"""
        subscribe = "config"
        [[rules]]
        name = "alerts"
        channels = ["{ops.upper()}"]
        filter = 'str_starts_with(content, "ALERT") && !(str_len(content) > 20)'
        [[rules]]
        name = "rest"
        prompt_tag = "asked"
        channels = "all"
        kinds = [9]
        require_mention = true
    """)
    await harness.start(config=str(config))
    await harness.answer(await harness.owner.say(ops, "ALERT disk"))
    await harness.ask(other, "ALERT too")
    assert [
        turn.prompt.count(tag)
        for turn, tag in zip(harness.agent.turns, ("event: alerts]", "event: asked]"), strict=True)
    ] == [1, 1]
    assert await ignored_because(harness, await harness.owner.say(other, "ALERT")) == "no mention"


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ('content == "a && \\"b\\""', True),
        ("!true == false || kind != 9", True),
        ("kind / 2 == 4 && kind / 2.0 == 4.5 && -kind % 2 == -1", True),
        ('str_contains(author, "z") || str_ends_with(channel_id, "C")', False),
        ('str_len("é") == 2 && timestamp >= 5', True),
        ("kind", rules.FilterFailed),
        ("content * 999999999 == content", rules.FilterFailed),
        ("content.upper()", ValueError),
        ("__import__(1)", ValueError),
        ("kind ** 9 > 1 &&", ValueError),
        ("kind ** 9 > 1", ValueError),
    ],
)
def test_filter_expressions(source, result):
    event = Event("", "ab", 5, 9, [], 'a && "b"', "")
    if isinstance(result, bool):
        assert rules.Filter(source).matches(event, "c") is result
    else:
        with pytest.raises(result):
            rules.Filter(source).matches(event, "c")


async def test_channels_kinds_and_the_mention_filter_narrow_and_widen(harness):
    served, other = await harness.channel("a"), await harness.channel("b")
    await harness.start(channels=f"typo,{served.upper()}", kinds="40002", no_mention_filter="1")
    await harness.answer(await harness.owner.say(served, "no mention", kind=40002))
    await harness.mention(other, "elsewhere", kind=40002)
    assert "kind 9" in await ignored_because(harness, await harness.mention(served, "hi"))
    assert len(harness.agent.turns) == 1


async def test_dedup_drop_ignores_messages_to_a_busy_conversation(harness):
    room = await harness.channel()
    await harness.start(dedup="drop", multiple_event_handling="queue")
    await harness.mention(room, "sleep:5")
    await started(harness)
    assert "busy" in await ignored_because(harness, await harness.mention(room, "hi"))


@pytest.mark.parametrize(
    ("policy", "roots"), [("channel", [False]), ("thread", [True]), ("conversation", [False, True])]
)
async def test_session_policies(harness, policy, roots):
    room = await harness.channel()
    await harness.start(session_policy=policy)
    root = await harness.mention(room, "top")
    await harness.answer(root)
    await harness.ask(room, "below", under=root)
    await trio.sleep(1)
    assert list(harness.thread_map()) == [
        key_of(room, root if threaded else None) for threaded in roots
    ]


async def test_replay_floor_reaches_back_before_the_first_start(harness):
    room = await harness.channel()
    asked = await harness.mention(room, "the mention that made Desktop start us")
    await trio.sleep(300)
    await harness.start(replay_floor=asked.created_at)
    await harness.answer(asked)


def test_attestations():
    owner, agent = Keys((1).to_bytes(32)), Keys((2).to_bytes(32))
    conditions = "kind=1&created_at<1713957000"
    assert (
        attestation.digest(agent.public, conditions)
        .hex()
        .startswith("08cdecd55af4c28d3801fd69615dcf5c")
    )
    tag = attestation.attest(owner, agent.public, conditions)
    assert attestation.owner_of(events.sign(agent, 1, [tag], created_at=5)) == owner.public
    for event in (
        events.sign(agent, 0, [tag], created_at=5),
        events.sign(agent, 1, [tag], created_at=1713957000),
        events.sign(agent, 1, [tag, tag], created_at=5),
        events.sign(agent, 1, [attestation.attest(owner, agent.public, "kind=01")]),
        events.sign(agent, 1, [attestation.attest(agent, agent.public)]),
    ):
        assert attestation.owner_of(event) == ""
