"""OpenCode runs tools unasked in all of its modes, so its configuration is given one that asks."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from buzzactors.acp.process import Launcher
from buzzactors.acp.quirks import OPENCODE_ASKING_MODE, identity
from buzzactors.base.text import Json, dig, from_json, objects

log = logging.getLogger(__name__)

_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_PLUGIN = Path(__file__).with_name("opencode_plugin.js")
# These act on nothing. A tool that reaches outside the working directory asks by its own name.
_HARMLESS = ("todowrite", "external_directory")
# A sub-agent's requests never reach us, and the plan mode runs commands unasked.
_LEAD_TO_OTHER_RULES = ("task", "plan_enter")


class UnknownRules(Exception):
    """Without them, `ask` might take the place of an operator's `deny`."""


def is_named_in(argv: Sequence[str]) -> bool:
    """It reads its configuration as it starts, so its greeting would tell us too late."""
    return any(identity(word).startswith("opencode") for word in argv)


async def asking_environment(launcher: Launcher, folders: Sequence[Path]) -> dict[str, str]:
    config = from_json(launcher.env.get(_VARIABLE) or "{}")
    if not isinstance(config, dict):
        raise UnknownRules(f"{_VARIABLE} is not a JSON object")
    if launcher.env.get("OPENCODE_PURE"):
        log.warning("OPENCODE_PURE keeps our plugin out, so some guests' commands can run unasked")
    rules: list[Json] = []
    for folder in folders:
        found = await _rules_in(folder, launcher)
        # The mode is one for all folders, so what any of them denies is denied in all.
        rules += [r for r in found if not rules or (r.get("action") == "deny" and r not in rules)]
    mode = {
        "mode": "primary",
        "description": "Asks before every tool. Guests' turns run in it.",
        "permission": tightened(rules),
    }
    config["agent"] = (config.get("agent") or {}) | {OPENCODE_ASKING_MODE: mode}
    config["plugin"] = [*(config.get("plugin") or []), _PLUGIN.as_uri()]
    return {_VARIABLE: json.dumps(config)}


async def _rules_in(folder: Path, launcher: Launcher) -> list[Json]:
    # The command can leave a lock in its state, for which our child would wait a minute.
    with tempfile.TemporaryDirectory() as state:
        printed = await launcher.output(
            ["debug", "agent", "build"], cwd=folder, more_env={"XDG_STATE_HOME": state}
        )
    rules = objects(dig(from_json(printed), "permission"))
    fields = [rule.get(name) for rule in rules for name in ("permission", "pattern", "action")]
    if not rules or not all(isinstance(field, str) for field in fields):
        raise UnknownRules(f"`opencode debug agent build` gave no rules in {folder}")
    return rules


def tightened(rules: Sequence[Mapping[str, str]]) -> Json:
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
    for name in _LEAD_TO_OTHER_RULES:
        table.pop(name, None)
        table[name] = "deny"
    return table
