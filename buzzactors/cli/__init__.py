"""The command line. Each command's module is imported only when it is called, to start fast."""

import importlib
import os
import sys

import click

from buzzactors import __version__
from buzzactors.base.errors import Fatal, first_cause
from buzzactors.base.secrets import redact

_MODULES = {
    "run": "run",
    "demo": "demo",
    "init": "init",
    "doctor": "doctor",
    **dict.fromkeys(("status", "sessions", "log", "why", "reset", "evict", "retry"), "inspect"),
    "models": "agent",
    "auth-methods": "agent",
    "authenticate": "agent",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Buzz Desktop starts its bridge with no arguments at all.
        if not args and "BUZZ_MANAGED_AGENT" in os.environ:
            args = ["run"]
        return super().parse_args(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def buzzactors() -> None:
    """One durable coding-agent session per chat channel, thread and DM."""


def main() -> None:
    try:
        buzzactors(prog_name="buzzactors")
    except (Fatal, BaseExceptionGroup) as errors:
        if not isinstance(error := first_cause(errors), Fatal):
            raise
        click.echo(redact(" ".join(str(error).splitlines())), err=True)
        sys.exit(error.status)
