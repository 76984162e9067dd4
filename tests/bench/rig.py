"""Drives a bridge as a black box: its command line, its environment, the chat, and /proc."""

import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path

import attrs
import trio

from buzzactors.base.network import Internet
from buzzactors.buzz.channels import in_groups
from buzzactors.buzz.connection import Connection
from buzzactors.buzz.events import thread_tags
from buzzactors.buzz.keys import Keys
from buzzactors.testing.discord import StandInDiscord
from buzzactors.testing.network import on_loopback
from buzzactors.testing.relay import UNLIMITED, Quotas, StandInRelay
from buzzactors.testing.users import User

OURS = f"{shlex.quote(sys.executable)} -m buzzactors run"


@attrs.frozen
class Target:
    command: str = OURS
    children: int = 1
    relay: str | None = None  # a real one with raised quotas
    rationed_relay: str | None = None  # and with the default ones
    size: float = 1


class Rig:
    def __init__(self, target, folder, url, relay, tasks):
        self.target, self.folder, self.url, self.tasks = target, folder, url, tasks
        self.relay = relay  # None if it is real
        self.owner, self.bot, self.process = User(url), Keys.generate(), None
        self.asked_at, self.answered_at, self.numbers = {}, {}, count()
        self.news = trio.Event()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "STATE_DIRECTORY": str(folder / "state"),
            "BUZZ_RELAY_URL": url,
            "BUZZ_PRIVATE_KEY": self.bot.nsec,
            "BUZZ_ACP_AGENT_OWNER": self.owner.public,
            "BUZZ_ACP_AGENTS": str(target.children),
            "BUZZ_ACP_AGENT_COMMAND": sys.executable,
            "BUZZ_ACP_AGENT_ARGS": f"-S,{Path(__file__).with_name('agent.py')}",
        }

    def sized(self, number):
        return max(1, round(number * self.target.size))

    async def rooms(self, number):
        """Made by several people, so that no one's quota is in the way; and then watched."""
        rooms = []
        await self.owner.set_name("Owner")
        for group in in_groups(range(number), 100):
            maker = User(self.url, self.owner.relay.network)
            rooms += [await maker.create_channel(f"room-{n}", self.bot.public) for n in group]
        self.socket = await self.tasks.start(self._connect, self.owner)
        watcher = await self.tasks.start(self._connect, User(self.url))
        for group in in_groups(rooms):
            await watcher.subscribe(
                [{"kinds": [9], "#h": group, "authors": [self.bot.public]}], "answers"
            )
        self.tasks.start_soon(self._watch, watcher)
        return rooms

    async def start(self):
        self.started_at = time.perf_counter()
        with (self.folder / "log").open("ab") as log:
            self.process = await trio.lowlevel.open_process(
                shlex.split(self.target.command),
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    async def start_and_wait(self, room):
        """Returns the seconds from the start to the first answer."""
        await self.start()
        await self.logged(r"listening in|subscribed|presence")
        await self.answers([await self.ask(room)], 60)
        return time.perf_counter() - self.started_at

    async def logged(self, pattern):
        with trio.move_on_after(30):
            while not re.search(pattern, (self.folder / "log").read_text(errors="replace")[-3000:]):
                await trio.sleep(0.005)

    async def stop(self):
        if self.process:
            with trio.move_on_after(3, shield=True):
                self.process.terminate()
                await self.process.wait()
            self.process.kill()
            (self.folder / "log").write_text("")

    async def ask(self, room, text="", root=None, tags=(), over_http=False):
        number = next(self.numbers)
        tags = [["h", room], *thread_tags(root.id if root else ""), ["p", self.bot.public], *tags]
        event = self.owner.sign(9, tags, f"#{number}# {text}")
        self.asked_at[number], self.last_id = time.perf_counter(), event.id
        await (self.owner.relay if over_http else self.socket).publish(event)
        return number

    async def ask_all(self, rooms, text="", at_once=16):
        numbers, pending = [], iter(rooms)

        async def asker():
            for room in pending:
                numbers.append(await self.ask(room, text))

        async with trio.open_nursery() as askers:
            for _ in range(at_once):
                askers.start_soon(asker)
        return numbers

    async def answers(self, numbers, within):
        """How long each took; infinity for those that got none."""
        with trio.move_on_after(within):
            for number in numbers:
                while number not in self.answered_at:
                    self.news = trio.Event()
                    await self.news.wait()
        return [self.answered_at.get(n, math.inf) - self.asked_at[n] for n in numbers]

    async def span(self, numbers, within):
        """From the first question to the last answer."""
        await self.answers(numbers, within)
        return max(self.answered_at.get(n, math.inf) for n in numbers) - min(
            self.asked_at[n] for n in numbers
        )

    def heard(self, text):
        for number in re.findall(r"#(\d+)#", text):
            self.answered_at.setdefault(int(number), time.perf_counter())
        self.news.set()

    def cpu(self):
        """Of the bridge alone, with all its threads, ended ones too."""
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def rss(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024

    def calls(self, *kinds):
        counted = (
            self.relay.calls.items() if self.relay else [((self.bot.public, kinds[0]), math.nan)]
        )
        return sum(n for (key, kind), n in counted if key == self.bot.public and kind in kinds)

    async def command(self, *args):
        """Seconds that a subcommand takes; the best of three."""
        times = []
        for _ in range(3):
            began = time.perf_counter()
            argv = [*shlex.split(self.target.command)[:-1], *args]
            env = self.env | {"BUZZ_ACP_STATE_DIR": self.env["STATE_DIRECTORY"]}
            await trio.run_process(argv, env=env, capture_stdout=True)
            times.append(time.perf_counter() - began)
        return min(times)

    async def _connect(self, user, task_status):
        async with Internet().connect(self.url) as socket:
            connection = Connection(socket)
            await connection.log_in(user.relay.login)
            task_status.started(connection)
            await connection.run()

    async def _watch(self, watcher):
        while True:
            for _, event in await watcher.live_events():
                self.heard(event["content"])

    @asynccontextmanager
    async def discord(self):
        made = []
        async with on_loopback(lambda host: made.append(StandInDiscord(host)) or made[0]):
            (discord,) = made
            tell = discord.dispatch

            def watching(name, data):
                tell(name, data)
                if data.get("author") is discord.bot:
                    self.heard(data["content"])

            discord.dispatch = watching
            (self.folder / "config.toml").write_text(discord.config())
            del self.env["BUZZ_PRIVATE_KEY"]
            yield discord
            await self.stop()

    def say(self, discord, channel, text=""):
        self.asked_at[number := next(self.numbers)] = time.perf_counter()
        discord.say(channel, f"<@{discord.bot['id']}> #{number}# {text}")
        return number


@asynccontextmanager
async def open_rig(target, *, rationed=False):
    url, made = target.rationed_relay if rationed else target.relay, [None]
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not url:
            quotas = Quotas() if rationed else UNLIMITED
            serve = on_loopback(
                lambda host: made.append(StandInRelay(f"ws://{host}", quotas)) or made[-1]
            )
            url = f"ws://{await stack.enter_async_context(serve)}"
        tasks = await stack.enter_async_context(trio.open_nursery())
        rig = Rig(target, folder, url, made[-1], tasks)
        try:
            yield rig
        finally:
            await rig.stop()
            tasks.cancel_scope.cancel()


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
