"""Sockets that only this user may use."""

import os
import secrets
import socket
import struct
import sys
import tempfile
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


@contextmanager
def listening_without_a_file(name: str) -> Iterator[trio.SocketListener]:
    """In Linux's abstract namespace. Anyone can connect, so check each with `is_from_us`."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(f"\0{name}")
        sock.listen()
        with trio.socket.from_stdlib_socket(sock) as ours:
            yield trio.SocketListener(ours)


@contextmanager
def listening_privately() -> Iterator[tuple[trio.SocketListener, str]]:
    """At a new address that the agent can reach: a path, or `@` and a name with no file."""
    if sys.platform == "linux":
        name = f"buzzactors-{secrets.token_hex(16)}"
        with listening_without_a_file(name) as listener:
            yield listener, f"@{name}"
    else:
        with tempfile.TemporaryDirectory() as folder, listening(Path(folder), "sock") as listener:
            yield listener, f"{folder}/sock"


def is_from_us(stream: trio.SocketStream) -> bool:
    """Whether the other end is this user, or root."""
    if sys.platform != "linux":  # There every socket has a file, whose mode keeps others out.
        return True
    _, user, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user in (0, os.geteuid())
