"""A short visit to the agent outside the service, for commands that only ask it something."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from buzzactors.acp.actor import start_failure
from buzzactors.acp.child import Child, ChildGone
from buzzactors.acp.child_supervisor import CannotStart, Demands, start_child
from buzzactors.acp.hiding import Hiding
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.process import SystemLauncher
from buzzactors.base.errors import Fatal, first_cause
from buzzactors.base.text import Json


def launcher_for(
    argv: Sequence[str], env: Mapping[str, str], *, cwd: Path, hiding: Hiding
) -> SystemLauncher:
    return SystemLauncher(argv, env, cwd, owner=os.urandom(16).hex(), hiding=hiding)


@asynccontextmanager
async def visit(launcher: SystemLauncher, demands: Demands | None = None) -> AsyncIterator[Child]:
    """Whatever goes wrong with the agent comes out as Fatal."""
    try:
        async with trio.open_nursery() as tasks:
            child = await start_child(tasks, launcher, demands or Demands())
            yield child
            await child.stop(within=1)
    except BaseExceptionGroup as errors:
        match first_cause(errors):
            case CannotStart() as error:
                raise start_failure(launcher.argv[0], error) from None
            case RpcError() as error:
                raise Fatal(f"Agent reported error (code {error.code}): {error}") from None
            case ChildGone() | Fatal() as error:
                raise Fatal(str(error)) from None
        raise


async def open_session(child: Child, cwd: Path) -> Json:
    result = await child.request("session/new", {"cwd": str(cwd), "mcpServers": []})
    return result if isinstance(result, dict) else {}
