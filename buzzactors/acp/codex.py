"""Codex runs reads unasked in all of its modes, so a hook of ours holds up each tool call."""

import hashlib
import json
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from buzzactors.acp import jsonrpc
from buzzactors.acp.child import Child
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.quirks import HOOK_DENIAL, CannotConfigure
from buzzactors.base import unix_socket
from buzzactors.base.text import Json, dig, from_json, objects

_VARIABLE = "CODEX_CONFIG"
_SCRIPT = Path(__file__).with_name("codex_hook.py")
# Codex runs the tool after any failure of a hook but this one, and also after its timeout.
_BLOCK_ON_FAILURE = f'"$@" || {{ echo "{HOOK_DENIAL}" >&2; exit 2; }}'
_ABOUT_HOOKS = re.compile(r"hooks\.|features\.(codex_)?hooks$")
_TIMEOUT = 365 * 86400
# In the mode for guests it asks about a patch by itself, and shows the diff.
_ASKS_BY_ITSELF = "apply_patch"


def environment(inherited: Mapping[str, str], address: str) -> dict[str, str]:
    """The operator's configuration with our hook, which reaches us at `address`."""
    config = from_json(inherited.get(_VARIABLE) or "{}")
    hooks, features = dig(config, "hooks") or {}, dig(config, "features") or {}
    states = dig(hooks, "state") or {}
    if not all(isinstance(table, dict) for table in (config, hooks, features, states)):
        raise CannotConfigure(f"{_VARIABLE}, or one of its tables, is not a JSON object")
    # These keys reach only its sessions, so its list of hooks would not show their effect.
    keys = [*config, *(f"features.{name}" for name in features)]
    if any(_ABOUT_HOOKS.match(key) for key in keys):
        raise CannotConfigure(f"{_VARIABLE} may say nothing of hooks outside its `hooks` table")
    python = [sys.executable, "-I", "-S", str(_SCRIPT), address]
    command = shlex.join(["/bin/sh", "-c", _BLOCK_ON_FAILURE, "sh", *python])
    group = {
        "hooks": [{"type": "command", "command": command, "timeout": _TIMEOUT, "async": False}]
    }
    theirs = objects(hooks.get("PreToolUse"))
    # It runs only hooks that are trusted. Said here, that changes none of the operator's files.
    key = f"/<session-flags>/config.toml:pre_tool_use:{len(theirs)}:0"
    states[key] = {"trusted_hash": _hash(group)}
    config["hooks"] = hooks | {"PreToolUse": [*theirs, group], "state": states}
    return {_VARIABLE: json.dumps(config)}


def _hash(group: Json) -> str:
    identity = {"event_name": "pre_tool_use", **group}
    text = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


async def runs_our_hook(child: Child, cwd: Path) -> bool:
    """Its own or a project's configuration can turn hooks off."""
    try:
        listed = await child.request("_codex/hooks/list", {"cwd": str(cwd)})
    except RpcError:
        return False
    return any(
        _SCRIPT.name in str(hook.get("command"))
        and hook.get("enabled")
        and hook.get("trustStatus") == "trusted"
        for hook in objects(dig(listed, "hooks"))
    )


async def answer_hooks(listener: trio.SocketListener, child: Child) -> None:
    """Until the child ends."""
    async with trio.open_nursery() as tasks:
        tasks.start_soon(trio.serve_listeners, partial(_answer_hook, child), [listener])
        await child.wait_until_ended()
        tasks.cancel_scope.cancel()


async def _answer_hook(child: Child, stream: trio.SocketStream) -> None:
    if not unix_socket.is_from_us(stream):
        return
    received = bytearray()
    with suppress(trio.BrokenResourceError):
        async for data in stream:
            received += data
            if len(received) > jsonrpc.MAX_LINE:
                return
        if isinstance(use := from_json(bytes(received)), dict) and await _allowed(child, use):
            await stream.send_all(b"allowed")


async def _allowed(child: Child, use: Json) -> bool:
    name, arguments = use.get("tool_name"), use.get("tool_input")
    if name == _ASKS_BY_ITSELF:
        return True
    # A sub-agent's calls have the session of its parent.
    if not (session := child.routes.get(str(use.get("session_id")))):
        return False
    if name == "Bash":
        arguments = {"command": dig(arguments, "command"), "cwd": use.get("cwd")}
    call = {"name": name, "title": name, "rawInput": arguments}
    return await session.allows(str(use.get("tool_use_id")), call)
