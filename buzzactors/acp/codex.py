"""Codex runs reads unasked in all of its modes, so a hook of ours holds up each tool call."""

import hashlib
import json
import math
import shlex
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import trio

from buzzactors.acp import jsonrpc
from buzzactors.acp.child import Child
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.quirks import HOOK_DENIAL, CannotConfigure
from buzzactors.base import unix_socket
from buzzactors.base.cache import Cache
from buzzactors.base.text import Json, dig, from_json, objects

_VARIABLE = "CODEX_CONFIG"
_SCRIPT = Path(__file__).with_name("codex_hook.py")
# Codex runs the tool after any failure of a hook but this one, and also after its timeout.
_BLOCK_ON_FAILURE = f'"$@" || {{ echo "{HOOK_DENIAL}" >&2; exit 2; }}'
_SWITCHES = ("features.hooks", "features.codex_hooks")
_TIMEOUT = 365 * 86400
_EVENTS = {"PreToolUse": "pre_tool_use", "UserPromptSubmit": "user_prompt_submit"}
_REMEMBERED = 1000  # turns and calls, in one session


def environment(inherited: Mapping[str, str], address: str) -> dict[str, str]:
    """The operator's configuration with our hook, which reaches us at `address`."""
    config = from_json(inherited.get(_VARIABLE) or "{}")
    hooks, features = dig(config, "hooks") or {}, dig(config, "features") or {}
    states = dig(hooks, "state") or {}
    if not all(isinstance(table, dict) for table in (config, hooks, features, states)):
        raise CannotConfigure(f"{_VARIABLE}, or one of its tables, is not a JSON object")
    # These keys reach only its sessions, so its list of hooks would not show their effect.
    settings = config | {f"features.{name}": value for name, value in features.items()}
    for key, value in settings.items():
        if key.startswith("hooks.") or (key in _SWITCHES and value is not True):
            raise CannotConfigure(f"{key} in {_VARIABLE} would undo our hook")
    python = [sys.executable, "-I", "-S", str(_SCRIPT), address]
    command = shlex.join(["/bin/sh", "-c", _BLOCK_ON_FAILURE, "sh", *python])
    ours = {"hooks": [{"type": "command", "command": command, "timeout": _TIMEOUT, "async": False}]}
    for event, label in _EVENTS.items():
        theirs = objects(hooks.get(event))
        hooks[event] = [*theirs, ours]
        # It runs only hooks that are trusted. Said here, that changes none of the operator's files.
        key = f"/<session-flags>/config.toml:{label}:{len(theirs)}:0"
        states[key] = {"trusted_hash": _hash({"event_name": label, **ours})}
    config["hooks"] = hooks | {"state": states}
    return {_VARIABLE: json.dumps(config)}


def _hash(hook: Json) -> str:
    text = json.dumps(hook, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


async def runs_our_hook(child: Child, cwd: Path) -> bool:
    """Its own or a project's configuration can turn hooks off."""
    try:
        listed = await child.request("_codex/hooks/list", {"cwd": str(cwd)})
    except RpcError:
        return False
    ours = [h for h in objects(dig(listed, "hooks")) if _SCRIPT.name in str(h.get("command"))]
    active = [hook for hook in ours if hook.get("enabled") and hook.get("trustStatus") == "trusted"]
    return len(active) >= len(_EVENTS)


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
        if not isinstance(event := from_json(bytes(received)), dict):
            return
        # A sub-agent has the session of its parent. Titles are made in sessions that are not ours.
        session = child.routes.get(str(event.get("session_id")))
        if await session.on_hook(event) if session else not is_call(event):
            await stream.send_all(b"allowed")


def is_call(event: Json) -> bool:
    """If not, it is the start of one of Codex's turns."""
    return event.get("hook_event_name") != "UserPromptSubmit"


def call_in(event: Json) -> Json:
    """As ACP would describe it."""
    name, arguments = event.get("tool_name"), event.get("tool_input")
    call = {"name": name, "title": name, "rawInput": arguments}
    if name in ("Bash", "apply_patch"):
        call["rawInput"] = {"command": dig(arguments, "command"), "cwd": event.get("cwd")}
        call["content"] = [{"content": {"text": "it may run outside Codex's sandbox"}}]
    return call


@attrs.frozen(eq=False)
class PromptOrigin:
    """Stands for one of our prompts, whose scripts and sub-agents can outlast its turn."""

    guest: bool


class HookRecord:
    """What the hook has told us of one session."""

    def __init__(self) -> None:
        self.latest = PromptOrigin(guest=False)
        self._origins: Cache[str, PromptOrigin] = Cache(_REMEMBERED)  # by Codex's own id of a turn
        self._calls: deque[str] = deque(maxlen=_REMEMBERED)

    def origin_of(self, event: Json) -> PromptOrigin:
        id = str(event.get("turn_id"))
        origin = self._origins.get(id)
        # A guest's prompt to a sub-agent that is still running takes over its turn.
        if origin is None or (self.latest.guest and not is_call(event)):
            self._origins.put(id, origin := self.latest, math.inf)
        if is_call(event):
            self._calls.append(str(event.get("tool_use_id")))
        return origin

    def has_missed(self, call: Json) -> bool:
        """Codex runs a tool all the same if it cannot start the hook."""
        is_local = call.get("kind") in ("read", "execute") or call.get("name") == "exec_command"
        return is_local and str(call.get("toolCallId")) not in self._calls
