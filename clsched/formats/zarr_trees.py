"""The places in which the files of a Zarr store can lie: a folder, a zip file, and an object store."""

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
from clsched.formats.disk import STAND_IN_BYTES, Disk, Opener
from clsched.formats.reader import joined
from clsched.formats.zarr_chunks import Inventory, Place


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
        with Opener(self.disk) as opener:
            for key, own in groupby(places, attrgetter("key")):
                yield from self._parts(opener, key, list(own))

    def _parts(self, opener: Opener, key: str, places: list[Place]) -> Sequence[bytes | None]:
        """Zarr leaves out the chunks that hold only the fill value."""
        try:
            file, descriptor = opener.open(self._path, key)
        except NotFound:
            if self.inventory is not None:
                self.inventory.check(key, None)
            found = self._path / key
            while not self.disk.exists(found) and found != self._path:
                found = found.parent
            self.disk.status(found)  # A link that leads nowhere stands for data that is missing.
            return [None] * len(places)
        try:
            if self.inventory is not None:
                self.inventory.check(key, file)
            if file.version.size < STAND_IN_BYTES:
                file.refuse_stand_in(descriptor)
            spans = [place.span(file.version.size) for place in places]
            return [os.pread(descriptor, len(span), span.start) for span in spans]
        finally:
            file.check(descriptor)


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
