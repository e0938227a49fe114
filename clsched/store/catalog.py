"""The SQLite database that says which tensors a state directory holds, and of which segments."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from clsched.errors import Internal
from clsched.store.segments import disk_full

_SET_UP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 1048576;
PRAGMA wal_autocheckpoint = 128;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS tensors (key TEXT PRIMARY KEY, record TEXT NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS segments (
    position INTEGER PRIMARY KEY, key TEXT NOT NULL, file TEXT NOT NULL, box TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS segments_of ON segments (key, file);
"""


class Entry(NamedTuple):
    """A tensor as the catalog has it, or what is new about one."""

    key: str
    record: str | None
    """When it is read, this is None if it is damaged."""
    segments: Sequence[tuple[str, str]]
    """Their files and boxes, bottom first."""
    dropped: Sequence[str] = ()
    """The files that it no longer has."""


class Catalog:
    """Every method blocks. One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.text_factory = partial(bytes.decode, errors="replace")  # Damaged text costs only its tensor.
        try:
            with _typed():
                self._database.executescript(_SET_UP)
        except BaseException:
            self._database.close()
            raise

    def entries(self) -> list[Entry]:
        segments = defaultdict(list)
        with _typed():
            for key, file, box in self._database.execute("SELECT key, file, box FROM segments ORDER BY position"):
                segments[key].append((file, box))
            rows = self._database.execute("SELECT key, record, checksum FROM tensors").fetchall()
        return [
            Entry(key, record if _checksum(record) == known else None, segments[key]) for key, record, known in rows
        ]

    def commit(self, removed: Sequence[str], entries: Sequence[Entry]) -> None:
        """All of it is on the disk when this returns, or else none of it."""
        with _typed(), self._database as database:
            for table in ("tensors", "segments"):
                database.executemany(f"DELETE FROM {table} WHERE key = ?", [(key,) for key in removed])
            for key, record, segments, dropped in entries:
                database.execute("REPLACE INTO tensors VALUES (?, ?, ?)", (key, record, _checksum(record)))
                database.executemany("DELETE FROM segments WHERE key = ? AND file = ?", [(key, f) for f in dropped])
                database.executemany(
                    "INSERT INTO segments (key, file, box) VALUES (?, ?, ?)", [(key, *each) for each in segments]
                )

    def close(self) -> None:
        self._database.close()


def _checksum(record: object) -> str:
    return xxhash.xxh3_64_hexdigest(str(record).encode())


@contextlib.contextmanager
def _typed() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
            raise disk_full() from None
        raise Internal(f"the state directory's catalog has failed: {error}", "DISK_FAILED") from None
