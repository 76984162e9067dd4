"""Runs a scripted agent's processes in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import trio
import trio.testing

from buzzactors.acp.hiding import Hiding
from buzzactors.testing.agent import AgentRun, ScriptedAgent


class MemoryProcess:
    def __init__(self, agent: ScriptedAgent) -> None:
        self.stdin, self._its_stdin = trio.testing.memory_stream_one_way_pair()
        self.stdout = trio.testing.MemoryReceiveStream()
        self.stderr = trio.testing.MemoryReceiveStream()
        self.run = AgentRun(agent, self._write)
        self._life = trio.CancelScope()
        self._status = -9
        self._ended = trio.Event()

    async def live(self) -> None:
        try:
            with self._life:
                self._status = await self.run.serve(self._its_stdin)
        finally:
            self.stdout.put_eof()
            self.stderr.put_eof()
            self._ended.set()

    async def wait(self) -> int:
        await self._ended.wait()
        return self._status

    def terminate(self) -> None:
        self._life.cancel()

    def destroy(self) -> None:
        self._life.cancel()

    @property
    def alive(self) -> bool:
        return not self._life.cancel_called and not self._ended.is_set()

    def _write(self, line: bytes) -> None:
        if self.alive:
            self.stdout.put_data(line)


class MemoryLauncher:
    def __init__(self, agent: ScriptedAgent, tasks: trio.Nursery) -> None:
        self.processes: list[MemoryProcess] = []  # all that ever started
        self.hiding = Hiding()
        self.argv = ["scripted"]
        self.env: dict[str, str] = {}  # it gains what the bridge sets for a child
        self.outputs: dict[str, bytes] = {}  # of the agent's other commands, by their arguments
        self._agent = agent
        self._tasks = tasks

    @property
    def alive(self) -> list[MemoryProcess]:
        return [process for process in self.processes if process.alive]

    async def launch(self, child: int, more_env: Mapping[str, str]) -> MemoryProcess:
        await trio.lowlevel.checkpoint()
        self.env |= more_env
        self.processes.append(process := MemoryProcess(self._agent))
        self._tasks.start_soon(process.live)
        return process

    async def output(
        self, args: Sequence[str], *, cwd: Path | None = None, more_env: Mapping[str, str] = {}
    ) -> bytes:
        await trio.lowlevel.checkpoint()
        return self.outputs.get(" ".join(args), b"")

    def kill_leftovers(self) -> None:
        for process in self.alive:
            process.destroy()
