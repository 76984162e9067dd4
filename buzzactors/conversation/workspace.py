"""Where a conversation's agent works: a shared folder, or a git worktree for each thread."""

import base64
import hashlib
import logging
import mimetypes
import os
import subprocess
import threading
from functools import partial
from pathlib import Path

from buzzactors.acp.hiding import Hiding
from buzzactors.acp.messages import File
from buzzactors.acp.transcript import MAX_FILE_BYTES
from buzzactors.base import guarded_files, secrets
from buzzactors.base.clock import in_background
from buzzactors.base.text import file_name, one_line
from buzzactors.chat.attachments import make_own_folder, own_folder
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.store import inbox
from buzzactors.store.records import Message

log = logging.getLogger(__name__)

GIT_TIMEOUT = 120
_one_at_a_time = threading.Lock()  # git's commands on one repository trip over each other


class GitFailed(Exception):
    pass


def off_limits(deps: Dependencies) -> tuple[Path, ...]:
    """What we neither read nor write for the agent, even where the hiding is turned off."""
    return (deps.store.directory, *deps.agent.hiding.off_limits)


def directory(deps: Dependencies, message: Message) -> Path:
    """It follows from the key, so every resume gets the same."""
    base = _base(deps, message)
    if deps.options.workspace == "worktree" and message.in_thread:
        name = hashlib.sha256(message.key.encode()).hexdigest()[:12]
        return own_folder(base, off_limits(deps)) / "worktrees" / name
    return base


async def prepare(deps: Dependencies, message: Message) -> Path:
    base, tree = _base(deps, message), directory(deps, message)
    if tree != base and not (tree / ".git").exists():
        git = partial(_git, deps.agent.hiding)
        branch = f"buzzactors/{tree.name}"
        known = await git(base, "branch", "--list", branch)
        try:
            make_own_folder(base, off_limits(deps))
        except OSError as error:
            raise GitFailed(f"{tree.parent.parent}: {error.strerror}") from None
        # --force, since git may still list a worktree whose folder someone deleted.
        await git(
            base, "worktree", "add", "--force", str(tree), *([branch] if known else ["-b", branch])
        )
    return tree


async def tidy(deps: Dependencies, key: str) -> None:
    """Remove a thread's worktree if nothing in it exists only there."""
    if deps.options.workspace != "worktree" or not (
        message := await deps.store.read(inbox.last_asked, key)
    ):
        return
    base, tree = _base(deps, message), directory(deps, message)
    git = partial(_git, deps.agent.hiding)
    try:
        if tree != base and (tree / ".git").exists():
            changes = await git(
                tree, "status", "--porcelain", "--ignored", "--untracked-files=normal"
            )
            unmerged = await git(
                base, "rev-list", "-1", await git(tree, "rev-parse", "HEAD"), "^HEAD"
            )
            if not changes and not unmerged:
                await git(base, "worktree", "remove", str(tree))
                await git(base, "branch", "-d", f"buzzactors/{tree.name}")
    except GitFailed as error:
        log.warning("cannot tidy %s: %s", tree, error)


async def read_file(deps: Dependencies, cwd: Path, path: Path) -> File:
    """A file that the agent wants posted. Raises ValueError with the reason why it may not be."""

    def read() -> File:
        real = (cwd / path).resolve()
        if not real.is_relative_to(cwd.resolve()):
            raise ValueError("it is outside the workspace")
        with guarded_files.open_file(real, off_limits(deps)) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if not 0 < len(data) <= MAX_FILE_BYTES:
            raise ValueError(f"it is empty, or over {MAX_FILE_BYTES >> 20} MiB")
        if secrets.appears_in(data.decode("latin-1")):
            raise ValueError("it holds the bot's key")
        mime = mimetypes.guess_type(real)[0] or "application/octet-stream"
        return File(file_name(real.name), mime, base64.b64encode(data).decode())

    try:
        return await in_background(read)
    except guarded_files.OffLimits:
        raise ValueError("it is hidden from the agent") from None
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError("there is no such file") from None
    except (OSError, RuntimeError) as error:
        raise ValueError(f"it cannot be read ({type(error).__name__})") from None


def _base(deps: Dependencies, message: Message) -> Path:
    own = deps.options.by_channel.get(message.channel)
    return (own and own.cwd) or deps.agent.cwd


async def _git(hiding: Hiding, folder: Path, *args: str) -> str:
    def run() -> str:
        # The agent can write the repository's hooks and filters, so git runs as the agent does.
        command = ["git", "-C", str(folder), *args]
        try:
            with _one_at_a_time:
                done = subprocess.run(
                    hiding.wrap(command),
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=GIT_TIMEOUT,
                    env=secrets.withheld_from(os.environ),
                )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise GitFailed(str(error)) from None
        if done.returncode:
            raise GitFailed(one_line(done.stderr, 300))
        return done.stdout.strip()

    return await in_background(run)
