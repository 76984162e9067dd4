"""One conversation, one session; and nothing is forgotten."""

import json

import pytest
import trio

from buzzactors.acp import openclaw
from buzzactors.base.errors import Misconfigured
from buzzactors.buzz import events
from tests.helpers import ignored_because, inbox_state, key_of, texts


async def test_channels_threads_and_dms_each_have_their_own_key_and_place(harness):
    channel, dm = (
        await harness.channel("Dev  team"),
        await harness.owner.open_dm(harness.bot.public),
    )
    await harness.start(session_title="Mo")
    top, direct = await harness.mention(channel, "one"), await harness.owner.say(dm, "two")
    answers = [await harness.answer(top), await harness.answer(direct)]
    answers.append(await harness.answer(await harness.mention(channel, "three", under=answers[0])))
    answers.append(await harness.answer(await harness.owner.say(dm, "four", under=direct)))
    assert [a.content for a in answers] == [
        f"You said: {n}" for n in ("one", "two", "three", "four")
    ]
    assert [(a.value("h"), a.thread_root) for a in answers] == [
        (channel, top.id), (dm, ""), (channel, top.id), (dm, direct.id)
    ]  # fmt: skip
    titles = {
        key_of(channel): "Mo · #Dev team",
        key_of(channel, top): "Mo · #Dev team",
        key_of(dm, kind="direct"): "Mo",
        key_of(dm, direct, "direct"): "Mo",
    }
    metas = [call["_meta"] for call in harness.agent.calls("session/new")]
    assert {m["sessionKey"]: m["sessionTitle"] for m in metas} == {
        f"agent:mo:{k}": t for k, t in titles.items()
    }
    await trio.sleep(1)
    assert harness.thread_map().keys() == titles.keys()


@pytest.mark.parametrize(
    ("args", "id"),
    [
        ("acp --session agent:Mo:buzz", "mo"),
        ("--session=agent:mo", "mo"),
        ("--session agent:My_Bot.2:buzz:channel:x", "my_bot2"),
        ("--session main --session agent:mo", ""),
        ("--session Agent:mo:buzz", ""),
        ("--session agent:!!:buzz", ""),
        ("--session", ""),
        ("", ""),
    ],
)
def test_the_agent_id(args, id):
    assert openclaw.agent_id(args.split()) == id


async def test_without_a_session_flag_sessions_are_still_separate(harness):
    a, b = await harness.channel("a"), await harness.channel("b")
    await harness.start(agent_args="acp")
    await harness.ask(a, "apple")
    assert await harness.ask(b, "pear") == "You said: pear"
    assert [call["_meta"] for call in harness.agent.calls("session/new")] == [{}, {}]


async def test_fault_7_a_thread_is_primed_once_and_then_told_only_what_it_did_not_hear(
    harness, room
):
    root = await harness.mention(room, "the root")
    await harness.answer(root)
    await harness.ask(room, "ELSEWHERE")
    await harness.ask(room, "follow-up", under=root)
    await harness.new_user().say(room, "an aside", under=root)
    await harness.ask(room, "second", under=root)
    await harness.ask(room, "third", under=root)
    first, second, third = (turn.prompt for turn in harness.agent.turns[2:])
    assert "[Thread Context (2 of 2 messages)]" in first
    assert "You said: the root" in first
    assert "ELSEWHERE" not in first
    assert "an aside" in second
    assert "the root" not in second
    assert "Thread Context" not in third


async def test_a_restore_carries_the_key_and_its_replay_is_never_posted(harness, room):
    await harness.ask(room, "plum")
    await harness.crash()
    await harness.start()
    assert await harness.ask(room, "again") == "You said: again\nEarlier in this session: plum"
    await trio.sleep(30)
    (load,) = harness.agent.calls("session/load")
    assert (load["sessionId"], load["_meta"]) == (
        "session-1",
        {"sessionKey": f"agent:mo:{key_of(room)}"},
    )
    assert len(await harness.owner.messages(room)) == 4


@pytest.mark.parametrize(("name", "method"), [("scripted", "resume"), ("openclaw-acp", "load")])
async def test_resume_is_preferred_except_on_openclaw(harness, name, method):
    harness.agent.greeting["agentInfo"]["name"] = name
    harness.agent.greeting["agentCapabilities"]["sessionCapabilities"]["resume"] = {}
    room = await harness.channel()
    await harness.start()
    await harness.ask(room, "plum")
    harness.kill_child()
    await trio.sleep(1)
    assert "plum" in await harness.ask(room, "again")
    assert len(harness.agent.calls(f"session/{method}")) == 1


@pytest.mark.parametrize("cannot_load", [True, False])
@pytest.mark.parametrize("threaded", [True, False])
async def test_a_session_that_is_gone_starts_fresh_primed_with_one_notice(
    harness, cannot_load, threaded
):
    if cannot_load:
        harness.agent.greeting["agentCapabilities"] = {}
    room = await harness.channel()
    await harness.start()
    roots = [await harness.owner.say(room, "a topic") for _ in range(2)]
    under = roots[0] if threaded else None
    await harness.ask(room, "ANOTHER THREAD", under=roots[1])
    await harness.ask(room, "plum", under=under)
    await harness.crash()
    harness.agent.saved = dict.fromkeys("abc", ())
    await harness.start()
    assert "Session expired, starting fresh" in await harness.ask(room, "again", under=under)
    assert "You said: plum" in harness.agent.turns[-1].prompt
    assert "ANOTHER THREAD" not in harness.agent.turns[-1].prompt
    assert "expired" not in await harness.ask(room, "once more", under=under)
    assert bool(harness.agent.calls("session/load")) != cannot_load


async def test_fault_5_eight_threads_run_at_once_on_one_child(harness, room):
    roots = [await harness.owner.say(room, f"topic {n}") for n in range(8)]
    began = trio.current_time()
    for asked in [await harness.mention(room, "sleep:2", under=root) for root in roots]:
        assert (await harness.answer(asked)).thread_root == asked.thread_root
    assert trio.current_time() - began < 3
    assert len(harness.launcher.processes) == 1


async def test_fault_1_eight_follow_ups_get_eight_answers(harness, room):
    root = await harness.owner.say(room, "topic")
    for _ in range(8):
        await harness.ask(room, "same words", under=root)
    assert sum(e.pubkey == harness.bot.public for e in await harness.owner.messages(room)) == 8


async def test_only_the_owners_mentions_are_answered(harness, room):
    stranger = await harness.mention(room, "hi", by=harness.new_user())
    assert "not admitted" in await ignored_because(harness, stranger)
    assert await ignored_because(harness, await harness.owner.say(room, "hi")) == "no mention"
    own = await harness.mention(room, "hi", by=harness.bot)
    assert await ignored_because(harness, own) == "our own message"
    assert harness.agent.turns == []


async def test_fault_15_forged_and_malformed_frames_are_skipped(harness, room):
    real = harness.owner.sign(9, [["h", room], ["p", harness.bot.public]], "real")
    forged = events.sign(harness.new_user().keys, 9, real.tags, "!shutdown").to_json()
    (socket,) = harness.network.sockets
    for junk in (
        forged | {"pubkey": harness.owner.public},
        real.to_json() | {"content": "!shutdown"},
        real.to_json() | {"tags": [[1]], "created_at": 2**70},
        real.to_json() | {"content": "\ud800"},
        None, 7, {},
    ):  # fmt: skip
        socket.deliver(json.dumps(["EVENT", "channel-1", junk]))
    for frame in (
        "",
        "{",
        "[]",
        "[" * 100_000,
        '["OK"]',
        '["EVENT", [], 1]',
        '["CLOSED", {}]',
        "null",
    ):
        socket.deliver(frame)
    for line in (
        b"junk",
        b"[]",
        b"\xff\xfe",
        b'{"id": [1], "result": 1}',
        b'{"method": "session/update"}',
        b"{}",
    ):
        harness.launcher.alive[0].run.write(line + b"\n")
    await trio.sleep(1)
    assert inbox_state(harness, real) is None
    await harness.owner.relay.publish(real)
    assert (await harness.answer(real)).content == "You said: real"
    assert (harness.network.connects, len(harness.launcher.processes)) == (1, 1)


async def test_membership_is_followed(harness):
    await harness.start()
    room = await harness.owner.create_channel("new", tags=[["visibility", "private"]])
    await harness.owner.add(room, harness.bot.public)
    await harness.answer(await harness.mention(room, "just added"), within=1)
    await harness.owner.remove(room, harness.bot.public)
    await trio.sleep(1)
    await harness.mention(room, "while out")
    await trio.sleep(2000)
    await harness.owner.add(room, harness.bot.public)
    await trio.sleep(1)
    await harness.answer(await harness.mention(room, "added again"), within=1)
    assert texts(harness) == ["just added", "added again"]


async def test_the_heartbeat_has_no_key_and_posts_nothing(harness):
    room = await harness.channel()
    await harness.start(heartbeat_interval=10, heartbeat_prompt="Check in.", session_title="Mo")
    await trio.sleep(25)
    assert ["Check in." in turn.prompt for turn in harness.agent.turns] == [True, True]
    assert [call["_meta"] for call in harness.agent.calls("session/new")] == [
        {"sessionTitle": "Mo"}
    ]
    assert await harness.owner.messages(room) == []
    await harness.ask(room, "sleep:35")
    assert len(harness.agent.turns) == 3


async def test_a_thread_map_without_a_database_is_imported(harness):
    room = await harness.channel()
    harness.state_dir.mkdir()
    (harness.state_dir / "thread_map.json").write_text(
        json.dumps({key_of(room): "old", "empty": ""}), "utf-8-sig"
    )
    harness.agent.saved["old"] = ["plum"]
    await harness.start()
    assert "plum" in await harness.ask(room, "hi")
    await trio.sleep(1)
    assert harness.thread_map() == {key_of(room): "old"}
    assert harness.state_dir.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("thread_map.json", b"{broken"),
        ("thread_map.json", b"[1]"),
        ("buzzactors.db", b"junk" * 999),
        ("buzzactors.db", b""),
    ],
)
async def test_unreadable_state_stops_the_start_and_is_left_untouched(harness, name, contents):
    harness.state_dir.mkdir()
    (harness.state_dir / name).write_bytes(contents)
    for _ in range(2):
        with pytest.raises(Misconfigured, match=f"{name}.*untouched"):
            await harness.start()
    assert (harness.state_dir / name).read_bytes() == contents


async def test_a_broken_thread_map_beside_a_database_is_reported_and_left_alone(
    harness, room, caplog
):
    await harness.ask(room, "plum")
    await harness.stop()
    (broken := harness.state_dir / "thread_map.json").write_text("{broken")
    await harness.start()
    assert "plum" in await harness.ask(room, "again")
    await trio.sleep(10)
    assert broken.read_text() == "{broken"
    assert "cannot read the thread map" in caplog.text
    broken.unlink()
    await trio.sleep(10)
    assert harness.thread_map() == {key_of(room): "session-1"}
