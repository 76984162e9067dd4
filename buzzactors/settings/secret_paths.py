"""Finds the files and folders that the agent must not read."""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import attrs

from buzzactors.acp.options import AgentOptions
from buzzactors.base import secrets
from buzzactors.base import setting as s
from buzzactors.base.guarded_files import real_path
from buzzactors.base.secrets import Exposure, SecretPath, Secrets
from buzzactors.buzz.options import BuzzOptions
from buzzactors.ops import bots, control_socket
from buzzactors.ops.options import ServiceOptions
from buzzactors.settings.sources import Sources

_KEY_FILE = attrs.fields(BuzzOptions).private_key_file.metadata["setting"]
CONTAINER_SECRETS = Path("/run/secrets")
_MAX_LINKS = 40
_MAX_ENTRIES = 1000  # of a hidden folder, when looking for links

# The search by content, in each folder.
_MAX_FILES, _MAX_BYTES, _SMALL = 500, 2**22, 2**18
_LIKELY = re.compile(r"key|secret|token|env|conf|compose|history|\.(sh|toml|ya?ml|json|service)")
_SHORTEST_TOKEN = 20  # a shorter one is a stand-in such as "not-needed", which any text may hold

# The agent or its shells would break if these were blanked.
_PROFILES = (
    *(".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_aliases"),
    *(".zshenv", ".zprofile", ".zshrc", ".zlogin", ".kshrc", ".mkshrc"),
    *(".cshrc", ".tcshrc", ".login", ".config/fish/config.fish"),
)
_AGENTS_SETTINGS = (".claude.json", ".mcp.json", "opencode.json", "opencode.jsonc")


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
    commands: Sequence[Sequence[str]],
    agent_env: Mapping[str, str],
    given_to_agent: Mapping[str, object],
) -> Secrets:
    """Call it once the tokens are registered.

    `commands` are the agent's and its MCP servers', which run with `agent_env` in `work[0]`.
    `given_to_agent` is by the name of its setting.
    """
    env = sources.env
    configs = _files([s.path(config)] if config else [])
    key_files = _files(filter(None, [sources.read(_KeyFileName).private_key_file]))
    homes = [Path(home).absolute() for home in [env.get("HOME")] if home]
    beside = [path.parent for path in configs + key_files]
    searched = {*beside, Path.cwd(), *work, *homes, CONTAINER_SECRETS}
    searched |= {content for folder in searched if (content := _content_of_volume(folder))}
    listings = {folder: _names(folder) for folder in searched}
    programs = _files(_programs(commands, agent_env, work[0]))
    scripts = _files(
        work[0] / word for command in commands for word in command[1:] if _is_name(word)
    )
    always = (env.get("HOME"), env.get("TMPDIR"), "/tmp")
    kept = (*work, *(Path(folder) for folder in always if folder))

    folders = [
        *_users_folders(),
        SecretPath(bots.SYSTEM_CONFIG, holds_tokens=True),
        SecretPath(bots.SYSTEM_STATE),
    ]
    needed = [*kept, *programs, *scripts]
    linked = [target for folder in folders for target in _linked_from(folder, needed)]
    env_files = _files(
        folder / name for folder, names in listings.items() for name in names if _is_env(name)
    )
    files = [
        *key_files,
        *filter(secrets.appear_in_file, configs),
        *filter(_may_hold_a_token, sorted(env_files)),
    ]
    others = _other_files(listings, homes, [*programs, *scripts], covered=files)
    paths = [
        *folders,
        *linked,
        *(SecretPath(path, holds_tokens=True) for path in files),
        *others,
    ]
    paths += list(_volumes_around(paths, needed))
    if credentials := env.get("CREDENTIALS_DIRECTORY"):
        paths.append(SecretPath(s.path(credentials), holds_tokens=True))
    if state_dir:
        socket = normalised(state_dir) / control_socket.FILE_NAME
        paths.append(SecretPath(socket.parent, in_use=True, socket=socket))
    return Secrets(
        paths=tuple(dict.fromkeys(paths)),
        work=kept,
        programs=tuple(programs),
        handed_over=tuple(
            n for n, value in given_to_agent.items() if secrets.appears_in(str(value))
        ),
    )


def without_settings(sources: Sources) -> Secrets:
    """A config file that could not be loaded may hold any token."""
    service = sources.read(ServiceOptions)
    agent = sources.read(AgentOptions)
    found = find(
        sources,
        config="",
        state_dir=service.state_dir,
        work=[Path.cwd()],
        commands=[[agent.agent_command, *agent.agent_args]],
        agent_env=sources.env,
        given_to_agent={},
    )
    configs = _files([s.path(service.config)] if service.config else [])
    more = [SecretPath(config, holds_tokens=True) for config in configs]
    return attrs.evolve(found, paths=(*found.paths, *more))


def normalised(path: Path) -> Path:
    """Without `..`, which would tie it to folders that it is not in. Later links are kept."""
    parts = path.absolute().parts
    end = max((at + 1 for at, part in enumerate(parts) if part == ".."), default=1)
    return real_path(Path(*parts[:end])).joinpath(*parts[end:])


def _files(paths: Iterable[Path]) -> list[Path]:
    """Those that are files, by names that mean the same to a child. A pipe leaves none."""
    names = [real_path(path) if _is_descriptor(path) else normalised(path) for path in paths]
    return [path for path in names if os.path.isfile(path) and not path.is_relative_to("/proc")]


def _is_descriptor(path: Path) -> bool:
    """Whether it leads through /proc, as /dev/stdin and /dev/fd/3 do."""
    with suppress(OSError):  # the last link has been followed
        for _ in range(_MAX_LINKS):
            if real_path(path.parent).is_relative_to("/proc"):
                return True
            path = path.parent / path.readlink()
    return False


def _programs(
    commands: Sequence[Sequence[str]], env: Mapping[str, str], cwd: Path
) -> Iterator[Path]:
    search = os.pathsep.join(str(cwd / folder) for folder in os.get_exec_path(env))
    for name in filter(_is_name, (command[0] for command in commands)):
        if found := (name if os.sep in name else shutil.which(name, path=search)):
            yield cwd / found


def _is_name(word: str) -> bool:
    return bool(word) and "\0" not in word


def _users_folders() -> Iterator[SecretPath]:
    with suppress(RuntimeError):  # the user has no home
        config, state = bots.Bot("", system=False).config.parent, bots.user_state()
        yield SecretPath(config, holds_tokens=True, make=True)
        yield SecretPath(state, make=True)
        # Another bot may have been started without our XDG variables.
        if (usual := Path.home() / ".config/buzzactors") != config:
            yield SecretPath(usual, holds_tokens=True)
        if (usual := Path.home() / ".local/state/buzzactors") != state:
            yield SecretPath(usual)


def _linked_from(folder: SecretPath, needed: Sequence[Path]) -> Iterator[SecretPath]:
    """What links in it and in its subfolders lead to, unless the agent needs that."""
    entries = [folder.path / name for name in sorted(_names(folder.path))[:_MAX_ENTRIES]]
    deeper = (
        entry / name for entry in entries if not os.path.islink(entry) for name in _names(entry)
    )
    for link in filter(os.path.islink, [*entries, *islice(deeper, _MAX_ENTRIES)]):
        target = real_path(link)
        if (
            (os.path.isdir(target) or _files([target]))
            and not target.is_relative_to(real_path(folder.path))
            and not _holds_any(target, needed)
        ):
            yield SecretPath(target, holds_tokens=folder.holds_tokens)


def _content_of_volume(folder: Path) -> Path | None:
    """A Kubernetes volume has only links, into a subfolder that each update replaces."""
    if not os.path.islink(link := folder / "..data"):
        return None
    content = real_path(link)
    return content if content.parent == real_path(folder) else None


def _volumes_around(paths: Sequence[SecretPath], needed: Sequence[Path]) -> Iterator[SecretPath]:
    """A cover on a file in one would be lost with the next update."""
    for secret in paths:
        for folder in real_path(secret.path).parents if secret.holds_tokens else ():
            if _content_of_volume(folder.parent) == folder and not _holds_any(
                folder.parent, needed
            ):
                yield SecretPath(folder.parent, holds_tokens=True)


def _holds_any(folder: Path, paths: Sequence[Path]) -> bool:
    return any(real_path(path).is_relative_to(folder) for path in paths)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _is_env(name: str) -> bool:
    return name.startswith(".env") or name.endswith(".env")


def _other_files(
    listings: Mapping[Path, Sequence[str]],
    homes: Sequence[Path],
    programs: Sequence[Path],
    covered: Sequence[Path],
) -> Iterator[SecretPath]:
    """Those that hold a token under any other name. What the agent needs is left exposed."""
    profiles = [real_path(home) / name for home in homes for name in _PROFILES]
    settings = [
        real_path(folder) / name for folder in sorted(listings) for name in _AGENTS_SETTINGS
    ]
    seen = set(map(real_path, covered))
    # A profile is known by its own name, so a link of that name uncovers nothing.
    needed = {*map(real_path, programs), *profiles, *settings}
    for folder, names in sorted(listings.items()):
        for path in _small_files(real_path(folder), names):
            if path not in seen and path not in needed and _holds_a_token(path):
                seen.add(path)
                yield SecretPath(folder / path.name, holds_tokens=True)
    for paths, why in (
        (programs, "the agent runs"),
        (profiles, "the agent's shells read"),
        (settings, "the agent needs"),
    ):
        for path in _files(paths):
            if real_path(path) not in seen and _holds_a_token(path):
                seen.add(real_path(path))
                exposure = Exposure(f"{why} {path}", f"take the key or token out of {path}")
                yield SecretPath(path, holds_tokens=True, exposure=exposure)


def _small_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """As many as can be read quickly, the likely names first."""
    likely = (name for name in names if _LIKELY.search(name.lower()))
    first = [*islice(likely, _MAX_FILES), *names[:_MAX_FILES]]
    bytes_left = _MAX_BYTES
    for name in list(dict.fromkeys(first))[:_MAX_FILES]:
        try:
            status = os.lstat(folder / name)
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= min(_SMALL, bytes_left):
            bytes_left -= status.st_size
            yield folder / name


def _holds_a_token(path: Path) -> bool:
    return any(len(token) >= _SHORTEST_TOKEN for token in secrets.found_in_file(path, _SMALL))


def _may_hold_a_token(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return path.stat().st_uid == os.geteuid()  # its owner can make it readable again
    return secrets.appear_in_file(path)
