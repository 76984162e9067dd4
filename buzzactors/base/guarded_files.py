"""Opens paths that the agent controls, without being led to a secret by a link or a race.

Each step of a guarded path is opened from the one before, follows no link, and is compared with
what is off limits by its inode.
"""

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class OffLimits(PermissionError):
    def __init__(self) -> None:
        super().__init__(errno.EACCES, "that place is hidden from the agent")


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def read_start(path: Path, most: int) -> bytes:
    """Empty unless it is a readable file. One that is swapped for a pipe does not hold us up."""
    with suppress(OSError):
        if path.is_file():
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(most) or b""
    return b""


def open_folder(
    path: Path, off_limits: Collection[Path], *, make: Path = Path()
) -> AbstractContextManager[int]:
    """A handle on `path / make`. The former has no links, and the latter is made if need be."""
    return _open_folder(path, _statuses(off_limits), make)


@contextmanager
def _open_folder(path: Path, forbidden: list[os.stat_result], make: Path = Path()) -> Iterator[int]:
    with ExitStack() as opened:
        handle = None
        for depth, name in enumerate((path / make).parts):
            if depth >= len(path.parts):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=handle)
            handle = os.open(name, _FOLDER, dir_fd=handle)
            opened.callback(os.close, handle)
            _check(os.fstat(handle), forbidden)
        assert handle is not None
        yield handle


def open_file(path: Path, off_limits: Collection[Path]) -> BinaryIO:
    """A regular file, for reading. `path` has no links."""
    forbidden = _statuses(off_limits)
    with _open_folder(path.parent, forbidden) as folder:
        # It is checked before it is opened too, since closing a file drops SQLite's locks on it.
        _check_file(os.stat(path.name, dir_fd=folder, follow_symlinks=False), forbidden)
        handle = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        _check_file(os.fstat(handle), forbidden)
    except OSError:
        os.close(handle)
        raise
    return open(handle, "rb")


def write_new(folder: int, name: str, data: bytes) -> None:
    """Raises FileExistsError if anything has that name, even a link."""
    with open(name, "xb", opener=lambda n, flags: os.open(n, flags, 0o666, dir_fd=folder)) as file:
        file.write(data)


def _statuses(paths: Collection[Path]) -> list[os.stat_result]:
    found = []
    # We may read things in /proc that the agent may not.
    for path in (*paths, Path("/proc")):
        with suppress(OSError):
            found.append(path.stat())
    return found


def _check_file(status: os.stat_result, forbidden: list[os.stat_result]) -> None:
    _check(status, forbidden)
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "it is not a regular file")


def _check(status: os.stat_result, forbidden: list[os.stat_result]) -> None:
    if any(os.path.samestat(status, other) for other in forbidden):
        raise OffLimits
