"""Finds the files of root's that ssh reads only if root or the user owns them.

In a user namespace root's files seem to be nobody's, and ssh stops with "Bad owner".
"""

import glob
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
_MAX_FILES = 256


def files_of_root() -> list[Path]:
    found = _with_included(SYSTEM_CONFIG)[1:]  # ssh does not check the first
    with suppress(KeyError):
        found += _with_included(Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh/config"))
    return [path for path in found if _passes_as_roots(path)]


def _with_included(config: Path) -> list[Path]:
    found = [config]
    for path in found:
        for pattern in _include_patterns(path):
            matches = map(Path, glob.glob(str(config.parent / os.path.expanduser(pattern))))
            found += [match for match in matches if match not in found]
            if len(found) > _MAX_FILES:
                return found
    return found


def _include_patterns(path: Path) -> list[str]:
    patterns: list[str] = []
    with suppress(OSError):
        for line in path.read_text(errors="replace").splitlines() if path.is_file() else ():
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
