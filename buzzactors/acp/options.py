"""Settings of the agent and its turns."""

import attrs

from buzzactors.base import setting as s
from buzzactors.base.setting import setting

PERMISSION_MODES = ("bypass-permissions", "default", "auto", "accept-edits", "dont-ask", "plan")


def _command(value: object) -> str:
    if not (command := s.text(value)):
        raise ValueError("name the agent's program, such as openclaw")
    return command


def _idle_timeout(value: object) -> float:
    return s.amount(value) or 1


def _turn_duration(value: object) -> float:
    if (seconds := s.amount(value)) > 604800:
        raise ValueError("give at most 604800 seconds, one week")
    return seconds or 60


@attrs.frozen
class AgentOptions:
    agent_command: str = setting(
        "goose", _command, "The agent's program; no shell is involved.", blank_counts=True
    )
    agent_args: tuple[str, ...] = setting(
        ("acp",), s.Listing(s.text), "Its arguments, separated by commas.", blank_counts=True
    )
    agents: int = setting(
        1, s.whole(1, 32), "The most children. Another starts only when the others are full."
    )
    lazy_pool: bool = setting(False, s.switch, "Start no child until a message needs one.")
    idle_pool_sleep: float = setting(
        0.0, s.amount, "With --lazy-pool, stop a child after this many idle seconds; 0 for never."
    )
    idle_timeout: float = setting(
        900.0, _idle_timeout, "Seconds of silence, outside a tool call, that end a turn."
    )
    turn_timeout: float = setting(0.0, _idle_timeout, "Another name for --idle-timeout.")
    max_turn_duration: float = setting(7200.0, _turn_duration, "Seconds that a turn may last.")
    model: str = setting("", s.text, "The model to choose in each session.")
    effort_level: str = setting("", s.text, "The reasoning effort to choose in each session.")
    permission_mode: str = setting(
        "",
        s.choice(*PERMISSION_MODES),
        f"One of {', '.join(PERMISSION_MODES)}. Unset, tools run for trusted people, "
        "and the owner is asked for anyone else.",
    )
    no_hide_secrets: bool = setting(
        False, s.switch, "Let the agent read the bot's key, tokens and state. It can then use sudo."
    )
