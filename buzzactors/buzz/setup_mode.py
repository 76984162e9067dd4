"""Setup mode: Buzz Desktop starts a bot whose agent cannot run yet, to say what it lacks."""

import json

from buzzactors.base.text import Json, fenced, objects, one_line, to_json


def notify(value: object) -> str:
    """The reply to every mention. Desktop turns its code block into a set-up card."""
    try:
        payload = json.loads(str(value))
    except ValueError:
        payload = None
    if not isinstance(payload, dict):
        raise ValueError("give the JSON object that Buzz Desktop makes, or unset it")
    needs = [f"- {one_line(_need(item), 500)}" for item in objects(payload.get("requirements"))]
    name = one_line(str(payload.get("agent_name") or "This agent"), 80)
    lines = [f"**{name}** has to be set up before it can answer.", *needs]
    return "\n".join(lines) + "\n\n" + fenced(to_json(payload), "buzz:config-nudge")


def _need(requirement: Json) -> str:
    match requirement:
        case {"surface": "normalized_field", "field": field}:
            return f"Set its {field}."
        case {"surface": "env_key", "key": key}:
            return f"Set the environment variable `{key}`."
        case {"surface": "cli_config_invalid", "diagnostic": diagnostic}:
            return f"Mend its configuration: {diagnostic}"
        case {"setup_copy": advice}:
            return str(advice)
        case {"surface": "git_bash"}:
            return "Install Git Bash."
        case {"surface": "missing_binary", "command": command}:
            return f"Install `{command}`."
    return f"Open its settings in Buzz Desktop ({requirement.get('surface')})."
