"""Keeps keys and tokens out of logs and chat, and out of reach of the agent's tools."""

import ctypes
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import attrs

from buzzactors.base.guarded_files import read_start

_PR_SET_DUMPABLE = 4
MAX_FILE = 2**21
_known: set[str] = set()


@attrs.frozen
class Exposure:
    """Why one secret is within the agent's reach, even where the others are hidden."""

    why: str
    cure: str


@attrs.frozen
class SecretPath:
    path: Path
    holds_tokens: bool = False  # if not, it holds state
    make: bool = False  # a folder that is made now if it is missing
    in_use: bool = False  # it will hold something, even if it does not yet
    socket: Path | None = None  # the control socket in it
    exposure: Exposure | None = None


@attrs.frozen
class Secrets:
    paths: tuple[SecretPath, ...] = ()
    work: tuple[Path, ...] = ()  # folders that the agent must keep
    programs: tuple[Path, ...] = ()  # its own, and its MCP servers'
    handed_over: tuple[str, ...] = ()  # the settings that give the agent a token on purpose


def register(*secrets: str) -> None:
    _known.update(form for s in secrets if len(s) >= 8 for form in (s, s.lower(), s.upper()))


def appears_in(text: str) -> bool:
    return any(secret in text for secret in _known)


def appear_in_file(path: Path) -> bool:
    return bool(found_in_file(path))


def found_in(data: bytes) -> set[str]:
    text = data.decode("latin-1").lower()
    return {secret for secret in _known if secret in text}


def found_in_file(path: Path, most: int = MAX_FILE) -> set[str]:
    return found_in(read_start(path, most))


def withheld_from(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not appears_in(value)}


def redact(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, "[redacted]")
    return text


def seal_process() -> None:
    """Close this process's memory to its own user, and blank the secrets that /proc shows root."""
    if sys.platform != "linux":
        return
    # Fields 48 to 51 bound the original command line and environment.
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = int(fields[45]), int(fields[48])
    block = ctypes.string_at(start, end - start)
    for secret in _known:
        for found in re.finditer(re.escape(secret.encode()), block):
            ctypes.memset(start + found.start(), ord("x"), len(found[0]))
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
