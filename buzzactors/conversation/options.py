"""Settings of conversations."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import attrs

from buzzactors.base import setting as s
from buzzactors.base.setting import setting
from buzzactors.base.text import Json


def _dollars(value: object) -> float:
    return s.amount(str(value).strip().removeprefix("$"))


@attrs.frozen
class ChannelOptions:
    """A `[channel.<id>]` table."""

    cwd: Path | None = setting(None, s.directory, "The agent's working directory.")
    model: str = setting("", s.text, "In place of --model.")
    system_prompt: str = setting("", s.text, "Added to the system prompt.")


@attrs.frozen
class McpServer:
    """An `[mcp_servers.<name>]` table."""

    command: str = setting("", s.text, "The program of a stdio server.")
    args: tuple[str, ...] = setting((), s.Listing(s.verbatim), "Its arguments.")
    env: Mapping[str, str] = setting({}, s.texts, "Its environment.")
    url: str = setting("", s.text, "Or the address of an HTTP server.")
    headers: Mapping[str, str] = setting({}, s.texts, "Headers for that.")

    def __attrs_post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either command or url")

    def for_acp(self, name: str) -> Json:
        pairs = [
            {"name": k, "value": v} for k, v in (self.headers if self.url else self.env).items()
        ]
        if self.url:
            return {"type": "http", "name": name, "url": self.url, "headers": pairs}
        command = shutil.which(self.command) or self.command  # ACP wants an absolute path
        return {"name": name, "command": command, "args": list(self.args), "env": pairs}


@attrs.frozen
class ConversationOptions:
    max_sessions: int = setting(
        32, s.whole(1), "Sessions open at once in one child. The least recently used makes room."
    )
    max_concurrent_turns: int = setting(
        0, s.whole(), "Turns running at once in one child; 0 for as many as --max-sessions."
    )
    session_ttl: float = setting(
        4.0 * 3600,
        s.positive,
        "Seconds after which an idle session is closed. It is not forgotten.",
    )
    max_message_age: float = setting(
        86400.0, s.positive, "A message that we find this many seconds late gets a notice instead."
    )
    max_turns_per_session: int = setting(
        0, s.whole(), "Start a new session after this many turns; 0 for never."
    )
    initial_message: str = setting(
        "", s.text, "An extra first prompt for each session. Its answer is not posted."
    )
    approval_timeout: float = setting(
        300.0, s.positive, "Seconds that the owner has to approve a tool before it is denied."
    )
    daily_budget: float = setting(
        0.0,
        _dollars,
        "Dollars a day (UTC), as the agent reports them; then work waits. 0 for no limit.",
    )
    daily_token_budget: int = setting(
        0, s.whole(0, 2**53), "The same in tokens, for agents that report no cost."
    )
    workspace: str = setting(
        "shared",
        s.choice("shared", "worktree"),
        "shared, or worktree for a git worktree per thread.",
    )
    no_chat_tools: bool = setting(
        False, s.switch, "Do not offer the agent the built-in MCP server."
    )
    exit_after_inactivity: float = setting(
        0.0, s.amount, "Exit with status 0 after this many seconds without work; 0 for never."
    )
    # From the config file's tables.
    by_channel: Mapping[str, ChannelOptions] = attrs.field(factory=dict)
    mcp_servers: tuple[Json, ...] = ()
