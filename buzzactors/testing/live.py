"""The service as a real process, on real sockets, for the demo and for tests with SIGKILL."""

import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

import trio

from buzzactors.base.errors import Fatal
from buzzactors.base.setting import flag
from buzzactors.buzz.keys import Keys
from buzzactors.testing.network import on_loopback
from buzzactors.testing.relay import UNLIMITED, Quotas, StandInRelay
from buzzactors.testing.users import User

START_TIMEOUT = 120


@asynccontextmanager
async def live_relay(quotas: Quotas = UNLIMITED) -> AsyncIterator[str]:
    async with on_loopback(lambda address: StandInRelay(f"ws://{address}", quotas)) as address:
        yield f"ws://{address}"


def agent_settings(folder: Path) -> dict[str, str]:
    """Of the echo agent, which keeps its sessions under `folder`."""
    args = f"-m,buzzactors.testing.echo_agent,{folder / 'agent'}"
    return {"agent_command": sys.executable, "agent_args": args}


class LiveService:
    def __init__(
        self,
        owner: User,
        folder: Path,
        settings: Mapping[str, object],
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.bot = Keys.generate()
        self.state_dir = folder / "state"
        self.log_file = folder / "service.log"
        self.settings = {"state_dir": self.state_dir, "agent_owner": owner.public, **settings}
        self.env = {
            **({"PATH": os.environ["PATH"], "HOME": str(folder)} if env is None else env),
            "BUZZ_RELAY_URL": owner.relay.url,
            "BUZZ_PRIVATE_KEY": self.bot.nsec,
        }
        self.command = [sys.executable, "-m", "buzzactors", "run"]
        self.cwd: Path | None = None
        self.process: trio.Process | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with trio.move_on_after(15, shield=True):
            await self.stop()
        with trio.move_on_after(5, shield=True):
            await self.kill()

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    async def launch(self) -> None:
        flags = [f"{flag(name)}={value}" for name, value in self.settings.items()]
        with self.log_file.open("ab") as log:
            self.process = await trio.lowlevel.open_process(
                [*self.command, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=self.cwd,
            )

    async def start(self) -> None:
        """Returns once it listens."""
        before = len(self.log)
        await self.launch()
        assert self.process
        with trio.fail_after(START_TIMEOUT):
            while "listening in" not in self.log[before:]:
                if self.process.poll() is not None:
                    raise Fatal(self.log.splitlines()[-1])
                await trio.sleep(0.02)

    async def wait(self) -> int | None:
        return await self.process.wait() if self.process else None

    async def stop(self) -> int | None:
        if self.process:
            self.process.terminate()
        return await self.wait()

    async def kill(self) -> None:
        if self.process:
            self.process.kill()
        await self.wait()

    async def children(self) -> list[int]:
        assert self.process
        if sys.platform == "linux":  # where a small image may have no ps
            lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
            return [int(pid) for path in lists for pid in path.read_text().split()]
        listing = await trio.run_process(["ps", "-A", "-o", "pid=,ppid="], capture_stdout=True)
        rows = [line.split() for line in listing.stdout.splitlines()]
        return [int(pid) for pid, parent in rows if int(parent) == self.process.pid]

    async def kill_agent(self) -> None:
        for pid in await self.children():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
