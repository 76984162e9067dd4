"""`buzzactors init`: from nothing to a bot that people can mention."""

import json
import os
from pathlib import Path
from typing import Any

import click
import trio

from buzzactors import settings
from buzzactors.acp import hiding_probe, openclaw, probe, quirks
from buzzactors.acp.options import AgentOptions
from buzzactors.base import secrets
from buzzactors.base.errors import Fatal, Misconfigured
from buzzactors.base.network import Internet, NetworkError
from buzzactors.buzz import admission, keys
from buzzactors.buzz.connection import LoginRefused
from buzzactors.buzz.keys import Keys
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.relay import Relay, explain
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.cli.flags import given, setting_flags
from buzzactors.ops import bots
from buzzactors.settings.sources import Sources

ASK_EVERY = 2
_WRITTEN = (
    "relay_url",
    "agent_owner",
    "auth_tag",
    "display_name",
    "agent_command",
    "agent_args",
    "respond_to",
)


@setting_flags(only=_WRITTEN)
@click.command()
@click.argument("name", type=bots.name)
@click.option("--system", is_flag=True, help="Write to /etc/buzzactors, for the systemd unit.")
@click.option("--no-wait", is_flag=True, help="Print what an admin must do, and exit.")
def init(name: str, system: bool, no_wait: bool, **flags: Any) -> None:
    """Make a bot's key and settings, and see it admitted. Safe to run again."""
    bot = bots.Bot(name, system=True) if system else bots.Bot.find(name)
    try:
        if not bot.config.exists():
            _create(bot, given(flags))
        elif given(flags):
            click.echo(f"Keeping {bot.config} as it is; edit it to change a setting.")
    except OSError as error:
        raise Misconfigured(f"cannot write {error.filename}: {error.strerror}") from None
    options = settings.load(
        {"config": str(bot.config), "private_key_file": str(bot.key_file)}, {}
    ).buzz
    assert options and options.keys
    click.echo(f"{name} is {keys.npub(options.keys.public)}")
    if trio.run(_join, options, options.display_name or name, not no_wait):
        start = (
            f"systemctl enable --now buzzactors@{name}"
            if bot.system
            else f"buzzactors run --bot {name}"
        )
        click.echo(f"Start it with: {start}")
    else:
        click.echo(f"Afterwards, run `buzzactors init {name}` again.")


def _create(bot: bots.Bot, flags: dict[str, object]) -> None:
    sources = Sources(flags, os.environ)
    values = sources.given(BuzzOptions) | sources.given(AgentOptions)
    if "relay_url" not in values or not values.keys() & {"agent_owner", "auth_tag"}:
        raise Misconfigured("give --relay-url, and --agent-owner with your own public key")
    command = values.get("agent_command", "")
    if quirks.expected_of(command).has_gateway:
        openclaw.check_arguments(values.get("agent_args", ()))
        if "agent_args" not in values:
            values["agent_args"] = _openclaw_args(command, bot.name.lower())
    bot.config.parent.mkdir(parents=True, exist_ok=True)
    if not bot.key_file.exists():
        key = values.get("private_key") or values.get("private_key_file") or Keys.generate()
        _write(bot.key_file, key.nsec + "\n", 0o600)
    # JSON's strings and arrays are TOML's too.
    lines = [
        f"{name} = {json.dumps(values[name], ensure_ascii=False)}\n"
        for name in _WRITTEN
        if name in values
    ]
    _write(bot.config, "# `buzzactors run --help` lists every setting.\n" + "".join(lines), 0o644)
    click.echo(f"Wrote {bot.config}, with its key in {bot.key_file}")


def _openclaw_args(command: str, name: str) -> tuple[str, ...]:
    """The bot is OpenClaw's agent of its own name if there is one, and else its default agent."""
    ours = settings.secrets_at_hand({}, os.environ)
    secrets.seal_process()
    env = settings.child_environment(AgentOptions(agent_command=command), os.environ)
    launcher = probe.launcher_for([command], env, cwd=Path.cwd(), hiding=hiding_probe.probe(ours))
    if name in trio.run(openclaw.agent_ids, launcher):
        return ("acp", "--session", f"agent:{name}:buzz")
    click.echo(f"OpenClaw lists no agent named {name}, so the bot will use its default agent.")
    return ("acp",)


def _write(path: Path, text: str, mode: int) -> None:
    with open(
        path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)
    ) as file:
        file.write(text)


async def _join(options: BuzzOptions, name: str, wait: bool) -> bool:
    assert options.keys
    relay, told, published = (
        Relay(options.relay_url, options.keys, options.auth_tag, Internet()),
        "",
        False,
    )
    while True:
        try:
            if not published:
                await admission.try_login(relay)
                await admission.publish_profile(relay, name)
                click.echo("Logged in, and published its profile.")
                published = True
            if joined := await admission.own_channels(relay):
                click.echo("It is in " + ", ".join(f"#{channel.name}" for channel in joined) + ".")
                return True
            advice = f"It is in no channel yet: {admission.how_to_add(options.keys.public)}"
        except LoginRefused as refusal:
            cure = admission.how_to_admit(options.keys.public)
            advice = f"The relay does not admit it yet ({refusal}): {cure}"
        except (NetworkError, Unavailable, Rejected) as error:
            raise Fatal(explain(relay.url, error)) from None
        if advice != told:
            click.echo((told := advice) + ("\nWaiting for that; Ctrl-C is safe." if wait else ""))
        if not wait:
            return False
        await trio.sleep(ASK_EVERY)
