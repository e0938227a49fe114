"""The state directory: its format, its lock, and the order in which things reach the disk.

Segments are written and flushed first, under new names. One SQLite transaction then makes them part of their tensors,
and only after that are the files that it dropped deleted. So a crash leaves at worst some files that the catalog does
not list, and the next start deletes those.
"""

import asyncio
import fcntl
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from clsched.errors import Error, InvalidArgument, Unavailable, brief
from clsched.store.backing import Backing
from clsched.store.catalog import Catalog, Entry
from clsched.store.files import DataRoot
from clsched.store.opened import Opened
from clsched.store.records import Record
from clsched.store.segments import Segment, SegmentFolder, decode_box, encode_box, seed_of, sync_folder, writing
from clsched.store.stored import Stored

log = logging.getLogger(__name__)

FORMAT = 1

_FORMAT_LINE = "clsched state directory, format "


class Update(NamedTuple):
    """A tensor as it is to be, and the backing that the catalog has for it now, if any."""

    record: Record
    backing: Backing
    before: Backing | None = None


class StateDirectory:
    def __init__(self, path: Path, root: DataRoot) -> None:
        """Blocks. Takes the lock, reads the catalog, and cleans up after a crash."""
        self.found: list[tuple[Record, Backing]] = []
        """The tensors that it held at the start, for the store to take."""
        self._root = root
        with ExitStack() as stack:
            try:
                self._lock(path, stack)
                (path / "segments").mkdir(exist_ok=True)
                self.folder = SegmentFolder(path / "segments")
                stack.callback(self.folder.close)
                catalog = path / "catalog.sqlite"
                if not (catalog.exists() and catalog.stat().st_size) and self.folder.names():
                    raise InvalidArgument("it has segments, but its catalog.sqlite is missing or empty")
                self._catalog = Catalog(catalog)
                stack.callback(self._catalog.close)
                sync_folder(path)
                self._restore()
            except OSError as error:
                raise InvalidArgument(f"the state directory {brief(str(path))}: {error.strerror}") from None
            except Error as error:
                raise error.within(f"the state directory {brief(str(path))}") from None
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "clsched-catalog"))
            self._cleanup = stack.pop_all()

    def commit(self, removed: Sequence[str], updates: Sequence[Update] = ()) -> "asyncio.Future[None]":
        """Removes the tensors with those keys, and then makes the updates. Commits happen in the order of the calls."""
        return asyncio.get_running_loop().run_in_executor(self._thread, self._commit, removed, updates)

    def close(self) -> None:
        """Blocks until the commits that were asked for are done."""
        self._cleanup.close()

    def _lock(self, path: Path, stack: ExitStack) -> None:
        """Nothing is changed in a directory that is another server's, or of an unknown format."""
        path.mkdir(parents=True, exist_ok=True)
        marker = path / "FORMAT"
        if not marker.exists() and {file.name for file in path.iterdir()} & {"catalog.sqlite", "segments"}:
            raise InvalidArgument("it has no FORMAT file, so it may be another program's")
        file = stack.enter_context(marker.open("a+", errors="replace"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable("another server is using it", "STATE_LOCKED") from None
        file.seek(0)
        if not (line := file.readline(100).strip()):
            print(f"{_FORMAT_LINE}{FORMAT}", file=file, flush=True)
            os.fsync(file.fileno())
        elif line != f"{_FORMAT_LINE}{FORMAT}":
            raise InvalidArgument(
                f"its FORMAT file says {brief(line)}, and this server knows only format {FORMAT}; use a newer clsched",
                "STATE_FORMAT",
            )

    def _restore(self) -> None:
        segments: dict[str, Segment] = {}  # Tensors may share them.
        expired, damaged = [], set[str]()
        for key, text, files, _ in self._catalog.entries():
            record = Record.decode(text) if text else None
            if record is None or record.segments != sum(seed_of(str(name), str(box)) for name, box in files):
                log.error(
                    "damaged catalog entry; its files are kept", extra={"key": key, "tensor": record and record.name}
                )
                damaged.update(name for name, _ in files)
            elif record.expires is not None and record.expires <= time.time():
                expired.append(key)
            elif record.file:
                self.found.append((record, Opened(self._root, record.file, record.info)))
            else:
                for name, box in files:
                    if name not in segments:
                        segments[name] = Segment(self.folder, decode_box(box), record.info.dtype.itemsize, name)
                self.found.append((record, Stored(self.folder, record.info).under(segments[name] for name, _ in files)))
        if expired:
            self._catalog.commit(expired, [])
        self.folder.sweep(damaged | segments.keys())

    def _commit(self, removed: Sequence[str], updates: Sequence[Update]) -> None:
        entries = []
        for record, backing, before in updates:
            if isinstance(backing, Stored):
                old = before if isinstance(before, Stored) else None
                added = [(segment.name, encode_box(segment.box)) for segment in backing.without(old)]
                dropped = [segment.name for segment in old.without(backing)] if old else []
                record = record._replace(segments=sum(segment.seed for segment in backing.segments()))
                entries.append(Entry(record.key, record.encode(), added, dropped))
            else:
                assert isinstance(backing, Opened)
                entries.append(Entry(record.key, record._replace(file=backing.record).encode(), ()))
        if any(entry.segments for entry in entries):
            with writing():
                sync_folder(self.folder.path)
        self._catalog.commit(removed, entries)
