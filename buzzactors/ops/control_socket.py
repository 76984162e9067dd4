"""Both ends of the owner-only socket in the state directory.

A socket's path may be only about a hundred bytes, so both reach it from inside the directory.
"""

import json
import os
import socket
from contextlib import chdir
from pathlib import Path

from buzzactors.base.errors import Fatal
from buzzactors.base.text import Json

FILE_NAME = "control.sock"
TIMEOUT = 25


def listen(directory: Path) -> socket.socket:
    (directory / FILE_NAME).unlink(missing_ok=True)  # we hold the lock, so it is a dead one's
    sock = socket.socket(socket.AF_UNIX)
    try:
        with chdir(directory):
            sock.bind(FILE_NAME)
            os.chmod(FILE_NAME, 0o600)
        sock.listen()
    except BaseException:
        sock.close()
        raise
    return sock


def call(directory: Path, command: str, argument: str = "") -> Json | None:
    """None if the service is not listening. Leaves the process in that directory."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(TIMEOUT)
        try:
            os.chdir(directory)
            sock.connect(FILE_NAME)
            sock.sendall(json.dumps({"command": command, "argument": argument}).encode() + b"\n")
            answer: Json = json.loads(sock.makefile("rb").readline())
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except (OSError, ValueError):
            raise Fatal("the service did not answer; the command may still take effect") from None
    if "error" in answer:
        raise Fatal(f"{command}: {answer['error']}")
    return answer
