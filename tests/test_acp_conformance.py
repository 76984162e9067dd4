"""The client against the official SDK and schema, and the commands that only ask the agent."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.helpers import live_ask, offer_settings, shared_schema, started

SDK_AGENT = str(Path(__file__).with_name("sdk_agent.py"))


async def test_an_agent_on_the_official_sdk(owner, live):
    live.settings |= {"agent_args": SDK_AGENT, "model": "large", "mcp_command": "mcp"}
    room = await owner.create_channel("c", live.bot.public)
    await live.start()
    root = await owner.say(room, "topic")
    first = await live_ask(owner, live, room, "hi", under=root)
    await live.kill()
    await live.start()
    assert first.endswith(" yes")
    assert await live_ask(owner, live, room, "again", under=root) == first
    assert "warning" not in live.log


async def test_every_frame_fits_the_schema(harness):
    definitions = shared_schema("acp-v1.json")["$defs"]
    offer_settings(harness)
    room = await harness.channel()
    await harness.start(model="large", mcp_command="mcp", session_title="Mo")
    await harness.mention(room, "sleep:9")
    await started(harness)
    await harness.ask(room, "!cancel")
    harness.kill_child()
    await harness.ask(room, "again")
    await harness.ask(room, "!rotate")
    await harness.stop()
    by_method = {
        d["x-method"]: name
        for name, d in definitions.items()
        if "x-method" in d and "Response" not in name
    }
    for frame in harness.agent.received:
        jsonschema.validate(
            frame["params"], {"$ref": f"#/$defs/{by_method[frame['method']]}", "$defs": definitions}
        )
    assert len({frame["method"] for frame in harness.agent.received}) == 8


def ask_the_agent(*args):
    agent = ["--agent-command", sys.executable, "--agent-args", SDK_AGENT]
    return subprocess.run(
        [sys.executable, "-m", "buzzactors", *args, *agent],
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_models():
    found = json.loads(ask_the_agent("models", "--json").stdout)
    assert (found["agent"], found["unstable"]) == ({"name": "sdk", "version": "1.0"}, None)
    assert [option["value"] for option in found["stable"]["configOptions"][0]["options"]] == [
        "small",
        "large",
    ]


def test_auth_methods():
    assert json.loads(ask_the_agent("auth-methods", "--json").stdout)["methods"][0]["id"] == "token"


@pytest.mark.parametrize(("method", "status"), [("token", 0), ("other", 1)])
def test_authenticate(method, status):
    done = ask_the_agent("authenticate", "--method-id", method)
    assert (done.returncode, done.stderr) == (
        status,
        "--method-id: the agent offers token\n" * status,
    )
