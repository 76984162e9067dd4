"""Everything that the service is told at its start, checked and in one place."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

import attrs

from buzzactors.acp import openclaw, quirks
from buzzactors.acp.child import Child
from buzzactors.acp.options import AgentOptions
from buzzactors.base import secrets
from buzzactors.base.errors import Misconfigured
from buzzactors.base.secrets import Secrets
from buzzactors.base.setting import declared
from buzzactors.buzz import rules
from buzzactors.buzz.options import ANY_KIND, BuzzOptions
from buzzactors.buzz.session_setup import shared_credentials
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.conversation import budget
from buzzactors.conversation.options import ChannelOptions, ConversationOptions, McpServer
from buzzactors.discord.options import DiscordOptions
from buzzactors.ops import bots
from buzzactors.ops.options import ServiceOptions
from buzzactors.ops.systemd import Systemd
from buzzactors.settings import openab, secret_paths
from buzzactors.settings.config_file import ConfigFile
from buzzactors.settings.sources import GROUPS, PREFIX, Sources, variables

log = logging.getLogger(__name__)

_TABLES = ("rules", "channel", "mcp_servers", *openab.TABLES)
_MEANINGLESS = {
    "BUZZ_ACP_EVENT_BUFFER": "events wait on disk",
    "BUZZ_API_TOKEN": "the relay knows the bot by its key",
    "RUST_LOG": "use --log-level",
}
_NOT_FOR_THE_CHILD = re.compile(
    r"BUZZ_(ACP_)?PRIVATE_KEY.*|CREDENTIALS_DIRECTORY|NOTIFY_SOCKET|WATCHDOG_.*"
)


@attrs.frozen
class Settings:
    service: ServiceOptions
    agent: AgentOptions
    conversation: ConversationOptions
    reply_policy: ReplyPolicy
    buzz: BuzzOptions | None
    discord: DiscordOptions | None
    state_dir: Path
    cwd: Path
    argv: list[str]
    child_env: Mapping[str, str] = attrs.field(repr=False)
    stop_within: float
    systemd: Systemd
    secrets: Secrets = attrs.field(factory=Secrets)

    @property
    def folders(self) -> tuple[Path, ...]:
        """The agent's working directories, the usual one first."""
        channels = self.conversation.by_channel.values()
        return tuple(dict.fromkeys((self.cwd, *(own.cwd for own in channels if own.cwd))))

    @property
    def admits_guests(self) -> bool:
        on_buzz = self.buzz and self.buzz.respond_to == "anyone"
        return bool(on_buzz or (self.discord and self.discord.access.admits_strangers))

    def check_agent(self, child: Child) -> None:
        """Some settings are wrong only for some agents, which a wrapper's name does not tell."""
        budget.check_can_work(self.conversation, child.name, child.quirks)
        if child.quirks.has_gateway:
            openclaw.check_arguments(self.agent.agent_args)


def load(flags: Mapping[str, object], env: Mapping[str, str]) -> Settings:
    file = ConfigFile(config := _config_name(Sources(flags, env)), env)
    sources = Sources(flags, env, _settings_in(file))
    service, agent = sources.read(ServiceOptions), agent_options(sources)
    discord, buzz = openab.discord_options(file, env), _buzz_options(sources, file, agent)
    if not buzz and not discord:
        raise Misconfigured(
            "BUZZ_PRIVATE_KEY is not set; give the bot's key as hex or nsec, or --private-key-file"
        )
    if buzz and buzz.setup_payload:
        agent, buzz = attrs.evolve(agent, lazy_pool=True), attrs.evolve(buzz, heartbeat_interval=0)
    _warn_of_unused(env)
    table = file.table(openab.AgentTable, "agent") if "agent" in file else None
    cwd = table.working_dir if table else Path.cwd()
    loaded = Settings(
        service,
        agent,
        _conversation_options(sources, file, cwd),
        sources.read(ReplyPolicy),
        buzz,
        discord,
        service.state_dir or _default_state_dir(service.bot, env, buzz, discord),
        cwd,
        quirks.command_line(agent.agent_command, agent.agent_args),
        child_environment(agent, env, buzz, table),
        # Desktop kills us one second after asking; everyone else is promised ten.
        stop_within=0.6 if "BUZZ_MANAGED_AGENT" in env else 9,
        systemd=Systemd(env),
    )
    budget.check_can_work(
        loaded.conversation, agent.agent_command, quirks.expected_of(agent.agent_command)
    )
    return _with_secrets(loaded, sources, config)


def secrets_at_hand(flags: Mapping[str, object], env: Mapping[str, str]) -> Secrets:
    """For commands that start the agent even if the settings name no bot, or are wrong."""
    logging.disable(logging.WARNING)
    try:
        return attrs.evolve(load(flags, env).secrets, work=(Path.cwd(),))
    except Misconfigured:
        return secret_paths.without_settings(Sources(flags, env))
    finally:
        logging.disable(logging.NOTSET)


def _with_secrets(loaded: Settings, sources: Sources, config: str) -> Settings:
    shared = bool(loaded.buzz and loaded.buzz.share_key)
    state_dir = secret_paths.normalised(loaded.state_dir)
    servers = [server for server in loaded.conversation.mcp_servers if "command" in server]
    commands = [loaded.argv, *([server["command"], *server["args"]] for server in servers)]
    if loaded.buzz and loaded.buzz.mcp_command:
        commands.append([loaded.buzz.mcp_command])
    ours = secret_paths.find(
        _with_key(sources),
        config=config,
        state_dir=state_dir,
        work=loaded.folders,
        commands=commands,
        agent_env=loaded.child_env,
        given_to_agent={
            "--share-key" if shared else "[agent]": loaded.child_env,
            "[mcp_servers]": loaded.conversation.mcp_servers,
        },
    )
    discord = loaded.discord and openab.kept_from(ours, loaded.discord)
    return attrs.evolve(loaded, state_dir=state_dir, secrets=ours, discord=discord)


def agent_options(sources: Sources) -> AgentOptions:
    given = sources.given(AgentOptions)
    if "turn_timeout" in given:
        given.setdefault("idle_timeout", given["turn_timeout"])
    agent = AgentOptions(**given)
    if given.get("idle_timeout", 0) >= agent.max_turn_duration:
        raise Misconfigured("--idle-timeout must be below --max-turn-duration; lower it")
    if agent.idle_pool_sleep and not agent.lazy_pool:
        log.warning("--idle-pool-sleep has no effect without --lazy-pool")
    if quirks.is_named_in([agent.agent_command, *agent.agent_args], "openclaw"):
        openclaw.check_arguments(agent.agent_args)
    return agent


def child_environment(
    agent: AgentOptions,
    env: Mapping[str, str],
    buzz: BuzzOptions | None = None,
    table: openab.AgentTable | None = None,
) -> dict[str, str]:
    if table:
        inherited = table.environment(env)
    else:
        key = (
            (buzz.keys.nsec, buzz.keys.secret.hex())
            if buzz and buzz.keys and buzz.share_key
            else ()
        )
        inherited = secrets.withheld_from(env) | {
            n: v for n, v in env.items() if v.strip().lower() in key
        }
        inherited = {n: v for n, v in inherited.items() if not _NOT_FOR_THE_CHILD.fullmatch(n)}
    if buzz and (buzz.share_key or not table):
        inherited |= shared_credentials(buzz)
    return quirks.environment(agent.agent_command, inherited)


def _config_name(sources: Sources) -> str:
    service = sources.read(ServiceOptions)
    name = service.config
    if not name and service.bot:
        if not os.path.exists(name := str(bots.Bot.find(service.bot).config)):
            raise Misconfigured(
                f"--bot: there is no {name}; make it with `buzzactors init {service.bot}`"
            )
    elif not name and sources.read(BuzzOptions).subscribe == "config":
        name = "buzz-acp.toml"
    elif (
        not name and not _with_key(sources).read(BuzzOptions).keys and os.path.exists("config.toml")
    ):
        name = "config.toml"
    return name


def _settings_in(file: ConfigFile) -> dict[str, tuple[str, object]]:
    for name in openab.UNSUPPORTED:
        if name in file:
            raise file.error(
                (name,), f"[{name}] is not supported; remove it, or keep OpenAB for that chat"
            )
    file.refuse_unknown(
        (), [*_TABLES, *(name for group in GROUPS for name, _, _ in declared(group))]
    )
    return openab.implied_settings(file) | {
        name.replace("-", "_"): (f"{file.where((name,))}: {name}", file.get(name))
        for name in file.names()
        if name not in _TABLES
    }


def _with_key(sources: Sources) -> Sources:
    """With no key given, systemd's credential or the named bot's key file, if there is one."""
    found = [
        Path(folder, "private-key")
        for folder in [sources.env.get("CREDENTIALS_DIRECTORY")]
        if folder
    ]
    found += [bots.Bot.find(name).key_file for name in [sources.read(ServiceOptions).bot] if name]
    if sources.read(BuzzOptions).keys or not (
        found := [path for path in found if os.path.exists(path)]
    ):
        return sources
    return attrs.evolve(sources, flags={**sources.flags, "private_key_file": str(found[0])})


def _buzz_options(sources: Sources, file: ConfigFile, agent: AgentOptions) -> BuzzOptions | None:
    given = _with_key(sources).given(BuzzOptions)
    try:
        buzz = BuzzOptions(
            **given, rules=rules.parse_rules(file.get("rules", expand=False) or [], ANY_KIND)
        )
    except ValueError as error:
        raise file.error(("rules", getattr(error, "number", 0)), str(error)) from None
    if not buzz.keys:
        if given and "discord" in file:
            log.warning("without a Buzz key these have no effect: %s", ", ".join(given))
        return None
    secrets.register(buzz.keys.secret.hex(), buzz.keys.nsec)
    if not buzz.session_policy:
        # OpenClaw files its histories under our keys, so those of buzz-acp are kept for it.
        policy = "conversation" if openclaw.agent_id(agent.agent_args) else "thread"
        buzz = attrs.evolve(buzz, session_policy=policy)
    return buzz.checked()


def _conversation_options(sources: Sources, file: ConfigFile, cwd: Path) -> ConversationOptions:
    options = ConversationOptions(
        **sources.given(ConversationOptions),
        by_channel={
            id.lower(): file.table(ChannelOptions, "channel", id) for id in file.names("channel")
        },
        mcp_servers=tuple(
            file.table(McpServer, "mcp_servers", name).for_acp(name)
            for name in file.names("mcp_servers")
        ),
    )
    for id in file.names("channel"):
        if not re.fullmatch(r"\d+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", id.lower()):
            raise file.error(
                ("channel", id),
                f"`{id}` is no channel's id; give its UUID, or its number on Discord",
            )
    if options.workspace == "worktree":
        for folder in (cwd, *(own.cwd for own in options.by_channel.values() if own.cwd)):
            if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
                raise Misconfigured(
                    f"--workspace worktree: {folder} is not in a git repository; start in one"
                )
    return options


def _default_state_dir(
    bot: str, env: Mapping[str, str], buzz: BuzzOptions | None, discord: DiscordOptions | None
) -> Path:
    if from_systemd := env.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    if bot:
        return bots.Bot.find(bot).state_dir
    names = []
    if buzz and buzz.keys:
        # Desktop runs one key on several relays at once.
        host = re.sub(r"\W", "-", urlsplit(buzz.relay_url).netloc)
        names.append(buzz.keys.public + (f"-{host}" if "BUZZ_MANAGED_AGENT" in env else ""))
    if discord:
        # A token's first part is the bot's id, and survives a reset of the token.
        id, dot, _ = discord.access.bot_token.partition(".")
        names.append("discord" + (f"-{re.sub(r'[^A-Za-z0-9]', '', id)}" if dot else ""))
    # A bot that takes on its second chat keeps the directory of its first.
    folders = [bots.user_state() / name for name in names]
    return next((folder for folder in folders if folder.exists()), folders[0])


def _warn_of_unused(env: Mapping[str, str]) -> None:
    known = {v for group in GROUPS for n, d, _ in declared(group) for v in variables(n, d)}
    for name in sorted(env):
        if name in _MEANINGLESS:
            log.warning("%s has no effect: %s", name, _MEANINGLESS[name])
        elif name.startswith(PREFIX) and name not in known:
            log.warning("%s has no effect: it is not a setting", name)
