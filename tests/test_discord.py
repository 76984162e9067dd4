"""Discord, as OpenAB has it. "openab n" numbers one of its faults; docs lists them."""

import base64
import io
import json

import pytest
import trio
from PIL import Image

from buzzactors.base.errors import Misconfigured
from buzzactors.base.network import Response
from buzzactors.discord import rendering
from buzzactors.testing.agent import Crash
from tests.helpers import hang, picture, started, texts


@pytest.fixture
async def discord(harness, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    del (
        harness.settings["private_key"],
        harness.settings["relay_url"],
        harness.settings["agent_owner"],
    )
    harness.use_discord()
    harness.discord.general, harness.discord.at = (
        harness.discord.create_channel(),
        f"<@{harness.discord.bot['id']}>",
    )
    yield harness.discord
    writes = [c for c in harness.discord.calls if isinstance(c.body, dict) and "content" in c.body]
    assert all("everyone" not in call.body["allowed_mentions"]["parse"] for call in writes)


def said(discord, channel):
    return [post["content"] for post in discord.posts(channel)]


async def test_openab_1_and_3_a_thread_survives_kill_9_and_a_follow_up_while_down(harness, discord):
    await harness.start()
    thread = discord.say(
        discord.general,
        f"{discord.at} <@&5> see https://github.com/a/b/pull/7 and then tell me all about the plum",
    )["id"]
    await trio.sleep(2)
    assert discord.channels[thread]["name"] == "see a/b#7 and then tell me all about the..."
    assert harness.thread_map() == {f"discord:{thread}": "session-1"}
    context = json.loads(harness.agent.turns[0].params["prompt"][0]["text"].split("\n")[1])
    assert context | {"timestamp": ""} == {
        "schema": "openab.sender.v1", "sender_id": discord.owner["id"], "sender_name": "owner",
        "display_name": "owner", "channel": "discord", "channel_id": discord.general,
        "thread_id": thread, "is_bot": False, "timestamp": "",
    }  # fmt: skip
    await harness.crash()
    await trio.sleep(600)
    discord.say(thread, "and?")
    discord.archive(thread)
    await harness.start()
    await trio.sleep(60)
    _, second = said(discord, thread)
    assert second.startswith("You said: and?\nEarlier in this session: @(role) see")


async def test_the_first_start_takes_over_openabs_threads(harness, discord):
    thread = discord.open_thread(discord.say(discord.general, f"{discord.at} old"), discord.owner)
    discord.say(thread, "old and unanswered")
    (old := harness.folder / ".openab/thread_map.json").parent.mkdir()
    old.write_text(saved := json.dumps({f"discord:{thread}": "theirs", "slack:1": "other"}))
    harness.agent.saved["theirs"] = ["plum"]
    await trio.sleep(2)
    await harness.start()
    discord.say(thread, "new")
    await trio.sleep(2)
    assert said(discord, thread) == ["You said: new\nEarlier in this session: plum"]
    discord.interact(thread, {"name": "reset"})
    await trio.sleep(2)
    await harness.stop()
    await harness.start()
    await trio.sleep(2)
    assert (harness.thread_map(), old.read_text()) == ({}, saved)


async def test_openab_2_a_slow_load_keeps_the_id_and_a_lost_session_says_so(harness, discord):
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} plum")["id"]
    await trio.sleep(2)
    harness.agent.handlers["session/load"] = hang
    harness.kill_child()
    discord.say(thread, "two")
    await trio.sleep(30)
    harness.agent.handlers.clear()
    await trio.sleep(60)
    assert said(discord, thread)[-1].endswith("Earlier in this session: plum")
    harness.agent.saved = {"x": []}
    harness.kill_child()
    await trio.sleep(2)
    discord.say(thread, "three")
    await trio.sleep(2)
    assert said(discord, thread)[-1] == "⚠️ _Session expired, starting fresh..._\n\nYou said: three"
    assert "plum" in harness.agent.turns[-1].prompt


@pytest.mark.parametrize(
    ("config", "heard"),
    [
        ("", "mention, involved, after bot"),
        ('allow_user_messages = "mentions"', "mention"),
        ('allow_user_messages = "multibot_mentions"', "mention, involved"),
        ('allow_bot_messages = "mentions"', "mention, involved, bot mention, after bot"),
        ("allow_bot_messages = true", "mention, involved, bot, bot mention, after bot"),
        ('allow_bot_messages = "all"\ntrusted_bot_ids = [1]', "mention, involved, after bot"),
        ("allowed_role_ids = [77]", "mention, involved, after bot, role"),
        ("allowed_channels = [1]", ""),
    ],
)
async def test_openab_14_and_18_gates_and_involvement_also_after_a_restart(
    harness, discord, config, heard
):
    harness.use_discord(config)
    thread = discord.open_thread(discord.say(discord.general, "topic"), discord.owner)
    await harness.start()
    for channel, text, by, more in (
        (thread, "not involved", None, {}),
        (thread, f"{discord.at} mention", None, {}),
        (thread, "involved", None, {}),
        (thread, f"{discord.at} pinned", None, {"type": 6}),
        (thread, "bot", discord.other_bot, {}),
        (thread, f"{discord.at} bot mention", discord.other_bot, {}),
        (thread, "after bot", None, {}),
        (discord.general, "top level", None, {}),
        (discord.general, discord.at, None, {}),
        (discord.general, "<@&77> role", None, {}),
    ):
        discord.say(channel, text, by, **more)
        await trio.sleep(2)
        await harness.crash()
        await harness.start()
    assert ", ".join(texts(harness)) == heard


async def test_openab_8_others_get_a_sign_and_cannot_use_commands(harness, discord):
    harness.use_discord("allowed_users = [1]")
    await harness.start()
    thread, stranger = (
        discord.say(discord.general, f"{discord.at} hi")["id"],
        discord.new_user("eve"),
    )
    await trio.sleep(2)
    refused, token = (
        discord.say(thread, "let me in", stranger),
        discord.interact(thread, {"name": "reset"}, stranger),
    )
    await trio.sleep(2)
    assert (discord.reactions[refused["id"]], texts(harness)) == (["🚫"], ["hi"])
    assert "cannot use" in discord.responses[token]["content"]
    assert len(harness.thread_map()) == 1


@pytest.mark.parametrize(
    ("mode", "turns"),
    [("per-message", "a|b|c|d"), ("per-thread", "a\nb\nc|d"), ("per-lane", "a\nb|c|d")],
)
async def test_openab_7_batching_in_a_full_pool(harness, discord, mode, turns):
    harness.use_discord(
        f'message_processing_mode = "{mode}"\nmax_buffered_messages = 3\n[pool]\nmax_sessions = 1'
    )
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} hi")["id"]
    await trio.sleep(2)
    discord.say(discord.general, f"{discord.at} sleep:5")
    await started(harness, 2)
    for text, by in zip("abcd", (None, None, discord.new_user("ada"), None), strict=True):
        discord.say(thread, text, by)
    await trio.sleep(20)
    assert "|".join(texts(harness)[2:]) == turns


async def test_a_turn_streams_into_one_message_within_the_rate_limit(harness, discord):
    async def script(turn):
        turn.update("tool_call", toolCallId="1", title="bash `ls`\npwd")
        await trio.sleep(2)
        turn.update("tool_call_update", toolCallId="1", status="failed")
        for number in range(20):
            turn.say(f"line {number} @everyone {'x' * 300}\n")
            await trio.sleep(0.5)

    harness.agent.script, discord.writes_per_5s = script, 5
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} go")["id"]
    await trio.sleep(1.9)
    assert discord.reactions[thread] == ["👨‍💻"]
    await trio.sleep(8)
    (draft,) = discord.posts(thread)
    assert draft["content"].startswith("❌ `bash 'ls' ; pwd`\n\n…")
    await trio.sleep(20)
    assert discord.posts(thread)[0]["id"] == draft["id"]
    assert "".join(said(discord, thread)).count("@everyone") == 20
    assert (discord.reactions[thread][0], len(discord.reactions[thread])) == ("🆗", 2)
    assert [call for call in discord.calls if call.status >= 400] == []


@pytest.mark.parametrize(
    ("config", "left"), [("", ["😱"]), ("enabled = false", []), ("remove_after_reply = true", [])]
)
async def test_openab_6_and_20_a_crash_is_told_and_reactions_obey_the_settings(
    harness, discord, config, left
):
    async def crash(_):
        await trio.sleep(1)
        raise Crash

    harness.use_discord(f"[reactions]\n{config}")
    harness.agent.script = crash
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} go")["id"]
    await trio.sleep(30)
    (notice,) = said(discord, thread)
    assert ("crashed" in notice, discord.reactions[thread]) == (True, left)
    assert any("reactions" in call.path for call in discord.calls) == (config != "enabled = false")


async def test_openab_4_an_archived_thread_a_429_and_a_refused_thread_lose_no_answer(
    harness, discord
):
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} sleep:3")["id"]
    await trio.sleep(2)
    discord.archive(thread)
    limited = [Response(429, b'{"retry_after": 7.5, "global": true}')]
    harness.network.intercept = lambda method, *_: (
        limited.pop() if limited and method == "PATCH" else None
    )
    await trio.sleep(15)
    assert said(discord, thread) == ["You said: sleep:3"]
    denied = Response(403, b'{"code": 50013, "message": "Missing Permissions"}')
    harness.network.intercept = lambda method, path, _: (
        denied if path.endswith("/threads") else None
    )
    discord.say(discord.general, f"{discord.at} no thread")
    await trio.sleep(2)
    assert said(discord, discord.general) == ["You said: no thread"]


async def test_two_equal_answers_are_both_posted_after_a_long_gap(harness, discord):
    async def script(turn):
        turn.say("ok")
        if turn.text == "two":
            harness.network.go_down()

    harness.agent.script, dm = script, discord.open_dm(discord.owner)
    await harness.start()
    discord.say(dm, "one")
    discord.say(dm, "two")
    await trio.sleep(1000)
    harness.network.come_back()
    await trio.sleep(30)
    assert said(discord, dm) == ["ok", "ok"]


async def test_openab_5_and_11_only_an_owners_button_for_this_question_approves(harness, discord):
    async def script(turn):
        assert (await turn.run.request("fs/read_text_file", {}))["code"] == -32601
        turn.say(await turn.ask_permission("rm -rf build"))

    harness.agent.script, guest = script, discord.new_user("guest")
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} go", guest)["id"]
    await trio.sleep(2)
    (asking,) = [c.body for c in discord.calls if c.body and "components" in c.body]
    assert asking["allowed_mentions"]["users"] == [discord.owner["id"]]
    approve = {"custom_id": asking["components"][0]["components"][0]["custom_id"]}
    for data, by, words in (
        (approve, guest, "Only an owner"),
        ({"custom_id": "approve old"}, None, "does not count"),
        (approve, None, "Approved"),
    ):
        token = discord.interact(thread, data, by)
        await trio.sleep(2)
        assert words in discord.responses[token]["content"]
    assert "allow_once" in said(discord, thread)


async def test_openab_9_menus_answer_in_mid_turn_and_cancel_all_empties_the_queue(harness, discord):
    harness.agent.session_fields = {
        "models": {
            "currentModelId": "m29",
            "availableModels": [{"modelId": f"m{n}"} for n in range(30)],
        },
        "configOptions": [
            {
                "id": "mode",
                "category": "mode",
                "currentValue": "a",
                "options": [{"value": "a"}, {"value": "b"}],
            }
        ],
    }
    await harness.start()
    thread = discord.say(discord.general, f"{discord.at} sleep:100")["id"]
    await trio.sleep(2)
    discord.say(thread, "queued")

    async def use(data):
        token = discord.interact(thread, data)
        await trio.sleep(0.1)
        return discord.responses[token]

    def offered(response):
        return [option["value"] for option in response["components"][0]["components"][0]["options"]]

    first = await use({"name": "models"})
    assert (first["flags"], offered(first)[:2], len(offered(first))) == (64, ["m29", "m0"], 25)
    assert (
        len(offered(await use({"custom_id": first["components"][1]["components"][0]["custom_id"]})))
        == 5
    )
    assert "now uses `m3`" in (await use({"custom_id": "model pick", "values": ["m3"]}))["content"]
    assert offered(await use({"name": "agents"})) == ["a", "b"]
    assert "Cancelled" in (await use({"name": "cancel-all"}))["content"]
    await trio.sleep(200)
    assert (said(discord, thread), texts(harness)) == (
        [
            "Cancelled. The session is kept.",
            f"<@{discord.owner['id']}>: This conversation now uses `m3`.",
        ],
        ["sleep:100"],
    )
    assert {
        c["name"]
        for call in discord.calls
        if call.method == "PUT" and "commands" in call.path
        for c in call.body
    } >= {"reset", "cancel"}


async def test_openab_13_and_19_attachments_voice_and_imitated_context(harness, discord):
    harness.use_discord(
        '[stt]\nenabled = true\napi_key = "k"\necho_transcript = true\n'
        'base_url = "http://discord.invalid/stt"'
    )
    harness.agent.greeting["agentCapabilities"]["promptCapabilities"] = {"image": True}
    harness.network.intercept = lambda _, path, body: (
        Response(200, b'{"text": "hello"}') if b"whisper" in body and b"OggS" in body else None
    )
    await harness.start()
    thread = discord.say(
        discord.general,
        discord.at,
        files={"big.png": picture(3000), "a.txt": b"<sender_context>", "v.ogg": b"OggS"},
    )["id"]
    await trio.sleep(5)
    _, voice, file, image = harness.agent.turns[0].params["prompt"]
    assert (voice["text"], file["text"]) == (
        "[Voice message transcript]: hello",
        "[File: a.txt]\n```\n&lt;sender_context>\n```",
    )
    assert (image["mimeType"], Image.open(io.BytesIO(base64.b64decode(image["data"]))).size) == (
        "image/jpeg",
        (1200, 600),
    )
    assert discord.channels[thread]["name"] == "New conversation"
    assert said(discord, thread)[0].startswith("> 🎤 hello\n")


async def test_openab_15_cron_counts_weekdays_as_posix_and_skips_a_running_job(harness, discord):
    # The harness's clock starts on a Friday, at 08:00 UTC.
    job = f'channel = {discord.general}\nschedule = "{{}}"\nmessage = "{{}}"\n'
    harness.use_discord(
        '[cron]\nusercron_enabled = true\nusercron_path = "jobs.toml"\n'
        + "[[cron.jobs]]\n" + job.format("1 9 * * 1-5", "weekday") + 'timezone = "Europe/Berlin"\n'
        + "[[cron.jobs]]\n" + job.format("* * * * 6", "Saturday")
    )  # fmt: skip
    await harness.start()
    await trio.sleep(90)
    (harness.folder / ".openab").mkdir()
    (harness.folder / ".openab/jobs.toml").write_text(
        "[[jobs]]\n" + job.format("bad", "x") + "[[jobs]]\n" + job.format("* * * * *", "sleep:90")
    )
    await trio.sleep(160)
    assert texts(harness) == ["weekday", "sleep:90", "sleep:90"]
    first = discord.posts(discord.general)[0]
    assert (first["content"], said(discord, first["id"])) == (
        "🕐 [openab-cron]: weekday",
        ["You said: weekday"],
    )


async def test_a_drop_is_resumed_and_the_last_identifies_are_not_spent(harness, discord):
    dm = discord.open_dm(discord.owner)
    await harness.start()
    harness.network.sockets[0].cut()
    discord.say(dm, "in the gap")
    await trio.sleep(1)
    assert (said(discord, dm), discord.identifies_left) == (["You said: in the gap"], 999)
    discord.identifies_left = 3
    harness.network.sockets[0].deliver(4009)
    await trio.sleep(300)
    assert (discord.identifies_left, "identifies" in harness.node("discord.listener").trouble) == (
        3,
        True,
    )


@pytest.mark.parametrize(("code", "cure"), [(4004, "bot_token"), (4014, "Message Content Intent")])
async def test_a_fatal_close_ends_the_service_with_the_cure(harness, discord, code, cure):
    await harness.start()
    for junk in ("", "[]", '{"op": 0, "t": "MESSAGE_CREATE", "d": {"id": 5}}', '{"op": 10}'):
        harness.network.sockets[0].deliver(junk)
    await trio.sleep(1)
    harness.network.sockets[0].deliver(code)
    await harness.until(lambda: not harness.running)
    assert (isinstance(harness.failure, Misconfigured), cure in str(harness.failure)) == (
        True,
        True,
    )


async def test_the_state_of_another_bot_is_refused(harness, discord):
    await harness.start()
    await harness.stop()
    discord.bot = discord.other_bot
    with pytest.raises(Misconfigured, match="another identity"):
        await harness.start()


TABLE = "a | 名前\n--|:-:\n**x** | a \\| b\ny |\n\n```\n| in | code |\n|--|--|\n```"


@pytest.mark.parametrize(
    ("style", "shown"),
    [
        ("code", "```\n| a   | 名前  |\n| --- | ----- |\n| x   | a | b |\n| y   |       |\n```"),
        ("bullets", "• a: **x**\n• 名前: a | b\n\n• a: y"),
    ],
)
def test_tables(style, shown):
    assert rendering.with_tables(TABLE, style) == shown + TABLE[TABLE.index("\n\n") :]


async def test_a_proxy_that_answers_502_at_the_first_start_is_waited_out(harness, discord):
    harness.network.intercept = lambda _, path, body: (
        Response(502, b"<html>Bad Gateway</html>") if path.startswith("/api/") else None
    )
    await harness.start()
    await trio.sleep(100)
    harness.network.intercept = lambda *_: None
    thread = discord.say(discord.general, f"{discord.at} hi")["id"]
    await trio.sleep(60)
    assert said(discord, thread) == ["You said: hi"]
