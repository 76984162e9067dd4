"""Keeps the bot's secrets from the agent, which runs as the same user, and says how far it can."""

import enum
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import attrs

from buzzactors.acp import ssh_config
from buzzactors.base.finding import Finding
from buzzactors.base.secrets import Exposure

log = logging.getLogger(__name__)

SCRIPT = Path(__file__).with_name("hide_and_exec.py")


class Way(enum.Enum):
    NONE = "none"
    USER_NAMESPACE = "user-namespace"
    MOUNT_NAMESPACE = "mount-namespace"  # for root, who would lose others' files in the former
    LANDLOCK = "landlock"


@attrs.frozen
class Hiding:
    """Made once, by `hiding_probe`. With no arguments, it has nothing to hide."""

    way: Way = Way.NONE
    hidden: tuple[Path, ...] = ()
    exposed_tokens: tuple[Path, ...] = ()
    exposed_state: tuple[Path, ...] = ()
    obstacle: str = ""  # why no namespace hides them
    turned_off: bool = False
    handed_over: tuple[str, ...] = ()  # the settings that give the agent a token on purpose
    exposures: tuple[Exposure, ...] = ()  # why single paths are exposed
    _handles: tuple[int, ...] = ()  # they follow what is hidden if it is moved
    _extras: tuple[str, ...] = ()  # further arguments of the script

    @property
    def exposed(self) -> tuple[Path, ...]:
        return self.exposed_tokens + self.exposed_state

    @property
    def paths(self) -> tuple[Path, ...]:
        """All that is secret, whether or not it is hidden."""
        return self.hidden + self.exposed

    @property
    def off_limits(self) -> tuple[Path, ...]:
        """What we must not open on the agent's behalf, wherever it is by now."""
        return self.paths + tuple(Path(f"/proc/self/fd/{handle}") for handle in self._handles)

    def wrap(self, argv: Sequence[str], *, report: int | None = None) -> list[str]:
        """A command that runs `argv` without the secrets, or fails. Make one for each launch.

        If the program cannot be run, its errno is written to the descriptor `report`.
        """
        if self.way is Way.NONE:
            return list(argv)
        words = [f"way={self.way.value}", *(f"hide={path}" for path in self.hidden), *self._extras]
        if self.way is Way.USER_NAMESPACE:
            words += [f"adopt={path}" for path in ssh_config.files_of_root()]
        for handle in self._handles:
            if (status := os.fstat(handle)).st_nlink:
                path = os.readlink(f"/proc/self/fd/{handle}")
                words.append(f"held={status.st_dev}:{status.st_ino}:{path}")
        if report is not None:
            words.append(f"report={report}")
        return [sys.executable, "-I", "-S", str(SCRIPT), *words, "--", *argv]

    def finding(self) -> Finding:
        """All the wording: for `doctor`, for the log at the start, and for refusing guests."""
        if self.turned_off:
            return Finding("secrets", "the agent can read them, as --no-hide-secrets says")
        state = f"the bot's state in {_listed(self.exposed_state)}"
        reasons = dict.fromkeys([self.obstacle, *(exposure.why for exposure in self.exposures)])
        since = f", since {' and '.join(filter(None, reasons))}" if any(reasons) else ""
        own_cures = list(dict.fromkeys(exposure.cure for exposure in self.exposures))
        if self.exposed_tokens:
            found = f"the agent can read a key or token in {_listed(self.exposed_tokens)}"
            if self.exposed_state:
                found += f", and {state}"
            cures = ["run the agent as another user", "or accept it with --no-hide-secrets"]
            if self.obstacle and sys.platform == "linux":
                cures.insert(0, "allow user namespaces")
            if any(path.name == "cmdline" for path in self.exposed_tokens):
                cures.insert(0, "keep keys and tokens off the command line")
            return Finding("secrets", found + since, ", ".join(own_cures + cures))
        hidden = _listed([path for path in self.hidden if os.path.exists(path)])
        if self.exposed_state:
            cure = ", ".join(own_cures) or "allow user namespaces"
            found = (
                f"the key and tokens are out of the agent's reach, but not {state}{since}; "
                f"{cure} to hide that too"
            )
        elif hidden:
            by = "Landlock" if self.way is Way.LANDLOCK else "a namespace"
            found = f"{by} hides {hidden} from the agent"
        else:
            found = "there are none that the agent could read"
        if self.way is Way.MOUNT_NAMESPACE:
            found += "; root can uncover them, so run the bot as another user"
        if self.handed_over:
            found += f"; a key or token is given to it by {' and '.join(self.handed_over)}"
        return Finding("secrets", found)

    def announce(self) -> None:
        level = logging.WARNING if self.exposed and not self.turned_off else logging.INFO
        log.log(level, "secrets: %s", self.finding().text)


def outermost(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if not any(other in path.parents for other in paths)]


def _listed(paths: Sequence[Path]) -> str:
    *others, last = [str(path) for path in dict.fromkeys(outermost(paths))] or [""]
    return f"{', '.join(others)} and {last}" if others else last
