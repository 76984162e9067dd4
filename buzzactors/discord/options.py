"""Discord's settings: the tables of OpenAB's config file."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import attrs
from cronsim import CronSim, CronSimError

from buzzactors.base import setting as s
from buzzactors.base.setting import setting

MOST_BOT_TURNS = 100


def _id(value: object) -> str:
    if not (text := s.text(value)).isdecimal():
        raise ValueError("give numeric ids, as Discord's Copy ID does")
    return text


def _url(value: object) -> str:
    parts = urlsplit(url := s.text(value).rstrip("/"))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("give an address that starts with https://")
    return url


def _token(value: object) -> str:
    token = s.text(value).removeprefix("Bot ")
    if not token.isascii() or not token.isprintable():
        raise ValueError("give the token as it was issued, on one line")
    return token


def _schedule(value: object) -> str:
    try:
        if len((text := s.text(value)).split()) != 5:
            raise CronSimError("it has not five fields")
        CronSim(text, datetime.now(UTC))
    except CronSimError as error:
        raise ValueError(f"{error}; give minute, hour, day, month and weekday") from None
    return text


def _zone(value: object) -> str:
    try:
        return name if (name := s.text(value)) == "UTC" else ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError("give an IANA zone, such as Europe/Berlin") from None


_ids = s.Listing(_id)


@attrs.frozen
class Access:
    """`[discord]`"""

    bot_token: str = setting("", _token, "The bot's token.", secret=True)
    api_url: str = setting("https://discord.com/api/v10", _url, "For proxies and tests.")
    owners: tuple[str, ...] = setting((), _ids, "Users who may approve tools.")
    allowed_users: tuple[str, ...] = setting((), _ids, "Users who are admitted, and trusted.")
    allow_all_users: bool | None = setting(None, s.switch, "Unset: whether that list is empty.")
    allowed_channels: tuple[str, ...] = setting((), _ids, "Channels that are served.")
    allow_all_channels: bool | None = setting(None, s.switch, "Unset: whether that list is empty.")
    allowed_role_ids: tuple[str, ...] = setting((), _ids, "Roles whose mention counts as ours.")
    allow_dm: bool = setting(False, s.switch, "Answer direct messages.")
    allow_bot_messages: str = setting(
        "off",
        s.choice("off", "mentions", "all", none="off", false="off", true="all"),
        "Which bots' messages count.",
    )
    trusted_bot_ids: tuple[str, ...] = setting((), _ids, "If given, the only bots that count.")
    allow_user_messages: str = setting(
        "involved",
        s.choice("involved", "mentions", "multibot-mentions"),
        "When no mention is needed.",
    )
    max_bot_turns: int = setting(MOST_BOT_TURNS, s.whole(), "Turns that bots may start in a row.")
    message_processing_mode: str = setting(
        "per-message", s.choice("per-message", "per-thread", "per-lane"), "What shares a turn."
    )
    max_buffered_messages: int = setting(10, s.whole(1), "Messages in one turn.")
    max_batch_tokens: int = setting(24000, s.whole(1), "Their size.")

    def __attrs_post_init__(self) -> None:
        if not self.bot_token:
            raise ValueError("[discord] has no bot_token; give one")
        if not (self.owners or self.allowed_users or self.allow_all_users is not None):
            raise ValueError(
                "[discord] names neither users nor owners, which would give everyone a shell; add "
                'one of: allowed_users = ["<id>"] (only they are answered), owners = ["<id>"] '
                "(all are answered, and these approve tools), allow_all_users = true (all are "
                "answered, and no tool is approved)"
            )

    @property
    def admits_everyone(self) -> bool:
        return not self.allowed_users if self.allow_all_users is None else self.allow_all_users

    @property
    def admits_strangers(self) -> bool:
        return self.admits_everyone or (
            self.allow_bot_messages != "off" and not self.trusted_bot_ids
        )

    def trusts(self, user: str) -> bool:
        return user in (*self.owners, *self.allowed_users, *self.trusted_bot_ids)

    def admits(self, user: str) -> bool:
        return self.admits_everyone or self.trusts(user)

    def serves(self, *channels: str) -> bool:
        everywhere = (
            not self.allowed_channels
            if self.allow_all_channels is None
            else self.allow_all_channels
        )
        return everywhere or any(channel in self.allowed_channels for channel in channels)


@attrs.frozen
class Emojis:
    queued: str = setting("👀", s.text, "While it waits.")
    thinking: str = setting("🤔", s.text, "While the agent works.")
    tool: str = setting("🔥", s.text, "In a tool.")
    coding: str = setting("👨‍💻", s.text, "In a tool for files or the shell.")
    web: str = setting("⚡", s.text, "In a tool for the web.")
    done: str = setting("🆗", s.text, "Answered.")
    error: str = setting("😱", s.text, "Failed.")


@attrs.frozen
class Timing:
    debounce_ms: int = setting(700, s.whole(), "The least time between changes of status.")
    stall_soft_ms: int = setting(10000, s.whole(), "Silence before 🥱.")
    stall_hard_ms: int = setting(30000, s.whole(), "Silence before 😨.")
    done_hold_ms: int = setting(1500, s.whole(), "With remove_after_reply, how long `done` stays.")
    error_hold_ms: int = setting(2500, s.whole(), "And `error`.")


@attrs.frozen
class Reactions:
    enabled: bool = setting(True, s.switch, "React at all.")
    remove_after_reply: bool = setting(False, s.switch, "Leave no reaction behind.")
    tool_display: str = setting(
        "full", s.choice("full", "compact", "none", off="none", hidden="none"), "Tool lines."
    )
    emojis: Emojis = Emojis()
    timing: Timing = Timing()


@attrs.frozen
class Speech:
    """`[stt]`"""

    enabled: bool = setting(False, s.switch, "Transcribe voice messages.")
    api_key: str = setting("", _token, "The service's key.", secret=True)
    model: str = setting("whisper-large-v3-turbo", s.text, "Its model.")
    base_url: str = setting("https://api.groq.com/openai/v1", _url, "Its address.")
    echo_transcript: bool = setting(False, s.switch, "Show what was heard.")


@attrs.frozen
class Markdown:
    tables: str = setting("code", s.choice("code", "bullets", "off"), "How tables are shown.")


@attrs.frozen
class Job:
    schedule: str = setting("", _schedule, "Five cron fields; Sunday is 0 or 7.")
    channel: str = setting("", _id, "Where it is posted.")
    message: str = setting("", s.text, "The prompt.")
    enabled: bool = setting(True, s.switch, "Whether it runs.")
    platform: str = setting("discord", s.choice("discord"), "The only one.")
    sender_name: str = setting("openab-cron", s.text, "Whom it is from.")
    thread_id: str = setting("", _id, "A thread to use, in place of a new one each time.")
    timezone: str = setting("UTC", _zone, "The schedule's zone.")

    def __attrs_post_init__(self) -> None:
        if not (self.schedule and self.channel and self.message):
            raise ValueError("a job needs a schedule, a channel and a message")


@attrs.frozen
class Cron:
    usercron_enabled: bool = setting(False, s.switch, "Also run the jobs of another file.")
    usercron_path: str = setting("", s.text, "That file, under $HOME/.openab.")
    jobs: tuple[Job, ...] = ()


@attrs.frozen
class DiscordOptions:
    access: Access
    reactions: Reactions
    stt: Speech
    tables: str
    jobs: tuple[Job, ...]
    user_jobs: Callable[[], tuple[list[Job], list[str]]] | None  # and complaints about bad ones
    openab_thread_map: Path
