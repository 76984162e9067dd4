"""The stand-in Discord against Discord's schema and a real client library; and OpenAB's file."""

import re
import sys

import jsonschema
import pytest
import trio

from buzzactors import settings
from buzzactors.base.errors import Misconfigured
from buzzactors.testing.discord import StandInDiscord
from buzzactors.testing.discord_world import TOKEN
from buzzactors.testing.network import on_loopback
from tests.helpers import eventually, offer_settings, shared_schema

CLIENT = """
import sys, discord, yarl
discord.http.Route.BASE = f"http://{sys.argv[1]}/api/v10"
# Under another name, so that it does not upgrade a connection that has carried HTTP.
gateway = yarl.URL(f"ws://{sys.argv[1]}/").with_host("localhost")
discord.gateway.DiscordWebSocket.DEFAULT_GATEWAY = gateway
client = discord.Client(intents=discord.Intents.default(), guild_ready_timeout=0.1)

@client.event
async def on_ready():
    await client.get_partial_messageable(int(sys.argv[3])).send("hello")

@client.event
async def on_message(message):
    await message.add_reaction("🆗")
    print(message.author.name, (await message.edit(content="edited")).content)
    await client.close()

client.run(sys.argv[2])
"""


@pytest.fixture
async def served():
    made = []
    async with on_loopback(lambda host: made.append(StandInDiscord(host)) or made[0]):
        yield made[0]


async def test_discord_py_logs_in_and_posts(served):
    channel = served.create_channel()
    with trio.fail_after(30):
        done = await trio.run_process(
            [sys.executable, "-c", CLIENT, served.host, TOKEN, channel], capture_stdout=True
        )
    (post,) = served.posts(channel)
    assert (done.stdout, served.reactions[post["id"]]) == (b"mo edited\n", ["🆗"])


async def test_a_real_process_serves_both_chats_through_kill_9(served, owner, live, tmp_path):
    (tmp_path / "config.toml").write_text(served.config())
    live.settings["config"], channel = tmp_path / "config.toml", served.create_channel()
    await live.start()
    await eventually(lambda: "Discord channels" in live.log)
    thread = served.say(channel, f"<@{served.bot['id']}> plum")["id"]
    await eventually(lambda: served.posts(thread))
    await live.kill()
    served.say(thread, "while down")
    await live.start()
    await eventually(lambda: len(served.posts(thread)) == 2)
    assert await live.stop() == 0
    assert [post["content"] for post in served.posts(thread)][1:] == [
        "You said: while down\nEarlier in this session: plum"
    ]
    assert TOKEN not in live.log


async def test_every_call_and_answer_fits_discords_schema(harness):
    spec, discord = shared_schema("discord-openapi.json"), harness.discord

    async def script(turn):
        turn.update(
            "agent_message_chunk",
            content={"type": "resource", "resource": {"uri": "a.txt", "text": "a"}},
        )
        turn.say(await turn.ask_permission("x"))

    harness.use_discord()
    harness.agent.script = script
    offer_settings(harness)
    await harness.start(approval_timeout=5)
    thread = discord.say(
        discord.create_channel(), f"<@{discord.bot['id']}> go", discord.new_user("guest")
    )["id"]
    await trio.sleep(2)
    discord.interact(thread, {"name": "models"})
    await trio.sleep(2)
    discord.archive(thread)
    await trio.sleep(10)
    await harness.stop()
    await trio.sleep(100)
    await harness.start()
    await trio.sleep(5)

    def check(value, schema):
        jsonschema.Draft202012Validator({**schema, "components": spec["components"]}).validate(
            value
        )

    routes = set()
    for call in discord.calls:
        fits = [
            path
            for path in spec["paths"]
            if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), call.path)
        ]
        operation = spec["paths"][route := min(fits, key=lambda path: path.count("{"))][
            call.method.lower()
        ]
        routes.add((call.method, route))
        if call.body is not None:
            check(call.body, operation["requestBody"]["content"]["application/json"]["schema"])
        if call.status < 400 and (
            content := operation["responses"][str(call.status)].get("content")
        ):
            check(call.answer, content["application/json"]["schema"])
    assert len(routes) >= 15


FILE = """\
# A comment with ${NOT_SET}.
[discord]
bot_token = "${DISCORD_BOT_TOKEN}"
allowed_channels = ["123"]
allowed_users = ["456", "789"]

[agent]
command = "kiro-cli"
args = ["acp", "--trust,all"]
working_dir = "/"
env = { QUOTED = "${QUOTED}" }
inherit_env = ["EXTRA"]

[pool]
max_sessions = 5
session_ttl_hours = 24
"""
ENV = {
    "DISCORD_BOT_TOKEN": "abc.secret-token",
    "QUOTED": 'a"b',
    "EXTRA": "1",
    "OTHER": "2",
    "HOME": "/h",
    "N": "5",
}


def load(tmp_path, text, **env):
    (tmp_path / "config.toml").write_bytes(text.encode())
    return settings.load({"config": str(tmp_path / "config.toml")}, ENV | env)


@pytest.mark.parametrize(
    "saved",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        re.sub(r'"(\d+)"', r"\1", FILE),
        FILE.replace("= 5", "= ${N}"),
        FILE.replace('"456"', '" 456"'),
    ],
)
def test_openabs_file_means_the_same_however_it_was_saved(tmp_path, saved):
    loaded = load(tmp_path, saved)
    access = loaded.discord.access
    assert (loaded.buzz, access.bot_token, access.allowed_channels, access.allowed_users) == (
        None,
        "abc.secret-token",
        ("123",),
        ("456", "789"),
    )
    assert (loaded.argv, str(loaded.cwd)) == (["kiro-cli", "acp", "--trust,all"], "/")
    assert loaded.child_env == {"HOME": "/h", "EXTRA": "1", "QUOTED": 'a"b'}
    assert (loaded.conversation.max_sessions, loaded.conversation.session_ttl) == (5, 86400)
    assert load(tmp_path, saved, BUZZ_ACP_MAX_SESSIONS="7").conversation.max_sessions == 7


def test_without_an_agent_table_the_child_gets_all_but_the_token(tmp_path):
    assert load(tmp_path, FILE.partition("[agent]")[0]).child_env.keys() == ENV.keys() - {
        "DISCORD_BOT_TOKEN"
    }


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("DISCORD_BOT", "UNSET", "line 3: the variable UNSET_TOKEN is not set"),
        (
            "allowed_channels",
            "allowed_chanels",
            "line 4: `allowed_chanels`.*did you mean allowed_channels",
        ),
        ('"123"', '"general"', "line 4: allowed_channels: give numeric ids"),
        (
            'allowed_users = ["456", "789"]',
            "",
            r"line 2: .*neither users nor owners.*allowed_users = .*owners = ",
        ),
        ("[pool]", "[slack]", r"line 14: \[slack\] is not supported"),
        ("[pool]", "[gateway]", r"line 14: \[gateway\] is not supported"),
        ("[pool]", "[hooks]", "line 14: `hooks`"),
        ("= 24", "= 24h", "line 16"),
        (
            "= 24",
            '= 24\n[[cron.jobs]]\nchannel = 1\nmessage = "x"\nschedule = "@daily"',
            "line 20: schedule",
        ),
        ("= 24", "= 24\n[stt]\nenabled = true", "line 17: .*api_key"),
    ],
)
def test_openab_11_and_17_a_wrong_file_names_its_line(tmp_path, old, new, complaint):
    with pytest.raises(Misconfigured, match=complaint):
        load(tmp_path, FILE.replace(old, new))
