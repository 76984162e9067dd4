"""A turn's token use, encrypted to the owner (NIP-AM)."""

from buzzactors.base.clock import iso, now
from buzzactors.base.text import to_json
from buzzactors.buzz import events, nip44
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.keys import Keys
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.chat.interface import Reply

_STOP_REASONS = ("end_turn", "max_tokens", "cancelled")


def metric(keys: Keys, options: BuzzOptions, reply: Reply) -> Event | None:
    ended, session = reply.ended, reply.session
    if not (ended and session and (usage := ended.usage)):
        return None
    caches = {
        "cacheReadTokens": usage.cache_read_tokens,
        "cacheWriteTokens": usage.cache_write_tokens,
    }
    body = {
        "harness": ended.agent,
        "model": ended.model or None,
        "channelId": Origin.of(reply.to).channel,
        "sessionId": session.session_id,
        "turnId": reply.id,
        "turnSeq": session.turns,
        "timestamp": iso(now()),
        "turn": {
            "inputTokens": usage.input_tokens,
            "outputTokens": usage.output_tokens,
            "totalTokens": usage.total_tokens,
            "costUsd": usage.cost,
            **{name: count for name, count in caches.items() if count is not None},
        },
        "cumulative": {
            "inputTokens": None if usage.input_tokens is None else session.input_tokens,
            "outputTokens": None if usage.output_tokens is None else session.output_tokens,
            "totalTokens": None,
            "costUsd": None if usage.cost is None else session.cost,
        },
        "deltaReliable": True,
        "stopReason": ended.stop_reason if ended.stop_reason in _STOP_REASONS else "unknown",
    }
    sealed = nip44.encrypt(nip44.conversation_key(keys, options.owner), to_json(body))
    return events.sign(
        keys, Kind.TURN_METRIC, [["p", options.owner], ["agent", keys.public]], sealed
    )
