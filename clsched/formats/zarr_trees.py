"""The places in which the files of a Zarr store can lie: a folder, a zip file, and an object store."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from clsched.errors import NotFound
from clsched.formats.archive import Archive
from clsched.formats.buckets import Bucket
from clsched.formats.descent import Descent
from clsched.formats.disk import Disk
from clsched.formats.reader import joined
from clsched.formats.zarr_chunks import Inventory, Place

_SMALL_BYTES = 1 << 17  # A larger file is not looked at for a text that stands in for it. The codecs refuse that too.


class Folder:
    def __init__(self, disk: Disk, path: Path, inventory: Inventory | None = None) -> None:
        """With an inventory, it gives only the chunks of one array, and only as they were."""
        self.disk, self._path, self.inventory = disk, path, inventory

    def pinned(self, key: str, cells: Sequence[range]) -> "Folder":
        return Folder(self.disk, self._path, Inventory(self.disk, self._path, key, cells))

    def children(self, key: str, attrs: dict[str, Any], listed: Iterable[str]) -> list[str]:
        return self.disk.names(self._path / key)

    def place(self, key: str) -> object:
        return os.path.realpath(self._path / key)

    def header(self, key: str, limit: int) -> bytes | None:
        path = self._path / key
        if not self.disk.is_folder(path.parent):
            return None
        try:
            return self.disk.file(path).read(limit)
        except NotFound:
            if self.disk.exists(path):
                raise
            return None

    def chunks(self, places: Sequence[Place]) -> Iterator[bytes | None]:
        """Threads share the GIL for this, so it does the least that it can for each file."""
        with contextlib.closing(Descent(self.disk, self._path)) as descent:
            for key, own in groupby(places, attrgetter("key")):
                if (descriptor := descent.open(key)) is None:  # Zarr leaves out chunks that hold only the fill value.
                    self._check(key, None)
                    yield from (None for _ in own)
                    continue
                try:
                    parts = self._parts(descriptor, key, own)
                finally:
                    os.close(descriptor)
                yield from parts

    def _parts(self, descriptor: int, key: str, places: Iterable[Place]) -> list[bytes]:
        self._check(key, before := self.disk.regular(descriptor, self._path, key))
        try:
            spans = (place.span(before.st_size) for place in places)
            if before.st_size >= _SMALL_BYTES:
                return [os.pread(descriptor, len(span), span.start) for span in spans]
            self.disk.refuse_stand_in(data := os.pread(descriptor, before.st_size, 0), self._path, key)
            return [data[span.start : span.stop] for span in spans]
        finally:
            if ((after := os.fstat(descriptor)).st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise self.disk.changed(self._path / key)

    def _check(self, key: str, status: os.stat_result | None) -> None:
        if self.inventory is not None:
            self.inventory.check(key, status)


class Zipped:
    inventory = None  # The zip file is watched as a whole.

    def __init__(self, archive: Archive, markers: Sequence[str]) -> None:
        self.disk, self._archive = archive.file.disk, archive
        nodes = [name.rpartition("/")[0] for name in archive.members if name.rpartition("/")[2] in markers]
        self._root = min(nodes, key=len, default="")  # Zipping a folder puts its name in front of everything.
        self._names: dict[str, set[str]] = defaultdict(set)
        for node in filter(None, nodes):
            parent, _, name = node.rpartition("/")
            self._names[parent].add(name)

    def pinned(self, key: str, cells: Sequence[range]) -> "Zipped":
        return self

    def children(self, key: str, attrs: dict[str, Any], listed: Iterable[str]) -> list[str]:
        return sorted(filter(None, self._names[joined(self._root, key).rstrip("/")]))

    def place(self, key: str) -> object:
        return key

    def header(self, key: str, limit: int) -> bytes | None:
        return self._read(Place(key, limit=limit))

    def chunks(self, places: Sequence[Place]) -> Iterator[bytes | None]:
        return map(self._read, places)

    def _read(self, place: Place) -> bytes | None:
        if (info := self._archive.members.get(name := joined(self._root, place.key))) is None:
            return None
        return self._archive.read(name, place.span(info.file_size))


Tree = Folder | Zipped | Bucket
