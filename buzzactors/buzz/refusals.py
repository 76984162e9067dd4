"""What the relay's words mean for whoever sent the request."""

import re

from buzzactors.base.clock import now
from buzzactors.chat.interface import Rejected, Unavailable

LONGEST_WAIT = 15

_RETRY_IN = re.compile(r"retry in (\d{1,6})s")
_TIMED_OUT = re.compile(r"restricted: you are timed out until (\d{1,12})")
_PASSING = (
    "rate-limited:", "auth-required:", "error:", "nip-98", "invalid: db error",
    "invalid: storage error", "restricted: not a relay member", "relay_membership_required",
)  # fmt: skip


def quota_wait(text: str) -> float | None:
    if not text.startswith("rate-limited:"):
        return None
    found = _RETRY_IN.search(text)
    return int(found[1]) + 1 if found else 1


def refusal(text: str, status: int = 400) -> Unavailable | Rejected:
    if (wait := quota_wait(text)) is not None:
        return Unavailable(text, min(wait, LONGEST_WAIT))
    if timed_out := _TIMED_OUT.match(text):
        return Unavailable(text, min(max(int(timed_out[1]) - now(), 1), LONGEST_WAIT))
    final = status in (400, 403, 409, 413, 415, 422) and not text.lower().startswith(_PASSING)
    return Rejected(text) if final or "frame too large" in text else Unavailable(text)


def check_stored(accepted: bool, text: str) -> None:
    if not accepted and not text.startswith("duplicate:"):
        raise refusal(text)
