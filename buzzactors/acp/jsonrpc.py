"""JSON-RPC 2.0, one message a line. No I/O."""

import json
from collections.abc import Iterator

import attrs

from buzzactors.base.text import Json, dig, one_line

MAX_LINE = 64 * 2**20
METHOD_NOT_FOUND = -32601


class RpcError(Exception):
    def __init__(self, error: object, *, timed_out: bool = False) -> None:
        self.timed_out = timed_out
        self.code, self.data = dig(error, "code"), dig(error, "data")
        # The useful text is often under `data`, behind a bare "Internal error".
        details = self.data if isinstance(self.data, str) else dig(self.data, "details")
        parts = (dig(error, "message"), details or dig(self.data, "message"))
        super().__init__(one_line(": ".join(str(part) for part in parts if part), 600) or "error")


@attrs.frozen
class Overlong:
    """A line past the limit, of which only the start was kept."""

    head: bytes


class Lines:
    def __init__(self, limit: int = MAX_LINE) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._skipping = False

    def feed(self, data: bytes | bytearray) -> Iterator[bytes | Overlong]:
        *whole, rest = bytes(data).split(b"\n")
        for line in whole:
            if self._partial:
                line = b"".join((self._partial, line))
                self._partial = bytearray()
            if self._skipping:
                self._skipping = False
            else:
                yield line if len(line) <= self._limit else Overlong(line[:4096])
        if not self._skipping:
            self._partial += rest
        if len(self._partial) > self._limit:
            head, self._partial, self._skipping = bytes(self._partial[:4096]), bytearray(), True
            yield Overlong(head)


def encode(message: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def decode(line: bytes) -> Json | None:
    try:
        message = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None
