"""All that an agent has said of one tool call, as text for whoever must approve it. No I/O."""

import difflib
import re
import shlex
from collections.abc import Iterator

from buzzactors.base.text import Json, dig, objects, to_json

CONTEXT_LINES = 3
# The time that difflib takes grows faster than its input, so a larger change is shown unmatched.
MAX_MATCHED_LINES = 200
MAX_ARGUMENTS = 1000  # that are carried over from one update to the next

_FIELDS = ("title", "name", "kind", "rawInput", "content", "locations")
_ESCAPE = re.compile(r"\\u\{([0-9A-Fa-f]{1,5})\}")


def merged(known: Json, update: Json) -> Json:
    """Agents spread a call over its updates and its permission request, and leave gaps in each."""
    call = known | {name: update[name] for name in _FIELDS if update.get(name)}
    before, after = known.get("rawInput"), update.get("rawInput")
    if isinstance(before, dict) and isinstance(after, dict) and len(before) <= MAX_ARGUMENTS:
        call["rawInput"] = before | after
        # OpenClaw's request escapes the line breaks of a command that it has announced as it is.
        if "command" in before and _unescaped(after.get("command")) == before["command"]:
            call["rawInput"]["command"] = before["command"]
    return call


def listing(call: Json) -> str:
    """Nothing is left out but what would only be repeated. The command comes last."""
    given = call.get("rawInput") or {}
    arguments = dict(given) if isinstance(given, dict) else {"input": given}
    command = _as_command(arguments.pop("command", ""))
    edits = [item for item in objects(call.get("content")) if item.get("type") == "diff"]
    in_diff = {_as_text(edit.get(side) or "") for edit in edits for side in ("oldText", "newText")}
    shown, lines = {"", command, *in_diff}, []

    def add(label: str, value: object) -> None:
        if (text := _as_text(value or "")) not in shown:
            shown.add(text)
            lines.append(_labelled(label, text))

    add("tool", call.get("name"))
    if call.get("kind") in ("delete", "move"):  # The rest may not show that.
        add("kind", call["kind"])
    add("title", call.get("title"))
    for name, value in arguments.items():
        text = _as_text(value)
        repeats_the_diff = len(text) > 200 and text in in_diff
        lines.append(_labelled(name, "(as in the diff)" if repeats_the_diff else text))
        shown.add(text)
    for location in objects(call.get("locations")):
        add("path", location.get("path"))
    for item in objects(call.get("content")):
        add("note", dig(item, "content", "text"))
    for edit in edits:
        lines += _diff(edit, MAX_MATCHED_LINES // len(edits))
    if command:
        lines.append(f"command:\n{command}")
    return "\n".join(lines)


def _labelled(label: str, text: str) -> str:
    return f"{label}:\n{text}" if "\n" in text else f"{label}: {text}"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def _as_command(value: object) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return shlex.join(value)
    return _as_text(value)


def _unescaped(command: object) -> str | None:
    if not isinstance(command, str):
        return None
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), command)


def _diff(edit: Json, most_matched: int) -> Iterator[str]:
    path, old_text = _as_text(edit.get("path")), edit.get("oldText")
    old = _as_text(old_text).split("\n") if old_text else []
    new = _as_text(edit.get("newText") or "").split("\n")
    if kind := dig(edit, "_meta", "kind"):  # Codex says here that a file is deleted or moved.
        yield f"change: {to_json(edit['_meta']) if len(edit['_meta']) > 1 else kind}"
    yield f"--- {path}"
    yield f"+++ {path}"
    head = _in_common(old, new)
    tail = _in_common(old[head:][::-1], new[head:][::-1])
    start, spared = max(head - CONTEXT_LINES, 0), max(tail - CONTEXT_LINES, 0)
    old, new = old[start : len(old) - spared], new[start : len(new) - spared]
    if max(len(old), len(new)) > most_matched:
        yield from (f"-{line}" for line in old)
        yield from (f"+{line}" for line in new)
    else:
        # Its line numbers would be those of this excerpt, and not of the file.
        for line in list(difflib.unified_diff(old, new, n=CONTEXT_LINES, lineterm=""))[2:]:
            yield "@@" if line.startswith("@@") else line


def _in_common(old: list[str], new: list[str]) -> int:
    """The number of lines with which both begin."""
    pairs = enumerate(zip(old, new, strict=False))
    return next((n for n, (one, other) in pairs if one != other), min(len(old), len(new)))
