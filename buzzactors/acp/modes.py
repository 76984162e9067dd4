"""Which of a session's modes a turn runs in. No I/O."""

from collections.abc import Collection

from buzzactors.acp.quirks import OPENCODE_ASKING_MODE, Quirks

PLAN = "plan"  # An agent may enter it by itself, and asks no less there.

# What agents call each --permission-mode.
_NAMES = {
    "bypass-permissions": ("bypassPermissions", "agent-full-access"),
    "accept-edits": ("acceptEdits",),
    "dont-ask": ("dontAsk",),
}
DENY_ALL = ("plan", "dont-ask")
# The bridge can enforce these only on what it is asked about.
_NEED_ASKING = (*DENY_ALL, "default")
# A session that starts in any other mode has been given it by its operator.
_FACTORY_MODES = ("auto", "default")


def asking(quirks: Quirks, offered: Collection[str]) -> str:
    """The mode for guests; empty if there is none."""
    return _first(quirks.asking_modes, offered)


def usual(
    permission_mode: str, quirks: Quirks, *, offered: Collection[str], starting: str, guests: bool
) -> str:
    """The mode for owners and members; empty to leave the session as it is."""
    if permission_mode:
        wanted = _NAMES.get(permission_mode, (permission_mode,))
        if permission_mode == PLAN:  # OpenCode's own plan mode runs commands unasked.
            wanted = (OPENCODE_ASKING_MODE, *wanted)
        if permission_mode in _NEED_ASKING:
            wanted += quirks.asking_modes
        return _first(wanted, offered)
    if not guests and starting in _FACTORY_MODES:
        return _first(["bypassPermissions"], offered)  # All that it asked would be granted anyway.
    return ""


def _first(wanted: Collection[str], offered: Collection[str]) -> str:
    return next((mode for mode in wanted if mode in offered), "")
