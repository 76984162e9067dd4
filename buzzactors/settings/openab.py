"""The tables of OpenAB's config file, as our settings."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from buzzactors.base import guarded_files, secrets
from buzzactors.base import setting as s
from buzzactors.base.errors import Misconfigured
from buzzactors.base.secrets import Secrets
from buzzactors.base.setting import setting
from buzzactors.discord import options as d
from buzzactors.settings.config_file import ConfigFile

log = logging.getLogger(__name__)

TABLES = ("discord", "agent", "pool", "reactions", "stt", "markdown", "cron")
UNSUPPORTED = ("slack", "gateway")
MAX_USER_JOBS = 200  # they are read and checked each minute, on the event loop
MAX_COMPLAINTS = 10


@attrs.frozen
class AgentTable:
    command: str = setting("", s.text, "As --agent-command.")
    args: tuple[str, ...] = setting((), s.Listing(s.verbatim), "As --agent-args.")
    working_dir: Path = setting(Path("/tmp"), s.directory, "The agent's working directory.")
    env: Mapping[str, str] = setting({}, s.texts, "Variables for the agent.")
    inherit_env: tuple[str, ...] = setting(
        (), s.Listing(s.text), "Variables of ours that it gets too."
    )

    def environment(self, ours: Mapping[str, str]) -> dict[str, str]:
        inherited = ("HOME", "PATH", "USER", *self.inherit_env)
        return {name: ours[name] for name in inherited if name in ours} | dict(self.env)


@attrs.frozen
class PoolTable:
    max_sessions: int = setting(10, s.whole(1), "As --max-sessions.")
    session_ttl_hours: float = setting(4.0, s.positive, "As --session-ttl.")


def implied_settings(file: ConfigFile) -> dict[str, tuple[str, object]]:
    """What `[agent]` and `[pool]` say of settings that also have a flag."""
    implied: dict[str, tuple[str, object]] = {}
    if "agent" in file:
        agent, where = file.table(AgentTable, "agent"), f"{file.where(('agent',))}: command"
        implied |= {
            "agent_command": (where, agent.command),
            "agent_args": (where, list(agent.args)),
        }
    if "agent" in file or "pool" in file:
        pool = file.table(PoolTable, "pool")
        implied |= {
            "max_sessions": ("", pool.max_sessions),
            "session_ttl": ("", pool.session_ttl_hours * 3600),
        }
    return implied


def discord_options(file: ConfigFile, env: Mapping[str, str]) -> d.DiscordOptions | None:
    if "discord" not in file:
        for name in ("reactions", "stt", "markdown", "cron"):
            if name in file:
                log.warning("[%s] has no effect without [discord]", name)
        return None
    home = Path(env.get("HOME") or "/tmp", ".openab")
    emojis, timing = (
        file.table(d.Emojis, "reactions", "emojis"),
        file.table(d.Timing, "reactions", "timing"),
    )
    stt = file.table(d.Speech, "stt")
    if not stt.api_key and stt.base_url.split("/")[2].endswith("groq.com"):
        stt = attrs.evolve(stt, api_key=env.get("GROQ_API_KEY", ""))
    if stt.enabled and not stt.api_key:
        raise file.error(("stt",), "[stt] is enabled without a key; give api_key")
    cron = file.table(d.Cron, "cron", jobs=file.tables(d.Job, "cron", "jobs"))
    options = d.DiscordOptions(
        file.table(d.Access, "discord"),
        file.table(d.Reactions, "reactions", emojis=emojis, timing=timing),
        stt,
        file.table(d.Markdown, "markdown").tables,
        cron.jobs,
        _UserJobs(home / cron.usercron_path, env)
        if cron.usercron_enabled and cron.usercron_path
        else None,
        home / "thread_map.json",
    )
    secrets.register(options.access.bot_token, stt.api_key if stt.enabled else "")
    return options


def kept_from(ours: Secrets, options: d.DiscordOptions) -> d.DiscordOptions:
    """The usercron file may not lead to a secret, unless the operator put it beside one."""
    if not isinstance(jobs := options.user_jobs, _UserJobs):
        return options
    paths = [secret.path for secret in ours.paths]
    off_limits = [] if any(path in jobs.path.parents for path in paths) else paths
    return attrs.evolve(options, user_jobs=attrs.evolve(jobs, off_limits=off_limits))


@attrs.frozen
class _UserJobs:
    """Reads the usercron file, which the agent may write."""

    path: Path
    env: Mapping[str, str] = attrs.field(repr=False)
    off_limits: Sequence[Path] = ()

    def __call__(self) -> tuple[list[d.Job], list[str]]:
        """The good jobs, and what is wrong with the others."""
        if not os.path.exists(self.path):
            return [], []
        try:
            file = ConfigFile(str(self.path), secrets.withheld_from(self.env), text=self._read())
            return _jobs_in(file)
        except OSError as error:
            return [], [f"{self.path}: {error.strerror}"]
        except UnicodeDecodeError:
            return [], [f"{self.path}: the file is not UTF-8 text; save it as UTF-8"]
        except Misconfigured as error:
            return [], [str(error)]

    def _read(self) -> str:
        with guarded_files.open_file(guarded_files.real_path(self.path), self.off_limits) as file:
            data = file.read(s.MAX_TEXT_FILE + 1)
        if len(data) > s.MAX_TEXT_FILE:
            raise Misconfigured(f"{self.path}: the file is over 1 MiB; shorten it")
        return data.decode("utf-8-sig")


def _jobs_in(file: ConfigFile) -> tuple[list[d.Job], list[str]]:
    if not isinstance(listed := file.get("jobs", expand=False) or [], list):
        raise file.error(("jobs",), "write each as [[jobs]]")
    jobs: list[d.Job] = []
    complaints: list[str] = []
    for number in range(len(listed)):
        if number == MAX_USER_JOBS:
            why = f"there may be {MAX_USER_JOBS} jobs; remove some"
        elif len(complaints) == MAX_COMPLAINTS:
            why = f"{MAX_COMPLAINTS} jobs are wrong; mend them"
        else:
            try:
                jobs.append(file.table(d.Job, "jobs", number))
            except Misconfigured as error:
                complaints.append(str(error))
            continue
        complaints.append(f"{file.where(('jobs', number))}: the rest is not read, since {why}")
        break
    return jobs, complaints
