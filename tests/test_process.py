"""The service as a real process: sockets, signals, SIGKILL and the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from buzzactors.buzz.keys import Keys
from tests.helpers import eventually, live_answer, live_ask

SPAWNING_AGENT = """
import os, subprocess, sys
from buzzactors.testing import echo_agent

async def script(turn):
    if turn.text == "spawn":
        daemon = ["/bin/sh", "-c", "sleep 60 & echo $!"]
        child = subprocess.Popen(daemon, env={}, start_new_session=True, stdout=subprocess.PIPE)
        turn.say(child.stdout.readline().decode())
    else:
        found = [repr(os.environ)]
        for name in ("environ", "cmdline"):
            try:
                found.append(repr(open(f"/proc/{os.getppid()}/{name}", "rb").read()))
            except PermissionError:
                pass
        open(turn.text, "w").write("".join(found))
        print("stderr of the child", file=sys.stderr, flush=True)
        turn.say("done")

echo_agent.main(script)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def use_spawning_agent(live, folder):
    (folder / "agent.py").write_text(SPAWNING_AGENT)
    live.settings["agent_args"] = f"{folder / 'agent.py'},{folder / 'agent'}"


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


async def test_fault_2_conversations_survive_kill_9_and_sigterm_exits_0(owner, live):
    a, b = [await owner.create_channel(name, live.bot.public) for name in "ab"]
    await live.start()
    dm = await owner.open_dm(live.bot.public)
    assert (await live_answer(owner, await owner.say(dm, "fig"), within=5)).thread_root == ""
    apple = await live_answer(owner, await owner.say(a, "apple", to=live.bot.public))
    pear = await live_answer(owner, await owner.say(b, "pear", to=live.bot.public))
    cut_off = await owner.say(a, "sleep:1", to=live.bot.public, under=apple)
    await eventually(lambda: f"turn {cut_off.id}" in live.log)
    await live.kill()
    while_down = await owner.say(b, "missed", to=live.bot.public, under=pear)
    await live.start()
    assert (await live_answer(owner, cut_off)).content.endswith("Earlier in this session: apple")
    assert (await live_answer(owner, while_down)).content.endswith("Earlier in this session: pear")
    assert await live.stop() == 0
    assert len(await owner.messages(a)) == len(await owner.messages(b)) == 4
    assert "apple" not in live.log


@linux_only
@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_grandchildren_go_even_from_their_own_session_and_others_stay(
    owner, live, tmp_path, end
):
    use_spawning_agent(live, tmp_path)
    channel = await owner.create_channel("c", live.bot.public)
    with subprocess.Popen(["sleep", "60"]) as bystander:
        await live.start()
        daemon = int(await live_ask(owner, live, channel, "spawn"))
        assert is_alive(daemon)
        await getattr(live, end)()
        if end == "kill":
            await live.start()
        await eventually(lambda: not is_alive(daemon))
        assert bystander.poll() is None
        bystander.kill()


@linux_only
async def test_fault_14_the_key_reaches_neither_the_child_nor_a_log(owner, live, tmp_path):
    use_spawning_agent(live, tmp_path)
    live.settings |= {"private_key": live.bot.secret.hex().upper(), "log_level": "debug"}
    live.env["NOSTR_PRIVATE_KEY"] = live.bot.nsec
    channel = await owner.create_channel("c", live.bot.public)
    await live.start()
    await live_ask(owner, live, channel, str(tmp_path / "found"))
    await live_ask(owner, live, channel, f"{tmp_path}/{live.bot.nsec}")
    everything = ((tmp_path / "found").read_text() + live.log).lower()
    assert "buzz_relay_url" in everything
    assert "child 0 stderr: stderr of the child" in everything
    assert live.bot.nsec not in everything
    assert live.bot.secret.hex() not in everything


@pytest.mark.parametrize(
    ("change", "named", "status"),
    [
        ({"BUZZ_PRIVATE_KEY": "nsec1notakey"}, "BUZZ_PRIVATE_KEY", 78),
        ({"BUZZ_RELAY_URL": "ws://127.0.0.1:1"}, "BUZZ_RELAY_URL", 1),
        ({"agent_command": "/no/such/agent"}, "--agent-command", 78),
        ({"agent_args": "-c,exit('no gateway')"}, "no gateway", 1),
        ({"state_dir": os.devnull}, "--state-dir", 78),
    ],
)
async def test_a_wrong_setting_stops_the_start_with_one_line(live, change, named, status):
    for name, value in change.items():
        (live.env if name.isupper() else live.settings)[name] = value
    live.settings["log_level"] = "error"
    await live.launch()
    with trio.fail_after(30):
        assert await live.wait() == status
    (line,) = live.log.splitlines()
    assert named in line
    assert "notakey" not in line


async def test_a_second_instance_and_another_identity_are_refused(live):
    await live.start()
    first = live.process
    await live.launch()
    assert await live.wait() == 78
    assert "already running" in live.log
    live.process = first
    await live.stop()
    live.env["BUZZ_PRIVATE_KEY"] = Keys.generate().nsec
    await live.launch()
    assert await live.wait() == 78
    assert "belongs to another identity" in live.log


def test_the_demo_answers_piped_lines_through_kills():
    lines = "plum\n/room other\nfig\n/kill agent\n/kill service\n/room general\nagain\n/top\nnew"
    demo = subprocess.run(
        [sys.executable, "-m", "buzzactors", "demo"],
        input=lines,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    assert "You said: again\nEarlier in this session: plum\n" in demo.stdout
    assert demo.stdout.endswith("bot: You said: new\n")
