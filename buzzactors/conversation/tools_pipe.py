"""What the agent runs as the chat tools' MCP server: a pipe to the service, which does the work.

It is run by its path and imports nothing of ours, since there is one for each session.
"""

import os
import socket
import sys
import threading


def main() -> None:
    service = socket.socket(socket.AF_UNIX)
    if (address := sys.argv[1]).startswith("@"):
        service.connect(f"\0{address[1:]}")
    else:
        os.chdir(os.path.dirname(address))  # a socket's path must be short
        service.connect(os.path.basename(address))
    service.sendall(os.environ["BUZZACTORS_TICKET"].encode() + b"\n")

    def forward_requests() -> None:
        while data := os.read(0, 2**16):
            service.sendall(data)
        service.shutdown(socket.SHUT_WR)

    threading.Thread(target=forward_requests, daemon=True).start()
    while data := service.recv(2**16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
