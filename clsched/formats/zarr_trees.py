"""The places in which the files of a Zarr store can lie: a folder, a zip file, and an object store."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from clsched.errors import NotFound, brief
from clsched.formats.archive import Archive
from clsched.formats.buckets import Bucket
from clsched.formats.disk import Disk
from clsched.formats.reader import joined
from clsched.formats.zarr_chunks import Inventory


class _Local:
    def run(self, work: Iterable[Callable[[], None]]) -> None:
        for each in work:
            each()


class Folder(_Local):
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

    def chunk(self, key: str, part: slice, limit: int) -> bytes | None:
        """Zarr leaves out the chunks that hold only the fill value."""
        path = found = self._path / key
        try:
            with self.disk.unwatched(path) as (file, stream):
                if self.inventory is not None:
                    self.inventory.check(key, file)
                file.refuse_stand_in(stream)
                span = _span(key, file.version.size, part, limit)
                stream.seek(span.start)
                return stream.read(len(span))
        except NotFound:
            if self.inventory is not None:
                self.inventory.check(key, None)
            while not self.disk.exists(found) and found != self._path:
                found = found.parent
            self.disk.status(found)  # A link that leads nowhere stands for data that is missing.
            return None


class Zipped(_Local):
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
        return self.chunk(key, slice(None), limit)

    def chunk(self, key: str, part: slice, limit: int) -> bytes | None:
        if (info := self._archive.members.get(name := joined(self._root, key))) is None:
            return None
        return self._archive.read(name, _span(key, info.file_size, part, limit))


Tree = Folder | Zipped | Bucket


def _span(key: str, size: int, part: slice, limit: int) -> range:
    span = range(size)[part]
    if len(span) > limit:
        raise ValueError(f"{brief(key)} has {len(span)} bytes, and should have at most {limit}")
    if not span or (part.stop or 0) > size:
        raise ValueError(f"{brief(key)} is truncated")
    return span
