import io
import json
from pathlib import Path

import pytest
import trio
from PIL import Image

from buzzactors.testing.agent import AgentError, echo


def key_of(channel, root=None, kind="channel"):
    return f"buzz:{kind}:{channel}" + (f":thread:{root.id}" if root else "")


def audit(harness, key):
    return [event for (event,) in harness.rows("SELECT event FROM audit WHERE key = ?", key)]


def texts(harness):
    return [turn.text for turn in harness.agent.turns]


def inbox_state(harness, event):
    """A message's state and the reason for it; None if it was never recorded."""
    rows = harness.rows("SELECT state, reason FROM inbox WHERE id = ?", event.id)
    return rows[0] if rows else None


async def ignored_because(harness, event):
    await harness.until(lambda: inbox_state(harness, event))
    state, reason = inbox_state(harness, event)
    assert state == "ignored"
    return reason


def when(word, action):
    """A script that echoes, unless the message has `word` in it."""

    async def script(turn):
        return await (action if word in turn.text else echo)(turn)

    return script


def failing(code, message, data=None):
    async def fail(_):
        raise AgentError(code, message, data)

    return fail


async def hang(_):
    await trio.sleep_forever()


async def started(harness, turns=1):
    await harness.until(lambda: len(harness.agent.turns) >= turns)


async def live_answer(user, asked, within=30):
    with trio.fail_after(within):
        while not (replies := await user.replies_to(asked)):
            await trio.sleep(0.03)
    return replies[0]


async def live_ask(user, service, channel, text, within=30, **more):
    asked = await user.say(channel, text, to=service.bot.public, **more)
    return (await live_answer(user, asked, within)).content


async def eventually(condition, within=10):
    with trio.fail_after(within):
        while not condition():
            await trio.sleep(0.02)


def offer_settings(harness):
    def option(id, category, *values):
        options = [{"value": value, "name": value} for value in values]
        return {"id": id, "category": category, "currentValue": values[0], "options": options}

    modes = [{"id": id} for id in ("auto", "default", "acceptEdits", "bypassPermissions")]
    harness.agent.session_fields = {
        "configOptions": [
            option("m", "model", "small", "large", "tiny"),
            option("e", "thought_level", "low", "high"),
        ],
        "modes": {"currentModeId": "auto", "availableModes": modes},
    }


def shared_schema(name):
    """The protocols' own schemas are not ours to ship; they are used if they lie beside us."""
    path = Path(__file__).parents[2] / "shared" / "schemas" / name
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/schemas")
    return json.loads(path.read_text())


def picture(side, **options):
    Image.new("RGB", (side, side // 2), "teal").save(data := io.BytesIO(), "PNG", **options)
    return data.getvalue()
