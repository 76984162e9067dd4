"""Opening the state directory and its database, and refusing those that are not ours to use."""

import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import trio

from buzzactors.base.errors import Misconfigured

T = TypeVar("T")

FILE_NAME = "buzzactors.db"
FORMAT_VERSION = 1


class Database(sqlite3.Connection):
    """A connection that collects the news to send once its transaction is durable."""

    news: dict[Any, None]

    def announce(self, news: object) -> None:
        self.news[news] = None

    def value(self, query: str, *parameters: object) -> Any:
        row = self.execute(query, parameters).fetchone()
        return row[0] if row else None

    def column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.execute(query, parameters)]


class Disk(Protocol):
    """Runs a call that waits for the disk. The harness runs it inline, and injects faults."""

    async def __call__(self, call: Callable[[], T], /) -> T: ...


async def in_thread(call: Callable[[], T], /) -> T:
    return await trio.to_thread.run_sync(call)


@contextmanager
def exclusive_use(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if directory.stat().st_uid == os.geteuid() and not directory.stat().st_mode & 0o1000:
            directory.chmod(0o700)
        lock = os.open(directory / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        reason = "not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise Misconfigured(
            f"--state-dir {directory}: {reason}; name a directory that this user can write"
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Misconfigured(
                f"--state-dir {directory} is in use: another buzzactors is already running "
                "there; stop it, or give this one its own directory"
            ) from None
        yield
    finally:
        os.close(lock)


def connect(directory: Path, *, read_only: bool = False) -> Database:
    db = sqlite3.connect(
        f"{(directory / FILE_NAME).absolute().as_uri()}?mode={'ro' if read_only else 'rw'}",
        uri=True,
        factory=Database,
        isolation_level=None,
        check_same_thread=False,
        timeout=1 if read_only else 0,  # the writer runs on the event loop, and retries itself
    )
    db.news = {}
    return db


def open_existing(directory: Path, *, read_only: bool = False) -> Database:
    db = None
    try:
        db = connect(directory, read_only=read_only)
        version = db.value("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise Misconfigured(
                f"{directory / FILE_NAME} was written by a newer buzzactors; upgrade this one"
            )
        if version < 1:
            raise sqlite3.DatabaseError("not a buzzactors database")
        db.value("SELECT count(*) FROM chats")
        db.execute("PRAGMA synchronous = FULL")
    except BaseException:
        if db:
            db.close()
        raise
    return db


def peek(directory: Path, query: Callable[[Database], T]) -> T:
    """Read from outside the service, whether or not it is running."""
    try:
        with closing(open_existing(directory, read_only=True)) as db:
            return query(db)
    except sqlite3.Error as error:
        raise unreadable(directory, error) from None


def create(directory: Path, fill: Callable[[Database], None]) -> None:
    """The database appears whole or not at all, so that a kill here cannot skip an import."""
    draft = directory / f"{FILE_NAME}.new"
    for leftover in directory.glob(f"{FILE_NAME}[.-]*"):
        if leftover.name.removeprefix(FILE_NAME).startswith((".new", "-wal", "-shm")):
            leftover.unlink()
    draft.touch(0o600)
    with closing(sqlite3.connect(draft, factory=Database, isolation_level=None)) as db:
        db.news = {}
        db.executescript("BEGIN;" + Path(__file__).with_name("schema.sql").read_text())
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        fill(db)
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")
    replace_durably(draft, directory / FILE_NAME)


def replace_durably(draft: Path, target: Path) -> None:
    _sync(draft)
    draft.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unreadable(directory: Path, error: Exception) -> Misconfigured:
    return Misconfigured(
        f"--state-dir: cannot read the database {directory / FILE_NAME} ({error}). It is "
        "untouched; restore a backup, or move it away to start again from thread_map.json"
    )
