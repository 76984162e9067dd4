"""Settings of conversations."""

import attrs

from buzzactors.base import setting as s
from buzzactors.base.setting import setting


@attrs.frozen
class ConversationOptions:
    max_sessions: int = setting(
        32, s.whole(1), "Sessions open at once in one child. The least recently used makes room."
    )
    max_concurrent_turns: int = setting(
        0, s.whole(), "Turns running at once in one child; 0 for as many as --max-sessions."
    )
    session_ttl: float = setting(
        4.0 * 3600,
        s.positive,
        "Seconds after which an idle session is closed. It is not forgotten.",
    )
    max_message_age: float = setting(
        86400.0, s.positive, "A message that we find this many seconds late gets a notice instead."
    )
    max_turns_per_session: int = setting(
        0, s.whole(), "Start a new session after this many turns; 0 for never."
    )
    initial_message: str = setting(
        "", s.text, "An extra first prompt for each session. Its answer is not posted."
    )
    approval_timeout: float = setting(
        300.0, s.positive, "Seconds that the owner has to approve a tool before it is denied."
    )
    exit_after_inactivity: float = setting(
        0.0, s.amount, "Exit with status 0 after this many seconds without work; 0 for never."
    )
