"""The SQLite database that says which tensors a state directory holds, and of which segments.

TensorStore's transactional store would keep old versions, with no call that gives their space back. With files, a
delete is an unlink, sharing is a second row, and data goes straight between pinned memory and the disk. SQLite adds
the one hard thing, an atomic and durable commit.
"""

import contextlib
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from clsched.errors import Internal, Unavailable
from clsched.store.segments import disk_full, seed_of

# None of this writes to a catalog that exists, so a server starts on a full disk.
_SET_UP = """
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
_LOG_HEADER_BYTES, _COPY_ATTEMPTS = 32, 1000
_HEAD = "CREATE TABLE IF NOT EXISTS head (id INTEGER PRIMARY KEY, identity TEXT, stamps TEXT, digest TEXT)"


class Entry(NamedTuple):
    """A tensor as the catalog has it, or what is new about one."""

    key: str
    record: str | None
    """When it is read, this is None if it is damaged."""
    segments: Sequence[tuple[str, str]]
    """Their files and boxes, bottom first."""
    dropped: Sequence[str] = ()
    """The files that it no longer has."""


class Head(NamedTuple):
    """What the catalog says of itself."""

    identity: str
    """It tells this state directory from all but its copies."""
    stamps: tuple[str, ...]
    """Those of its commits, from the last one that was known to have its receipt to the newest."""


class Catalog:
    """Every method blocks. One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self._path, self._log = path, path.with_name(f"{path.name}-wal")
        self._found_log = _flushed(self._log)
        self._database = database = sqlite3.connect(path, check_same_thread=False)
        database.text_factory = partial(bytes.decode, errors="replace")  # Damaged text costs only its tensor.
        try:
            with _typed():
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                if not path.stat().st_size:
                    database.execute("PRAGMA auto_vacuum = FULL")
                database.executescript(_SET_UP)
                rows = database.execute("SELECT key, checksum FROM tensors")
                self._seeds = {key: seed_of(str(key), str(checksum)) for key, checksum in rows}
                has_head = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'head'").fetchone()
                row = has_head and database.execute("SELECT identity, stamps, digest FROM head").fetchone()
        except BaseException:
            self.abandon()
            raise
        self.head = Head(row[0], tuple(str(row[1]).split())) if row else None
        """A catalog that is new, or of format 1, has none until its first commit."""
        self._digest = sum(self._seeds.values())
        self.complete = not row or row[2] == str(self._digest)
        """Whether it was found with the records that its last commit left. An older file under a newer log is not."""

    @property
    def nbytes(self) -> int:
        return self._path.stat().st_size

    def entries(self) -> list[Entry]:
        segments = defaultdict(list)
        with _typed():
            for key, file, box in self._database.execute("SELECT key, file, box FROM segments ORDER BY position"):
                segments[key].append((file, box))
            rows = self._database.execute("SELECT key, record, checksum FROM tensors").fetchall()
        records = {key: record if _checksum(record) == known else None for key, record, known in rows}
        return [Entry(key, records.get(key), segments[key]) for key in records | segments]

    def commit(self, removed: Sequence[str], entries: Sequence[Entry], head: Head) -> None:
        """All of it is on the disk when this returns. After an error none of it shows, but see `may_replay`."""
        coming = {entry.key: seed_of(entry.key, _checksum(entry.record)) for entry in entries}
        going = {key for key in (*removed, *coming) if key in self._seeds}
        digest = self._digest + sum(coming.values()) - sum(self._seeds[key] for key in going)
        with _typed(), self._database as database:
            database.execute("BEGIN")
            for table in ("tensors", "segments"):
                database.executemany(f"DELETE FROM {table} WHERE key = ?", [(key,) for key in removed])
            for key, record, segments, dropped in entries:
                database.execute("REPLACE INTO tensors VALUES (?, ?, ?)", (key, record, _checksum(record)))
                database.executemany("DELETE FROM segments WHERE key = ? AND file = ?", [(key, f) for f in dropped])
                rows = [(key, *each) for each in segments]
                database.executemany("INSERT INTO segments (key, file, box) VALUES (?, ?, ?)", rows)
            database.execute(_HEAD)
            database.execute("REPLACE INTO head VALUES (0, ?, ?, ?)", (head[0], " ".join(head.stamps), str(digest)))
        self.head, self._digest, self._found_log = head, digest, b""
        for key in going:
            del self._seeds[key]
        self._seeds |= coming

    def may_replay(self, stamp: str) -> bool:
        """Whether a commit that failed may be in the log, where a crash before the next commit would bring it back."""
        try:
            return stamp.encode() in self._log.read_bytes()
        except OSError:
            return True

    def close(self) -> None:
        self._database.close()

    def abandon(self) -> None:
        """Closes it, and puts back the log that it was found with. SQLite deletes even one that it could not read."""
        self.close()
        if self._found_log and not self._log.exists():
            self._log.write_bytes(self._found_log)


def copy_live(source: Path, target: Path) -> None:
    """Copies a catalog with its log, as a crash would have left them at some moment, although a server may be writing.

    A checkpoint changes the database only by pages that are in the log, and the log gets a new header before any of
    them is overwritten. So a database that is torn is mended by a later copy of the log, if its header has stayed.
    """
    log = source.with_name(f"{source.name}-wal")

    def read_log(size: int = -1) -> bytes:
        with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
            return file.read(size)
        return b""

    def mark() -> object:
        """With no log, a server could have come and gone."""
        return read_log(_LOG_HEADER_BYTES) or source.stat().st_mtime_ns

    for _ in range(_COPY_ATTEMPTS):
        before, database, frames = mark(), source.read_bytes(), read_log()
        if mark() == before:
            target.write_bytes(database)
            target.with_name(f"{target.name}-wal").write_bytes(frames)
            return
    raise Unavailable("its catalog changes too quickly to be copied; try again", "STATE_BUSY")


def _flushed(log: Path) -> bytes:
    """A killed server may have left its last commit in the page cache alone, and the start acts on that commit."""
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        os.fsync(file.fileno())
        return file.read()
    return b""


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
