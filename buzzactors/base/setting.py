"""A setting is declared once, as a field; its flag, variable, TOML key and help follow."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs

T = TypeVar("T")

# Takes text from a flag or variable, or any TOML value. Its ValueError names the cure.
Parser = Callable[[Any], T]

MAX_TEXT_FILE = 2**20


@attrs.frozen
class Setting:
    parse: Parser[Any]
    help: str
    env: tuple[str, ...]
    secret: bool
    blank_counts: bool


def setting(
    default: T,
    parse: Parser[T],
    help: str,
    *,
    env: tuple[str, ...] = (),
    secret: bool = False,
    blank_counts: bool = False,
) -> T:
    """Declare a field as a setting.

    `env` replaces the usual BUZZ_ACP_<NAME>. A blank value means unset, unless `blank_counts`.
    """
    declaration = {"setting": Setting(parse, help, env, secret, blank_counts)}
    return attrs.field(default=default, repr=not secret, metadata=declaration)


def declared(group: type) -> Iterator[tuple[str, Setting, Any]]:
    """Each setting's name, declaration and default."""
    for field in attrs.fields(group):
        if "setting" in field.metadata:
            yield field.name, field.metadata["setting"], field.default


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("give one piece of text")
    return str(value).strip()


def verbatim(value: object) -> str:
    return value if isinstance(value, str) else text(value)


def texts(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('give a table, such as { NAME = "value" }')
    return {name: verbatim(item) for name, item in value.items()}


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("give true or false")
    return word in ("true", "1", "yes", "on")


def whole(lowest: int = 0, highest: int = 2**31) -> Parser[int]:
    def parse(value: object) -> int:
        word = str(value).strip()
        if not (word.isdecimal() and lowest <= int(word) <= highest):
            bounds = f"{lowest} or more" if highest >= 2**31 else f"from {lowest} to {highest}"
            raise ValueError(f"give a whole number, {bounds}")
        return int(word)

    return parse


def amount(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError("give a number without a unit, 0 or more")
    return number


def positive(value: object) -> float:
    if not (number := amount(value)):
        raise ValueError("give a number above 0")
    return number


def interval(shortest: int) -> Parser[float]:
    """Seconds between repeats: 0 for never, and at most a day."""

    def parse(value: object) -> float:
        if 0 < (seconds := amount(value)) < shortest:
            raise ValueError(f"give 0 for off, or at least {shortest} seconds")
        return min(seconds, 86400)

    return parse


def choice(*names: str, **aliases: str) -> Parser[str]:
    """One of `names`, whether it is written in kebab, snake or camel case."""

    def fold(word: str) -> str:
        return word.strip().lower().replace("-", "").replace("_", "")

    known = {fold(name): name for name in names} | aliases

    def parse(value: object) -> str:
        if fold(str(value)) not in known:
            raise ValueError(f"give one of {', '.join(names)}")
        return known[fold(str(value))]

    return parse


@attrs.frozen
class Listing(Generic[T]):
    """A TOML array, or comma-separated text. Its flag may be repeated."""

    item: Parser[T]

    def __call__(self, value: object) -> tuple[T, ...]:
        if isinstance(value, list):
            return tuple(map(self.item, value))
        return tuple(self.item(part.strip()) for part in text(value).split(",") if part.strip())


def path(value: object) -> Path:
    return Path(text(value)).expanduser().absolute()


def directory(value: object) -> Path:
    if not os.path.isdir(folder := path(value)):
        raise ValueError("name a directory that exists")
    return folder


def file_text(value: object) -> str:
    """The contents of the named file."""
    try:
        with path(value).open(encoding="utf-8-sig") as file:
            contents = file.read(MAX_TEXT_FILE + 1)
    except OSError as error:
        raise ValueError(f"{error.strerror}; name a file that can be read") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    if len(contents) > MAX_TEXT_FILE:
        raise ValueError("the file is over 1 MiB; shorten it")
    return contents
