"""The persistence actor: runs queries one at a time and commits writes in groups."""

import logging
import math
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import trio

from buzzactors import __version__
from buzzactors.actors import ActorDied, Envelope, Mailbox, Node, Request, Spec, Stop
from buzzactors.base.clock import backoff, now
from buzzactors.base.errors import Fatal
from buzzactors.store import chats, database, pruning, reports, sessions, thread_map
from buzzactors.store.database import Database, Disk
from buzzactors.store.records import News, Rescan, SessionIdsChanged

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

LAZY_COMMIT_AFTER = 0.5
PRUNE_EVERY = 3600
_DISK_TROUBLE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
}


@attrs.frozen
class Read(Request[T]):
    query: Callable[[Database], T]


@attrs.frozen
class Write(Request[T]):
    query: Callable[[Database], T]
    lazy: bool = False


class Store:
    """The persistence actor's address. Every query is safe to repeat, so a death is ridden out."""

    def __init__(self, directory: Path, disk: Disk = database.in_thread) -> None:
        self.directory = directory
        self.disk = disk
        self.mailbox = Mailbox(1024)
        self.at_rest: Database | None = None  # lent by the actor while it waits for mail
        self._subscribers: list[tuple[Any, Mailbox]] = []

    def subscribe(self, kinds: Any, mailbox: Mailbox) -> None:
        """Has a mailbox notified of these kinds of news, and of Rescan."""
        self._subscribers.append((kinds | Rescan, mailbox))

    def publish(self, news: News) -> None:
        for kinds, mailbox in self._subscribers:
            if isinstance(news, kinds):
                mailbox.notify(news)

    async def read(
        self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Most reads take microseconds, far less than a trip through the mailbox would."""
        if self.at_rest:
            return query(self.at_rest, *args, **kwargs)
        return await self._ask(Read(lambda db: query(db, *args, **kwargs)))

    async def write(
        self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns once the change is on disk, however long a full disk makes that."""
        return await self._ask(Write(lambda db: query(db, *args, **kwargs)))

    async def write_lazily(
        self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For changes that a crash may lose: visible at once, on disk with the next commit."""
        return await self._ask(Write(lambda db: query(db, *args, **kwargs), lazy=True))

    async def _ask(self, request: Request[T]) -> T:
        while True:
            with suppress(ActorDied):
                return await self.mailbox.ask(request)

    def spec(self, identities: Mapping[str, str], retention: float) -> Spec:
        """`identities` says who we are on each chat; the state of anyone else is refused."""
        map_changes = Mailbox()
        self.subscribe(SessionIdsChanged, map_changes)

        async def run(node: Node) -> None:
            await _Actor(self, node).run(identities, retention, map_changes)

        return Spec("store", run, self.mailbox, grace=0.5)


class _Actor:
    def __init__(self, store: Store, node: Node) -> None:
        self._store = store
        self._node = node
        self._uncommitted: list[tuple[Envelope, Any]] = []  # writes that ran, with their results
        self._blocked: list[Envelope] = []  # writes that wait for the disk to recover
        self._failures = 0
        self._commit_at = math.inf

    async def run(self, identities: Mapping[str, str], retention: float, changes: Mailbox) -> None:
        view = thread_map.View(self._store.directory, self._store.disk)
        self._db = self._open(identities)
        try:
            self._node.ready()
            self._store.publish(Rescan())
            async with trio.open_nursery() as chores:
                chores.start_soon(view.keep_current, changes)
                chores.start_soon(self._prune_forever, retention)
                await self._serve()
                chores.cancel_scope.cancel()
            await view.flush(changes)
        finally:
            self._db.close()

    def _open(self, identities: Mapping[str, str]) -> Database:
        directory = self._store.directory
        try:
            if not (directory / database.FILE_NAME).exists():
                database.create(directory, partial(thread_map.take_over, directory=directory))
            db = database.open_existing(directory)
            try:
                for name, identity in identities.items():
                    chats.claim(db, name, identity, directory)
                if not self._node.has_served:
                    sessions.audit(db, reports.SERVICE, "start", __version__)
            except BaseException:
                db.close()
                raise
        except (sqlite3.Error, OSError) as error:
            if self._node.has_served:
                raise
            if isinstance(error, OSError) or _is_disk_trouble(error):
                raise Fatal(f"--state-dir {directory}: {error}; make it writable") from None
            raise database.unreadable(directory, error) from None
        return db

    async def _serve(self) -> None:
        mailbox, stopping = self._store.mailbox, False
        while not stopping:
            try:
                self._store.at_rest = self._db
                first = await mailbox.receive_by(self._commit_at)
            finally:
                self._store.at_rest = None
            writes = []
            for envelope in [first, *mailbox.drain()] if first else []:
                match envelope.message:
                    # Reads go first, so that none sees a durable write before it is one.
                    case Read(query):
                        self._read(envelope, query)
                    case Write():
                        writes.append(envelope)
                    case Stop():
                        stopping, self._commit_at = True, -math.inf
            self._blocked += writes
            if not self._failures or trio.current_time() >= self._commit_at:
                await self._write_group()

    def _read(self, envelope: Envelope, query: Callable[[Database], Any]) -> None:
        try:
            envelope.reply(query(self._db))
        except Exception as error:
            envelope.fail(error)

    async def _write_group(self) -> None:
        """Statements run here, where they are cheap; only the wait for the disk leaves the loop."""
        # Lazy writes are answered at once, so they too must not see an uncommitted durable one.
        group = sorted(self._blocked, key=lambda envelope: not envelope.message.lazy)
        self._blocked = []
        earlier = [envelope for envelope, _ in self._uncommitted]
        try:
            for envelope in group:
                self._run_write(envelope)
            if trio.current_time() < self._commit_at:
                return
            if self._db.in_transaction:
                await self._store.disk(self._db.commit)
        except sqlite3.Error as error:
            if not _is_disk_trouble(error):
                raise
            self._wait_for_disk(earlier + group, error)
            return
        for news in self._db.news:
            self._store.publish(news)
        for envelope, result in self._uncommitted:
            envelope.reply(result)
        if self._failures:
            log.info("the disk takes writes again")
        self._db.news.clear()
        self._uncommitted.clear()
        self._failures, self._commit_at, self._node.trouble = 0, math.inf, ""

    def _run_write(self, envelope: Envelope) -> None:
        db, write = self._db, envelope.message
        if not db.in_transaction:
            db.execute("BEGIN IMMEDIATE")
        db.execute("SAVEPOINT one")
        try:
            result = write.query(db)
        except Exception as error:
            if _is_disk_trouble(error):
                raise
            db.execute("ROLLBACK TO one")
            envelope.fail(error)
            result = None
        db.execute("RELEASE one")
        self._uncommitted.append((envelope, result))
        if write.lazy and not self._failures:
            envelope.reply(result)
            self._commit_at = min(self._commit_at, trio.current_time() + LAZY_COMMIT_AFTER)
        else:
            self._commit_at = -math.inf

    def _wait_for_disk(self, writes: list[Envelope], error: sqlite3.Error) -> None:
        self._node.trouble = f"cannot write to the disk: {error}"
        if not self._failures:
            log.error("%s; holding all work until it can", self._node.trouble)
        self._failures += 1
        self._blocked = writes
        self._uncommitted.clear()
        self._db.news.clear()
        self._db.rollback()
        self._commit_at = trio.current_time() + backoff(self._failures, longest=2)
        # A connection that once found its file read-only stays read-only.
        with suppress(sqlite3.Error):
            stale, self._db = self._db, database.open_existing(self._store.directory)
            stale.close()

    async def _prune_forever(self, retention: float) -> None:
        await trio.sleep(min(60, retention))
        while True:
            while await self._store.write(pruning.prune_some, now() - retention):
                await trio.sleep(0.02)
            await trio.sleep(min(PRUNE_EVERY, retention))


def _is_disk_trouble(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_TROUBLE
