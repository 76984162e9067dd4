"""Finds each declared setting in the flags, the environment and the config file, in that rank."""

import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

import attrs

from buzzactors.acp.options import AgentOptions
from buzzactors.base.errors import Misconfigured
from buzzactors.base.setting import Setting, declared, flag
from buzzactors.base.text import Json
from buzzactors.buzz.options import BuzzOptions
from buzzactors.chat.intake import ReplyPolicy
from buzzactors.conversation.options import ConversationOptions
from buzzactors.ops.options import ServiceOptions

T = TypeVar("T")

GROUPS = (ServiceOptions, AgentOptions, ConversationOptions, ReplyPolicy, BuzzOptions)
PREFIX = "BUZZ_ACP_"
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*|\[.*\]|\{.*\})\"", re.DOTALL)


def variables(name: str, declaration: Setting) -> tuple[str, ...]:
    return declaration.env or (PREFIX + name.upper(),)


@attrs.frozen
class Sources:
    flags: Mapping[str, object]
    env: Mapping[str, str]
    file: Mapping[str, tuple[str, object]] = attrs.field(
        factory=dict
    )  # where it stands, and its value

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
            yield self.file[name]


def _unquoted(value: str) -> str:
    """Docker's env files, unlike a shell, leave the quotes in."""
    found = _QUOTED.fullmatch(value.strip())
    return value if not found else found[1] or found[2] or ""
