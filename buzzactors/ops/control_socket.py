"""The command line's end of the control socket."""

import json
import os
import socket
from pathlib import Path

from buzzactors.base.errors import Fatal
from buzzactors.base.text import Json

FILE_NAME = "control.sock"
TIMEOUT = 25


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
