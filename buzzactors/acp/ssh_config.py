"""Finds the files of root's that ssh reads only if root or the user owns them.

In a user namespace root's files seem to be nobody's, and ssh stops with "Bad owner".
This runs at each launch, on files that the agent may write, so its work is bounded.
"""

import glob
import os
import pwd
import stat
from contextlib import suppress
from itertools import islice
from pathlib import Path

from buzzactors.base.guarded_files import read_start

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
_MAX_FILES, _MAX_PATTERNS, _MAX_TEXT = 256, 64, 2**18


def files_of_root() -> list[Path]:
    found = _with_included(SYSTEM_CONFIG)[1:]  # ssh does not check the first
    with suppress(KeyError):
        found += _with_included(Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh/config"))
    return [path for path in found if _passes_as_roots(path)]


def _with_included(config: Path) -> list[Path]:
    found, patterns_left, text_left = [config], _MAX_PATTERNS, _MAX_TEXT
    for path in found:
        text = os.fsdecode(read_start(path, text_left))
        patterns = _include_patterns(text)[:patterns_left]
        patterns_left, text_left = patterns_left - len(patterns), text_left - len(text)
        for pattern in patterns:
            whole = config.parent / os.path.expanduser(pattern)
            # Wildcards on many levels could walk the whole disk.
            if sum(map(glob.has_magic, whole.parts)) > 1 and not _passes_as_roots(path):
                continue
            matches = map(Path, islice(glob.iglob(str(whole)), _MAX_FILES))
            known = set(found)
            found += [match for match in matches if match not in known]
            if len(found) > _MAX_FILES:
                return found
    return found


def _include_patterns(text: str) -> list[str]:
    patterns: list[str] = []
    for line in text.splitlines():
        keyword, *words = line.replace("=", " ", 1).split() or [""]
        if keyword.lower() == "include":
            patterns += [word.strip('"') for word in words if "\0" not in word]
    return patterns


def _passes_as_roots(path: Path) -> bool:
    try:
        status = path.stat()
    except OSError:
        return False
    return status.st_uid == 0 and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o022
