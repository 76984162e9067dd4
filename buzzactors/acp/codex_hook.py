"""What Codex runs before each tool call: it succeeds only if the service allows the call.

It is run by its path and imports nothing of ours, since each call waits for it.
"""

import socket
import sys


def main() -> None:
    address = sys.argv[1]
    with socket.socket(socket.AF_UNIX) as service:
        service.connect(f"\0{address[1:]}" if address.startswith("@") else address)
        service.sendall(sys.stdin.buffer.read())
        service.shutdown(socket.SHUT_WR)
        sys.exit(0 if service.recv(8) == b"allowed" else 1)


if __name__ == "__main__":
    main()
