"""Keeps keys and tokens out of logs and chat, and out of reach of the agent's tools."""

import ctypes
import re
import sys
from collections.abc import Mapping
from pathlib import Path

_PR_SET_DUMPABLE = 4
_known: set[str] = set()


def register(*secrets: str) -> None:
    _known.update(form for s in secrets if len(s) >= 8 for form in (s, s.lower(), s.upper()))


def appears_in(text: str) -> bool:
    return any(secret in text for secret in _known)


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
