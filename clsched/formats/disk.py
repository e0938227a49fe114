"""The only way from a reader to the disk. It keeps readers inside a folder, and notices files that change.

No descriptor stays open between reads. So a reader needs no closing, and thousands of them cost only their headers.
"""

import contextlib
import hashlib
import importlib
import io
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from clsched.errors import Error, InvalidArgument, NotFound, PermissionDenied, brief, exhaustion
from clsched.limits import MIB, format_size

_MAX_CHUNK_BYTES = 256 * MIB
_BUFFER_BYTES = 8192  # Python 3.14's default is 16 times this, which every small, scattered read would pay for.
_CLOCK_TICK_SECONDS = 0.01  # Two writes within one tick of the kernel's clock may get the same time stamp.
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_WHOLE_FILES, _WHOLE_BYTES = 4, MIB  # The first few files, if they are so small, are their own samples.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # Opening a pipe would wait for a writer.
# A folder on the way to a file need not be readable.
PASSING_FLAGS = getattr(os, "O_PATH", READ_FLAGS) | getattr(os, "O_DIRECTORY", 0)
_WEB_PAGE = "is a web page, not the data; a download has probably failed"
_STAND_INS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data; fetch that with `git lfs pull`",
    b"/annex/objects/": "is a git-annex pointer, not the data; fetch that with `git annex get`",
    b"<!doctype html": _WEB_PAGE,
    b"<html>": _WEB_PAGE,
    b"<html ": _WEB_PAGE,
}
_MARK_BYTES = max(map(len, _STAND_INS))


class Version(NamedTuple):
    """What a file keeps through chmod, a copy with its times, and another mount of its volume."""

    size: int
    modified_ns: int
    sample: int | None = None
    """A digest of some of its bytes, since a program can set the time back. Only a watched file has one."""
    whole: bool = False
    """Whether those are all of its bytes."""


class Status(NamedTuple):
    """While this stays the same, so do a file's bytes. The reverse does not hold."""

    inode: int
    size: int
    changed_ns: int

    @staticmethod
    def of(status: os.stat_result) -> "Status":
        return Status(status.st_ino, status.st_size, status.st_ctime_ns)


class Disk:
    """What one opened file may reach, and the version of everything that its headers came from."""

    def __init__(self, root: Path | None = None) -> None:
        """With a root, which must be a real path, nothing outside it can be reached, by any name or link."""
        self.root, self.side = root, "the server" if root else "this machine"
        self.parts = 0
        """How many files, pages and entries of archives its readers keep a record of."""
        self.confirmed: dict[Path, Status] = {}
        """The status with which each watched file was last seen to have its version."""
        self.folders: dict[Path, tuple[int, int]] = {}
        """The device and the inode that the folders of the large ones had at first."""
        self.page_kinds: dict[int, Any] = {}
        """One of tifffile's pages for each layout, which all the TIFF files of a data set share."""
        self._files: dict[Path, File | None] = {}  # None is for a file that was looked for in vain.
        self._listings: dict[Path, str] = {}  # A digest of each folder's names.
        self._for_labels: set[Path] = set()

    def file(self, path: Path) -> "File":
        """The file as it is now, which `check` watches from here on."""
        try:
            with self.unwatched(path) as (found, stream):
                if path not in self._files:
                    self._watch(found, stream.fileno())
                file = self._confirm(path, stream.fileno())
                self.refuse_stand_in(os.pread(stream.fileno(), _MARK_BYTES, 0), path)
        except NotFound:
            self._files.setdefault(path, None)
            raise
        return file

    @contextlib.contextmanager
    def unwatched(self, path: Path) -> Iterator[tuple["File", BinaryIO]]:
        """The file as it is now, and its stream as `File.opened` gives it."""
        with self.descriptor(path) as descriptor:
            status = self.regular(descriptor, path)
            file = File(self, path, Version(status.st_size, status.st_mtime_ns), Status.of(status))
            with file.reading(descriptor) as stream:
                yield file, stream

    def regular(self, descriptor: int, path: Path, key: str = "") -> os.stat_result:
        """The status of a file, or of one below a folder. It must be a regular one."""
        if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            raise InvalidArgument(f"{self.name(path / key)} is not a regular file", "BAD_FILE")
        return status

    @contextlib.contextmanager
    def for_labels(self) -> Iterator[None]:
        """The files that are first met inside give only labels, so they are no part of `version`."""
        before = set(self._files)
        try:
            yield
        finally:
            self._for_labels |= self._files.keys() - before

    def names(self, folder: Path, *, watch: bool = True) -> list[str]:
        """What a folder holds, apart from hidden files. If it is watched, one name more or less is a change."""
        with self.descriptor(folder) as descriptor:
            names = sorted(name for name in os.listdir(descriptor) if not name.startswith("."))  # noqa: PTH208
        # The folder's own time will not do: a file manager changes that just by showing it.
        if watch and self._listings.setdefault(folder, listing := digest(names)) != listing:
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
        """Raises an error if a watched file has changed or gone, or a watched folder has other names."""
        for path, file in self._files.items():
            try:
                with self.descriptor(path) as descriptor:
                    self._confirm(path, descriptor)
            except NotFound:
                if file:
                    raise
        for folder in self._listings:
            self.names(folder)

    @property
    def files(self) -> list["File | None"]:
        """Those that the data came from, or might have come from, in the order in which they were met."""
        return [file for path, file in self._files.items() if path not in self._for_labels]

    @property
    def listings(self) -> list[str]:
        return list(self._listings.values())

    @property
    def version(self) -> str:
        """It differs if any of `files` does."""
        return digest([tuple(file.version) for file in self.files if file])

    def changed(self, path: Path) -> InvalidArgument:
        return InvalidArgument(f"{self.name(path)} has changed since it was opened", "FILE_CHANGED")

    def refuse_stand_in(self, data: bytes, path: Path, key: str = "") -> None:
        """Names the text that a tool has left in the place of a file, or of one below a folder."""
        start = data[:_MARK_BYTES].lower()
        for mark, cause in _STAND_INS.items():
            if start.startswith(mark):
                raise InvalidArgument(f"{self.name(path / key)} {cause}", "BAD_FILE")

    def name(self, path: Path) -> str:
        """The path as a message shows it. A client learns nothing of where the root lies."""
        return brief(str(path.relative_to(self.root) if self.root and path.is_relative_to(self.root) else path))

    @contextlib.contextmanager
    def descriptor(self, path: Path) -> Iterator[int]:
        descriptor = self.open(path)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def open(self, path: Path) -> int:
        try:
            return self._open(path)
        except Error:
            raise
        except (FileNotFoundError, NotADirectoryError):
            message = f"there is no file {self.name(path)} in your folder of the data root"
            raise NotFound(message if self.root else f"{path}: No such file or directory", "NO_SUCH_FILE") from None
        except PermissionError:
            raise PermissionDenied(f"{'the server' if self.root else 'you'} may not read {self.name(path)}") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise exhaustion(error, self.side) or InvalidArgument(f"cannot open {self.name(path)}: {cause}") from None

    def resolved(self, path: Path) -> list[str]:
        """The names on the way from the root to a path that need not exist, with no link among them."""
        assert self.root
        if "\0" in str(path):
            raise InvalidArgument("a path cannot hold a null character")
        self._inside(self.root, written := os.path.normpath(path), path)
        return self._inside(self.root, os.path.realpath(written), path)

    def library(self, module: str) -> Any:
        try:
            return importlib.import_module(module)
        except ImportError:
            advice = "install it there with: pip install 'clsched[formats]'"
            raise InvalidArgument(f"{self.side} lacks {module.split('.')[0]}; {advice}", "MISSING_LIBRARY") from None

    def check_chunk(self, nbytes: int, tensor_bytes: int) -> None:
        """A chunk is decoded whole, whatever is wanted of it. A command may decode one as large as its tensor."""
        if nbytes > (limit := _MAX_CHUNK_BYTES if self.root else max(_MAX_CHUNK_BYTES, tensor_bytes)):
            message = f"a chunk of {format_size(nbytes)} is over the limit of {format_size(limit)}"
            raise InvalidArgument(message, "BAD_FILE")

    def _open(self, path: Path) -> int:
        if (root := self.root) is None:
            return os.open(path, READ_FLAGS)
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

    def _watch(self, file: "File", descriptor: int) -> None:
        wait_out_tick(file.status.changed_ns)
        whole = file.version.size <= _WHOLE_BYTES and self.parts < _WHOLE_FILES
        version = file.version._replace(sample=_sample(descriptor, file.version.size, whole), whole=whole)
        self._files[file.path], self.confirmed[file.path] = file._replace(version=version), file.status
        self.parts += 1
        if not whole and file.path.parent not in self.folders:
            self.folders[file.path.parent] = self.identity(file.path.parent)

    def identity(self, folder: Path) -> tuple[int, int]:
        with contextlib.suppress(Error):  # A folder need not be readable.
            return (status := self.status(folder)).st_dev, status.st_ino
        return 0, 0

    def _confirm(self, path: Path, descriptor: int) -> "File":
        if (file := self._files[path]) is None:
            raise self.changed(path)
        file.check(descriptor)
        return file


def digest(items: list[Any]) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:32]


def wait_out_tick(changed_ns: int) -> None:
    """Once the tick of a file's last change has passed, any further change gives it another time."""
    if 0 <= (age := time.time() - changed_ns / 1e9) < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS - age)


def _sample(descriptor: int, size: int, whole: bool) -> int:
    if whole or size <= _SAMPLES * _SAMPLE_BYTES:
        return xxhash.xxh3_64_intdigest(os.pread(descriptor, size, 0))
    starts = (number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for number in range(_SAMPLES))
    return xxhash.xxh3_64_intdigest(b"".join(os.pread(descriptor, _SAMPLE_BYTES, start) for start in starts))


def _open_unlinked(root: Path, parts: list[str]) -> int:
    """It follows no links, so one that is swapped in after a check cannot lead outside."""
    flags = [*[PASSING_FLAGS] * len(parts), READ_FLAGS]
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
    status: Status
    """As it was first seen."""

    @property
    def name(self) -> str:
        return self.disk.name(self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The file, for one thread and a short while. What was read may be used only if this ends with no error."""
        with self.disk.descriptor(self.path) as descriptor:
            self.check(descriptor)
            with self.reading(descriptor) as stream:
                yield stream

    @contextlib.contextmanager
    def reading(self, descriptor: int) -> Iterator[BinaryIO]:
        """A stream on a descriptor that has this version now. It must still have it at the end."""
        try:
            with io.FileIO(descriptor, closefd=False) as stream:
                yield stream
        finally:
            self.check(descriptor)

    def stream(self) -> BinaryIO:
        """The file for a library that keeps it. It is opened anew for each read, and needs no closing."""
        return io.BufferedReader(_Reopening(self), _BUFFER_BYTES)

    def read(self, limit: int) -> bytes:
        """All of a file that should be small."""
        if self.version.size > limit:
            raise ValueError(f"{self.name} has {self.version.size} bytes, which is over the limit of {limit}")
        with self.opened() as stream:
            return stream.read()

    def require(self, end: int) -> None:
        if end > (size := self.version.size):
            raise ValueError(f"{self.name} is truncated: it has {size} bytes, and its header promises {end}")

    def check(self, descriptor: int) -> None:
        """The sample is read only if something has happened to the file that may or may not be a change."""
        found, (size, modified_ns, sample, whole) = os.fstat(descriptor), self.version
        if (found.st_size, found.st_mtime_ns) != (size, modified_ns):
            raise self.disk.changed(self.path)
        if sample is not None and (status := Status.of(found)) != self.disk.confirmed[self.path]:
            # Another inode in the same folder is another file, and a sample cannot prove that to be a copy.
            swapped = not whole and status.inode != self.disk.confirmed[self.path].inode
            swapped = swapped and self.disk.identity(self.path.parent) == self.disk.folders[self.path.parent]
            if swapped or _sample(descriptor, size, whole) != sample:
                raise self.disk.changed(self.path)
            self.disk.confirmed[self.path] = status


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
