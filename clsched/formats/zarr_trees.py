"""The two places in which the files of a Zarr store can lie: a folder, and a zip file."""

import copy
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from clsched.errors import NotFound, brief
from clsched.formats.archive import Archive
from clsched.formats.disk import Disk


def joined(key: str, name: str) -> str:
    return f"{key}/{name}" if key else name


class Folder:
    """Chunks are too many to watch, so each is compared with the time of opening when it is read."""

    def __init__(self, disk: Disk, path: Path) -> None:
        self.disk, self._path, self._opened_ns = disk, path, time.time_ns()

    def current(self, since_ns: int | None) -> "Folder":
        tree = copy.copy(self)
        tree._opened_ns = since_ns or time.time_ns()  # noqa: SLF001
        return tree

    def names(self, key: str) -> list[str]:
        return self.disk.names(self._path / key)

    def identity(self, key: str) -> object:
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
        """Zarr leaves out the chunks that hold only the fill value. One that was deleted has changed its folder."""
        path = found = self._path / key
        try:
            with self.disk.unwatched(path) as (file, stream):
                if file.version.changed_ns > self._opened_ns:
                    raise self.disk.changed(path)
                file.refuse_stand_in(stream)
                span = _span(key, file.version.size, part, limit)
                stream.seek(span.start)
                return stream.read(len(span))
        except NotFound:
            while not self.disk.exists(found) and found != self._path:
                found = found.parent
            if self.disk.status(found).st_ctime_ns > self._opened_ns or found == path:
                raise self.disk.changed(found) from None
            return None


class Zipped:
    def __init__(self, archive: Archive, markers: Sequence[str]) -> None:
        self.disk, self._archive = archive.file.disk, archive
        nodes = [name.rpartition("/")[0] for name in archive.members if name.rpartition("/")[2] in markers]
        self._root = min(nodes, key=len, default="")  # Zipping a folder puts its name in front of everything.
        self._names: dict[str, set[str]] = defaultdict(set)
        for node in filter(None, nodes):
            parent, _, name = node.rpartition("/")
            self._names[parent].add(name)

    def current(self, since_ns: int | None) -> "Zipped":
        return self

    def names(self, key: str) -> list[str]:
        return sorted(filter(None, self._names[joined(self._root, key).rstrip("/")]))

    def identity(self, key: str) -> object:
        return key

    def header(self, key: str, limit: int) -> bytes | None:
        return self.chunk(key, slice(None), limit)

    def chunk(self, key: str, part: slice, limit: int) -> bytes | None:
        if (info := self._archive.members.get(name := joined(self._root, key))) is None:
            return None
        return self._archive.read(name, _span(key, info.file_size, part, limit))


Tree = Folder | Zipped


def _span(key: str, size: int, part: slice, limit: int) -> range:
    span = range(size)[part]
    if len(span) > limit:
        raise ValueError(f"{brief(key)} has {len(span)} bytes, and should have at most {limit}")
    if not span or (part.stop or 0) > size:
        raise ValueError(f"{brief(key)} is truncated")
    return span
