"""Owner-only sockets in the state directory."""

import os
import socket
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import trio


@contextmanager
def listening(directory: Path, name: str) -> Iterator[trio.SocketListener]:
    (directory / name).unlink(missing_ok=True)  # we hold the lock, so it is a dead one's
    with socket.socket(socket.AF_UNIX) as sock:
        # A socket's path may be only about a hundred bytes, so both ends reach it from inside.
        with chdir(directory):
            sock.bind(name)
            os.chmod(name, 0o600)
        sock.listen()
        with trio.socket.from_stdlib_socket(sock) as ours:
            yield trio.SocketListener(ours)
