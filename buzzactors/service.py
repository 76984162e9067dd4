"""The root of the supervision tree: wires the actors together and runs them."""

import attrs
import trio

from buzzactors.acp import hiding_probe, quirks
from buzzactors.acp.actor import Agent
from buzzactors.acp.messages import Progress, Trace
from buzzactors.acp.process import Launcher, SystemLauncher
from buzzactors.actors import Mailbox, Node, Spec, supervise
from buzzactors.base.clock import now
from buzzactors.base.errors import Fatal, first_cause
from buzzactors.base.network import Internet, Network
from buzzactors.buzz.chat import Buzz
from buzzactors.buzz.heartbeat import Heartbeat
from buzzactors.chat.interface import Chat
from buzzactors.chat.sender import sender
from buzzactors.conversation.chat_tools import chat_tools
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.host import conversations
from buzzactors.discord.chat import Discord
from buzzactors.ops.actor import Ops
from buzzactors.ops.health import Health
from buzzactors.ops.metrics import Metrics
from buzzactors.settings import Settings
from buzzactors.store import database
from buzzactors.store.actor import Store
from buzzactors.store.database import Disk
from buzzactors.store.records import chat_of


@attrs.frozen
class World:
    """Everything outside the process, so that the harness can stand in for it."""

    network: Network = attrs.field(factory=Internet)
    disk: Disk = database.in_thread
    launcher: Launcher | None = None


class Service:
    def __init__(self, settings: Settings, world: World) -> None:
        self.root = Node(Spec("service", lambda _: self.run()))
        self.store = Store(settings.state_dir, world.disk)
        self.health = Health(self.root, self.store)
        self.metrics = Metrics()
        self._settings = settings
        self._world = world
        self._stop = trio.Event()
        self._chats: dict[str, Chat] = {}

    def stop(self) -> None:
        """Drain and return from `run`. To cancel `run` instead is to cut the power."""
        self._settings.systemd.notify("STOPPING=1", "STATUS=Draining")
        self._stop.set()

    async def run(self) -> None:
        try:
            with database.exclusive_use(self._settings.state_dir):
                await supervise(
                    self.root, self._tree(), self._stop, stop_within=self._settings.stop_within
                )
        except* Fatal as errors:
            raise first_cause(errors) from None

    def _tree(self) -> list[Spec]:
        """In starting order. An actor waits only on those before it."""
        settings, store = self._settings, self.store
        host, agent_mailbox = Mailbox(1024), Mailbox()
        chats = self._make_chats(agent_mailbox)
        self._chats = {chat.name: chat for chat in chats}
        attended = [chat for chat in chats if chat.policy.attended]
        agent = Agent(
            settings.agent,
            store,
            self._world.launcher or self._system_launcher(),
            settings.cwd,
            late_text=host,
            show=self._show,
            trace=self._trace if any(chat.wants_traces for chat in chats) else None,
            check=settings.check_agent,
            folders=settings.folders,
            admits_guests=settings.admits_guests,
            has_budget=bool(settings.conversation.daily_budget),
            mailbox=agent_mailbox,
        )
        deps = Dependencies(
            settings.conversation,
            store,
            agent,
            host,
            self._chats,
            now(),
            self.stop,
            self.metrics.record,
        )
        identities = {chat.name: chat.identity for chat in attended}
        return [
            store.spec(identities, settings.service.retention_days * 86400),
            *(spec for chat in chats for spec in chat.links()),
            *(sender(chat, store) for chat in attended),
            *([] if settings.conversation.no_chat_tools else [chat_tools(deps)]),
            agent.spec(),
            conversations(deps),
            *(spec for chat in chats for spec in chat.listeners()),
            Ops(settings.service, self.health, self.metrics, settings.systemd).spec(),
        ]

    def _make_chats(self, agent: Mailbox) -> list[Chat]:
        chats: list[Chat] = []
        if options := self._settings.buzz:
            chats.append(
                buzz := Buzz(
                    options, self._settings.reply_policy, self.store, self._world.network, agent
                )
            )
            if options.heartbeat_interval:
                chats.append(
                    Heartbeat(
                        buzz, self.store, lambda: self.root.children["agent"].state == "asleep"
                    )
                )
        if discord := self._settings.discord:
            chats.append(
                Discord(discord, self._settings.reply_policy, self.store, self._world.network)
            )
        return chats

    def _system_launcher(self) -> Launcher:
        settings = self._settings
        directory = settings.state_dir.resolve()
        owner = f"{directory}:{directory.stat().st_dev}:{directory.stat().st_ino}"
        hidden = hiding_probe.probe(settings.secrets, turned_off=settings.agent.no_hide_secrets)
        if not quirks.expected_of(settings.agent.agent_command).has_gateway:
            hidden.announce()
        return SystemLauncher(
            settings.argv, settings.child_env, settings.cwd, owner=owner, hiding=hidden
        )

    def _show(self, progress: Progress) -> None:
        self._chats[chat_of(progress.key)].progress[progress.key] = progress

    def _trace(self, trace: Trace) -> None:
        for chat in [self._chats[chat_of(trace.key)]] if trace.key else self._chats.values():
            if trace.key or chat.wants_traces:
                chat.trace(trace)
