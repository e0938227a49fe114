"""The files of a state directory that hold tensors' data. Each is written once, and never changed.

A segment is the elements of one box in row-major order, and then a checksum for each 256 KiB of them. The checksums are
seeded by the file's name and box, so a file in the wrong place is as damaged as one with wrong bytes.
"""

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import secrets
import shutil
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import xxhash

from clsched.boxes import Box, box_size
from clsched.errors import Error, Internal, ResourceExhausted, exhaustion
from clsched.flushing import sync_path
from clsched.limits import KIB
from clsched.tensor import Array, raw_bytes

log = logging.getLogger(__name__)

SPAN_BYTES = 256 * KIB

_CHECKSUM_BYTES = 8
_SET_ASIDE = ".unlisted"
_RETRY_SECONDS = 0.5
_NAME = re.compile(r"[0-9a-f]{32}")


class Segment:
    """Its file is deleted when nothing refers to it any more, since an old version's reader may outlast its tensor."""

    __slots__ = ("__weakref__", "_checksums", "_folder", "box", "itemsize", "name", "nbytes", "seed")

    def __init__(self, folder: "SegmentFolder", box: Box, itemsize: int, name: str = "") -> None:
        """Without a name it is a new one, which `extend` and then `seal` write."""
        self._folder, self.box, self.name = folder, box, name or secrets.token_hex(16)
        self.itemsize, self.nbytes = itemsize, box_size(box) * itemsize
        self.seed = seed_of(self.name, encode_box(box))
        self._checksums = b""
        weakref.finalize(self, folder.unwanted.put, self.name).atexit = False

    @property
    def file_bytes(self) -> int:
        return self.nbytes + -(-self.nbytes // SPAN_BYTES) * _CHECKSUM_BYTES

    def extend(self, data: memoryview) -> None:
        """Blocks. All parts but the last are whole spans, and the checksums follow the last."""
        self._checksums += self._checksum(data, len(self._checksums) // _CHECKSUM_BYTES)
        with writing(), (self._folder.path / self.name).open("ab") as file:
            file.write(data)
            if self.nbytes + len(self._checksums) == self.file_bytes:
                file.write(self._checksums)
                self._checksums = b""

    def seal(self) -> None:
        """Blocks until the file is on the disk."""
        with writing():
            sync_path(self._folder.path / self.name)

    def read(self, start: int, stop: int) -> Array:
        """Blocks, and gives those bytes, checked."""
        first, last = start // SPAN_BYTES, -(-stop // SPAN_BYTES)
        data = np.empty(min(last * SPAN_BYTES, self.nbytes) - first * SPAN_BYTES, np.uint8)
        try:
            with (self._folder.path / self.name).open("rb") as file:
                file.seek(first * SPAN_BYTES)
                file.readinto(raw_bytes(data))
                file.seek(self.nbytes + first * _CHECKSUM_BYTES)
                checksums = file.read((last - first) * _CHECKSUM_BYTES)
        except OSError as error:
            raise exhaustion(error) or self._damaged(f"cannot be read ({error.strerror})") from None
        if checksums != self._checksum(raw_bytes(data), first):
            raise self._damaged("does not match its checksum")
        return data[start - first * SPAN_BYTES : stop - first * SPAN_BYTES]

    def _checksum(self, data: memoryview, first_span: int) -> bytes:
        spans = enumerate(range(0, len(data), SPAN_BYTES), first_span)
        return b"".join(xxhash.xxh3_64_digest(data[at : at + SPAN_BYTES], self.seed + n) for n, at in spans)

    def _damaged(self, how: str) -> Error:
        log.error("damaged segment", extra={"segment": self.name, "cause": how})
        return Internal(f"its stored data is damaged: the file {self.name} {how}", "DAMAGED")


class SegmentFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwanted: SimpleQueue[str | None] = SimpleQueue()
        """The names of files to delete. A finalizer may run anywhere, and this queue is safe even then."""

    @property
    def free(self) -> int:
        """The bytes that its disk has left."""
        with writing():
            return shutil.disk_usage(self.path).free

    def names(self) -> list[str]:
        return list(filter(_NAME.fullmatch, os.listdir(self.path)))  # noqa: PTH208

    def unlisted(self, listed: Collection[str]) -> list[str]:
        """Blocks. Files that were set aside, and are listed again, come back."""
        for file in self.path.glob(f"*{_SET_ASIDE}"):
            if file.stem in listed and not file.with_suffix("").exists():
                file.rename(file.with_suffix(""))
        return [name for name in self.names() if name not in listed]

    def set_aside(self, names: Collection[str]) -> None:
        """Blocks. They stay in this folder, since a full disk has no room for another."""
        for name in names:
            (self.path / name).rename(self.path / f"{name}{_SET_ASIDE}")
        sync_path(self.path)
        log.error(
            "the catalog does not list some files, and may have lost changes, so they were set aside; put back a "
            "catalog that lists them, or delete them if no tensor is missing or out of date",
            extra={"files": len(names), "pattern": str(self.path / f"*{_SET_ASIDE}")},
        )

    def delete(self, names: Iterable[str]) -> list[str]:
        """Blocks. Gives those that are still there, as all are while somebody has the folder `preserved`."""
        left = dict.fromkeys(names)
        with contextlib.suppress(OSError), locked(self.path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            for name in list(left):
                with contextlib.suppress(OSError):
                    (self.path / name).unlink(missing_ok=True)
                    del left[name]
        return list(left)

    def preserved(self) -> contextlib.AbstractContextManager[None]:
        """No process deletes a file meanwhile."""
        return locked(self.path, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def deleting(self, allowed: Callable[[], bool]) -> Iterator[None]:
        """Deletes the unwanted files, on a thread. Afterwards none is, so that tensors can be dropped from memory."""

        def work() -> None:
            waiting, names = list[str](), list[str | None]()
            while None not in names:
                names = []
                with contextlib.suppress(Empty):
                    names.append(self.unwanted.get(timeout=_RETRY_SECONDS if waiting else None))
                    while True:
                        names.append(self.unwanted.get_nowait())
                waiting += filter(None, names)
                if waiting and allowed():
                    waiting = self.delete(waiting)

        (thread := threading.Thread(target=work, name="clsched-delete", daemon=True)).start()
        try:
            yield
        finally:
            self.unwanted.put(None)
            thread.join()


def seed_of(name: str, box: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{name}{box}".encode()) >> 1


def encode_box(box: Box) -> str:
    """It must not be cached: ranges of one element are equal whatever their steps, and checksums depend on the text."""
    return json.dumps([[span.start, len(span), span.step] for span in box], separators=(",", ":"))


@lru_cache(1024)  # Many tensors have the same boxes, and a start goes through them all.
def decode_box(text: str) -> Box:
    return tuple(range(start, start + count * step, step) for start, count, step in json.loads(text))


@contextlib.contextmanager
def locked(path: Path, operation: int) -> Iterator[None]:
    """A filesystem that cannot lock such a path has no other holder either."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
    finally:
        os.close(descriptor)


def disk_full() -> ResourceExhausted:
    return ResourceExhausted("the disk of the server's state directory is full", "DISK_FULL")


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise disk_full() from None
        message = f"the server cannot write to its state directory: {error.strerror}"
        raise exhaustion(error) or Internal(message, "DISK_FAILED") from None
