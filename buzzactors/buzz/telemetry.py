"""Observer events, packed into frames of one channel and at most 65,535 bytes (NIP-AO). No I/O."""

from collections import deque
from datetime import UTC, datetime
from itertools import count
from typing import Any

from buzzactors.acp.messages import Trace
from buzzactors.base.clock import now
from buzzactors.base.secrets import redact
from buzzactors.base.text import Json, dig, to_json, well_formed
from buzzactors.buzz.nip44 import MAX_PLAINTEXT
from buzzactors.buzz.origin import channel_of

MAX_WAITING = 2000  # the oldest give way
MAX_STRING = 8000
_FRAME_OVERHEAD = 600
_CHUNKS = ("agent_message_chunk", "agent_thought_chunk")


class Telemetry:
    def __init__(self) -> None:
        self.turns: dict[str | None, tuple[Trace, Json]] = {}  # running, by key
        self._waiting: deque[Json] = deque(maxlen=MAX_WAITING)
        self._seq = count(1)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, trace: Trace) -> None:
        moment = datetime.fromtimestamp(now(), UTC).isoformat(timespec="milliseconds")
        if trace.kind == "turn_started":
            source = "channel" if channel_of(trace.key) else "heartbeat"
            trace = Trace(
                trace.kind, trace.key, {"source": source, **trace.payload}, trace.session_id
            )
            self.turns[trace.key] = (
                trace,
                {"turnId": f"{trace.session_id}@{moment}", "startedAt": moment},
            )
        started, turn = self.turns.get(trace.key, (trace, {"turnId": None}))
        if trace.kind in ("turn_completed", "turn_error"):
            self.turns.pop(trace.key, None)
        if not self._merge(trace):
            self._waiting.append({
                "seq": next(self._seq),
                "timestamp": moment,
                "kind": trace.kind,
                "agentIndex": trace.child or 0,
                "channelId": channel_of(trace.key),
                "sessionId": trace.session_id or started.session_id,
                **turn,
                "payload": _shortened(trace.payload, MAX_STRING),
            })  # fmt: skip

    def next_frame(self) -> str:
        """The oldest event, with as many later ones of its channel as fit."""
        channel, room = self._waiting[0]["channelId"], MAX_PLAINTEXT - _FRAME_OVERHEAD
        taken: list[Json] = []
        left: deque[Json] = deque(maxlen=MAX_WAITING)
        for event in self._waiting:
            if event["channelId"] == channel and room > 0:
                room -= _fit(event, MAX_PLAINTEXT - _FRAME_OVERHEAD) + 1
                if room > 0 or not taken:
                    taken.append(event)
                    continue
            left.append(event)
        self._waiting = left
        batch = taken[-1] | {"kind": "batch", "payload": {"events": taken}}
        return _text(taken[0] if len(taken) == 1 else batch)

    def _merge(self, trace: Trace) -> bool:
        last = self._waiting[-1] if self._waiting else {}
        new, old = dig(trace.payload, "params", "update"), dig(last, "payload", "params", "update")
        more, so_far = dig(new, "content", "text"), dig(old, "content", "text")
        if not (
            dig(new, "sessionUpdate") in _CHUNKS
            and dig(new, "sessionUpdate") == dig(old, "sessionUpdate")
            and last["sessionId"] == trace.session_id
            and isinstance(more, str)
            and isinstance(so_far, str)
            and len(so_far) + len(more) <= MAX_STRING
        ):
            return False
        old["content"]["text"] += more
        return True


def _text(event: Json) -> str:
    return redact(well_formed(to_json(event)))


def _fit(event: Json, limit: int) -> int:
    """Shrinks the event until it fits, and returns its size."""
    longest = MAX_STRING
    while (size := len(_text(event).encode())) > limit:
        longest //= 4
        event["payload"] = (
            _shortened(event["payload"], longest) if longest > 20 else {"truncated": True}
        )
    return size


def _shortened(value: Any, longest: int, depth: int = 20) -> Any:
    """A copy in which long strings have lost their middle."""
    if isinstance(value, str) and len(value) > longest:
        value = redact(value)  # first, or half a secret could survive the cut
        return f"{value[: longest // 2]} … {value[-longest // 2 :]}"
    if isinstance(value, dict | list) and not depth:
        return None
    if isinstance(value, dict):
        return {name: _shortened(item, longest, depth - 1) for name, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, longest, depth - 1) for item in value[:200]]
    return value
