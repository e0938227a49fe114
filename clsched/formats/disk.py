"""The only way from a reader to the disk. It keeps readers inside a folder, and notices files that change.

No descriptor stays open between reads. So a reader needs no closing, and thousands of them cost only their headers.
"""

import contextlib
import hashlib
import io
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from clsched.errors import Error, InvalidArgument, NotFound, PermissionDenied, brief, exhaustion

_BUFFER_BYTES = 8192  # Python 3.14's default is 16 times this, which every small, scattered read would pay for.
_CLOCK_TICK_SECONDS = 0.01  # Two writes within one tick of the kernel's clock may get the same time stamp.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # Opening a pipe would wait for a writer.
# A folder on the way to a file need not be readable.
_PASSING_FLAGS = getattr(os, "O_PATH", _FLAGS) | getattr(os, "O_DIRECTORY", 0)
_WEB_PAGE = "is a web page, not the data; a download has probably failed"
_STAND_INS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data; fetch that with `git lfs pull`",
    b"/annex/objects/": "is a git-annex pointer, not the data; fetch that with `git annex get`",
    b"<!doctype html": _WEB_PAGE,
    b"<html>": _WEB_PAGE,
    b"<html ": _WEB_PAGE,
}
_STAND_IN_BYTES = max(map(len, _STAND_INS))


class Version(NamedTuple):
    inode: int
    size: int
    changed_ns: int
    """Unlike the time of modification, no program can set this back."""

    @staticmethod
    def of(status: os.stat_result) -> "Version":
        return Version(status.st_ino, status.st_size, status.st_ctime_ns)


class Disk:
    """What one opened file may reach, and the version of everything that its headers came from."""

    def __init__(self, root: Path | None = None) -> None:
        """With a root, which must be a real path, nothing outside it can be reached, by any name or link."""
        self.root = root
        self.parts = 0
        """How many files, pages and entries of archives its readers keep a record of."""
        self._versions: dict[Path, Version | None] = {}  # None is for a file that was looked for in vain.
        self._listings: dict[Path, str] = {}  # A digest of each folder's names.

    def file(self, path: Path) -> "File":
        """The file as it is now, which `check` watches from here on."""
        try:
            with self.unwatched(path) as (file, stream):
                self._watch(path, file.version)
                file.refuse_stand_in(stream)
        except NotFound:
            self._versions.setdefault(path, None)
            raise
        return file

    @contextlib.contextmanager
    def unwatched(self, path: Path) -> Iterator[tuple["File", BinaryIO]]:
        """The file as it is now, and its stream as `File.opened` gives it."""
        with self.descriptor(path) as descriptor:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise InvalidArgument(f"{self.name(path)} is not a regular file", "BAD_FILE")
            file = File(self, path, Version.of(status))
            with file.reading(descriptor) as stream:
                yield file, stream

    def names(self, folder: Path, *, watch: bool = True) -> list[str]:
        """What a folder holds, apart from hidden files. If it is watched, one name more or less is a change."""
        with self.descriptor(folder) as descriptor:
            names = sorted(name for name in os.listdir(descriptor) if not name.startswith("."))  # noqa: PTH208
        # The folder's own version will not do: a file manager changes that just by showing it.
        if watch and self._listings.setdefault(folder, digest := _digest(names)) != digest:
            raise self.changed(folder)
        return names

    def exists(self, path: Path) -> bool:
        """A link that leads nowhere exists: it stands for data that is missing, and reading it is an error."""
        try:
            self.status(path)
        except NotFound:
            return path.is_symlink()
        return True

    def is_folder(self, path: Path) -> bool:
        return stat.S_ISDIR(self.status(path).st_mode)

    def status(self, path: Path) -> os.stat_result:
        with self.descriptor(path) as descriptor:
            return os.fstat(descriptor)

    def check(self) -> None:
        """Raises an error if a watched file has changed or gone. It reads none of them."""
        for path, version in self._versions.items():
            try:
                if Version.of(self.status(path)) != version:
                    raise self.changed(path)
            except NotFound:
                if version:
                    raise
        for folder in self._listings:
            self.names(folder)

    @property
    def version(self) -> str:
        """It differs once a watched file has changed."""
        return _digest([*self._versions.values(), *self._listings.values()])

    def changed(self, path: Path) -> InvalidArgument:
        return InvalidArgument(f"{self.name(path)} has changed since it was opened", "FILE_CHANGED")

    def name(self, path: Path) -> str:
        """The path as a message shows it. A client learns nothing of where the root lies."""
        return brief(str(path.relative_to(self.root) if self.root and path.is_relative_to(self.root) else path))

    @contextlib.contextmanager
    def descriptor(self, path: Path) -> Iterator[int]:
        try:
            descriptor = self._open(path)
        except Error:
            raise
        except (FileNotFoundError, NotADirectoryError):
            message = f"there is no file {self.name(path)} under the data root"
            raise NotFound(message if self.root else f"{path}: No such file or directory", "NO_SUCH_FILE") from None
        except PermissionError:
            raise PermissionDenied(f"{'the server' if self.root else 'you'} may not read {self.name(path)}") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise exhaustion(error, self.side) or InvalidArgument(f"cannot open {self.name(path)}: {cause}") from None
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @property
    def side(self) -> str:
        return "the server" if self.root else "this machine"

    def _open(self, path: Path) -> int:
        if (root := self.root) is None:
            return os.open(path, _FLAGS)
        # The text is judged first, so that the answer never depends on what exists outside.
        parts = self._inside(root, written := os.path.normpath(path), path)
        try:
            return _open_unlinked(root, parts)
        except OSError:  # Few paths have a link in them, and resolving one takes longer than a small read.
            return _open_unlinked(root, self._inside(root, os.path.realpath(written), path))

    def _inside(self, root: Path, normal: str, path: Path) -> list[str]:
        """The names on the way from the root to a normalized path."""
        if not (normal + os.sep).startswith(start := str(root).rstrip(os.sep) + os.sep):
            raise PermissionDenied(f"the path {self.name(path)} leaves the data root", "OUTSIDE_DATA_ROOT")
        return [part for part in normal[len(start) :].split(os.sep) if part]  # noqa: PTH206

    def _watch(self, path: Path, version: Version) -> None:
        self.parts += path not in self._versions
        if self._versions.setdefault(path, version) != version:
            raise self.changed(path)
        # Once the tick of its last change has passed, any further change gives the file another version.
        if 0 <= (age := time.time() - version.changed_ns / 1e9) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS - age)


def _digest(items: list[Any]) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:32]


def _open_unlinked(root: Path, parts: list[str]) -> int:
    """It follows no links, so one that is swapped in after a check cannot lead outside."""
    flags = [*[_PASSING_FLAGS] * len(parts), _FLAGS]
    descriptor = os.open(root, flags[0])
    for part, flag in zip(parts, flags[1:], strict=True):
        parent = descriptor
        try:
            descriptor = os.open(part, flag | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


class File(NamedTuple):
    """One version of a regular file. Reading it gives that version's bytes, or an error."""

    disk: Disk
    path: Path
    version: Version

    @property
    def name(self) -> str:
        return self.disk.name(self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The file, for one thread and a short while. What was read may be used only if this ends with no error."""
        with self.disk.descriptor(self.path) as descriptor:
            self._check(descriptor)
            with self.reading(descriptor) as stream:
                yield stream

    @contextlib.contextmanager
    def reading(self, descriptor: int) -> Iterator[BinaryIO]:
        """A stream on a descriptor that has this version now. It must still have it at the end."""
        try:
            with io.FileIO(descriptor, closefd=False) as stream:
                yield stream
        finally:
            self._check(descriptor)

    def stream(self) -> BinaryIO:
        """The file for a library that keeps it. It is opened anew for each read, and needs no closing."""
        return io.BufferedReader(_Reopening(self), _BUFFER_BYTES)

    def read(self, limit: int) -> bytes:
        """All of a file that should be small."""
        if self.version.size > limit:
            raise ValueError(f"{self.name} has {self.version.size} bytes, which is over the limit of {limit}")
        with self.opened() as stream:
            return stream.read()

    def refuse_stand_in(self, stream: BinaryIO) -> None:
        """Names the text that a tool has left in the place of the data. The stream is this file's, at its start."""
        start = stream.read(_STAND_IN_BYTES).lower()
        for mark, cause in _STAND_INS.items():
            if start.startswith(mark):
                raise InvalidArgument(f"{self.name} {cause}", "BAD_FILE")

    def require(self, end: int) -> None:
        if end > self.version.size:
            raise ValueError(
                f"{self.name} is truncated: it has {self.version.size} bytes, and its header promises {end}"
            )

    def _check(self, descriptor: int) -> None:
        if Version.of(os.fstat(descriptor)) != self.version:
            raise self.disk.changed(self.path)


class _Reopening(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.name, self._file, self._position = file.path.name, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.version.size)[whence]) < 0:
            raise OSError("the position is before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        with self._file.opened() as stream:
            stream.seek(self._position)
            count: int = stream.readinto(buffer)  # type: ignore[attr-defined]
        self._position += count
        return count
