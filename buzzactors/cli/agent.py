"""Commands that ask the agent something, and need no key or relay."""

import json
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import trio

from buzzactors import settings
from buzzactors.acp import config, hiding_probe, probe, quirks
from buzzactors.acp.child import Child
from buzzactors.base import secrets
from buzzactors.base.errors import Fatal
from buzzactors.base.text import Json, dig, objects
from buzzactors.cli.flags import given, setting_flags
from buzzactors.settings.sources import Sources

T = TypeVar("T")

LOGIN_TIMEOUT = 600

_agent_flags = setting_flags(only=("agent_command", "agent_args", "no_hide_secrets"))
_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _ask(flags: Json, question: Callable[[Child], Awaitable[T]]) -> T:
    agent = settings.agent_options(Sources(given(flags), os.environ))
    argv = quirks.command_line(agent.agent_command, agent.agent_args)
    ours = settings.secrets_at_hand(given(flags), os.environ)
    secrets.seal_process()
    hidden = hiding_probe.probe(ours, turned_off=agent.no_hide_secrets)

    async def visit() -> T:
        env = settings.child_environment(agent, os.environ, None)
        async with probe.visit(
            probe.launcher_for(argv, env, cwd=Path.cwd(), hiding=hidden)
        ) as child:
            return await question(child)

    return trio.run(visit)


async def _methods(child: Child) -> list[Json]:
    return objects(child.greeting.get("authMethods"))


@_agent_flags
@click.command()
@_json_flag
def models(as_json: bool, **flags: Any) -> None:
    """List the models that the agent offers."""

    async def question(child: Child) -> tuple[Json, Json]:
        agent = {"name": child.name, "version": dig(child.greeting, "agentInfo", "version")}
        return agent, await probe.open_session(child, Path.cwd())

    agent, session = _ask(flags, question)
    if as_json:
        options = [o for o in objects(session.get("configOptions")) if o.get("category") == "model"]
        fields = ("currentModelId", "availableModels")
        unstable = (
            {name: dig(session, "models", name) for name in fields}
            if session.get("models")
            else None
        )
        click.echo(
            json.dumps({"agent": agent, "stable": {"configOptions": options}, "unstable": unstable})
        )
    elif selector := config.selectors(session).get("model"):
        for model in selector.choices.offered:
            click.echo(model + (" (current)" if model == selector.choices.current else ""))
    else:
        click.echo(f"{agent['name']} offers no choice of model.")


@_agent_flags
@click.command("auth-methods")
@_json_flag
def auth_methods(as_json: bool, **flags: Any) -> None:
    """List the ways to log the agent in."""
    methods = _ask(flags, _methods)
    lines = [f"{method.get('id')}\t{method.get('name')}" for method in methods]
    click.echo(json.dumps({"methods": methods}) if as_json else "\n".join(lines) or "None.")


@_agent_flags
@click.command()
@click.option("--method-id", required=True, help="One that auth-methods lists.")
def authenticate(method_id: str, **flags: Any) -> None:
    """Log the agent in."""

    async def log_in(child: Child) -> None:
        offered = [str(method.get("id")) for method in await _methods(child)]
        if method_id not in offered:
            raise Fatal(f"--method-id: the agent offers {', '.join(offered) or 'no method'}")
        await child.request("authenticate", {"methodId": method_id}, timeout=LOGIN_TIMEOUT)

    _ask(flags, log_in)
    click.echo("Logged in.")
