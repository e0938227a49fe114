"""The files of a state directory that hold tensors' data. Each is written once, and never changed.

A segment is the elements of one box in row-major order, and then a checksum for each 256 KiB of them. The checksums are
seeded by the file's name and box, so a file in the wrong place is as damaged as one with wrong bytes.
"""

import contextlib
import errno
import json
import logging
import os
import re
import secrets
import shutil
import threading
import weakref
from collections.abc import Container, Iterator
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import xxhash

from clsched.boxes import box_size
from clsched.errors import Error, Internal, ResourceExhausted, exhaustion
from clsched.limits import KIB, MIB
from clsched.tensor import Array, raw_bytes
from clsched.view import Box

log = logging.getLogger(__name__)

SPAN_BYTES = 256 * KIB

_CHECKSUM_BYTES = 8
_CATALOG_ROOM_BYTES = 2 * MIB  # Segments leave this much of the disk, since even a deletion must write to the catalog.
_NAME = re.compile(r"[0-9a-f]{32}")


class Segment:
    """Its file is deleted when nothing refers to it any more, since an old version's reader may outlast its tensor."""

    __slots__ = ("__weakref__", "_checksums", "_folder", "box", "name", "nbytes", "seed")

    def __init__(self, folder: "SegmentFolder", box: Box, itemsize: int, name: str = "") -> None:
        """Without a name it is a new one, which `extend` and then `seal` write."""
        self._folder, self.box, self.name = folder, box, name or secrets.token_hex(16)
        self.nbytes = box_size(box) * itemsize
        self.seed = seed_of(self.name, encode_box(box))
        self._checksums = b""
        weakref.finalize(self, folder.unwanted.put, self.name).atexit = False

    def extend(self, data: memoryview) -> None:
        """Blocks. All parts but the last are whole spans."""
        self._checksums += self._checksum(data, len(self._checksums) // _CHECKSUM_BYTES)
        with writing(), (self._folder.path / self.name).open("ab") as file:
            file.write(data)

    def seal(self) -> None:
        """Blocks until the file is on the disk."""
        with writing(), (self._folder.path / self.name).open("ab") as file:
            file.write(self._checksums)
            file.flush()
            os.fsync(file.fileno())
            disk = shutil.disk_usage(self._folder.path)
        if disk.total and disk.free < _CATALOG_ROOM_BYTES:  # Some network file systems report only zeros.
            raise disk_full()
        self._checksums = b""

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
        self._deleter = threading.Thread(target=self._delete, name="clsched-delete", daemon=True)
        self._deleter.start()

    def names(self) -> list[str]:
        return list(filter(_NAME.fullmatch, os.listdir(self.path)))  # noqa: PTH208

    def sweep(self, wanted: Container[str]) -> None:
        """Blocks. Deletes what a crash left behind."""
        for name in self.names():
            if name not in wanted:
                (self.path / name).unlink()

    def close(self) -> None:
        """Blocks. From here on no file is deleted, so that the tensors can be dropped from memory."""
        self.unwanted.put(None)
        self._deleter.join()

    def _delete(self) -> None:
        while name := self.unwanted.get():
            with contextlib.suppress(OSError):  # The next start tries again.
                (self.path / name).unlink()


def seed_of(name: str, box: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{name}{box}".encode()) >> 1


def encode_box(box: Box) -> str:
    """It must not be cached: ranges of one element are equal whatever their steps, and checksums depend on the text."""
    return json.dumps([[span.start, len(span), span.step] for span in box], separators=(",", ":"))


@lru_cache(1024)  # Many tensors have the same boxes, and a start goes through them all.
def decode_box(text: str) -> Box:
    return tuple(range(start, start + count * step, step) for start, count, step in json.loads(text))


def sync_folder(path: Path) -> None:
    """Makes the names in it durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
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
