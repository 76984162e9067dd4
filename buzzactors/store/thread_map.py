"""thread_map.json: a view of the sessions table as one flat object from key to session id."""

import json
import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import trio

from buzzactors.actors import Mailbox
from buzzactors.base.errors import Misconfigured
from buzzactors.store import database, sessions
from buzzactors.store.database import Database, Disk
from buzzactors.store.records import Session

log = logging.getLogger(__name__)

FILE_NAME = "thread_map.json"
GATHER_CHANGES = 0.3
RETRY_AFTER = 5
_PAGE = 2000


def read(path: Path) -> dict[str, str]:
    try:
        ids = json.loads(path.read_bytes())
        if not isinstance(ids, dict) or not all(isinstance(id, str) for id in ids.values()):
            raise ValueError("it is not one flat object from key to session id")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise Misconfigured(
            f"cannot read the thread map {path} ({error}). It is untouched; mend it or move it away"
        ) from None
    return ids


def adopt(db: Database, ids: dict[str, str]) -> None:
    for key, session_id in ids.items():
        if session_id and not db.value("SELECT 1 FROM sessions WHERE key = ?", key):
            sessions.save(db, Session(key, session_id, turns=1), "import", session_id)


def take_over(db: Database, directory: Path) -> None:
    adopt(db, read(directory / FILE_NAME))


class View:
    """Rewrites the file off the event loop, on a connection of its own, so no turn waits."""

    def __init__(self, directory: Path, disk: Disk) -> None:
        self._path = directory / FILE_NAME
        self._disk = disk
        self._stale = False
        self._ours = False
        self._complaint = ""

    async def keep_current(self, changes: Mailbox) -> None:
        while True:
            if not self._stale:
                await changes.receive()
                self._stale = True
            await trio.sleep(RETRY_AFTER if self._complaint else GATHER_CHANGES)
            await self.flush(changes)

    async def flush(self, changes: Mailbox) -> None:
        if not (changes.drain() or self._stale):
            return
        try:
            await self._disk(self._write)
        except (OSError, sqlite3.Error, Misconfigured) as error:
            if self._complaint != str(error):
                log.error("%s is out of date: %s", FILE_NAME, error)
            self._stale, self._complaint = True, str(error)
        else:
            self._stale, self._complaint = False, ""

    def _write(self) -> None:
        with closing(database.connect(self._path.parent, read_only=True)) as db:
            if not self._ours and not self._looks_whole():
                read(self._path)
            draft = self._path.with_suffix(".json.tmp")
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                db.execute("BEGIN")
                after, separator = "", b"{\n"
                # SQLite builds each page's text itself, without holding the interpreter lock.
                while (page := db.execute(_PAGE_QUERY, (after,)).fetchone())[0]:
                    file.write(separator + page[0])
                    after, separator = page[1], b",\n"
                file.write(b"\n}\n" if after else b"{}\n")
        database.replace_durably(draft, self._path)
        self._ours = True

    def _looks_whole(self) -> bool:
        """Whether a large file ends as ours do; parsing it would cost more memory than all else."""
        if not self._path.exists() or self._path.stat().st_size < 2**20:
            return False
        with self._path.open("rb") as file:
            file.seek(-4, os.SEEK_END)
            return file.read() == b'"\n}\n'


_PAGE_QUERY = f"""
    SELECT CAST(group_concat('  ' || json_quote(key) || ': ' || json_quote(session_id),
                             ',' || char(10)) AS BLOB), max(key)
    FROM (SELECT key, session_id FROM sessions
          WHERE key > ? AND session_id IS NOT NULL ORDER BY key LIMIT {_PAGE})
"""
