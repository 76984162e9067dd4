"""OpenCode runs tools unasked in all of its modes, so its configuration is given one that asks."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from buzzactors.acp.process import Launcher
from buzzactors.acp.quirks import OPENCODE_ASKING_MODE
from buzzactors.base.text import Json, dig, from_json, objects

log = logging.getLogger(__name__)

_VARIABLE = "OPENCODE_CONFIG_CONTENT"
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


class UnknownRules(Exception):
    """Without them, `ask` might take the place of an operator's `deny`."""


async def asking_environment(launcher: Launcher, folders: Sequence[Path]) -> dict[str, str]:
    config = from_json(launcher.env.get(_VARIABLE) or "{}")
    if not isinstance(config, dict):
        raise UnknownRules(f"{_VARIABLE} is not a JSON object")
    if launcher.env.get("OPENCODE_PURE"):
        log.warning("OPENCODE_PURE keeps our plugin out, so some guests' commands can run unasked")
    agents = [await _default_agent(folder, launcher) for folder in folders]
    rules = list(agents[0]["permission"])
    for other in agents[1:]:
        # The mode is one for all folders, so what any of them denies is denied in all.
        if other["permission"] != agents[0]["permission"]:
            rules += [rule for rule in other["permission"] if rule["action"] == "deny"]
    # A tool that a file or plugin adds never asks, whatever the rules say.
    added = {tool for agent in agents for tool in agent["tools"] if tool not in _OWN_TOOLS}
    mode = {
        "mode": "primary",
        "description": "Asks before every tool. Guests' turns run in it.",
        "permission": tightened(rules, denied=[*_LEAD_TO_OTHER_RULES, *sorted(added)]),
    }
    if prompt := agents[0]["prompt"]:
        mode["prompt"] = prompt
    config["agent"] = (config.get("agent") or {}) | {OPENCODE_ASKING_MODE: mode}
    config["plugin"] = [*(config.get("plugin") or []), _PLUGIN.as_uri()]
    return {_VARIABLE: json.dumps(config), **_without_npm_retries(launcher)}


def _without_npm_retries(launcher: Launcher) -> dict[str, str]:
    """With plugins or added tools it waits for npm, which would retry for over a minute."""
    return {_NPM_RETRIES: launcher.env.get(_NPM_RETRIES, "0")}


async def _default_agent(folder: Path, launcher: Launcher) -> Json:
    async def debug(*what: str) -> object:
        # The command can leave a lock in its state, for which our child would wait a minute.
        with tempfile.TemporaryDirectory() as state:
            env = {"XDG_STATE_HOME": state, **_without_npm_retries(launcher)}
            return from_json(await launcher.output(["debug", *what], cwd=folder, more_env=env))

    if isinstance(config := await debug("config"), dict):
        agent = await debug("agent", str(config.get("default_agent") or "build"))
        rules, tools = objects(dig(agent, "permission")), dig(agent, "tools")
        fields = [rule.get(name) for rule in rules for name in ("permission", "pattern", "action")]
        if rules and isinstance(tools, dict) and all(isinstance(field, str) for field in fields):
            return {"permission": rules, "tools": tools, "prompt": dig(agent, "prompt")}
    raise UnknownRules(f"`opencode debug agent` gave no rules in {folder}")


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
