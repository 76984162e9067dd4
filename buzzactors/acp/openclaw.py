"""OpenClaw keeps its histories and runs its tools in a Gateway, of which our child is a client."""

import os
import re
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from buzzactors.acp.child import Child
from buzzactors.acp.hiding import outermost
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.messages import text_block
from buzzactors.acp.process import Launcher
from buzzactors.base import secrets
from buzzactors.base.errors import Misconfigured
from buzzactors.base.finding import Finding
from buzzactors.base.text import Json, dig, from_json, one_line

_OUR_PREFIX = "buzzactors:"
_BAD_FLAGS = {
    "--session-label": "keep one history for all conversations",
    "--reset-session": "wipe a history each time that it is restored",
    "--require-existing": "refuse every new conversation",
}
_GATEWAY_FLAGS = ("--url", "--token", "--password")
_EXEC_POLICY = re.compile(r"security=([\w-]+), ask=([\w-]+)")
_LISTENING = "0A"


def agent_id(args: Sequence[str]) -> str:
    """The id in `--session agent:<id>:…`; empty if there is none."""
    return next(map(_id_in, _values(args, "--session")), "")


def check_arguments(args: Sequence[str]) -> None:
    """Raises for those that would break its histories."""
    ids = {_id_in(value) for value in _values(args, "--session")}
    if "" in ids or len(ids) > 1:
        raise Misconfigured(
            "--agent-args: that --session would make OpenClaw keep one history for all "
            "conversations; leave it out, or give it once, as agent:<id>:buzz"
        )
    for flag, harm in _BAD_FLAGS.items():
        if _values(args, flag):
            raise Misconfigured(f"--agent-args: {flag} would make OpenClaw {harm}; leave it out")


def new_key() -> str:
    """For a session of its default agent. OpenClaw's own keys for those are deleted in time."""
    return f"{_OUR_PREFIX}{uuid.uuid4()}"


def key_of(stored_id: str) -> str:
    """A key of ours is stored in place of the id, since any id can be loaded with it."""
    return stored_id if stored_id.startswith(_OUR_PREFIX) else f"acp-bridge:{stored_id}"


async def agent_ids(launcher: Launcher) -> list[str]:
    listed = from_json(await launcher.output(["agents", "list", "--json"]))
    return [str(dig(agent, "id")) for agent in listed] if isinstance(listed, list) else []


@attrs.frozen
class ToolPolicy:
    """What the Gateway lets a session of ours do."""

    security: str
    ask: str
    tools: tuple[str, ...]

    @property
    def unasked(self) -> list[str]:
        """It asks us about commands at most, so every other tool runs unasked."""
        runs_commands = self.security != "deny" and self.ask == "off"
        return [tool for tool in self.tools if tool != "exec" or runs_commands]

    @property
    def guest_directive(self) -> str:
        """It leads a guest's prompt, so that no allow-list or model approves in our place."""
        return "" if self.ask == "off" else "/exec ask=always"


async def tool_policy(child: Child, args: Sequence[str], cwd: Path) -> ToolPolicy:
    """These two commands call no model. Raises RpcError or ChildGone."""
    agent = agent_id(args)
    key = f"agent:{agent}:{_OUR_PREFIX}probe" if agent else f"{_OUR_PREFIX}probe"
    id, params = "probe", {"cwd": str(cwd), "mcpServers": [], "_meta": {"sessionKey": key}}
    await child.request("session/load", {"sessionId": id, **params})
    child.routes[id] = listener = _Listener()
    try:
        said = []
        for command in ("/exec", "/tools"):
            listener.text = ""
            await child.request(
                "session/prompt", {"sessionId": id, "prompt": [text_block(command)]}
            )
            said.append(listener.text)
    finally:
        del child.routes[id]
        with suppress(RpcError):
            await child.request("session/close", {"sessionId": id})
    policy, listing = _EXEC_POLICY.search(said[0]), said[1].partition("\n\nUse /tools")[0]
    if not policy or not listing.startswith(("Available tools", "No tools are available")):
        raise RpcError({"message": f"it answered: {one_line(' '.join(said), 200) or 'nothing'}"})
    rows = [line.strip() for line in listing.split("\n") if line.startswith("  ")]
    tools = tuple(tool for row in rows for tool in row.split(", "))
    return ToolPolicy(security=policy[1], ask=policy[2], tools=tools)


async def gateway_finding(launcher: Launcher, args: Sequence[str]) -> Finding:
    """Whether the Gateway's tools can read our secrets, which no hiding of the child prevents."""
    flags = [
        word for flag in _GATEWAY_FLAGS for v in _values(args, flag)[-1:] for word in (flag, v)
    ]
    info = from_json(await launcher.output(["gateway", "call", "system.info", "--json", *flags]))
    host, port = dig(info, "hostname"), dig(info, "port")
    if isinstance(host, str) and host != socket.gethostname():
        return Finding("secrets", f"the agent's tools run on another host, {one_line(host, 100)}")
    users = set(_users_listening_on(port))
    paths = [path for path in launcher.hiding.paths if os.path.exists(path)]
    exposed = outermost(paths)
    cure = "run the Gateway as another user or on another host"
    if not users:
        runs = "whose user is not known"
    elif users & {0, os.geteuid()}:
        runs = "which runs as root" if 0 in users else "which runs as the bot's user"
    else:
        runs = "which runs as another user"
        exposed = [file for path in exposed for file in _tokens_open_to_others(path)]
        cure = "make that readable by its owner alone"
    found = f"the agent's tools run in OpenClaw's Gateway, {runs}"
    if not exposed:
        return Finding("secrets", f"{found} and cannot read the key, tokens or state")
    found += f", so they can read the bot's secrets in {', '.join(map(str, exposed))}"
    return Finding("secrets", found, f"{cure}, or accept it with --no-hide-secrets")


class _Listener:
    key = ""
    text = ""

    def on_update(self, update: Json) -> None:
        if update.get("sessionUpdate") == "agent_message_chunk":
            self.text += str(dig(update, "content", "text") or "")

    def on_permission(self, request_id: object, params: Json) -> None: ...
    def on_withdrawal(self, request_id: object) -> None: ...
    def on_overflow(self) -> None: ...
    async def on_hook(self, event: Json) -> bool:
        return False


def _values(args: Sequence[str], flag: str) -> list[str]:
    return [
        following if arg == flag else arg.partition("=")[2]
        for arg, following in zip(args, [*args[1:], ""], strict=False)
        if arg.partition("=")[0] == flag
    ]


def _id_in(session: str) -> str:
    prefix, _, rest = session.partition(":")
    return (
        re.sub(r"[^A-Za-z0-9_-]", "", rest.partition(":")[0]).lower() if prefix == "agent" else ""
    )


def _users_listening_on(port: object) -> Iterator[int]:
    """Sockets are listed even where other users' processes are hidden, as under our unit."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                if row[3] == _LISTENING and int(row[1].rpartition(":")[2], 16) == port:
                    yield int(row[7])


def _tokens_open_to_others(path: Path) -> Iterator[Path]:
    with suppress(OSError):
        for file in path.iterdir() if path.is_dir() else [path]:
            reachable = all(folder.stat().st_mode & 0o011 for folder in file.resolve().parents)
            if reachable and file.stat().st_mode & 0o044 and secrets.appear_in_file(file):
                yield file
