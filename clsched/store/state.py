"""The state directory: its format, its lock, and the order in which things reach the disk.

Segments are written and flushed first, under new names. One commit then makes them part of their tensors, and only
after that are the files that it dropped deleted. So a crash leaves at worst some files that the catalog does not list.
The next start deletes those if it can prove that the catalog has every acknowledged change, and else sets them aside.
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
from clsched.flushing import sync_path
from clsched.store.backing import Backing
from clsched.store.catalog import Catalog, Entry
from clsched.store.commits import Commits, behind
from clsched.store.files import DataRoot
from clsched.store.opened import Opened
from clsched.store.records import Record
from clsched.store.segments import Segment, SegmentFolder, decode_box, encode_box, seed_of, writing
from clsched.store.stored import Stored

log = logging.getLogger(__name__)

FORMAT = 2

_FORMAT_LINE = "clsched state directory, format "


class Update(NamedTuple):
    """A tensor as it is to be, and the backing that the catalog has for it now, if any."""

    record: Record
    backing: Backing | None
    """A derived tensor has none."""
    before: Backing | None = None


class StateDirectory:
    def __init__(self, path: Path, root: DataRoot) -> None:
        """Blocks. Takes the lock, reads the catalog, and cleans up after a crash."""
        self.found: list[tuple[Record, Backing | None]] = []
        """The tensors that it held at the start, for the store to take."""
        self._root = root
        with ExitStack() as stack:
            try:
                self._open(path, stack)
            except OSError as error:
                raise InvalidArgument(f"the state directory {brief(str(path))}: {error.strerror}") from None
            except Error as error:
                raise error.within(f"the state directory {brief(str(path))}") from None
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "clsched-catalog"))
            self._cleanup = stack.pop_all()

    @property
    def identity(self) -> str:
        return self._commits.identity

    def commit(self, removed: Sequence[str], updates: Sequence[Update]) -> "asyncio.Future[Error | None]":
        """Removes the tensors with those keys, and then makes the updates. Commits happen in the order of the calls.

        If the result is an error, the change has been made all the same, and its caller must be given that error.
        """
        return asyncio.get_running_loop().run_in_executor(self._thread, self._commit, removed, updates)

    def forget(self, keys: Sequence[str]) -> None:
        """Removes tensors that have expired. Nobody waits for that."""
        self._thread.submit(self._commits.forget, keys)

    def close(self) -> None:
        """Blocks until the commits that were asked for are done."""
        self._cleanup.close()

    def _open(self, path: Path, stack: ExitStack) -> None:
        marker, version = _locked(path, stack)
        (path / "segments").mkdir(exist_ok=True)
        self.folder = SegmentFolder(path / "segments")
        file = path / "catalog.sqlite"
        if not (file.exists() and file.stat().st_size) and self.folder.names():
            raise InvalidArgument("it has segments, but its catalog.sqlite is missing or empty; put that back")
        catalog = Catalog(file)
        try:
            self._commits = commits = Commits(path, catalog)
            listed, expired, sound = self._restore(catalog.entries())
            if commits.proven and sound and not catalog.complete:
                raise behind("it does not have the tensors that its last commit left")
        except BaseException:
            catalog.abandon()
            raise
        stack.callback(commits.top_up)  # Closing the catalog frees the space of its log.
        stack.callback(catalog.close)
        if version != FORMAT:  # Format 1 lacks only what the first commit adds.
            # The line is written over the old one, which takes no space.
            os.pwrite(marker, f"{_FORMAT_LINE}{FORMAT}\n".encode(), 0)
            os.fsync(marker)
        sync_path(path)

        unlisted = self.folder.unlisted(listed)
        if unlisted and not (commits.proven and sound):
            self.folder.set_aside(unlisted)
        elif commits.settle():
            for name in self.folder.delete(unlisted):
                self.folder.unwanted.put(name)
        if expired or not commits.proven:
            commits.forget(expired)
        commits.top_up()
        stack.enter_context(self.folder.deleting(commits.settle))

    def _restore(self, entries: Sequence[Entry]) -> tuple[set[str], list[str], bool]:
        """Gives the files that are listed, the keys that have expired, and whether all entries are sound."""
        segments: dict[str, Segment] = {}  # Tensors may share them.
        expired, kept, sound, now = [], set[str](), True, time.time()
        for key, text, files, _ in entries:
            if (record := sound_record(text, files)) is None:
                facts = {"key": key, "tensor": text and Record.decode(text).name}
                log.error("damaged catalog entry; its files are kept", extra=facts)
                kept.update(name for name, _ in files)
                sound = False
                continue
            for name, box in files:
                if name not in segments:
                    segments[name] = Segment(self.folder, decode_box(box), record.info.dtype.itemsize, name)
            if record.expires is not None and record.expires <= now:
                expired.append(key)
            elif record.derivation:
                self.found.append((record, None))
            elif record.file:
                self.found.append((record, Opened(self._root, record.file, record.info)))
            else:
                self.found.append((record, Stored(self.folder, record.info).under(segments[name] for name, _ in files)))
        return kept | segments.keys(), expired, sound

    def _commit(self, removed: Sequence[str], updates: Sequence[Update]) -> Error | None:
        entries = []
        for record, backing, before in updates:
            if isinstance(backing, Stored):
                old = before if isinstance(before, Stored) else None
                added = [(segment.name, encode_box(segment.box)) for segment in backing.without(old)]
                dropped = [segment.name for segment in old.without(backing)] if old else []
                record = record._replace(segments=sum(segment.seed for segment in backing.segments()))
                entries.append(Entry(record.key, record.encode(), added, dropped))
            else:
                file = backing.record if isinstance(backing, Opened) else None
                entries.append(Entry(record.key, record._replace(file=file).encode(), ()))
        if any(entry.segments for entry in entries):
            with writing():
                sync_path(self.folder.path)
        return self._commits.commit(removed, entries)


def sound_record(text: str | None, files: Sequence[tuple[str, str]]) -> Record | None:
    """That of an entry in the catalog, unless the entry is damaged."""
    record = Record.decode(text) if text else None
    return record if record and record.segments == sum(seed_of(str(name), str(box)) for name, box in files) else None


def _locked(path: Path, stack: ExitStack) -> tuple[int, int | None]:
    """The descriptor of the FORMAT file, and the format, if it has one yet.

    Nothing is changed in a directory that is another server's, or of an unknown format.
    """
    new = [folder for folder in (path.absolute(), *path.absolute().parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        sync_path(folder.parent)
    if not (path / "FORMAT").exists() and {file.name for file in path.iterdir()} & {"catalog.sqlite", "segments"}:
        raise InvalidArgument("it has no FORMAT file, so it may be another program's, or an unfinished backup")
    stack.callback(os.close, marker := os.open(path / "FORMAT", os.O_RDWR | os.O_CREAT, 0o666))
    try:
        fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Unavailable("another server is using it", "STATE_LOCKED") from None
    return marker, format_of(os.read(marker, 100))


def format_of(text: bytes) -> int | None:
    """From the text of the FORMAT file, which a new directory has yet to get."""
    known = {f"{_FORMAT_LINE}{version}": version for version in range(1, FORMAT + 1)}
    if (line := text[:100].decode(errors="replace").strip()) and line not in known:
        message = f"its FORMAT file says {brief(line)}, and this server knows formats up to {FORMAT}"
        raise InvalidArgument(f"{message}; use a newer clsched", "STATE_FORMAT")
    return known.get(line)
