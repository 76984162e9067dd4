"""Starting the agent's process, and finding everything that it ever started.

On Linux each child carries a mark in RLIMIT_LOCKS, a limit that the kernel has ignored since
2.4. Descendants inherit it through setsid, double forks and an emptied environment, and it is
still there after we were killed. No pid is remembered, so none can be stale.
"""

import hashlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import attrs
import trio

from buzzactors.acp.hiding import Hiding, Way

_RLIMIT_LOCKS = 10
_MAX_CHILDREN = 256
_OUTPUT_TIMEOUT = 60


class Process(Protocol):
    @property
    def stdin(self) -> trio.abc.SendStream: ...
    @property
    def stdout(self) -> trio.abc.ReceiveStream: ...
    @property
    def stderr(self) -> trio.abc.ReceiveStream: ...
    async def wait(self) -> int: ...
    def terminate(self) -> None: ...
    def destroy(self) -> None:
        """Kill it and all its descendants, and free its pipes. Never blocks."""


class Launcher(Protocol):
    @property
    def hiding(self) -> Hiding: ...
    @property
    def argv(self) -> Sequence[str]: ...
    @property
    def env(self) -> Mapping[str, str]: ...
    async def launch(self, child: int, more_env: Mapping[str, str]) -> Process: ...
    async def output(
        self, args: Sequence[str], *, cwd: Path | None = None, more_env: Mapping[str, str] = {}
    ) -> bytes:
        """Of the agent's program, with these arguments in place of `acp`. Empty if it fails."""

    def kill_leftovers(self) -> None: ...


@attrs.frozen
class SystemLauncher:
    argv: Sequence[str]
    env: Mapping[str, str] = attrs.field(repr=False)
    cwd: Path
    owner: str  # the same for every run on one state directory, and for no other
    hiding: Hiding

    async def launch(self, child: int, more_env: Mapping[str, str]) -> Process:
        """Raises OSError if the agent's program cannot be run."""
        env = {**self.env, **more_env}
        if self.hiding.way is Way.NONE:
            return await self._spawn(child, self.argv, env=env)
        reading, writing = os.pipe()
        with closing(trio.lowlevel.FdStream(reading)) as report:
            try:
                argv = self.hiding.wrap(self.argv, report=writing)
                process = await self._spawn(child, argv, env=env, pass_fds=(writing,))
            finally:
                os.close(writing)
            try:
                # The pipe closes without a word when the program runs.
                if number := await report.receive_some():
                    raise OSError(int(number), os.strerror(int(number)))
            except BaseException:
                process.destroy()
                raise
        return process

    async def output(
        self, args: Sequence[str], *, cwd: Path | None = None, more_env: Mapping[str, str] = {}
    ) -> bytes:
        program = self.argv[: self.argv.index("acp")] if "acp" in self.argv else self.argv[:1]
        # A file, since OpenCode exits before a pipe has taken all that it printed.
        with (
            tempfile.TemporaryFile() as printed,
            trio.move_on_after(_OUTPUT_TIMEOUT),
            suppress(OSError, subprocess.CalledProcessError),
        ):
            await trio.run_process(
                self.hiding.wrap([*program, *args]),
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=subprocess.DEVNULL,
                env={**self.env, **more_env},
                cwd=cwd or self.cwd,
            )
            printed.seek(0)
            return printed.read()
        return b""

    async def _spawn(
        self,
        child: int,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        pass_fds: Sequence[int] = (),
    ) -> Process:
        mark = self._marks[child]
        limits = (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]) if sys.platform == "linux" else None
        # Shielded, or a cancellation could leave a process that nobody holds.
        with trio.move_on_after(10, shield=True):
            process = await trio.lowlevel.open_process(
                argv,
                pass_fds=pass_fds,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                cwd=self.cwd,
                start_new_session=True,
                preexec_fn=partial(resource.setrlimit, _RLIMIT_LOCKS, limits) if limits else None,
            )
            return _SystemProcess(process, range(mark, mark + 1))
        raise TimeoutError("the process did not start")

    def kill_leftovers(self) -> None:
        _kill_marked(self._marks)

    @property
    def _marks(self) -> range:
        first = int.from_bytes(hashlib.sha256(self.owner.encode()).digest()[:6]) * _MAX_CHILDREN
        return range(first, first + _MAX_CHILDREN)


class _SystemProcess:
    def __init__(self, process: trio.Process, marks: range) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self.wait = process.wait
        self._process = process
        self._marks = marks

    def terminate(self) -> None:
        self._signal_group(signal.SIGTERM)

    def destroy(self) -> None:
        self._signal_group(signal.SIGKILL)
        _kill_marked(self._marks)
        for pipe in (self.stdin, self.stdout, self.stderr):
            assert isinstance(pipe, trio.lowlevel.FdStream)
            pipe.close()
        trio.lowlevel.spawn_system_task(self._process.wait)  # reaps it

    def _signal_group(self, number: int) -> None:
        # Once the leader is reaped its number may be reused; only the mark is safe then.
        if self._process.returncode is None or sys.platform != "linux":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)


def _kill_marked(marks: range) -> None:
    if sys.platform != "linux":
        return
    signalled = {os.getpid()}
    # A process may fork while we look, so look until nothing is new.
    while found := [pid for pid in _pids() if pid not in signalled and _mark(pid) in marks]:
        signalled.update(found)
        for pid in found:
            with suppress(OSError):
                if _mark(pid) in marks:  # It is read again, since the number may have been reused.
                    os.kill(pid, signal.SIGKILL)


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdecimal())


def _mark(pid: int) -> int:
    with suppress(OSError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return -1
