"""Keeps the bot's secrets from the agent, which runs as the same user, and says how far it can."""

import enum
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from buzzactors.acp import ssh_config
from buzzactors.base import secrets
from buzzactors.base.errors import Misconfigured
from buzzactors.base.finding import Finding
from buzzactors.base.secrets import Exposure, SecretPath, Secrets

log = logging.getLogger(__name__)

_SCRIPT = Path(__file__).with_name("hide_and_exec.py")
_PROBE_TIMEOUT, _GIT_TIMEOUT = 30, 5
_MAX_LINKS = 40
_BLOB = re.compile(rb"([0-9a-f]+) blob (\d{1,18})")


class Way(enum.Enum):
    NONE = "none"
    USER_NAMESPACE = "user-namespace"
    MOUNT_NAMESPACE = "mount-namespace"  # for root, who would lose others' files in the former
    LANDLOCK = "landlock"


@attrs.frozen
class Hiding:
    """Made once, by `probe`. With no arguments, it has nothing to hide."""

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

    @property
    def guest_obstacle(self) -> str:
        """Empty if guests may be served; otherwise what is exposed, then "; " and the cures."""
        finding = self.finding()
        return f"{finding.found}; {finding.cure}" if finding.cure else ""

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
        return [sys.executable, "-I", "-S", str(_SCRIPT), *words, "--", *argv]

    def finding(self) -> Finding:
        """All the wording: for `doctor`, for the log at the start, and for `guest_obstacle`."""
        if self.turned_off:
            return Finding("secrets", "the agent can read them, as --no-hide-secrets says")
        state = f"the bot's state in {_listed(self.exposed_state)}"
        reasons = [self.obstacle, *(exposure.why for exposure in self.exposures)]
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
        log.log(level, "secrets: %s", self.guest_obstacle or self.finding().found)


def probe(ours: Secrets, *, turned_off: bool = False) -> Hiding:
    """Tries the best way for real. Raises Misconfigured if that would hide the agent's work."""
    if turned_off:
        return attrs.evolve(_with_exposed(Hiding(), ours, ours.paths), turned_off=True)
    if sys.platform != "linux":
        # Other systems show a process's environment and arguments to all of its user's.
        process = Path("the bot's process")
        hiding = _with_exposed(Hiding(obstacle="only Linux can hide them"), ours, ours.paths)
        return attrs.evolve(hiding, exposed_tokens=(*hiding.exposed_tokens, process))
    for secret in ours.paths:
        _check_not_locked(secret.path)
    to_cover = [secret for secret in ours.paths if not secret.exposure]
    failure = _try(_in_namespace(to_cover))
    if failure and (refusal := _try(_in_namespace([]))):
        return _with_landlock(ours, obstacle=f"this system refuses a namespace ({refusal})")
    _check_work_stays_visible(to_cover, ours)
    if failure:
        ours = attrs.evolve(ours, paths=tuple(map(_tried_alone, ours.paths)))
        to_cover = [secret for secret in ours.paths if not secret.exposure]
        if failure := _try(_in_namespace(to_cover)):
            return _with_landlock(ours, obstacle=f"covering them fails ({failure})")
    for secret in to_cover:
        if secret.make:
            _make_folder(secret.path)
    to_cover, tracked = _apart_from_tracked(to_cover, _in_namespace(to_cover))
    left = [secret for secret in ours.paths if secret.exposure]
    return _holding(
        _with_exposed(_in_namespace(to_cover), ours, [*left, *tracked, *_in_processes("cmdline")])
    )


def _tried_alone(secret: SecretPath) -> SecretPath:
    """One path that cannot be covered must not cost the others their cover."""
    if secret.exposure or not (failure := _try(_in_namespace([secret]))):
        return secret
    why = f"{secret.path} cannot be covered ({failure})"
    return attrs.evolve(secret, exposure=Exposure(why, f"use another place than {secret.path}"))


def _in_namespace(to_cover: Sequence[SecretPath]) -> Hiding:
    paths = tuple(secret.path for secret in to_cover)
    entries = dict.fromkeys(entry for path in paths for entry in _entries_on_the_way(path))
    extras = [f"pin={entry}" for entry in entries if _can_change(entry.parent)]
    if os.geteuid() == 0:
        return Hiding(Way.MOUNT_NAMESPACE, paths, extras=tuple(extras))
    return Hiding(Way.USER_NAMESPACE, paths, extras=tuple(extras))


def _with_landlock(ours: Secrets, obstacle: str) -> Hiding:
    """Landlock also closes the environment and memory of every process outside it."""
    free = [s for s in ours.paths if not s.exposure and _landlock_costs_nothing(s.path, ours)]
    environments, arguments = _in_processes("environ"), _in_processes("cmdline")
    hiding = Hiding(Way.LANDLOCK, tuple(secret.path for secret in free), obstacle=obstacle)
    if not (environments or any(_is_reachable(secret.path) for secret in free)) or _try(hiding):
        everything = [*ours.paths, *environments, *arguments]
        return _with_exposed(Hiding(obstacle=obstacle), ours, everything)
    left = [secret for secret in ours.paths if secret not in free]
    free, tracked = _apart_from_tracked(free, hiding)
    hiding = attrs.evolve(hiding, hidden=tuple(secret.path for secret in free))
    # Landlock does not stop a connection to a socket.
    left += [SecretPath(secret.socket, in_use=True) for secret in free if secret.socket]
    return _holding(_with_exposed(hiding, ours, [*left, *tracked, *arguments]))


def _apart_from_tracked(
    paths: Sequence[SecretPath], hiding: Hiding
) -> tuple[list[SecretPath], list[SecretPath]]:
    """Those to cover, and those whose tokens git gives away.

    A tracked file that looks empty would be committed so. But the agent can track any file, so
    one loses its cover only if git has all of its tokens, which the agent cannot bring about.
    """
    tokens = {
        real: found
        for real in (_real(secret.path) for secret in paths)
        if os.path.isfile(real) and (found := secrets.found_in_file(real))
    }
    in_git = _tokens_in_git(list(tokens), hiding)
    to_cover, tracked = [], []
    for secret in paths:
        real = _real(secret.path)
        given_away = tokens.get(real, set()) & in_git.get(real, set())
        if given_away:
            exposure = Exposure(f"git tracks {real}", f"untrack {real} and change the token")
            tracked.append(attrs.evolve(secret, holds_tokens=True, exposure=exposure))
        if not given_away or given_away != tokens[real]:
            to_cover.append(secret)
    return to_cover, tracked


def _tokens_in_git(files: Sequence[Path], hiding: Hiding) -> dict[Path, set[str]]:
    """What each file holds in the index or the last commit of any repository around it."""
    found: dict[Path, set[str]] = {file: set() for file in files}
    for root in {folder for file in files for folder in file.parents}:
        if not os.path.exists(root / ".git"):
            continue
        inside = [file for file in files if root in file.parents and "\n" not in str(file)]
        asked = [(file, version) for file in inside for version in (":0", "HEAD")]
        names = "".join(f"{version}:{file.relative_to(root)}\n" for file, version in asked)
        lines = _cat_file(hiding, root, "--batch-check", given=names).splitlines()
        blobs = {(file, line) for (file, _), line in zip(asked, lines, strict=False)}
        for file, line in blobs:
            if (blob := _BLOB.fullmatch(line)) and 0 < int(blob[2]) <= secrets.MAX_FILE:
                found[file] |= secrets.found_in(_cat_file(hiding, root, "blob", blob[1].decode()))
    return found


def _cat_file(hiding: Hiding, root: Path, *args: str, given: str = "") -> bytes:
    """The repository is the agent's, so git runs hidden, and with no monitor or fetch."""
    options = [f"--git-dir={root / '.git'}", "-c", "core.fsmonitor=", "--no-replace-objects"]
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_ALLOW_PROTOCOL": ""}
    try:
        return subprocess.run(
            hiding.wrap(["git", *options, "cat-file", *args]),
            input=os.fsencode(given),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=env,
            timeout=_GIT_TIMEOUT,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _try(hiding: Hiding) -> str:
    """Why it does not work; empty if it does."""
    try:
        done = subprocess.run(
            hiding.wrap([]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env=secrets.withheld_from(os.environ),
            timeout=_PROBE_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    if not done.returncode:
        return ""
    lines = done.stderr.decode(errors="replace").splitlines() or [f"status {done.returncode}"]
    return lines[-1].removeprefix("cannot hide the secrets: ")


def _with_exposed(hiding: Hiding, ours: Secrets, left: Sequence[SecretPath]) -> Hiding:
    return attrs.evolve(
        hiding,
        exposed_tokens=tuple(s.path for s in left if s.holds_tokens and _is_reachable(s.path)),
        exposed_state=tuple(
            s.path for s in left if not s.holds_tokens and (s.in_use or _is_reachable(s.path))
        ),
        handed_over=ours.handed_over,
        exposures=tuple(s.exposure for s in left if s.exposure),
    )


def _holding(hiding: Hiding) -> Hiding:
    handles = []
    for path in hiding.hidden:
        with suppress(OSError):
            handles.append(os.open(path, os.O_PATH))
    return attrs.evolve(hiding, handles=tuple(handles))


def _check_not_locked(path: Path) -> None:
    """The agent could lock a folder of its user's for the start, and unlock it afterwards."""
    nearest = next(folder for folder in _real(path).parents if os.path.exists(folder))
    if (
        nearest.is_dir()
        and nearest.stat().st_uid == os.geteuid()
        and not os.access(nearest, os.X_OK)
    ):
        raise Misconfigured(f"{path} cannot be looked for, to hide it; run `chmod u+x {nearest}`")


def _check_work_stays_visible(to_cover: Sequence[SecretPath], ours: Secrets) -> None:
    for secret in to_cover:
        if needed := _needed_inside(secret.path, ours):
            raise Misconfigured(
                f"{secret.path} is hidden from the agent, which needs {needed}; "
                "keep --state-dir and the bots' settings apart from its work and programs, "
                "or give --no-hide-secrets"
            )


def _needed_inside(folder: Path, ours: Secrets) -> Path | None:
    hidden = _real(folder)
    for path in (*ours.work, *ours.programs, _SCRIPT, Path(sys.executable)):
        if _real(path).is_relative_to(hidden):
            return path
    for program in ours.programs:
        # A link to it is lost with the folder that holds the link.
        if any(entry.is_relative_to(hidden) for entry in _entries_on_the_way(program)):
            return program
    return None


def _landlock_costs_nothing(path: Path, ours: Secrets) -> bool:
    """It forbids new files in the folders above a secret, and all that cannot be listed there."""
    return not _needed_inside(path, ours) and all(
        os.access(folder, os.R_OK) and not os.access(folder, os.W_OK)
        for folder in _real(path).parents
        if os.path.exists(folder)
    )


def _in_processes(name: str) -> list[SecretPath]:
    """The copies that whatever started us still holds, such as a container's init."""
    found, pids = [], {1, pid := os.getppid()}
    with suppress(OSError):
        while pid > 1:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            pids.add(pid := int(fields[1]))
    for pid in sorted(pids - {0, os.getpid()}):
        if secrets.appear_in_file(path := Path(f"/proc/{pid}/{name}")):
            found.append(SecretPath(path, holds_tokens=True))
    return found


def _entries_on_the_way(path: Path) -> Iterator[Path]:
    """Each folder and link whose replacement would make `path` lead somewhere else."""
    here, ahead, links = Path("/"), list(path.parts), 0
    while ahead and links < _MAX_LINKS:
        entry = Path(os.path.normpath(here / ahead.pop(0)))
        if os.path.islink(entry):
            ahead[:0] = entry.readlink().parts
            links += 1
        else:
            here = entry
        if ahead and entry != entry.parent:
            yield entry


def _can_change(folder: Path) -> bool:
    try:
        return os.access(folder, os.W_OK) or folder.stat().st_uid == os.geteuid()
    except OSError:
        return True  # it may yet be made


def _is_reachable(path: Path) -> bool:
    """Whether it holds anything that this user can read."""
    try:
        if path.is_dir():
            return any(os.access(entry, os.R_OK) for entry in path.iterdir())
        return os.access(path, os.R_OK) or path.stat().st_uid == os.geteuid()
    except OSError:
        return False


def _make_folder(path: Path) -> None:
    """Only what exists can be covered, and a bot may be added while the agent runs."""
    with suppress(OSError):
        if next(p for p in path.parents if p.exists()).stat().st_uid == os.geteuid():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _listed(paths: Sequence[Path]) -> str:
    outermost = [p for p in dict.fromkeys(paths) if not any(o in p.parents for o in paths)]
    *others, last = [str(path) for path in outermost] or [""]
    return f"{', '.join(others)} and {last}" if others else last
