"""The command line of buzzactors, on a disk that takes 5 ms longer for each commit."""

import sqlite3
import time

from buzzactors.cli import main
from buzzactors.store.database import Database


def slow_commit(self):
    time.sleep(0.005)
    sqlite3.Connection.commit(self)


if __name__ == "__main__":
    Database.commit = slow_commit
    main()
