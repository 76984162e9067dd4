"""Which events in which channels start a turn, and the filter expressions that narrow that."""

import ast
import json
import math
import operator
import re
import uuid
from collections.abc import Callable
from typing import Any

import attrs

from buzzactors.base import setting as s
from buzzactors.buzz.events import Event

MAX_RULES = 100
MAX_FILTER = 4096

_TOKEN = re.compile(
    r'\s*(?:(?P<text>"(?:[^"\\]|\\["\\])*")|(?P<number>\d+(?:\.\d+)?)|(?P<name>[A-Za-z_]\w*)'
    r"|(?P<sign>&&|\|\||[=!<>]=|[-+*/%<>!(),]))"
)
# `~` stands in for `!`: unlike Python's `not`, it binds as tightly.
_AS_PYTHON = {"&&": "and", "||": "or", "!": "~", "true": "True", "false": "False"}
_VARIABLES = ("content", "author", "kind", "channel_id", "timestamp")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "str_contains": str.__contains__,
    "str_starts_with": str.startswith,
    "str_ends_with": str.endswith,
    "str_len": lambda text: len(str.encode(text)),
}


class BadRule(ValueError):
    def __init__(self, number: int, complaint: str) -> None:
        super().__init__(complaint)
        self.number = number


class FilterFailed(Exception):
    pass


class Filter:
    """A boolean expression in the syntax of evalexpr. It has no loops, so it needs no timeout."""

    def __init__(self, source: str) -> None:
        if len(source.encode()) > MAX_FILTER:
            raise ValueError(f"it is over {MAX_FILTER} bytes")
        python, position, source = [], 0, source.strip()
        while position < len(source):
            if not (token := _TOKEN.match(source, position)):
                raise ValueError(f"cannot read it from `{source[position:].strip()[:20]}`")
            word, position = token[0].strip(), token.end()
            if token["name"] and word not in (*_VARIABLES, *_FUNCTIONS, *_AS_PYTHON):
                raise ValueError(
                    f"`{word}` is unknown; use {', '.join((*_VARIABLES, *_FUNCTIONS))}"
                )
            if token["text"]:
                word = repr(json.loads(word, strict=False))
            python.append(_AS_PYTHON.get(word, word))
        try:
            self._tree = ast.parse(" ".join(python), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError("it is not a whole expression") from None

    def matches(self, event: Event, channel: str) -> bool:
        import simpleeval

        values = (event.content, event.pubkey, event.kind, channel, event.created_at)
        operators = simpleeval.DEFAULT_OPERATORS | {
            ast.Invert: _negate,
            ast.Add: operator.add,
            ast.Mult: _of_numbers(operator.mul),
            ast.Div: _of_numbers(lambda a, b: a / b if float in (type(a), type(b)) else int(a / b)),
            ast.Mod: _of_numbers(math.fmod),
        }
        names = dict(zip(_VARIABLES, values, strict=True))
        try:
            result = simpleeval.SimpleEval(operators, _FUNCTIONS, names).eval("", self._tree)
        except Exception as error:
            raise FilterFailed(type(error).__name__) from None
        if not isinstance(result, bool):
            raise FilterFailed("its value is not true or false")
        return result


def _negate(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError
    return not value


def _of_numbers(apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: apply(+a, +b)  # unary plus refuses text


@attrs.frozen
class Rule:
    tag: str
    channels: frozenset[str] | None  # None for all
    kinds: tuple[int, ...]
    require_mention: bool
    filter: Filter | None = None

    def covers(self, channel: str) -> bool:
        return self.channels is None or channel in self.channels


def channel_id(value: object) -> str:
    try:
        return str(uuid.UUID(str(value).strip()))
    except ValueError:
        raise ValueError(f"`{value}` is not a channel's UUID") from None


def parse_rules(tables: object, any_kind: tuple[int, ...]) -> tuple[Rule, ...]:
    """From the `[[rules]]` of a config file."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("write each rule as a [[rules]] table")
    if len(tables) > MAX_RULES:
        raise ValueError(f"there are over {MAX_RULES} rules")
    rules: dict[str, Rule] = {}
    for number, table in enumerate(tables):
        name = table.get("name")
        if not isinstance(name, str) or not name.strip() or name in rules:
            raise BadRule(number, "a rule needs a name of its own")
        try:
            rules[name] = _rule(name, table, any_kind)
        except ValueError as error:
            raise BadRule(number, f"rule `{name}`: {error}") from None
    return tuple(rules.values())


def _rule(name: str, table: dict[str, Any], any_kind: tuple[int, ...]) -> Rule:
    known = ("name", "channels", "kinds", "require_mention", "prompt_tag", "filter")
    if unknown := [key for key in table if key not in known]:
        raise ValueError(f"`{unknown[0]}` is not one of {', '.join(known)}")
    channels = table.get("channels")
    if channels != "all" and not isinstance(channels, list):
        raise ValueError('give channels = "all", or a list of UUIDs')
    try:
        expression = Filter(s.text(table["filter"])) if "filter" in table else None
    except ValueError as error:
        raise ValueError(f"filter: {error}") from None
    return Rule(
        s.text(table.get("prompt_tag", name)),
        None if channels == "all" else frozenset(map(channel_id, channels)),
        s.Listing(s.whole(0, 65535))(table.get("kinds", [])) or any_kind,
        s.switch(table.get("require_mention", False)),
        expression,
    )
