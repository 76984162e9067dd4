"""What OpenCode lacks is added to its configuration: a mode that asks, and cost in mid-turn."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from buzzactors.acp.process import Launcher
from buzzactors.acp.quirks import OPENCODE_ASKING_MODE, CannotConfigure
from buzzactors.base.text import Json, dig, from_json, objects

_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_PURE = "OPENCODE_PURE"  # It keeps all plugins out, and ours too.
_NPM_RETRIES = "npm_config_fetch_retries"
_OWN_TOOLS = {
    "apply_patch", "bash", "codesearch", "edit", "glob", "grep", "invalid", "list", "lsp",
    "question", "read", "skill", "todowrite", "webfetch", "websearch", "write",
}  # fmt: skip
_PLUGIN = Path(__file__).with_name("opencode_plugin.js")
# These act on nothing. A tool that reaches outside the working directory asks by its own name.
_HARMLESS = ("todowrite", "external_directory")
# A sub-agent's requests never reach us, and the plan mode runs commands unasked.
_LEAD_TO_OTHER_RULES = ("task", "plan_enter")


class KeepsPluginsOut(CannotConfigure):
    """The operator has chosen so. Its text names the cure."""


async def environment(
    launcher: Launcher, folders: Sequence[Path], *, must_ask: bool
) -> dict[str, str]:
    """The variables that load our plugin, for a child that works in these folders."""
    config = from_json(launcher.env.get(_VARIABLE) or "{}")
    if not isinstance(config, dict):
        raise CannotConfigure(f"{_VARIABLE} is not a JSON object")
    if "--pure" in launcher.argv:
        raise KeepsPluginsOut(f"--pure keeps our plugin out; set {_PURE}=1 in its place")
    env = _without_npm_retries(launcher)
    is_pure = launcher.env.get(_PURE, "").lower() not in ("", "0", "false")
    resolved: dict[Path, Json] = {}  # its configuration, by folder
    for folder in folders if is_pure or must_ask else ():
        resolved[folder] = await _debug(launcher, folder, "config")
        if is_pure and resolved[folder].get("plugin"):
            cure = "unset it, or remove OpenCode's other plugins"
            raise KeepsPluginsOut(f"{_PURE} keeps our plugin out; {cure}")
    if is_pure:
        env[_PURE] = "0"  # It has no other plugin to keep out.
    if must_ask:
        mode = _asking_mode(
            [await _default_agent(launcher, folder, resolved[folder]) for folder in folders]
        )
        config["agent"] = (config.get("agent") or {}) | {OPENCODE_ASKING_MODE: mode}
    config["plugin"] = [*(config.get("plugin") or []), _PLUGIN.as_uri()]
    return env | {_VARIABLE: json.dumps(config)}


async def cost_so_far(launcher: Launcher, session_id: str) -> float | None:
    messages = objects(dig(await _ask(launcher, ["export", session_id]), "messages"))
    costs = [dig(message, "info", "cost") for message in messages]
    return sum(cost for cost in costs if isinstance(cost, int | float)) if messages else None


def _asking_mode(agents: Sequence[Json]) -> Json:
    """`agents` has the default agent of each folder."""
    rules = list(agents[0]["permission"])
    for other in agents[1:]:
        # The mode is one for all folders, so what any of them denies is denied in all.
        if other["permission"] != agents[0]["permission"]:
            rules += [rule for rule in other["permission"] if rule["action"] == "deny"]
    # A tool that a file or plugin adds never asks, whatever the rules say.
    added = {tool for agent in agents for tool in agent["tools"] if tool not in _OWN_TOOLS}
    mode = {
        "mode": "primary",
        "disable": True,  # Our plugin enables it.
        "description": "Asks before every tool. Guests' turns run in it.",
        "permission": tightened(rules, denied=[*_LEAD_TO_OTHER_RULES, *sorted(added)]),
    }
    if prompt := agents[0]["prompt"]:
        mode["prompt"] = prompt
    return mode


def _without_npm_retries(launcher: Launcher) -> dict[str, str]:
    """With plugins or added tools it waits for npm, which would retry for over a minute."""
    return {_NPM_RETRIES: launcher.env.get(_NPM_RETRIES, "0")}


async def _ask(launcher: Launcher, args: Sequence[str], folder: Path | None = None) -> object:
    # The command can leave a lock in its state, for which our child would wait a minute.
    with tempfile.TemporaryDirectory() as state:
        env = {"XDG_STATE_HOME": state, **_without_npm_retries(launcher)}
        return from_json(await launcher.output(args, cwd=folder, more_env=env))


async def _debug(launcher: Launcher, folder: Path, *what: str) -> Json:
    if not isinstance(answer := await _ask(launcher, ["debug", *what], folder), dict):
        raise CannotConfigure(f"`opencode debug {what[0]}` gave no answer in {folder}")
    return answer


async def _default_agent(launcher: Launcher, folder: Path, config: Json) -> Json:
    name = config.get("default_agent") or "build"
    agent = await _debug(launcher, folder, "agent", str(name))
    rules, tools = objects(agent.get("permission")), agent.get("tools")
    fields = [rule.get(field) for rule in rules for field in ("permission", "pattern", "action")]
    # Without its rules, `ask` might take the place of an operator's `deny`.
    if not (rules and isinstance(tools, dict) and all(isinstance(f, str) for f in fields)):
        raise CannotConfigure(f"`opencode debug agent` gave no rules in {folder}")
    return {"permission": rules, "tools": tools, "prompt": agent.get("prompt")}


def tightened(rules: Sequence[Mapping[str, str]], *, denied: Sequence[str]) -> Json:
    """The same rules with `ask` for `allow`, as a table in which the last match wins too."""
    table: Json = {"*": {"*": "ask"}}
    for rule in rules:
        if "*" in (key := rule["permission"]):
            while key in table:  # A key can stand only once, and `**` means the same as `*`.
                key = key.replace("*", "**", 1)
            table[key] = {rule["pattern"]: "deny" if rule["action"] == "deny" else "ask"}
    for name in dict.fromkeys(r["permission"] for r in rules if "*" not in r["permission"]):
        patterns = {"*": "ask"}
        for rule in rules:
            if fnmatchcase(name, rule["permission"]):
                stays = rule["action"] == "deny" or name in _HARMLESS
                patterns.pop(rule["pattern"], None)
                patterns[rule["pattern"]] = rule["action"] if stays else "ask"
        # Some tools take no patterns.
        table[name] = patterns if len(patterns) > 1 else patterns["*"]
    for name in denied:
        table.pop(name, None)
        table[name] = "deny"
    return table
