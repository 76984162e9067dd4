"""Text at the edges: making it storable, short, or safe on one line."""

import json
import re
from typing import Any

Json = dict[str, Any]

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def well_formed(text: str) -> str:
    """Join split surrogate pairs and drop what SQLite and the chats refuse: lone ones and NUL."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "")


def one_line(text: str, limit: int) -> str:
    line = _CONTROL.sub("", " ".join(well_formed(text).split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def file_name(path: str) -> str:
    """The last part of someone's path or URI, safe in a folder, a header and Markdown."""
    name = re.sub(r"[^\w.+-]+", "_", well_formed(re.split(r"[/\\]", path)[-1])).lstrip(".")
    return name[-60:] or "file"


def fenced(text: str, label: str = "") -> str:
    """A Markdown code block that nothing inside it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{label}\n{text}\n{fence}"


def from_json(text: str | bytes) -> Any:
    """Foreign JSON, or None if it is malformed."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def dig(value: object, *path: str) -> Any:
    """A nested field of foreign JSON, or None wherever the shape is different."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def objects(value: object) -> list[Json]:
    """The objects in a foreign JSON array; none if it is something else."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
