"""Finds the secret files whose tokens a git repository would give away."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import attrs

from buzzactors.acp.hiding import Hiding
from buzzactors.base import secrets
from buzzactors.base.guarded_files import real_path
from buzzactors.base.secrets import Exposure, SecretPath

_GIT_TIMEOUT = 5
_BLOB = re.compile(rb"([0-9a-f]+) blob (\d{1,18})")


def apart_from_tracked(
    paths: Sequence[SecretPath], hiding: Hiding
) -> tuple[list[SecretPath], list[SecretPath]]:
    """Those to cover, and those whose tokens git gives away.

    A tracked file that looks empty would be committed so. But the agent can track any file, so
    one loses its cover only if git has all of its tokens, which the agent cannot bring about.
    """
    tokens = {
        real: found
        for real in (real_path(secret.path) for secret in paths)
        if (found := secrets.found_in_file(real))
    }
    in_git = _tokens_in_git(list(tokens), hiding)
    to_cover, tracked = [], []
    for secret in paths:
        real = real_path(secret.path)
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
