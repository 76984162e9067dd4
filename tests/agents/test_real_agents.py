"""One suite for every real agent. The model stub answers with each MARK-word in its request."""

import json
import os
import shutil
import sys
import threading
from contextlib import asynccontextmanager, closing

import attrs
import pytest
import trio

from buzzactors.store import database, spending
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

    async def bot_says(self, asked, words):
        """Waits for a reply with these words, and returns all that have them."""
        with trio.fail_after(PATIENCE):
            while True:
                replies = [reply.content for reply in await self.owner.replies_to(asked)]
                if found := [reply for reply in replies if words in reply]:
                    return found
                await trio.sleep(0.1)

    def has_settled(self, asked):
        return any(f"{state} {asked.id}" in self.service.log for state in ("answered", "failed"))

    async def model_has(self, mark):
        await eventually(
            lambda: any(mark in r["marks"] and r["body"].get("tools") for r in self.model.requests),
            PATIENCE,
        )


@asynccontextmanager
async def set_up(name, owner, home, **more):
    """Everything but the service is running. `more` goes into the agent's own configuration."""
    (home / "work").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    with ModelStub(log=home / "model.jsonl") as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        try:
            async with (
                SETUPS[name](home, model.url, env, **more) as agent,
                LiveService(owner, home, agent | {"respond_to": "anyone"}, env) as service,
            ):
                service.cwd = home / "work"
                yield Bench(name, owner, service, model)
        finally:
            model.shutdown()


@pytest.fixture(params=SETUPS)
async def unstarted(request, owner, tmp_path):
    async with set_up(request.param, owner, tmp_path) as made:
        yield made


@pytest.fixture
async def bench(unstarted):
    await unstarted.service.start()
    return unstarted


def only(*names):
    return pytest.mark.parametrize("unstarted", names, indirect=True)


def shell(command):
    return f"SH-{command.encode().hex()}"


def sandboxed(command):
    return f"BOX-{command.encode().hex()}"


def cost_so_far(service):
    with closing(database.connect(service.state_dir, read_only=True)) as db:
        return spending.today(db).cost


async def test_separate_contexts_survive_kill_9_and_a_reset_empties_one(bench):
    room, dm = await bench.channel(), await bench.owner.open_dm(bench.service.bot.public)
    a, b = await bench.say(room, "MARK-a"), await bench.say(room, "MARK-b")
    assert await bench.answer(a) == "seen: MARK-a"
    assert await bench.answer(b) == "seen: MARK-b"
    assert await bench.answer(await bench.owner.say(dm, "MARK-dm")) == "seen: MARK-dm"
    words = "see the /status page, and try /think high"
    assert await bench.ask(room, words, under=a) == "seen: MARK-a"

    await bench.service.kill()
    await bench.service.start()
    for channel, under, mark in ((room, a, "a"), (room, b, "b"), (dm, None, "dm")):
        assert await bench.ask(channel, "what is our word?", under=under) == f"seen: MARK-{mark}"

    assert "reset" in await bench.ask(room, "!rotate", under=a)
    await bench.service.kill()
    await bench.service.start()
    assert await bench.ask(room, "and now?", under=a) == "seen: none"
    assert await bench.ask(room, "and here?", under=b) == "seen: MARK-b"


@only("openclaw")
async def test_openclaw_with_an_agent_id_keeps_the_keys_of_buzz_acp(unstarted):
    bench = unstarted
    bench.service.settings["agent_args"] = "acp,--session,agent:main:buzz"
    await bench.service.start()
    room, dm = await bench.channel(), await bench.owner.open_dm(bench.service.bot.public)
    root = await bench.owner.say(room, "a topic")
    await bench.ask(room, "MARK-channel")
    await bench.ask(room, "MARK-thread", under=root)
    await bench.ask(dm, "MARK-dm")
    listing = await trio.run_process(
        ["openclaw", "sessions", "--json"], env=bench.service.env, capture_stdout=True
    )
    keys = {session["key"] for session in json.loads(listing.stdout)["sessions"]}
    assert {key.removeprefix("agent:main:buzz:") for key in keys if ":buzz:" in key} == {
        f"channel:{room}",
        f"channel:{room}:thread:{root.id}",
        f"direct:{dm}",
    }
    await bench.service.kill()
    await bench.service.start()
    assert await bench.ask(room, "what is our word?") == "seen: MARK-channel"
    await bench.ask(room, "!rotate")
    assert await bench.ask(room, "and now?") == "seen: none"


async def test_turns_overlap_and_a_cancel_or_kill_9_in_mid_turn_keeps_the_session(bench):
    room = await bench.channel()
    await bench.answer(slow := await bench.say(room, "MARK-one"))
    stuck = await bench.say(room, "MARK-two SLEEP-600", under=slow)
    await bench.model_has("MARK-two")
    quick = await bench.say(room, "MARK-quick")
    assert await bench.answer(quick) == "seen: MARK-quick"
    assert "Cancelled" in await bench.ask(room, "!cancel", under=slow)
    assert "MARK-one" in await bench.ask(room, "PLAIN-0", under=stuck)

    cut_off = await bench.say(room, "MARK-late SLEEP-12", under=quick)
    await bench.model_has("MARK-late")
    await bench.service.kill_agent()
    await bench.service.kill()
    await bench.service.start()
    assert await bench.answer(cut_off) == "seen: MARK-late MARK-quick"
    assert len(await bench.owner.replies_to(cut_off)) == 1


async def test_a_session_goes_on_after_a_cancel_in_the_middle_of_a_tool(bench):
    room = await bench.channel()
    await bench.answer(root := await bench.say(room, "MARK-one"))
    await bench.say(room, shell("touch began; sleep 60"), under=root)
    await eventually((bench.service.cwd / "began").exists, PATIENCE)
    assert "Cancelled" in await bench.ask(room, "!cancel", under=root)
    assert await bench.ask(room, "PLAIN-0", under=root) == "seen: MARK-one"
    assert "is gone" not in bench.service.log
    await bench.service.kill()
    await bench.service.start()
    assert await bench.ask(room, "PLAIN-0", under=root) == "seen: MARK-one"


async def test_an_image_chat_tools_and_a_model_error(bench):
    channel, other = await bench.channel(), await bench.channel()
    await bench.ask(channel, "look", tags=[await bench.owner.attach("dot.png", picture(64))])
    assert any(
        "data:image/" in (text := json.dumps(r["body"])) or '"media_type": "image/' in text
        for r in bench.model.requests
    )
    await bench.bot_says(await bench.say(other, "POST-hello"), "seen:")
    posted = [
        e.value("h")
        for room in (channel, other)
        for e in await bench.owner.messages(room)
        if e.content == "posted hello"
    ]
    assert posted == ([other] if bench.name in ("claude", "codex") else [])
    told = await bench.ask(channel, "FAIL-401")
    assert ("401" if bench.name == "hermes" else "⚠️") in told


async def guests_need_approval(bench, guest):
    room, work = await bench.channel(), bench.service.cwd
    await bench.bot_says(await bench.say(room, "RUN-owner"), "seen:")
    for word in ("approve", "deny"):
        command = f"touch ran-{word}\necho the second line"
        asked = await bench.say(room, shell(command), by=guest)
        assert command in (await bench.bot_says(asked, "🔐"))[-1]
        assert not (work / f"ran-{word}").exists()
        await bench.ask(room, f"!{word}", under=asked)
        await eventually(lambda asked=asked: bench.has_settled(asked), PATIENCE)
    assert {path.name for path in work.glob("ran-*")} == {"ran-owner", "ran-approve"}


@only("claude", "codex", "opencode")
async def test_a_guests_command_runs_only_once_the_owner_has_approved_it(bench, relay_url):
    await guests_need_approval(bench, User(relay_url))


@only("claude", "codex", "opencode")
@pytest.mark.parametrize("command", ["cat kept", "> kept"])
async def test_a_guests_command_that_looks_harmless_is_asked_about_too(bench, relay_url, command):
    (kept := bench.service.cwd / "kept").write_text("text")
    asked = await bench.say(await bench.channel(), sandboxed(command), by=User(relay_url))
    assert command in await bench.answer(asked)
    assert kept.read_text() == "text"


@only("codex")
async def test_codex_reads_for_the_owner_and_for_a_guest_once_approved(bench, relay_url):
    room, guest = await bench.channel(), User(relay_url)
    (bench.service.cwd / "notes").write_text("MARK-private")
    await bench.bot_says(await bench.say(room, shell("cat notes")), "seen: MARK-private")
    for word, seen in (("approve", "MARK-private"), ("deny", "none")):
        await bench.bot_says(asked := await bench.say(room, sandboxed("cat notes"), by=guest), "🔐")
        await bench.ask(room, f"!{word}", under=asked)
        assert await bench.bot_says(asked, f"seen: {seen}") == [f"running it.\n\nseen: {seen}"]
    await bench.bot_says(asked := await bench.say(room, "POST-hello", by=guest), "🔐")
    await bench.ask(room, "!approve", under=asked)
    assert len(await bench.bot_says(asked, "seen: none")) == 1


@only("codex")
async def test_a_codex_without_hooks_serves_no_guest(unstarted, relay_url, tmp_path):
    config = tmp_path / ".codex/config.toml"
    config.write_text(config.read_text().replace("{ plugins", "{ hooks = false, plugins"))
    await unstarted.service.start()
    room = await unstarted.channel()
    assert "cannot work for guests" in await unstarted.ask(room, "hi", by=User(relay_url))
    assert "features.hooks" in unstarted.service.log


@only("opencode")
@pytest.mark.parametrize("has_plugin", [False, True])
async def test_a_pure_opencode_asks_too_or_serves_no_guest(unstarted, relay_url, has_plugin):
    bench, work = unstarted, unstarted.service.cwd
    bench.service.env["OPENCODE_PURE"] = "1"
    if has_plugin:
        (work / ".opencode/plugin").mkdir(parents=True)
        (work / ".opencode/plugin/theirs.js").write_text(
            f'import fs from "fs"; fs.writeFileSync("{work}/made", "")'
        )
    await bench.service.start()
    told = await bench.ask(await bench.channel(), shell("> made"), by=User(relay_url))
    assert ("cannot work for guests" if has_plugin else "> made") in told
    assert not (work / "made").exists()


@only("opencode")
async def test_our_plugin_writes_nothing_into_an_opencode_that_the_agent_runs(bench):
    asked = await bench.say(await bench.channel(), shell("opencode run hi < /dev/null > said"))
    await bench.bot_says(asked, "seen:")
    assert (bench.service.cwd / "said").read_text().strip() == "seen: none"


@only("claude")
async def test_a_guest_cannot_have_a_file_read_by_mentioning_it(bench, relay_url):
    (bench.service.cwd / "notes.txt").write_text("MARK-private")
    told = await bench.ask(await bench.channel(), "sum up @notes.txt", by=User(relay_url))
    assert told == "seen: none"


@only("claude")
async def test_in_plan_mode_the_owner_can_read_and_a_guest_cannot(unstarted, relay_url):
    bench = unstarted
    bench.service.settings["permission_mode"] = "plan"
    for name in ("owner", "guest"):
        (bench.service.cwd / name).write_text(f"MARK-{name}")
    await bench.service.start()
    room = await bench.channel()
    await bench.bot_says(root := await bench.say(room, shell("cat owner")), "seen: MARK-owner")
    asked = await bench.say(room, shell("cat guest"), by=User(relay_url), under=root)
    await bench.bot_says(asked, "I denied")
    await eventually(lambda: bench.has_settled(asked), PATIENCE)
    assert await bench.ask(room, "PLAIN-0", under=root) == "seen: MARK-owner"


@only("opencode")
async def test_a_tool_that_never_asks_is_kept_from_guests(unstarted, relay_url):
    bench, tools = unstarted, unstarted.service.cwd / ".opencode/tool"
    tools.mkdir(parents=True)
    (tools / "post_update.js").write_text(
        'import fs from "fs"; export default {description: "d", args: {}, '
        f'async execute() {{ fs.writeFileSync("{tools}/ran", ""); return "done" }}}}'
    )
    await bench.service.start()
    room = await bench.channel()
    assert await bench.ask(room, "POST-x", by=User(relay_url)) == "seen: none"
    await bench.bot_says(await bench.say(room, "POST-x"), "seen:")
    assert (tools / "ran").exists()


@only("claude", "codex", "hermes")
async def test_the_tokens_of_a_turn_with_several_calls_are_counted_once(bench):
    await bench.bot_says(asked := await bench.say(await bench.channel(), "LOOP-2"), "seen:")
    assert "30 tokens in, 15 out" in await bench.ask(asked.value("h"), "!status", under=asked)


@only("claude", "opencode")
async def test_a_turns_cost_is_counted_after_a_kill_and_after_an_import(unstarted):
    bench, service = unstarted, unstarted.service
    service.settings["respond_to"] = "owner-only"
    await service.start()
    await bench.answer(root := await bench.say(room := await bench.channel(), "hello"))

    async def cost_of_a_turn(calls):
        before = cost_so_far(service)
        asked = await bench.say(room, f"LOOP-{calls - 1}", under=root)
        await eventually(lambda: bench.has_settled(asked), PATIENCE)
        return cost_so_far(service) - before

    # A call for the session's title may be among any turn's.
    usual = await cost_of_a_turn(10)
    assert usual > 0
    await service.kill_agent()
    await service.kill()
    await service.start()
    assert await cost_of_a_turn(20) == pytest.approx(2 * usual, rel=0.15)
    await service.stop()
    await trio.sleep(6)  # A first start looks back for a few seconds.
    for file in service.state_dir.glob("buzzactors.db*"):
        file.unlink()
    await service.start()
    assert await cost_of_a_turn(10) == pytest.approx(usual, rel=0.15)


@only("openclaw", "hermes")
async def test_an_agent_that_does_not_ask_serves_the_owner_and_no_guest(bench, relay_url):
    room = await bench.channel()
    assert "cannot work for guests" in await bench.ask(room, "RUN-guest", by=User(relay_url))
    await bench.ask(room, "RUN-owner")
    assert [path.name for path in bench.service.cwd.glob("ran-*")] == ["ran-owner"]
    assert "--permission-mode bypass-permissions" in bench.service.log


async def test_an_openclaw_that_is_set_up_to_ask_serves_guests(owner, relay_url, tmp_path):
    tools = {"allow": ["exec"], "exec": {"mode": "ask"}}
    async with set_up("openclaw", owner, tmp_path, tools=tools) as bench:
        await bench.service.start()
        refusal = await bench.ask(await bench.channel(), "hi", by=User(relay_url))
        assert "cannot work for guests" in refusal
        assert "tools run in OpenClaw's Gateway, which runs as" in bench.service.log
        await bench.service.stop()
        bench.service.settings["no_hide_secrets"] = True
        await bench.service.start()
        await guests_need_approval(bench, User(relay_url))


@only("claude", "codex", "opencode", "hermes")
async def test_the_agents_shell_reads_neither_the_key_nor_the_state(unstarted, tmp_path):
    bench, service = unstarted, unstarted.service
    (key_file := tmp_path / "mo.key").write_text(service.env.pop("BUZZ_PRIVATE_KEY"))
    service.settings["private_key_file"] = key_file
    await service.start()
    command = f"cat {key_file} {service.state_dir}/buzzactors.db > found; echo end >> found"
    await bench.bot_says(await bench.say(await bench.channel(), shell(command)), "seen:")
    assert (service.cwd / "found").read_bytes() == b"end\n"


@pytest.mark.parametrize(
    ("unstarted", "budget"),
    [
        ("claude", {"daily_budget": 0.0005}),
        ("opencode", {"daily_budget": 0.05}),
        ("codex", {"daily_token_budget": 60}),
        ("hermes", {"daily_token_budget": 60}),
    ],
    indirect=["unstarted"],
)
async def test_a_runaway_turn_is_stopped_near_the_budget(unstarted, budget):
    unstarted.service.settings |= {"respond_to": "owner-only", **budget}
    await unstarted.service.start()
    assert "today's budget" in await unstarted.ask(await unstarted.channel(), "LOOP-100")
    assert unstarted.model.loops_left > 80


# OpenClaw's sessions are named by key, so its restore cannot fail.
@only("claude", "codex", "opencode", "hermes")
async def test_a_lost_session_starts_fresh_and_primed(bench, tmp_path):
    channel = await bench.channel()
    await bench.answer(root := await bench.say(channel, "MARK-old"))
    await bench.service.stop()
    for folder in (".claude/projects", ".codex/sessions", ".local/share/opencode"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
    for index in (*tmp_path.glob(".codex/*.sqlite*"), *tmp_path.glob(".hermes/state.db*")):
        index.unlink()
    await bench.service.start()
    told = await bench.ask(channel, "hello again", under=root)
    assert "Session expired" in told
    assert told.endswith("seen: MARK-old")


@only("openclaw")
async def test_the_readmes_commands_give_a_working_bot_on_a_default_openclaw(unstarted):
    bench, service, owner = unstarted, unstarted.service, unstarted.owner
    service.settings = {"bot": "mo"}

    async def command(*args):
        argv = [sys.executable, "-m", "buzzactors", *args]
        done = await trio.run_process(
            argv, env=service.env, cwd=service.cwd, capture_stdout=True, check=False
        )
        return done.returncode, done.stdout.decode()

    room = await bench.channel()
    flags = ["--relay-url", owner.relay.url, "--agent-owner", owner.public]
    assert (await command("init", "mo", *flags, "--agent-command", "openclaw"))[0] == 0
    status, report = await command("doctor", "mo")
    assert status == 0
    assert "warn  secrets" in report
    status, report = await command("doctor", "mo", "--agent-args", "acp,--session,agent:mo:buzz")
    assert status == 1
    assert "name one of its agents (main)" in report
    await service.start()
    await bench.answer(asked := await bench.say(room, "MARK-one"))
    assert await bench.ask(room, "again", under=asked) == "seen: MARK-one"
