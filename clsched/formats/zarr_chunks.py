"""Where the chunks of a Zarr array lie, and which it had at one moment.

That tells later changes by no clock, since a disk may have its own.
"""

import contextlib
import os
import re
import stat
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from clsched.errors import Error, brief
from clsched.formats.disk import Disk, digest, wait_out_tick
from clsched.formats.reader import joined

_NAME = re.compile(r"c|(c\.)?[0-9]{1,19}(\.[0-9]{1,19})*")
_WATCHED = 4  # So many chunks stand for all, in case their times have been set back.


class Place(NamedTuple):
    """Some of the bytes of a store's file, and the most that those may be."""

    key: str
    part: slice = slice(None)
    limit: int = 0

    def within(self, part: slice) -> "Place":
        if self.part.start is not None:
            part = slice((span := range(self.part.start, self.part.stop)[part]).start, span.stop)
        return Place(self.key, part)

    def at_most(self, limit: int) -> "Place":
        if self.part.stop is not None and (nbytes := self.part.stop - self.part.start) > limit:
            raise ValueError(f"its index gives a chunk {nbytes} bytes, over the {limit} that it may have")
        return Place(self.key, self.part, limit)

    def span(self, size: int) -> range:
        """In a file of that size."""
        if len(span := range(size)[self.part]) > self.limit:
            raise ValueError(f"{brief(self.key)} has {len(span)} bytes, and should have at most {self.limit}")
        if not span or (self.part.stop or 0) > size:
            raise ValueError(f"{brief(self.key)} is truncated")
        return span


class Inventory:
    """It takes 16 bytes for each chunk."""

    def __init__(self, disk: Disk, store: Path, key: str, cells: Sequence[range]) -> None:
        """Blocks. `cells` has the positions in the grid, along each axis, of the chunks that will be read."""
        self._disk, self._store, self._cells, self._linked = disk, store, cells, set[tuple[int, int]]()
        self.changed_ns = self.folders_changed_ns = 0
        """The disk's time of the last change of any kind to a chunk, and to a folder of chunks."""
        keys, states, watched = array("Q"), array("Q"), list[tuple[int, str]]()
        for name, status in self._walk(key, 0):
            keys.append(number := _number(name))
            states.append(_state(status))
            self.changed_ns = max(self.changed_ns, status.st_ctime_ns)
            if len(watched) < _WATCHED or number < watched[-1][0]:  # The choice does not depend on the listing's order.
                watched = sorted([*watched, (number, name)])[:_WATCHED]
        order = np.argsort(keys)
        self._keys, self._states = (array("Q", np.asarray(each)[order].tobytes()) for each in (keys, states))
        self.watched = Disk(disk.root)
        for _, name in watched:
            with contextlib.suppress(Error):  # Reading that chunk names what is wrong with it.
                self.watched.file(store / name)
        wait_out_tick(self.changed_ns)

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def version(self) -> str:
        return digest([xxhash.xxh3_128_hexdigest(self._keys.tobytes() + self._states.tobytes()), self.watched.version])

    def check(self, key: str, status: os.stat_result | None) -> None:
        """Raises an error unless a chunk, or its absence, is as it was."""
        place = bisect_left(self._keys, number := _number(key))
        known = place < len(self._keys) and self._keys[place] == number
        if (self._states[place] if known else None) != (status and _state(status)):
            raise self._disk.changed(self._store / key)
        if status and status.st_ctime_ns > self.changed_ns:  # Something has happened that left the time as it was.
            self.watched.check()

    def _walk(self, folder: str, depth: int) -> Iterator[tuple[str, os.stat_result]]:
        """`depth` is how many of a chunk's numbers the folder's own key has."""
        below = []
        with self._disk.descriptor(self._store / folder) as descriptor, os.scandir(descriptor) as entries:
            self.folders_changed_ns = max(self.folders_changed_ns, os.fstat(descriptor).st_ctime_ns)
            for entry in entries:
                if not _NAME.fullmatch(entry.name):
                    continue
                numbers = [int(part) for part in entry.name.split(".") if part != "c"]
                if not all(n in span for n, span in zip(numbers, self._cells[depth:], strict=False)):
                    continue
                key = joined(folder, entry.name)
                if (status := self._status(key, entry)) and not stat.S_ISDIR(status.st_mode):
                    yield key, status
                elif status and depth + len(numbers) < len(self._cells) and (numbers or not depth):
                    below.append((key, depth + len(numbers)))
        for key, further in below:
            yield from self._walk(key, further)

    def _status(self, key: str, entry: os.DirEntry[str]) -> os.stat_result | None:
        """A link that cannot be followed has none. Reading through it names the cause."""
        try:
            if not entry.is_symlink():
                return entry.stat()
            status = self._disk.status(self._store / key)
        except (Error, FileNotFoundError):
            return None
        if stat.S_ISDIR(status.st_mode):
            if (identity := (status.st_dev, status.st_ino)) in self._linked:
                raise ValueError("several links lead to one folder of its chunks")
            self._linked.add(identity)
        return status


def _number(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"))


def _state(status: os.stat_result) -> int:
    return _number(f"{status.st_size} {status.st_mtime_ns}")
