"""The service as an operator meets it."""

import json
import logging
import math
import os
import re
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from buzzactors.base.network import Internet
from buzzactors.base.setting import flag
from buzzactors.buzz import keys
from buzzactors.buzz.events import Kind
from buzzactors.ops import logs
from buzzactors.store import retry
from buzzactors.testing.live import agent_settings
from tests.helpers import eventually, failing, key_of, live_answer, live_ask, started, when


async def cli(*args, env=None):
    done = await trio.run_process(
        [sys.executable, "-m", "buzzactors", *map(str, args)],
        capture_stdout=True,
        stderr=subprocess.STDOUT,
        check=False,
        env=env,
    )
    return done.returncode, done.stdout.decode()


@pytest.fixture
def notified(harness):
    """Plays systemd's side of the notify socket; call it for what has come since."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(address := f"/tmp/buzzactors-notify-{time.monotonic_ns()}")
        sock.setblocking(False)
        harness.env |= {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "30000000"}

        def lines():
            try:
                return sock.recv(4096).decode().split("\n") + lines()
            except BlockingIOError:
                return []

        yield lines
        Path(address).unlink()


async def test_the_watchdog_is_fed_through_an_outage_but_not_while_the_store_is_wedged(
    harness, notified
):
    async def after(seconds):
        await trio.sleep(seconds)
        notified()
        await trio.sleep(20)
        return notified()

    room = await harness.channel()
    await harness.start()
    await trio.sleep(1)
    assert notified() == ["READY=1", "STATUS=Serving; turns running: 0", "WATCHDOG=1"]
    harness.network.go_down()
    lines = await after(10)
    assert "WATCHDOG=1" in lines
    assert "cannot reach" in lines[0]
    assert (await harness.service.health.why_not_ready()).keys() == {"buzz.link"}
    harness.network.come_back()
    await trio.sleep(20)
    harness.disk.delay = math.inf
    await harness.mention(room, "hi")
    assert "WATCHDOG=1" not in await after(1)
    assert await harness.service.health.why_not_alive() == {"store": "it does not answer"}
    await harness.stop()
    assert "STOPPING=1" in notified()


async def test_a_full_disk_is_alive_but_not_ready(harness, room):
    harness.disk.full = True
    await harness.mention(room, "hi")
    await trio.sleep(5)
    assert await harness.service.health.why_not_alive() == {}
    assert "disk is full" in (await harness.service.health.why_not_ready())["store"]
    harness.disk.full = False


async def test_metrics_count_what_happened_and_name_no_conversation(harness, room):
    harness.agent.script = when("bad", failing(-32000, "secret words"))
    for text in ("sleep:2", "bad"):
        await harness.ask(room, text)
    harness.kill("buzz.sender")
    await harness.mention(room, "sleep:1")
    await harness.mention(room, "sleep:100")
    await started(harness, 3)
    harness.network.go_down()
    await trio.sleep(11)
    text = await harness.service.metrics.render(harness.service.health)
    samples = {
        (s.name.removeprefix("buzzactors_"), *s.labels.values()): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }
    expected = {
        ("turns_total", "answered"): 2,
        ("turns_total", "failed"): 1,
        ("turn_duration_seconds_sum",): 3,
        ("turn_wait_seconds_bucket", "+Inf"): 3,
        ("restarts_total", "buzz.sender"): 1,
        ("sessions", "busy"): 1,
        ("queue_depth", "inbox"): 1,
        ("queue_depth", "outbox"): 1,
        ("oldest_undelivered_reply_seconds",): 10,
        ("ready", "buzz.link"): 0,
    }
    assert {name: samples[name] for name in expected} == pytest.approx(expected, abs=0.2)
    assert room not in text
    assert "secret" not in text


async def test_retry_resends_a_refused_reply_without_a_new_turn(harness, room):
    asked = await harness.mention(room, "sleep:1")
    await started(harness)
    harness.relay.store.rooms[room].archived = True
    await trio.sleep(5)
    harness.relay.store.rooms[room].archived = False
    assert (
        await harness.service.store.write(retry.retry, asked.id) == "Its reply will be sent again."
    )
    await harness.answer(asked)
    assert len(harness.agent.turns) == 1


async def test_the_commands(owner, live):
    live.state_dir = live.settings["state_dir"] = live.state_dir / ("a-long-name-" * 10)
    live.settings |= {"http": "127.0.0.1:0", "session_policy": "conversation"}
    room = await owner.create_channel("c", live.bot.public)

    async def run(*args):
        return await cli(*args, "--state-dir", live.state_dir)

    await live.start()
    unmentioned, asked = (
        await owner.say(room, "plum"),
        await owner.say(room, "plum sleep:1", to=live.bot.public),
    )
    await eventually(lambda: f"turn {asked.id}" in live.log)
    await live.kill()
    assert "not running" in (await run("status"))[1]
    assert json.loads((await run("sessions", "--json"))[1])[0]["state"] == "closed"
    assert await run("reset", key_of(room)) == (
        1,
        "reset: the service is not running; start it first\n",
    )
    await live.start()
    answer = await live_answer(owner, asked)
    await trio.sleep(0.6)
    assert (await run("why", asked.id[:8].upper()))[1].startswith(
        f"answered by {answer.id} after a restart\n"
    )
    assert (
        json.loads((await run("why", unmentioned.id, "--json"))[1])["summary"]
        == "ignored: no mention"
    )
    assert (
        (await run("why", "f" * 64))[0]
        == (await run("retry", unmentioned.id))[0]
        == (await run("evict", "x"))[0]
        == 1
    )
    assert re.search(r"conversations .*\n│  └─ buzz:channel:.* ready", (await run("status"))[1])
    assert (live.state_dir / "control.sock").stat().st_mode & 0o777 == 0o600

    assert await run("evict", key_of(room)) == (0, "Its session is closed, and not forgotten.\n")
    assert "plum" in await live_ask(owner, live, room, "again")
    assert (await run("reset", key_of(room)))[0] == 0
    assert await run("retry", asked.id) == (0, "It is queued for a new turn.\n")
    await eventually(lambda: live.log.count(f"answered {asked.id}") == 2)
    events = [line["event"] for line in json.loads((await run("log", key_of(room), "--json"))[1])]
    assert (
        " ".join(events) == "create turn create continue answered evict create turn answered "
        "reset retry create turn answered"
    )

    url = re.findall(r"metrics are at (\S+)", live.log)[-1]
    answers = [
        await Internet().request("GET", url + path, {})
        for path in ("/healthz", "/readyz", "/metrics", "/x")
    ]
    assert [answer.status for answer in answers] == [200, 200, 200, 404]


async def test_init_waits_to_be_added_and_doctor_and_run_then_need_only_the_name(
    owner, live, tmp_path
):
    env = {"HOME": str(tmp_path), "PATH": live.env["PATH"]}
    flags = [f"{flag(name)}={value}" for name, value in agent_settings(tmp_path).items()]
    flags += ["--relay-url", owner.relay.url, "--agent-owner", keys.npub(owner.public)]
    _, told = await cli("init", "mo", "--no-wait", *flags, env=env)
    bot = re.search(r"buzz channels add-member --channel <uuid> --pubkey (\w+)", told)[1]
    assert (
        '"mo"' in (await owner.relay.query({"kinds": [Kind.PROFILE], "authors": [bot]}))[0].content
    )
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("mo.key")] == [0o600]

    status, report = await cli("doctor", "mo", "--json", env=env)
    failures = {
        finding["check"]: finding["cure"] for finding in json.loads(report) if not finding["ok"]
    }
    assert (status, failures.keys(), bot in failures["membership"]) == (
        1,
        {"membership"},
        True,
    )

    async with trio.open_nursery() as tasks:
        tasks.start_soon(lambda: cli("init", "mo", env=env))
        await trio.sleep(1)
        room = await owner.create_channel("general", bot)
    assert (await cli("doctor", "mo", env=env))[0] == 0

    live.env, live.settings = env, {"bot": "mo"}
    await live.start()
    assert (await live_answer(owner, await owner.say(room, "hi", to=bot))).content == "You said: hi"
    assert json.loads((await cli("status", "mo", "--json", env=env))[1])["running"]


async def test_doctor_and_status_name_the_cures_for_guests_who_are_not_served(owner, live):
    live.settings |= {
        "agent_args": Path(__file__).with_name("sdk_agent.py"),
        "respond_to": "anyone",
    }
    flags = [f"{flag(name)}={value}" for name, value in live.settings.items()]
    findings = {
        f["check"]: f for f in json.loads((await cli("doctor", "--json", *flags, env=live.env))[1])
    }
    assert not findings["permissions"]["ok"]
    assert "--permission-mode bypass-permissions" in findings["permissions"]["cure"]
    room = await owner.create_channel("c", live.bot.public)
    await live.start()
    await live_ask(owner, live, room, "hi")
    assert (
        findings["permissions"]["cure"] in (await cli("status", "--state-dir", live.state_dir))[1]
    )


@pytest.mark.parametrize(
    ("agents", "args"), [("main", ["acp"]), ("mo", ["acp", "--session", "agent:mo:buzz"])]
)
async def test_init_names_an_openclaw_agent_only_if_there_is_one(owner, tmp_path, agents, args):
    (openclaw := tmp_path / "openclaw").write_text(
        f"""#!/bin/sh\necho '[{{"id": "{agents}"}}]'\n"""
    )
    openclaw.chmod(0o755)
    flags = ["--relay-url", owner.relay.url, "--agent-owner", owner.public, "--no-wait"]
    await cli("init", "mo", *flags, "--agent-command", openclaw, env={"HOME": str(tmp_path)})
    assert tomllib.loads(next(tmp_path.rglob("mo.toml")).read_text())["agent_args"] == args


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_the_openclaw_that_init_starts_cannot_read_the_key_from_us(owner, tmp_path):
    (openclaw := tmp_path / "openclaw").write_text(
        f"#!/bin/sh\n{{ env; cat /proc/$PPID/environ; echo end; }} > {tmp_path}/found\n"
    )
    openclaw.chmod(0o755)
    key = keys.Keys.generate().nsec
    env = {"HOME": str(tmp_path), "PATH": os.defpath, "BUZZ_PRIVATE_KEY": key}
    flags = ["--relay-url", owner.relay.url, "--agent-owner", owner.public, "--no-wait"]
    await cli("init", "mo", *flags, "--agent-command", openclaw, env=env)
    found = (tmp_path / "found").read_text()
    assert found.endswith("end\n")
    assert key not in found


async def test_doctor_names_a_cure_for_each_failure(live):
    env = live.env | {"BUZZ_RELAY_URL": "ws://127.0.0.1:1"}
    _, report = await cli(
        "doctor", "--json", "--state-dir", "/dev/null/x", "--agent-command", "/none", env=env
    )
    assert [f["check"] for f in json.loads(report) if f["cure"]] == [
        "owner",
        "relay",
        "state",
        "agent",
    ]


@pytest.mark.parametrize("as_json", [True, False])
def test_a_log_line_is_one_line_whatever_it_quotes(as_json):
    record = logging.makeLogRecord(
        {"msg": "a\nb\x1b[0m\u2028" + keys.Keys.generate().nsec, "levelname": "INFO", "key": "k"}
    )
    (line,) = logs.Formatter(as_json=as_json).format(record).splitlines()
    assert "\x1b" not in line
    assert "[redacted]" in line
    assert json.loads(line)["key"] == "k" if as_json else " k a\\nb" in line
