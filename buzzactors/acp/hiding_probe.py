"""Finds, by trying, the best way in which this system can hide the secrets."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from buzzactors.acp.hiding import SCRIPT, Hiding, Way
from buzzactors.acp.tracked_secrets import apart_from_tracked
from buzzactors.base import secrets
from buzzactors.base.errors import Misconfigured
from buzzactors.base.guarded_files import real_path
from buzzactors.base.secrets import Exposure, SecretPath, Secrets

_PROBE_TIMEOUT = 30
_MAX_LINKS = 40
_LATER_COMMANDS = Path("the environment of each command run in this container")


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
    to_cover, tracked = apart_from_tracked(to_cover, _in_namespace(to_cover))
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
    # Codex's sandbox fails if /tmp has a second mount. Only root could rename that anyway.
    entries.pop(Path("/tmp"), None)
    extras = [f"pin={entry}" for entry in entries if _can_change(entry.parent)]
    if os.geteuid() == 0:
        return Hiding(Way.MOUNT_NAMESPACE, paths, extras=tuple(extras))
    return Hiding(Way.USER_NAMESPACE, paths, extras=tuple(extras))


def _with_landlock(ours: Secrets, obstacle: str) -> Hiding:
    """Landlock also closes the environment and memory of every process outside it."""
    free = [s for s in ours.paths if not s.exposure and _landlock_costs_nothing(s.path, ours)]
    environments, arguments = _environments(), _in_processes("cmdline")
    hiding = Hiding(Way.LANDLOCK, tuple(secret.path for secret in free), obstacle=obstacle)
    if _try(hiding):
        everything = [*ours.paths, *environments, *arguments]
        return _with_exposed(Hiding(obstacle=obstacle), ours, everything)
    left = [_with_writable_folder(secret) for secret in ours.paths if secret not in free]
    if not (environments or any(_is_reachable(secret.path) for secret in free)):
        return _with_exposed(Hiding(obstacle=obstacle), ours, [*free, *left, *arguments])
    free, tracked = apart_from_tracked(free, hiding)
    hiding = attrs.evolve(hiding, hidden=tuple(secret.path for secret in free))
    # Landlock does not stop a connection to a socket.
    left += [SecretPath(secret.socket, in_use=True) for secret in free if secret.socket]
    return _holding(_with_exposed(hiding, ours, [*left, *tracked, *arguments]))


def _with_writable_folder(secret: SecretPath) -> SecretPath:
    """Names the folder that keeps Landlock from denying a token."""
    writable = [folder for folder in real_path(secret.path).parents if os.access(folder, os.W_OK)]
    if secret.exposure or not (secret.holds_tokens and writable and _is_reachable(secret.path)):
        return secret
    why = f"Landlock cannot be used below the writable {writable[-1]}"
    cure = "put keys and tokens in variables or below read-only folders"
    return attrs.evolve(secret, exposure=Exposure(why, cure))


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
    exposed = [secret for secret in left if secret.in_use or _is_reachable(secret.path)]
    return attrs.evolve(
        hiding,
        exposed_tokens=tuple(s.path for s in exposed if s.holds_tokens),
        exposed_state=tuple(s.path for s in exposed if not s.holds_tokens),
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
    nearest = next(folder for folder in real_path(path).parents if os.path.exists(folder))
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
    hidden = real_path(folder)
    for path in (*ours.work, *ours.programs, SCRIPT, Path(sys.executable)):
        if real_path(path).is_relative_to(hidden):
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
        for folder in real_path(path).parents
        if os.path.exists(folder)
    )


def _environments() -> list[SecretPath]:
    """A container's variables also go to its health check and to each `exec`, init or no init."""
    found = _in_processes("environ")
    started_from_outside = os.getppid() == 0
    if not found and started_from_outside and any(map(secrets.appears_in, os.environ.values())):
        return [SecretPath(_LATER_COMMANDS, holds_tokens=True, in_use=True)]
    return found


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
