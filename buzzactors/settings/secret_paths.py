"""Finds the files and folders that the agent must not read."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from buzzactors.base import secrets
from buzzactors.base import setting as s
from buzzactors.base.secrets import SecretPath, Secrets
from buzzactors.buzz.options import BuzzOptions
from buzzactors.ops import bots, control_socket
from buzzactors.ops.options import ServiceOptions
from buzzactors.settings.sources import Sources

_KEY_FILE = attrs.fields(BuzzOptions).private_key_file.metadata["setting"]
_MAX_LINKS = 40


@attrs.frozen
class _KeyFileName:
    """BuzzOptions keeps only what is in the file."""

    private_key_file: Path | None = s.setting(None, s.path, _KEY_FILE.help, env=_KEY_FILE.env)


def find(
    sources: Sources,
    *,
    config: str,
    state_dir: Path | None,
    work: Sequence[Path],
    given_to_agent: Mapping[str, object],
) -> Secrets:
    """Call it once the tokens are registered. `given_to_agent` is by the name of its setting."""
    env = sources.env
    configs = _files([s.path(config)] if config else [])
    key_files = _files(filter(None, [sources.read(_KeyFileName).private_key_file]))
    folders = dict.fromkeys([*(path.parent for path in configs + key_files), Path.cwd(), *work])
    files = [
        *key_files,
        *filter(secrets.appear_in_file, configs),
        *(
            path
            for folder in folders
            for path in _files(_env_files(folder))
            if _may_hold_a_token(path)
        ),
    ]
    paths = [
        *_users_folders(),
        SecretPath(bots.SYSTEM_CONFIG, holds_tokens=True),
        SecretPath(bots.SYSTEM_STATE),
        *(SecretPath(path, holds_tokens=True) for path in dict.fromkeys(files)),
    ]
    if credentials := env.get("CREDENTIALS_DIRECTORY"):
        paths.append(SecretPath(s.path(credentials), holds_tokens=True))
    if state_dir:
        socket = normalised(state_dir) / control_socket.FILE_NAME
        paths.append(SecretPath(socket.parent, in_use=True, socket=socket))
    always = (env.get("HOME"), env.get("TMPDIR"), "/tmp")
    return Secrets(
        paths=tuple(paths),
        work=(*work, *(Path(folder) for folder in always if folder)),
        handed_over=tuple(
            n for n, value in given_to_agent.items() if secrets.appears_in(str(value))
        ),
    )


def without_settings(sources: Sources) -> Secrets:
    """A config file that could not be loaded may hold any token."""
    service = sources.read(ServiceOptions)
    found = find(
        sources, config="", state_dir=service.state_dir, work=[Path.cwd()], given_to_agent={}
    )
    configs = _files([s.path(service.config)] if service.config else [])
    more = [SecretPath(config, holds_tokens=True) for config in configs]
    return attrs.evolve(found, paths=(*found.paths, *more))


def normalised(path: Path) -> Path:
    """Without `..`, which would tie it to folders that it is not in. Later links are kept."""
    parts = path.absolute().parts
    end = max((at + 1 for at, part in enumerate(parts) if part == ".."), default=1)
    return Path(os.path.realpath(Path(*parts[:end])), *parts[end:])


def _files(paths: Iterable[Path]) -> list[Path]:
    """Those that are files, by names that mean the same to a child. A pipe leaves none."""
    names = [_real(path) if _is_descriptor(path) else normalised(path) for path in paths]
    return [path for path in names if os.path.isfile(path) and not path.is_relative_to("/proc")]


def _is_descriptor(path: Path) -> bool:
    """Whether it leads through /proc, as /dev/stdin and /dev/fd/3 do."""
    with suppress(OSError):  # the last link has been followed
        for _ in range(_MAX_LINKS):
            if _real(path.parent).is_relative_to("/proc"):
                return True
            path = path.parent / path.readlink()
    return False


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _users_folders() -> Iterator[SecretPath]:
    with suppress(RuntimeError):  # the user has no home
        yield SecretPath(bots.Bot("", system=False).config.parent, holds_tokens=True, make=True)
        yield SecretPath(bots.user_state(), make=True)


def _env_files(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if name.startswith(".env") or name.endswith(".env"):
                yield folder / name


def _may_hold_a_token(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return path.stat().st_uid == os.geteuid()  # its owner can make it readable again
    return secrets.appear_in_file(path)
