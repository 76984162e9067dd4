"""The TOML config file: `${VARIABLES}`, tables, and errors that name their line."""

import bisect
import difflib
import json
import re
import tomllib
import urllib.request
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, TypeVar

from buzzactors.base import setting as s
from buzzactors.base.errors import Misconfigured
from buzzactors.base.text import Json

T = TypeVar("T")
Place = tuple[str | int, ...]

MAX_KEY_PARTS = 32  # tomllib takes time in the square of this
LONGEST_KEY = 200  # how far into a line `where` looks

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# A string that is never closed matches too, or each quote inside it would start a new scan.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|\\\Z|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?'
    r"|'{3}.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
_BARE_VARIABLE = re.compile(f"{_STRING_OR_COMMENT.pattern}|{_VARIABLE.pattern}", re.DOTALL)
_KEY_PART = re.compile(r"""(?:"([^"]*+)"|'([^']*+)'|([\w-]++))\s*+([.=\]]?)""")
_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_KEY_PARTS}}}")


class ConfigFile:
    def __init__(
        self, name: str = "", env: Mapping[str, str] | None = None, *, text: str | None = None
    ) -> None:
        """It is read from `name`, unless its text is given. With neither, it is empty."""
        self._name, self._env = name.partition("?")[0], env or {}
        try:
            self._text = _read(name) if text is None else text
            self._document = _parse(_BARE_VARIABLE.sub(self._fill_in, self._text))
        except (ValueError, OSError) as error:
            raise Misconfigured(f"--config {self._name}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._document

    def get(self, *place: str | int, expand: bool = True) -> Any:
        """None if it is not there. Variables are filled in after parsing, so they stay text."""
        value: Any = self._document
        for depth, step in enumerate(place):
            if not isinstance(value, dict if isinstance(step, str) else list):
                raise self.error(place[:depth], "it should be a table")
            if (value := value.get(step) if isinstance(value, dict) else value[int(step)]) is None:
                return None
        return self._expanded(value, place) if expand else value

    def names(self, *place: str | int) -> list[str]:
        if not isinstance(table := self.get(*place, expand=False) or {}, dict):
            raise self.error(place, "it should be a table")
        return list(table)

    def refuse_unknown(self, place: Place, known: Collection[str]) -> None:
        for name in self.names(*place):
            if name.replace("-", "_") not in known:
                guess = "".join(
                    f"; did you mean {close}?"
                    for close in difflib.get_close_matches(name, known, 1)
                )
                raise self.error(
                    (*place, name),
                    f"`{name}` is not a setting or table that buzzactors knows{guess}",
                )

    def values(self, group: type, *place: str | int, also: Collection[str] = ()) -> Json:
        """A table's settings, as `group` declares them. `also` names its sub-tables."""
        declarations = {name: declaration for name, declaration, _ in s.declared(group)}
        self.refuse_unknown(place, [*declarations, *also])
        values = {}
        for key in self.names(*place):
            if declaration := declarations.get(name := key.replace("-", "_")):
                try:
                    values[name] = declaration.parse(self.get(*place, key))
                except ValueError as error:
                    raise self.error((*place, key), f"{key}: {error}") from None
        return values

    def table(self, group: type[T], *place: str | int, **tables: object) -> T:
        try:
            return group(**self.values(group, *place, also=tables), **tables)
        except ValueError as error:
            raise self.error(place, str(error)) from None

    def tables(self, group: type[T], *place: str) -> tuple[T, ...]:
        if not isinstance(listed := self.get(*place, expand=False) or [], list):
            raise self.error(place, f"write each as [[{'.'.join(place)}]]")
        return tuple(self.table(group, *place, number) for number in range(len(listed)))

    def where(self, place: Place) -> str:
        at = 0
        for step, following in zip(place, [*place[1:], None], strict=False):
            if isinstance(step, str):
                lines = self._lines_by_key.get(step, [])
                index = bisect.bisect_left(lines, at)
                if isinstance(following, int):
                    index += following
                if index < len(lines):
                    at = lines[index]
        return f"--config {self._name}, line {at + 1}"

    def error(self, place: Place, complaint: str) -> Misconfigured:
        return Misconfigured(f"{self.where(place)}: {complaint}")

    @cached_property
    def _lines_by_key(self) -> dict[str, list[int]]:
        """Made once, so that many calls of `where` do not each scan the file."""
        lines: dict[str, list[int]] = {}
        for number, line in enumerate(self._text.split("\n")):
            keys, equals, _ = line[:LONGEST_KEY].partition("#")[0].partition("=")
            parts = _KEY_PART.findall(keys + equals)
            for key in {"".join(spellings) for *spellings, ending in parts if ending}:
                lines.setdefault(key, []).append(number)
        return lines

    def _expanded(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {name: self._expanded(item, (*place, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._expanded(item, place) for item in value]
        if not isinstance(value, str):
            return value
        try:
            return _VARIABLE.sub(lambda found: self._env[found[1]], value)
        except KeyError as unset:
            raise self.error(place, f"the variable {unset.args[0]} is not set; set it") from None

    def _fill_in(self, found: re.Match[str]) -> str:
        """A variable outside quotes stands for one value: a number, a list of them, or text."""
        if not found[1]:
            return found[0]
        if found[1] not in self._env:
            line = self._text.count("\n", 0, found.start()) + 1
            raise ValueError(f"the variable {found[1]} is not set (at line {line}); set it")
        value = self._env[found[1]].strip()
        return (
            value
            if re.fullmatch(r'\[?["\d, ]*\]?', value)
            else json.dumps(value, ensure_ascii=False)
        )


def _parse(text: str) -> Json:
    if _DEEP_KEY.search(_STRING_OR_COMMENT.sub("", text)):
        raise ValueError(f"a key has over {MAX_KEY_PARTS} parts; shorten it")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("its values are nested too deeply; flatten them") from None


def _read(name: str) -> str:
    if not name:
        return ""
    if not name.startswith(("http://", "https://")):
        return s.file_text(name)
    with urllib.request.urlopen(name, timeout=10) as answer:
        if len(data := answer.read(s.MAX_TEXT_FILE + 1)) > s.MAX_TEXT_FILE:
            raise ValueError("it is over 1 MiB; shorten it")
        return str(data.decode("utf-8-sig"))
