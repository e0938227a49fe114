"""Tensors whose elements simply follow each other, in a file or in a compressed stream."""

import bz2
import contextlib
import gzip
import io
import os
import threading
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from clsched.boxes import Box
from clsched.formats.disk import File
from clsched.formats.reader import Reader, tensor_info
from clsched.limits import KIB, MIB
from clsched.tensor import Array, DType, Shape, raw_bytes
from clsched.view import View

_SPAN_BYTES = MIB  # Scattered elements are picked from reads of at most this size.
_GAP_BYTES = 16 * KIB  # Reading across a smaller gap is quicker than another call.
_CURSORS = 4


class Compressed:
    """Compressed bytes, which can only be decoded from the start. Some cursors are kept, so that a read can go on."""

    def __init__(self, file: File, start: Callable[[], Any]) -> None:
        self.file, self.start = file, start
        self._cursors: list[BinaryIO] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def opened(self, position: int) -> Iterator[BinaryIO]:
        """A cursor at or before the position, for this thread alone."""
        with self._lock:
            cursor = max((c for c in self._cursors if c.tell() <= position), key=lambda c: c.tell(), default=None)
            if cursor is not None:
                self._cursors.remove(cursor)
        with self.file.opened():  # A cursor may hold all that is wanted, and so would not notice a change.
            yield (cursor := cursor or self.start())
        with self._lock:
            self._cursors = [*self._cursors, cursor][-_CURSORS:]


def decompressed(file: File) -> File | Compressed:
    """The file's bytes, decoded if its name says that they are compressed."""
    module: Any = {".gz": gzip, ".bz2": bz2}.get(file.path.suffix.lower())
    return Compressed(file, lambda: module.open(file.stream())) if module else file


def head(source: File | Compressed, size: int) -> bytes:
    """The first bytes. No cursor is kept, since most members of an archive are only ever listed."""
    with source.start() if isinstance(source, Compressed) else source.opened() as stream:
        return bytes(stream.read(size))


class Raw(Reader):
    """Row-major elements from an offset on. `dtype` has the file's byte order."""

    def __init__(self, source: File | Compressed, offset: int, shape: Shape, dtype: DType) -> None:
        file = source if isinstance(source, File) else source.file
        super().__init__(file.disk, file.name, tensor_info(shape, dtype))
        self._source, self._offset, self._dtype, self._end = source, offset, dtype, offset + self.info.nbytes
        self._strides = [stride * dtype.itemsize for stride in View.contiguous(self.info.shape).strides]
        self.sequential = source is not file
        if not self.sequential:
            file.require(self._end)

    def fill(self, box: Box, out: Array) -> None:
        start = self._offset + sum(span[0] * stride for span, stride in zip(box, self._strides, strict=True))
        steps = [span.step * stride * (len(span) > 1) for span, stride in zip(box, self._strides, strict=True)]
        source = self._source
        with source.opened(start) if isinstance(source, Compressed) else source.opened() as stream:
            self._gather(stream, start, steps, out)
            if self.sequential and stream.tell() == self._end:
                stream.read(_SPAN_BYTES)  # The checksum is verified at the stream's end.

    def _gather(self, stream: BinaryIO, start: int, steps: list[int], out: Array) -> None:
        """Fills `out`, whose elements lie `steps` bytes apart along each axis."""
        reaches = [(size - 1) * step for size, step in zip(out.shape, steps, strict=True)]
        span = sum(reaches) + out.itemsize
        if span == out.nbytes and out.flags.c_contiguous:
            _read_into(stream, start, raw_bytes(out))
            if not self._dtype.isnative:
                out.byteswap(inplace=True)
            return
        axis = next(a for a, size in enumerate(out.shape) if size > 1)
        sparse = steps[axis] - (span - reaches[axis]) > _GAP_BYTES
        if span <= _SPAN_BYTES and not sparse:
            _read_into(stream, start, raw_bytes(data := np.empty(span, np.uint8)))
            out[...] = np.ndarray(out.shape, self._dtype, data, strides=steps)
            return
        run = out.nbytes // out.shape[axis]
        if run == span - reaches[axis] and sparse and out.flags.c_contiguous and self._dtype.isnative:
            for row, at in enumerate(range(0, len(memory := raw_bytes(out)), run)):
                _read_into(stream, start + row * steps[axis], memory[at : at + run])
            return
        count = 1 if sparse else max(1, _SPAN_BYTES // steps[axis])
        for first in range(0, out.shape[axis], count):
            part = out[(*[slice(None)] * axis, slice(first, first + count))]
            self._gather(stream, start + first * steps[axis], steps, part)


def _read_into(stream: Any, start: int, memory: memoryview) -> None:
    if isinstance(stream, zipfile.ZipExtFile):
        # From Python 3.12 on, seeking in a stored member turns off its checksum.
        while (gap := start - stream.tell()) > 0 and stream.read(min(gap, _SPAN_BYTES)):
            pass
    if not (is_plain := isinstance(stream, io.FileIO)):
        stream.seek(start)
    while memory:
        if not (count := os.preadv(stream.fileno(), [memory], start) if is_plain else stream.readinto(memory)):
            raise ValueError("it is truncated: the data ends before all that its header promises")
        memory, start = memory[count:], start + count
