"""Cuts Markdown into parts that fit a chat's limit, with characters and code fences whole."""

import re
import unicodedata
from collections.abc import Iterator

_PLAIN_LINES = re.compile(r"(?:(?![ \t]*+(?:```|~~~))[^\n]*+\n)*+")
_FENCE = re.compile(r"[ \t]*(`{3,}(?=[^`]*$)|~{3,})(.*)", re.DOTALL)
_LONGEST_OPENER = 100
_JOINER = "\u200d"


def split(text: str, limit: int, encoding: str = "utf-8") -> list[str]:
    """Parts of at most `limit` bytes in `encoding`.

    Cuts fall at line ends where they can. A code block that is cut is closed, and opened again
    in the next part.
    """

    def size(piece: str) -> int:
        return len(piece.encode(encoding))

    if size(text) <= limit:
        return [text]
    parts: list[str] = []
    lines: list[str] = []
    used, opener, closer = 0, "", ""

    def cut() -> None:
        nonlocal lines, used
        if opener and lines[-1] is opener:  # leave no empty block behind
            parts.append("".join(lines[:-1]))
        else:
            ending = "" if not closer or lines[-1].endswith("\n") else "\n"
            parts.append("".join(lines) + ending + closer)
        lines, used = [opener] if opener else [], size(opener)

    at, room = 0, limit
    while at < len(text):
        line = _next_lines(text, at, room - max(used, size(opener)), encoding)
        at += len(line)
        next_opener, next_closer = _fence_after(line, opener, closer)
        room = limit - (size("\n" + next_closer) if next_closer else 0)
        for piece in _pieces(line, room - size(opener), encoding):
            if used + size(piece) > room:
                cut()
            lines.append(piece)
            used += size(piece)
        opener, closer = next_opener, next_closer
    parts.append("".join(lines))
    return [part for part in parts if part.strip()]


def _next_lines(text: str, at: int, room: int, encoding: str) -> str:
    """All the lines that fit, up to a fence, since one at a time is slow; or else one line."""
    if (plain := _PLAIN_LINES.match(text, at, at + max(room, 0))) and plain[0]:
        fits = _fitting(plain[0], room, encoding)
        if end := fits.rfind("\n") + 1:
            return fits[:end]
    return text[at : text.find("\n", at) + 1 or len(text)]


def _fitting(text: str, room: int, encoding: str) -> str:
    return text.encode(encoding)[:room].decode(encoding, "ignore")


def _fence_after(line: str, opener: str, closer: str) -> tuple[str, str]:
    found = len(line) <= _LONGEST_OPENER and _FENCE.match(line)
    if found and not opener:
        return line, found[1]
    if found and found[1].startswith(closer) and not found[2].strip():
        return "", ""
    return opener, closer


def _pieces(line: str, room: int, encoding: str) -> Iterator[str]:
    if 4 * len(line) <= room:  # no character takes more bytes
        yield line
        return
    start = 0
    while start < len(line):
        fits = _fitting(line[start : start + room], room, encoding)
        end = start + len(fits)
        if end < len(line):
            end = line.rfind(" ", start + len(fits) // 2, end) + 1 or _between_glyphs(
                line, start, end
            )
        yield line if end - start == len(line) else line[start:end]
        start = end


def _between_glyphs(line: str, start: int, end: int) -> int:
    for cut in range(end, max(start, end - 16), -1):
        attached = unicodedata.category(line[cut]) in ("Mn", "Mc", "Me", "Sk", "Cf")
        if not attached and line[cut - 1] != _JOINER:
            return cut
    return end
