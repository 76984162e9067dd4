"""`buzzactors demo`: the real service and a stand-in relay, with the terminal as the chat."""

import os
import sys
import tempfile
from pathlib import Path

import click
import trio

from buzzactors.buzz.events import Event
from buzzactors.chat.interface import Rejected
from buzzactors.testing.live import LiveService, agent_settings, live_relay
from buzzactors.testing.users import User

HELP = """\
Type a message. In a channel it opens a thread, which is one session, and you go on there. Or:
  /room NAME     go to a channel, making it if need be    /dm       write a direct message
  /thread        go back to the channel's last thread     /top      leave the thread
  /kill agent    kill -9 the agent                        /sessions show thread_map.json
  /kill service  kill -9 the service and start it again   /quit
!status, !rotate and !cancel go to the bot, as they would on Buzz."""
ANSWER_TIMEOUT = 600


@click.command()
@click.option("--agent-command", help="A real ACP agent to try, in place of the echo agent.")
@click.option("--agent-args", default="acp", show_default=True, help="Its arguments, with commas.")
def demo(agent_command: str | None, agent_args: str) -> None:
    """Try the service in the terminal, with no relay or account."""
    with tempfile.TemporaryDirectory(prefix="buzzactors-demo-") as folder:
        agent = agent_settings(Path(folder))
        if agent_command:
            agent = {"agent_command": agent_command, "agent_args": agent_args}
        try:
            trio.run(_demo, Path(folder), agent)
        except* KeyboardInterrupt:
            click.echo()


async def _demo(folder: Path, agent: dict[str, str]) -> None:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BUZZ_")}
    async with live_relay() as url:
        owner = User(url)
        async with LiveService(owner, folder, agent, env=inherited) as service:
            chat = _Terminal(owner, service)
            await chat.obey("room", "general")
            await service.start()
            click.echo(HELP)
            while line := await chat.read_line():
                command, _, argument = line.strip().partition(" ")
                if command == "/quit":
                    break
                if command.startswith("/"):
                    await chat.obey(command[1:], argument.strip())
                elif command:
                    await chat.say(line.strip())


class _Terminal:
    def __init__(self, owner: User, service: LiveService) -> None:
        self._owner = owner
        self._service = service
        self._rooms: dict[str, str] = {}
        self._room = ""
        self._last: dict[str, Event] = {}  # the newest top-level message in each room
        self._thread: Event | None = None

    async def read_line(self) -> str:
        prompt = f"{self._room} (thread)> " if self._thread else f"{self._room}> "
        click.echo(prompt if sys.stdin.isatty() else "", nl=False)
        line = await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
        if line and not sys.stdin.isatty():
            click.echo(prompt + line.rstrip())
        return line

    async def say(self, text: str) -> None:
        bot = self._service.bot.public
        try:
            asked = await self._owner.say(self._rooms[self._room], text, to=bot, under=self._thread)
        except Rejected as refusal:
            return click.echo(f"The relay refused that: {refusal}")
        if not self._thread:
            self._last[self._room] = asked
            self._thread = None if self._room == "DM" else asked
        with trio.move_on_after(ANSWER_TIMEOUT):
            while not (replies := await self._owner.replies_to(asked)):
                await trio.sleep(0.02)
            click.echo(click.style("bot: ", bold=True) + "".join(r.content for r in replies))
        if text == "!shutdown":
            await self._service.wait()
            await self.obey("kill", "service")

    async def obey(self, command: str, argument: str) -> None:
        owner, service = self._owner, self._service
        match command, argument:
            case "room", name if name:
                self._room = f"#{name.lstrip('#')}"
                self._thread = self._last.get(self._room)
                if self._room not in self._rooms:
                    self._rooms[self._room] = await owner.create_channel(name, service.bot.public)
            case "dm", _:
                self._room, self._thread = "DM", None
                self._rooms.setdefault("DM", await owner.open_dm(service.bot.public))
            case "thread", _ if self._room in self._last:
                self._thread = self._last[self._room]
            case "thread", _:
                click.echo("Write something here first, for the thread to hang from.")
            case "top", _:
                self._thread = None
            case "kill", "agent":
                await service.kill_agent()
                click.echo("Killed the agent. The service starts another.")
            case "kill", "service":
                await service.kill()
                await service.start()
                click.echo("Killed the service, and started it again.")
            case "sessions", _:
                await trio.sleep(0.5)  # the file follows the database
                click.echo((service.state_dir / "thread_map.json").read_text(), nl=False)
            case _:
                click.echo(HELP)
