"""One suite for every real agent. The model stub answers with each MARK-word in its request."""

import json
import os
import shutil
import threading

import attrs
import pytest
import trio

from buzzactors.testing.live import LiveService
from buzzactors.testing.users import User
from tests.agents.model_stub import ModelStub
from tests.agents.setups import SETUPS
from tests.helpers import eventually, live_answer, picture

pytestmark = pytest.mark.agents
PATIENCE = 120


@attrs.frozen
class Bench:
    name: str
    owner: User
    service: LiveService
    model: ModelStub

    async def channel(self, name="c"):
        return await self.owner.create_channel(name, self.service.bot.public)

    async def say(self, channel, text, by=None, **more):
        return await (by or self.owner).say(channel, text, to=self.service.bot.public, **more)

    async def answer(self, asked):
        return (await live_answer(self.owner, asked, PATIENCE)).content

    async def ask(self, channel, text, **more):
        return await self.answer(await self.say(channel, text, **more))

    async def model_has(self, mark):
        await eventually(
            lambda: any(mark in r["marks"] and r["body"].get("tools") for r in self.model.requests),
            PATIENCE,
        )


@pytest.fixture(params=SETUPS)
async def bench(request, owner, tmp_path):
    (tmp_path / "work").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    with ModelStub(log=tmp_path / "model.jsonl") as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        async with (
            SETUPS[request.param](tmp_path, model.url, env) as agent,
            LiveService(owner, tmp_path, agent | {"respond_to": "anyone"}, env) as service,
        ):
            service.cwd = tmp_path / "work"
            await service.start()
            yield Bench(request.param, owner, service, model)
        model.shutdown()


async def test_separate_contexts_survive_kill_9_and_a_reset_empties_one(bench):
    a, b = await bench.channel("a"), await bench.channel("b")
    dm = await bench.owner.open_dm(bench.service.bot.public)
    root = await bench.owner.say(a, "a topic")
    assert await bench.ask(a, "MARK-a") == "seen: MARK-a"
    assert await bench.ask(b, "MARK-b") == "seen: MARK-b"
    assert await bench.ask(a, "MARK-thread", under=root) == "seen: MARK-thread"
    assert await bench.answer(await bench.owner.say(dm, "MARK-dm")) == "seen: MARK-dm"
    assert await bench.ask(a, "see the /status page, and try /think high") == "seen: MARK-a"
    if bench.name == "openclaw":
        listing = await trio.run_process(
            ["openclaw", "sessions", "--json"], env=bench.service.env, capture_stdout=True
        )
        keys = {
            session["key"].removeprefix("agent:main:buzz:")
            for session in json.loads(listing.stdout)["sessions"]
        }
        assert keys == {
            f"channel:{a}",
            f"channel:{b}",
            f"channel:{a}:thread:{root.id}",
            f"direct:{dm}",
        }

    await bench.service.kill()
    await bench.service.start()
    for channel, under, mark in (
        (a, None, "a"),
        (b, None, "b"),
        (a, root, "thread"),
        (dm, None, "dm"),
    ):
        assert await bench.ask(channel, "what is our word?", under=under) == f"seen: MARK-{mark}"

    assert "reset" in await bench.ask(a, "!rotate")
    await bench.service.kill()
    await bench.service.start()
    assert await bench.ask(a, "and now?") == "seen: none"
    assert await bench.ask(a, "and here?", under=root) == "seen: MARK-thread"


async def test_turns_overlap_and_a_cancel_or_kill_9_in_mid_turn_keeps_the_session(bench):
    slow, quick = await bench.channel("slow"), await bench.channel("quick")
    await bench.ask(slow, "MARK-one")
    stuck = await bench.say(slow, "MARK-two SLEEP-600")
    await bench.model_has("MARK-two")
    assert await bench.ask(quick, "MARK-quick") == "seen: MARK-quick"
    await bench.say(slow, "!cancel")
    assert "Cancelled" in await bench.answer(stuck)
    assert "MARK-one" in await bench.ask(slow, "PLAIN-0")

    cut_off = await bench.say(quick, "MARK-late SLEEP-12")
    await bench.model_has("MARK-late")
    await bench.service.kill_agent()
    await bench.service.kill()
    await bench.service.start()
    assert await bench.answer(cut_off) == "seen: MARK-late MARK-quick"
    assert len(await bench.owner.messages(quick)) == 4


async def test_an_image_chat_tools_permissions_and_a_model_error(bench, relay_url, tmp_path):
    guest, channel, other = User(relay_url), await bench.channel(), await bench.channel()
    await bench.ask(other, "look", tags=[await bench.owner.attach("dot.png", picture(64))])
    assert any(
        "data:image/" in (text := json.dumps(r["body"])) or '"media_type": "image/' in text
        for r in bench.model.requests
    )

    await bench.ask(channel, "so that both sessions are open")
    asked = await bench.say(other, "POST-hello")
    with trio.fail_after(PATIENCE):
        while not any("seen:" in reply.content for reply in await guest.replies_to(asked)):
            await trio.sleep(0.1)
    posted = [
        e.value("h")
        for room in (channel, other)
        for e in await guest.messages(room)
        if e.content == "posted hello"
    ]
    assert posted == [other] * (bench.name in ("claude", "codex"))

    await bench.ask(channel, "RUN-owner")
    for word in ("approve", "deny"):
        root = await guest.say(channel, "a topic")
        asked = await bench.say(channel, f"RUN-{word}", by=guest, under=root)
        assert "permission" in await bench.answer(asked)
        await bench.ask(channel, f"!{word}", under=root)
        with trio.fail_after(PATIENCE):
            while len(await guest.replies_to(asked)) < 2:
                await trio.sleep(0.1)
    assert {path.name for path in (tmp_path / "work").glob("ran-*")} == {"ran-owner", "ran-approve"}
    told = await bench.ask(await bench.channel("broken"), "FAIL-401")
    assert "⚠️" in told


# OpenClaw's sessions are named by key, so its restore cannot fail.
@pytest.mark.parametrize("bench", ["claude", "codex", "opencode"], indirect=True)
async def test_a_lost_session_starts_fresh_and_primed(bench, tmp_path):
    channel = await bench.channel()
    root = await bench.owner.say(channel, "a topic")
    await bench.ask(channel, "MARK-old", under=root)
    await bench.service.stop()
    for folder in (".claude/projects", ".codex/sessions", ".local/share/opencode"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
    for index in (tmp_path / ".codex").glob("*.sqlite*"):
        index.unlink()
    await bench.service.start()
    told = await bench.ask(channel, "hello again", under=root)
    assert "Session expired" in told
    assert told.endswith("seen: MARK-old")
