"""Turns setting declarations into click options."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from buzzactors.base import setting as s
from buzzactors.settings.sources import GROUPS, variables


def setting_flags(only: Collection[str] = ()) -> Callable[[click.Command], click.Command]:
    def add(command: click.Command) -> click.Command:
        for group in GROUPS:
            for name, declaration, default in s.declared(group):
                if name in only or not only:
                    command.params.append(_option(name, declaration, default))
        return command

    return add


def given(flags: Mapping[str, Any]) -> dict[str, object]:
    """A flag that was repeated counts as one comma-separated list."""
    return {
        name: ",".join(value) if isinstance(value, tuple) else value
        for name, value in flags.items()
        if value not in (None, ())
    }


def shown(default: object) -> str:
    if isinstance(default, tuple):
        return ",".join(default)
    return str(default) if default else ""


def _option(name: str, declaration: s.Setting, default: object) -> click.Option:
    notes = [
        variables(name, declaration)[0],
        *(f"default {text}" for text in [shown(default)] if text),
    ]
    switch = declaration.parse is s.switch
    return click.Option(
        [s.flag(name), *(["-c"] if name == "config" else [])],
        help=f"{declaration.help}  [{'; '.join(notes)}]",
        metavar="" if switch else "VALUE",
        multiple=isinstance(declaration.parse, s.Listing),
        **({"is_flag": False, "flag_value": "true"} if switch else {}),  # type: ignore[arg-type]
    )
