"""The real supervision tree in a world made of memory, where time costs nothing."""

import json
import logging
import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, cast

import trio

from buzzactors import settings
from buzzactors.actors import Node
from buzzactors.base import clock
from buzzactors.base.errors import Fatal, first_cause
from buzzactors.buzz.events import Event
from buzzactors.buzz.keys import Keys
from buzzactors.service import Service, World
from buzzactors.store import database
from buzzactors.testing.agent import ScriptedAgent
from buzzactors.testing.discord import StandInDiscord
from buzzactors.testing.launcher import MemoryLauncher
from buzzactors.testing.network import MemoryNetwork, Server
from buzzactors.testing.relay import StandInRelay
from buzzactors.testing.sides import BuzzSide, DiscordSide, Side
from buzzactors.testing.users import User

T = TypeVar("T")

EPOCH = 1_800_000_000.25
RELAY_URL = "ws://relay.invalid"


class MemoryDisk:
    """Waits for the disk inline, with a checkpoint on either side for a kill to land on."""

    def __init__(self) -> None:
        self.full = False
        self.delay = 0.0

    async def __call__(self, call: Callable[[], T], /) -> T:
        await trio.sleep(self.delay)
        if self.full:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        result = call()
        await trio.lowlevel.checkpoint()
        return result


class Harness:
    def __init__(self, folder: Path, tasks: trio.Nursery) -> None:
        clock.follow_trio_clock(EPOCH)
        self.state_dir = folder / "state"
        self.relay = StandInRelay(RELAY_URL)
        self.discord = StandInDiscord("discord.invalid")
        self.servers: dict[str, Server] = {
            "relay.invalid": self.relay,
            "discord.invalid": self.discord,
        }
        self.network = MemoryNetwork(self.servers)  # the service's; people have their own
        self.disk = MemoryDisk()
        self.agent = ScriptedAgent()
        self.launcher = MemoryLauncher(self.agent, tasks)
        self._secrets = count(2)
        self.bot = self.new_user()
        self.owner = self.new_user()
        self.env = {"HOME": str(folder)}
        self.folder = folder
        self.settings: dict[str, object] = {
            "relay_url": RELAY_URL,
            "private_key": self.bot.keys.nsec,
            "agent_owner": self.owner.public,
            "agent_args": "acp,--session,agent:mo:buzz",
            "state_dir": str(self.state_dir),
        }
        self.sides: dict[str, Side] = {"buzz": BuzzSide(self), "discord": DiscordSide(self)}
        self.failure: Fatal | None = None  # why the service last ended by itself
        self.crashes: list[str] = []  # of actors; any that are left at the end fail the test
        self._tasks = tasks
        self._power = trio.CancelScope()
        self._ended = trio.Event()
        self._ended.set()

    def new_user(self) -> User:
        return User(RELAY_URL, MemoryNetwork(self.servers), Keys(next(self._secrets).to_bytes(32)))

    def use_discord(self, more: str = "") -> None:
        """Serve Discord too. `more` goes at the end of the config file's `[discord]` table."""
        (config := self.folder / "config.toml").write_text(self.discord.config() + more)
        self.settings["config"] = str(config)

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def launch(self, **changes: object) -> None:
        """Start the service without waiting for it. Settings stay for later starts."""
        assert not self.running
        self.settings |= changes
        world = World(self.network, self.disk, self.launcher)
        self.service = Service(settings.load(self.settings, self.env), world)
        self._power, self._ended, self.failure = trio.CancelScope(), trio.Event(), None
        self._tasks.start_soon(self._run)

    async def start(self, **changes: object) -> None:
        """Returns once the service serves, or raises what stopped it."""
        self.launch(**changes)
        await self.until(lambda: self.service.root.has_served or not self.running)
        if self.failure:
            raise self.failure

    async def stop(self) -> None:
        """As SIGTERM does."""
        if self.running:
            self.service.stop()
        await self._ended.wait()

    async def crash(self) -> None:
        """As kill -9 does."""
        self.cut_power()
        await self._ended.wait()

    def cut_power(self) -> None:
        self._power.cancel()

    def node(self, actor: str) -> Node:
        """By its name in the tree; a conversation's is its key."""
        return {node.spec.name: node for node in self.service.root.walk()}[actor]

    def kill(self, actor: str) -> None:
        self.node(actor).kill()

    def kill_child(self) -> None:
        self.launcher.kill_leftovers()

    async def channel(self, name: str = "general") -> str:
        return await self.owner.create_channel(name, self.bot.public)

    async def mention(
        self, channel: str, text: str, *, by: User | None = None, **more: Any
    ) -> Event:
        return await (by or self.owner).say(channel, text, to=self.bot.public, **more)

    def replies(self, asked: Event) -> list[Event]:
        """In the order that a client shows them."""
        wanted = {"kinds": [9, 45001, 45003], "#h": [asked.value("h")], "#buzzactors": [asked.id]}
        found = self.relay.store.find(wanted, asked.pubkey)
        return sorted(found, key=lambda event: (event.created_at, event.id))

    async def answer(self, asked: Event, within: float = 60) -> Event:
        await self.until(lambda: self.replies(asked), within)
        return self.replies(asked)[0]

    async def ask(self, channel: str, text: str, **more: Any) -> str:
        """Mention the bot, and return the text of its reply."""
        return (await self.answer(await self.mention(channel, text, **more))).content

    async def until(self, condition: Callable[[], object], within: float = 60) -> None:
        deadline, pause = trio.current_time() + within, 0.001
        while not condition():
            assert trio.current_time() <= deadline, f"it did not happen within {within} s"
            await trio.sleep(pause)
            pause = min(2 * pause, within / 500)

    def rows(self, query: str, *parameters: object) -> list[Any]:
        """Read what is committed in the service's database."""
        with closing(database.connect(self.state_dir, read_only=True)) as db:
            return db.execute(query, parameters).fetchall()

    def thread_map(self) -> dict[str, str]:
        return dict(json.loads((self.state_dir / "thread_map.json").read_text()))

    async def _run(self) -> None:
        try:
            with self._power:
                await self.service.run()
        except* Fatal as failures:
            self.failure = cast(Fatal, first_cause(failures))
        finally:
            self._ended.set()


class _CrashWatch(logging.Handler):
    def __init__(self, crashes: list[str]) -> None:
        super().__init__(logging.ERROR)
        self._crashes = crashes

    def emit(self, record: logging.LogRecord) -> None:
        self._crashes.append(self.format(record))


@asynccontextmanager
async def open_harness(folder: Path) -> AsyncIterator[Harness]:
    """Needs trio's MockClock. On leaving, the service is stopped and checked for leaks."""
    supervisor_log = logging.getLogger("buzzactors.actors.supervisor")
    async with trio.open_nursery() as tasks:
        harness = Harness(folder, tasks)
        supervisor_log.addHandler(watch := _CrashWatch(harness.crashes))
        try:
            yield harness
            await harness.stop()
        finally:
            supervisor_log.removeHandler(watch)
        assert not harness.crashes, "an actor crashed:\n" + harness.crashes[0]
        assert not harness.launcher.alive, "an agent process was left running"
        assert not harness.network.sockets, "a socket was left open"
        assert not _open_files(folder), f"files were left open: {_open_files(folder)}"
        await trio.sleep(0.001)
        assert not tasks.child_tasks, f"tasks were left running: {tasks.child_tasks}"
        for node in harness.service.root.walk() if hasattr(harness, "service") else ():
            assert node.spec.mailbox is None or not node.spec.mailbox.unanswered, (
                f"{node.spec.name} left a request waiting"
            )


def _open_files(folder: Path) -> list[str]:
    targets = (os.path.realpath(link) for link in Path("/proc/self/fd").glob("*"))
    return [target for target in targets if target.startswith(f"{folder}/")]
