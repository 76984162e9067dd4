"""Everything that is true of one agent and not of ACP."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import attrs

from buzzactors.acp.jsonrpc import RpcError
from buzzactors.base.text import Json, dig

LOGIN_NEEDED = -32000
_RESOURCE_NOT_FOUND = -32002
_CODEX_RESTARTABLE = 1001

_TAKE_NO_ACP_ARGUMENT = {
    "codex", "codex-acp", "claude-agent-acp", "claude-code-acp", "claude-code", "claudecode",
    "buzz-agent", "hermes-acp",
}  # fmt: skip
OPENCODE_ASKING_MODE = "ask-first"  # We add it to its configuration.

UPDATES = ("session/update", "_goose/unstable/session/update", "_claude/sdkMessage")
# Claude answers this without its model, and the raw result has the session's cost so far.
CLAUDES_FREE_COMMAND = "/model"
HOOK_DENIAL = "This call was not approved."

_HOOK_BLOCKED = f"PreToolUse hook blocked the tool call: {HOOK_DENIAL}\n\n"
_NOT_OPEN = re.compile(r"session( \S+)? not found", re.IGNORECASE)
_PASSING = re.compile(
    r"gateway not connected|unavailable during gateway restart|exited unexpectedly"
    r"|gateway disconnected|session creation rate limit",
    re.IGNORECASE,
)
_RETRY_AFTER = re.compile(r"session creation rate limit.*retry after (\d{1,2})s")
# OpenClaw obeys a /word anywhere in a prompt. It leaves paths alone, and so do we.
_DIRECTIVE = re.compile(r"(?<![^\s\ufeff])/(?=[A-Za-z][\w-]*+(?!/))")
_FILE_MENTION = re.compile(r"(?<![A-Za-z0-9])@")
_LEADING_SLASH = re.compile(r"\A([\s\ufeff]*+)/")


class CannotConfigure(Exception):
    """What we would add to the agent's configuration might undo a choice of the operator's."""


@attrs.frozen
class Quirks:
    # Its resume does not tell rightly whether a session exists.
    resume_is_unreliable: bool = False
    # A run outlives the child, and swallows the next prompt unless it is stopped first.
    runs_outlive_child: bool = False
    # After a prompt has failed, it takes that session to be busy, but can still fork it.
    error_leaves_session_busy: bool = False
    obeys_directives: bool = False
    refuses_mcp_servers: bool = False
    # It keeps MCP servers for the whole process, so every session can use every other's.
    pools_mcp_servers: bool = False
    # Its error for an unknown session says nothing, so only its list can tell.
    list_tells_if_gone: bool = False
    steers_by_run_id: bool = False
    system_prompt_in: str = ""
    # The modes in which it asks before it acts. These are Claude's, Codex's and goose's names.
    asking_modes: tuple[str, ...] = ("default", "read-only", "approve")
    # Even there it runs reads unasked, unless our hook holds them up.
    needs_our_hook: bool = False
    # Its histories and tools are in a process that is not our child.
    has_gateway: bool = False
    # Its load of an unknown session succeeds, with an empty result.
    empty_load_means_gone: bool = False
    takes_claude_options: bool = False
    # It reads the file of any `@path` in a prompt, with no tool call.
    reads_mentioned_files: bool = False
    # A restored session is in the agent's starting mode, whatever it was left in.
    forgets_mode: bool = False
    # Why a budget in dollars, or in tokens, cannot work with it.
    no_cost: str = ""
    no_tokens: str = ""
    # The `used` of a usage update is what the current call of its model has taken so far.
    reports_each_model_call: bool = False
    result_has_running_totals: bool = False
    totals_end_with_process: bool = False
    # After a kill, a session's cost goes on from where it was last saved, which it does not say.
    cost_falls_back: bool = False
    exports_sessions: bool = False  # Its `export` command tells what a session has cost.


_NO_COST, _NO_TOKENS = "reports no cost", "reports no tokens"
_BY_NAME = {
    "openclaw-acp": Quirks(
        resume_is_unreliable=True,
        runs_outlive_child=True,
        obeys_directives=True,
        refuses_mcp_servers=True,
        has_gateway=True,
        no_cost=_NO_COST,
        no_tokens=_NO_TOKENS,
    ),
    "opencode": Quirks(
        list_tells_if_gone=True,
        exports_sessions=True,
        asking_modes=(OPENCODE_ASKING_MODE,),
        pools_mcp_servers=True,
        no_tokens="reports the tokens of only a turn's last model call",
    ),
    "goose": Quirks(system_prompt_in="goose-request", steers_by_run_id=True),
    "@agentclientprotocol/claude-agent-acp": Quirks(
        system_prompt_in="meta",
        takes_claude_options=True,
        reads_mentioned_files=True,
        reports_each_model_call=True,
        cost_falls_back=True,
    ),
    "@agentclientprotocol/codex-acp": Quirks(
        needs_our_hook=True, forgets_mode=True, no_cost=_NO_COST, reports_each_model_call=True
    ),
    "hermes-agent": Quirks(
        resume_is_unreliable=True,
        empty_load_means_gone=True,
        error_leaves_session_busy=True,
        pools_mcp_servers=True,
        asking_modes=(),  # Its modes govern only edits.
        no_cost=_NO_COST,
        result_has_running_totals=True,
        totals_end_with_process=True,
    ),
    "copilot": Quirks(
        asking_modes=("https://agentclientprotocol.com/protocol/session-modes#agent",),
        result_has_running_totals=True,
    ),
    "pi-acp": Quirks(asking_modes=(), no_cost=_NO_COST, no_tokens=_NO_TOKENS),
}
_NAME_BY_COMMAND = {
    "openclaw": "openclaw-acp",
    "codex-acp": "@agentclientprotocol/codex-acp",
    "hermes": "hermes-agent",
    "hermes-acp": "hermes-agent",
}


def of(agent_name: str, protocol_version: int) -> Quirks:
    quirks = _BY_NAME.get(agent_name.lower(), Quirks())
    if protocol_version >= 2 and not quirks.system_prompt_in:
        return attrs.evolve(quirks, system_prompt_in="parameter")
    return quirks


def expected_of(command: str) -> Quirks:
    """As far as its program's name tells, before it has started."""
    return of(_NAME_BY_COMMAND.get(identity(command), identity(command)), 1)


def is_named_in(argv: Sequence[str], agent: str) -> bool:
    """Also behind a runner such as npx."""
    return any(identity(word).startswith(agent) for word in argv)


def identity(command: str) -> str:
    name = re.sub(r"\.(exe|cmd|bat)$", "", PurePath(command).name.lower())
    return re.sub(r"[ _]", "-", name)


def command_line(command: str, args: Sequence[str]) -> list[str]:
    if identity(command) == "goose" and not args:
        return [command, "acp"]
    if identity(command) in _TAKE_NO_ACP_ARGUMENT and list(args) == ["acp"]:
        return [command]
    return [command, *args]


def environment(command: str, inherited: Mapping[str, str]) -> dict[str, str]:
    env, name = dict(inherited), identity(command)
    if name.startswith("hermes"):
        env.setdefault("HERMES_ACP_SKIP_CONFIGURED_MCP", "1")
    if name == "openclaw":
        # These make it install a Buzz channel of its own, and never reach its tools anyway.
        env = {variable: env[variable] for variable in env if not variable.startswith("BUZZ_")}
    return env


def defused(block: Json) -> Json:
    if block["type"] != "text":
        return block
    return {**block, "text": _DIRECTIVE.sub("\u2060/", block["text"])}


def of_guest(block: Json, quirks: Quirks) -> Json:
    """Agents take a leading slash for a command of theirs, which a guest may not give."""
    if block["type"] != "text":
        return block
    text = _LEADING_SLASH.sub("\\1\u2060/", block["text"])
    if quirks.reads_mentioned_files:
        text = _FILE_MENTION.sub("\u2060@", text)
    return {**block, "text": text}


def session_is_gone(error: RpcError) -> bool:
    """Of an error from load or resume."""
    return error.code == _RESOURCE_NOT_FOUND or "no rollout found" in str(error)


def session_is_not_open(error: RpcError) -> bool:
    """Of an error from a prompt."""
    return error.code == _RESOURCE_NOT_FOUND or bool(_NOT_OPEN.search(str(error)))


def update_in(method: str, params: object) -> object:
    """The session update that one of the UPDATES amounts to."""
    if method == "_claude/sdkMessage":
        cost = {"amount": dig(params, "message", "total_cost_usd"), "currency": "USD"}
        return {"sessionUpdate": "usage_update", "cost": cost}
    update = dig(params, "update")
    if dig(update, "content", "text") == _HOOK_BLOCKED:  # The thread has been told already.
        return update | {"content": {"type": "text", "text": "\n\n"}}
    return update


def reached_cost_cap(error: RpcError) -> bool:
    return "Reached maximum budget" in str(error)


def will_pass(error: RpcError) -> bool:
    return error.code == _CODEX_RESTARTABLE or bool(_PASSING.search(str(error)))


def rationed_for(error: RpcError) -> int | None:
    """Seconds until the agent will open sessions again, if that is its complaint."""
    found = _RETRY_AFTER.search(str(error))
    return int(found[1]) if found else None
