"""An answer as Discord can show it: tool lines, tables, and 2,000 characters at a time."""

import re
import unicodedata
from collections.abc import Sequence

from buzzactors.acp.messages import Tool
from buzzactors.base.secrets import redact
from buzzactors.chat.signals import Activity, tool_line
from buzzactors.chat.split import split

LIMIT = 2000  # UTF-16 units, which is the safe reading of Discord's "characters"
ENCODING = "utf-16-le"
PLACEHOLDER = "…"
MAX_TOOL_LINES = 20
# Padding and repeated headers cost rows times columns. So an answer's tables together may take
# this many times its length, and this many characters more.
TABLE_GROWTH, TABLE_ALLOWANCE = 3, 100_000
# Laying out more than this, in all of an answer's tables, would hold up the event loop.
MAX_TABLE_ROWS, MAX_TABLE_TEXT = 5000, 500_000

_FENCE = re.compile(r"\s*(`{3,}|~{3,})")
_RULE = re.compile(r"\|?(\s*:?-+:?\s*\|)*\s*:?-+:?\s*\|?")
_MARKUP = re.compile(
    r"\*\*([^*]+)\*\*|\*([^*\s][^*]*)\*|~~([^~]+)~~|`([^`]+)`|\[([^\[\]]+)\]\([^()]*\)"
)


def final(text: str, tools: Sequence[Tool], tool_display: str, tables: str) -> list[str]:
    lines = _tool_lines(tools, tool_display, most=MAX_TOOL_LINES)
    whole = "\n\n".join(filter(None, ["\n".join(lines), with_tables(text, tables)]))
    return split(whole, 2 * LIMIT, ENCODING) if whole else []


def draft(activity: Activity, tool_display: str) -> str:
    head = "\n".join(
        [*activity.outline, *_tool_lines(activity.progress.tools, tool_display, most=3)]
    )
    head = _tail(head, LIMIT // 2)
    text = _tail(redact(activity.progress.text), LIMIT - 100 - len(head.encode(ENCODING)) // 2)
    return "\n\n".join(filter(None, [head, text])).strip() or PLACEHOLDER


def _tail(text: str, units: int) -> str:
    data = text.encode(ENCODING)
    return text if len(data) <= 2 * units else "…" + data[-2 * units :].decode(ENCODING, "ignore")


def _tool_lines(tools: Sequence[Tool], display: str, *, most: int) -> list[str]:
    if not tools or display == "none":
        return []
    running, finished = [t for t in tools if t.running], [t for t in tools if not t.running]
    failed = sum(tool.status == "failed" for tool in finished)
    counts = [f"{mark} {n}" for mark, n in (("✅", len(finished) - failed), ("❌", failed)) if n]
    if display == "compact":
        return [" · ".join([*counts, *([f"🔧 {len(running)}"] if running else [])]) + " tool(s)"]
    done = (
        [" · ".join(counts) + " tool(s) completed"]
        if len(finished) > most
        else map(tool_line, finished)
    )
    return [*done, *map(tool_line, running[-most:])]


def with_tables(text: str, style: str) -> str:
    """Discord has no tables. Code is left alone, and so is a table that is or gets too large."""
    if style == "off" or "|" not in text:
        return text
    lines, result, fence, at = text.split("\n"), [], "", 0
    room = TABLE_GROWTH * len(text) + TABLE_ALLOWANCE
    rows_left, text_left = MAX_TABLE_ROWS, MAX_TABLE_TEXT
    while at < len(lines):
        end, rule = at + 1, lines[at + 1].strip() if at + 1 < len(lines) else ""
        if found := _FENCE.match(lines[at]):
            fence = "" if fence and found[1].startswith(fence) else fence or found[1]
        elif not fence and "|" in lines[at] and "|" in rule and _RULE.fullmatch(rule):
            end = next((n for n in range(at + 2, len(lines)) if "|" not in lines[n]), len(lines))
            written, table = [lines[at], *lines[at + 2 : end]], None
            if len(written) <= rows_left and (length := sum(map(len, written))) <= text_left:
                rows_left, text_left = rows_left - len(written), text_left - length
                rows = [_cells(line) for line in written]
                table = _as_code(rows, room) if style == "code" else _as_bullets(rows, room)
            if table is None:
                result += lines[at:end]
            else:
                result.append(table)
                room -= len(table)
            at = end
            continue
        result.append(lines[at])
        at = end
    return "\n".join(result)


def _cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def _as_code(rows: list[list[str]], room: int) -> str | None:
    """None if it would take more than about `room` characters."""
    plain = [
        [_MARKUP.sub(lambda m: m[m.lastindex or 0], cell).replace("```", "'''") for cell in row]
        for row in rows
    ]
    widths = [3] * max(map(len, plain))
    for row in plain:
        for column, cell in enumerate(row):
            widths[column] = min(80, max(widths[column], _width(cell)))
    if len(plain) * sum(width + len(" | ") for width in widths) > room:
        return None
    plain.insert(1, ["-" * width for width in widths])
    lines = [
        "| "
        + " | ".join(
            cell + " " * (w - _width(cell))
            for cell, w in zip(row + [""] * len(rows[0]), widths, strict=False)
        )
        + " |"
        for row in plain
    ]
    return "\n".join(["```", *lines, "```"])


def _as_bullets(rows: list[list[str]], room: int) -> str | None:
    """None if it would take more than about `room` characters."""
    headers = rows[0] + [""] * max(map(len, rows))
    items = [
        [(header, cell) for header, cell in zip(headers, row, strict=False) if cell]
        for row in rows[1:]
    ]
    if sum(len(header) + len(cell) for item in items for header, cell in item) > room:
        return None
    return "\n\n".join(
        "\n".join(f"• {header}: {cell}" for header, cell in item) for item in items
    ) or " | ".join(rows[0])


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0
        if unicodedata.category(c) in ("Mn", "Me", "Cf")
        else (2 if unicodedata.east_asian_width(c) in "WF" else 1)
        for c in text
    )
