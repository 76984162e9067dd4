"""Gathers every declared setting from flags, the environment and the config file, in that rank."""

import difflib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import attrs

from buzzactors import config_file
from buzzactors.acp import quirks
from buzzactors.acp.options import AgentOptions
from buzzactors.base import secrets
from buzzactors.base.errors import Misconfigured
from buzzactors.base.setting import Setting, flag
from buzzactors.base.text import Json
from buzzactors.buzz import rules
from buzzactors.buzz.briefing import shared_credentials
from buzzactors.buzz.options import ANY_KIND, BuzzOptions
from buzzactors.conversation.options import ConversationOptions
from buzzactors.ops import bots
from buzzactors.ops.options import ServiceOptions
from buzzactors.ops.systemd import Systemd

log = logging.getLogger(__name__)
T = TypeVar("T")

GROUPS = {
    "Service": ServiceOptions,
    "Agent": AgentOptions,
    "Conversations": ConversationOptions,
    "Buzz": BuzzOptions,
}
_PREFIX = "BUZZ_ACP_"
_MEANINGLESS = {
    "BUZZ_ACP_EVENT_BUFFER": "events wait on disk",
    "BUZZ_API_TOKEN": "the relay knows the bot by its key",
    "RUST_LOG": "use --log-level",
}
_NOT_FOR_THE_CHILD = re.compile(
    r"BUZZ_(ACP_)?PRIVATE_KEY.*|CREDENTIALS_DIRECTORY|NOTIFY_SOCKET|WATCHDOG_.*"
)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*|\[.*\]|\{.*\})\"", re.DOTALL)


@attrs.frozen
class Settings:
    service: ServiceOptions
    agent: AgentOptions
    conversation: ConversationOptions
    buzz: BuzzOptions | None
    state_dir: Path
    cwd: Path
    argv: list[str]
    child_env: Mapping[str, str] = attrs.field(repr=False)
    stop_within: float
    systemd: Systemd


def declared(group: type) -> Iterator[tuple[str, Setting, Any]]:
    """Each setting's name, declaration and default."""
    for field in attrs.fields(group):
        if "setting" in field.metadata:
            yield field.name, field.metadata["setting"], field.default


def variables(name: str, declaration: Setting) -> tuple[str, ...]:
    return declaration.env or (_PREFIX + name.upper(),)


@attrs.frozen
class Sources:
    flags: Mapping[str, object]
    env: Mapping[str, str]
    file: Json = attrs.field(factory=dict)  # by setting name
    file_name: str = ""

    def given(self, group: type) -> Json:
        values = {}
        for name, declaration, _ in declared(group):
            for source, value in self._candidates(name, declaration):
                if isinstance(value, str) and not value.strip() and not declaration.blank_counts:
                    continue
                try:
                    values[name] = declaration.parse(value)
                except ValueError as error:
                    raise Misconfigured(f"{source}: {error}") from None
                break
        return values

    def read(self, group: type[T]) -> T:
        return group(**self.given(group))

    def _candidates(self, name: str, declaration: Setting) -> Iterator[tuple[str, object]]:
        names = variables(name, declaration)
        if self.flags.get(name) is not None:
            yield f"{flag(name)} ({names[0]})", self.flags[name]
        for variable in names:
            if variable in self.env:
                yield f"{variable} ({flag(name)})", _unquoted(self.env[variable])
        if name in self.file:
            yield f"{name} in {self.file_name}", self.file[name]


def _unquoted(value: str) -> str:
    """Docker's env files, unlike a shell, leave the quotes in."""
    found = _QUOTED.fullmatch(value.strip())
    return value if not found else found[1] or found[2] or ""


def load(flags: Mapping[str, object], env: Mapping[str, str]) -> Settings:
    sources, tables = _with_config_file(Sources(flags, env))
    service, agent = sources.read(ServiceOptions), agent_options(sources)
    buzz = _buzz_options(sources, tables)
    if buzz.setup_payload:
        agent = attrs.evolve(agent, lazy_pool=True)
        buzz = attrs.evolve(buzz, heartbeat_interval=0)
    _warn_of_unused(env)
    under_desktop = "BUZZ_MANAGED_AGENT" in env
    return Settings(
        service,
        agent,
        sources.read(ConversationOptions),
        buzz,
        service.state_dir or _default_state_dir(service.bot, env, buzz, under_desktop),
        Path.cwd(),
        quirks.command_line(agent.agent_command, agent.agent_args),
        child_environment(agent, env, buzz),
        # Desktop kills us one second after asking; systemd's users are promised ten.
        stop_within=0.6 if under_desktop else 9,
        systemd=Systemd(env),
    )


def agent_options(sources: Sources) -> AgentOptions:
    given = sources.given(AgentOptions)
    if "turn_timeout" in given:
        given.setdefault("idle_timeout", given["turn_timeout"])
    agent = AgentOptions(**given)
    if given.get("idle_timeout", 0) >= agent.max_turn_duration:
        raise Misconfigured("--idle-timeout must be below --max-turn-duration; lower it")
    if agent.idle_pool_sleep and not agent.lazy_pool:
        log.warning("--idle-pool-sleep has no effect without --lazy-pool")
    if any(a.startswith("--session") for a in agent.agent_args) and not quirks.agent_id(
        agent.agent_args
    ):
        log.warning(
            "--session is not agent:<id>:…, so OpenClaw will give all conversations one history"
        )
    return agent


def child_environment(
    agent: AgentOptions, env: Mapping[str, str], buzz: BuzzOptions | None
) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in env.items()
        if not _NOT_FOR_THE_CHILD.fullmatch(name)
        and ((buzz and buzz.share_key) or not secrets.appears_in(value))
    }
    return quirks.environment(
        agent.agent_command, inherited | (shared_credentials(buzz) if buzz else {})
    )


def _with_config_file(sources: Sources) -> tuple[Sources, Json]:
    """Returns the sources with the file's settings added, and the file's tables."""
    service = sources.read(ServiceOptions)
    path = service.config
    if path is None and service.bot and not (path := bots.Bot.find(service.bot).config).exists():
        raise Misconfigured(
            f"--bot: there is no {path}; make it with `buzzactors init {service.bot}`"
        )
    if path is None and sources.read(BuzzOptions).subscribe == "config":
        path = Path("buzz-acp.toml")
    if path is None:
        return sources, {}
    document = {name.replace("-", "_"): value for name, value in config_file.read(path).items()}
    known = [name for group in GROUPS.values() for name, _, _ in declared(group)]
    tables = {name: document.pop(name) for name in ("rules",) if name in document}
    for name in document.keys() - known:
        guess = "".join(
            f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1)
        )
        raise Misconfigured(f"--config {path}: `{name}` is not a setting{guess}")
    return Sources(sources.flags, sources.env, document, str(path)), tables


def _buzz_options(sources: Sources, tables: Json) -> BuzzOptions:
    given = sources.given(BuzzOptions)
    credential = Path(sources.env.get("CREDENTIALS_DIRECTORY", "/nonexistent"), "private-key")
    if (name := sources.read(ServiceOptions).bot) and not os.path.exists(credential):
        credential = bots.Bot.find(name).key_file
    if not given.keys() & {"private_key", "private_key_file"} and os.path.exists(credential):
        given = attrs.evolve(
            sources, flags={**sources.flags, "private_key_file": str(credential)}
        ).given(BuzzOptions)
    try:
        buzz = BuzzOptions(**given, rules=rules.parse_rules(tables.get("rules", []), ANY_KIND))
    except ValueError as error:
        raise Misconfigured(f"--config {sources.file_name}: {error}") from None
    if not buzz.keys:
        raise Misconfigured(
            "BUZZ_PRIVATE_KEY is not set; give the bot's key as hex or nsec, or --private-key-file"
        )
    secrets.register(buzz.keys.secret.hex(), buzz.keys.nsec)
    return buzz.checked()


def _default_state_dir(
    bot: str, env: Mapping[str, str], buzz: BuzzOptions, under_desktop: bool
) -> Path:
    if from_systemd := env.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    if bot:
        return bots.Bot.find(bot).state_dir
    assert buzz.keys
    name = buzz.keys.public
    if under_desktop:  # it runs one key on several relays at once
        name += "-" + re.sub(r"\W", "-", urlsplit(buzz.relay_url).netloc)
    return bots.user_state() / name


def _warn_of_unused(env: Mapping[str, str]) -> None:
    known = {v for group in GROUPS.values() for n, d, _ in declared(group) for v in variables(n, d)}
    for name in sorted(env):
        if name in _MEANINGLESS:
            log.warning("%s has no effect: %s", name, _MEANINGLESS[name])
        elif name.startswith(_PREFIX) and name not in known:
            log.warning("%s has no effect: it is not a setting", name)
