"""The source that reads a file under the data root."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager
from functools import partial

import numpy as np

from clsched.boxes import box_size
from clsched.device import Buffer
from clsched.engine.spec import Source
from clsched.errors import InvalidArgument
from clsched.formats import FileTensors, Reader
from clsched.formats.reader import part_of
from clsched.labels import Labels
from clsched.limits import CHUNK_BYTES, KIB, MIB, PIECE_BYTES
from clsched.queue.device_job import DeviceJob, succeeded
from clsched.queue.worker import DISK_THREADS
from clsched.store.clients import Tenant
from clsched.store.files import DataRoot
from clsched.tasks import in_thread, together
from clsched.tensor import Array, Shape, raw_bytes
from clsched.view import Box, View, box_shape, whole_box

_DECODED_BYTES = 16 * MIB, 64 * MIB, 256 * MIB  # The sizes to try for a piece of a chunked file.
_LONG_RUN_BYTES = 32 * KIB  # An upload costs about as much as copying this.
_MAPPED_PIECE_BYTES = 32 * MIB
_DECODERS = 4
_UPLOADS_IN_FLIGHT = 16

Place = tuple[slice, ...]
Uploads = list["asyncio.Future[None]"]


class JobFiles:
    """The files of one job. Each is opened once, so that all of its tensors come from one version."""

    def __init__(self, root: DataRoot, tenant: Tenant) -> None:
        self.root, self._tenant = root, tenant
        self._opened: dict[tuple[str, bool], tuple[FileTensors, str]] = {}
        self._uninspected: list[FileSource] = []

    def source(self, path: str, key: str | None, version: str, raw: bool) -> Source:
        self._uninspected.append(source := FileSource(self, path, key, version, raw))
        return source

    async def inspect(self) -> None:
        """Reads the headers of all sources in one call on a thread, since a checkpoint has hundreds."""

        def read_headers() -> None:
            for source in self._uninspected:
                source.read_header()

        try:
            if self._uninspected:
                await asyncio.to_thread(read_headers)
        finally:  # After a cancellation, this stops the thread.
            self._uninspected.clear()

    def reader(self, path: str, key: str | None, version: str, raw: bool) -> Reader:
        """Blocks."""
        if (path, raw) not in self._opened:
            contents = self.root.open(self._tenant.name, path, raw=raw)
            self._opened[path, raw] = contents, contents.disk.version
        contents, found = self._opened[path, raw]
        if version not in ("", found):
            raise InvalidArgument(f"{contents.name} has changed since it was inspected", "FILE_CHANGED")
        return contents.one(key).pinned()


class FileSource(Source):
    """A tensor in a file under the data root, which is decoded piece by piece on other threads."""

    croppable = True

    def __init__(self, files: JobFiles, path: str, key: str | None, version: str, raw: bool) -> None:
        self._files, self._which = files, (path, key, version, raw)

    async def inspect(self) -> None:
        await self._files.inspect()

    def read_header(self) -> None:
        """Blocks."""
        reader = self._reader = self._files.reader(*self._which)
        self.info, self.labels = reader.info, Labels.of(reader.axes, reader.attrs)
        self._box, (self._order, self._piece_bytes) = whole_box(reader.info.shape), _layout(reader)
        self.order = None if self._order == tuple(range(reader.info.ndim)) else self._order

    def crop(self, box: Box) -> None:
        self._box = box

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        if not _is_plain(self._reader):
            await self._decode(device_job, buffer)
        elif device_job.worker.device.kind == "cpu" and buffer.nbytes:
            await self._read_mapped(device_job, buffer)
        else:
            await self._read_staged(device_job, buffer)

    async def _read_mapped(self, device_job: DeviceJob, buffer: Buffer) -> None:
        pieces = self._reader.pieces(self._box, _MAPPED_PIECE_BYTES, self._order)

        async def work(whole: Array) -> None:
            for piece, place in pieces:
                async with device_job.disk_thread() as thread:
                    await in_thread(partial(self._reader.read, piece, part_of(whole, place)), thread)

        async with device_job.mapped(buffer) as memory:
            await together(work(self._array(memory, self._box)) for _ in _readers(buffer, _MAPPED_PIECE_BYTES))

    async def _read_staged(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """A thread reads its next piece while the last one crosses the bus."""
        pieces = self._reader.pieces(self._box, self._piece_bytes, self._order)

        async def work() -> None:
            earlier = Uploads()
            for piece, place in pieces:
                async with device_job.disk_thread() as thread, device_job.staging(uploads := Uploads()) as memory:
                    uploads += await self._move(device_job, buffer, piece, place, memory, thread)
                await succeeded(earlier)
                earlier = uploads
            await succeeded(earlier)

        await together(work() for _ in _readers(buffer, self._piece_bytes))

    async def _decode(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Decoding is slow, so it takes ordinary memory, and leaves the staging memory to other transfers."""
        reader = self._reader
        pieces = reader.pieces(self._box, self._piece_bytes, self._order)
        large = max(reader.chunk_bytes, self._piece_bytes) > _DECODED_BYTES[0]
        turn: AbstractAsyncContextManager[None] = self._files.root.large_pieces if large else contextlib.nullcontext()

        async def work(*_: int) -> None:
            for piece, place in pieces:
                async with turn:
                    await succeeded(await self._move(device_job, buffer, piece, place))

        # Each worker counts as one of the job's pieces in flight, which bounds the memory of a job with many files.
        await device_job.in_pieces(1 if reader.sequential or buffer.nbytes <= PIECE_BYTES else _DECODERS, work, 1)

    def _array(self, memory: memoryview, box: Box) -> Array:
        """The memory as that box, with its axes laid out in the buffer's order."""
        shape = [len(box[axis]) for axis in self._order]
        return np.frombuffer(memory, self.info.dtype).reshape(shape).transpose(np.argsort(self._order))

    async def _move(
        self,
        device_job: DeviceJob,
        buffer: Buffer,
        piece: Box,
        place: Place,
        pinned: memoryview | None = None,
        thread: Executor | None = None,
    ) -> Uploads:
        """Reads a piece and uploads it. Gives the last uploads, which have yet to end."""
        order, dtype = self._order, self.info.dtype
        nbytes = box_size(piece) * dtype.itemsize
        memory = raw_bytes(np.empty(nbytes, np.uint8)) if pinned is None else pinned[:nbytes]
        await in_thread(partial(self._reader.read, piece, self._array(memory, piece)), thread)
        parts = _parts(memory, _runs(self._box, place, order, dtype.itemsize), nbytes if pinned else CHUNK_BYTES)
        uploads = Uploads()
        while batch := list(itertools.islice(parts, _UPLOADS_IN_FLIGHT)):
            await succeeded(uploads)
            uploads = [device_job.upload(buffer, offset, data, pinned=bool(pinned)) for offset, data in batch]
        return uploads


def _readers(buffer: Buffer, piece_bytes: int) -> range:
    return range(0, buffer.nbytes, piece_bytes)[:DISK_THREADS]


def _is_plain(reader: Reader) -> bool:
    return reader.chunk_bytes == reader.info.dtype.itemsize and not reader.sequential


def _layout(reader: Reader) -> tuple[tuple[int, ...], int]:
    """The order of the axes in the device's buffer, and the bytes of a piece, such that pieces make long uploads.

    Chunks that are thin along the last axis, such as planes across it, are laid one after another for the device to
    permute. That takes its memory twice, so it is the last resort.
    """
    box, itemsize = whole_box(reader.info.shape), reader.info.dtype.itemsize
    if reader.chunk_bytes == itemsize or not reader.info.size:
        return reader.order, PIECE_BYTES
    whole_axes_last = tuple(sorted(reader.order, key=lambda a: reader.chunk[a] >= len(box[a])))
    for order, nbytes in itertools.product((reader.order, whole_axes_last), _DECODED_BYTES):
        _, place = next(reader.pieces(box, nbytes, order))
        if next(_runs(box, place, order, itemsize))[1] >= min(_LONG_RUN_BYTES, reader.info.nbytes):
            return order, nbytes
    return reader.order, _DECODED_BYTES[-1]


def _runs(box: Box, place: Place, order: Shape, itemsize: int) -> Iterator[tuple[int, int]]:
    """The offset and the size in bytes of each contiguous run of a piece, where the box lies in that order of axes."""
    whole, shape = [box_shape(box)[a] for a in order], [place[a].stop - place[a].start for a in order]
    strides = [stride * itemsize for stride in View.contiguous(tuple(whole)).strides]
    inner = max((a for a in range(len(shape)) if shape[a] != whole[a]), default=0)
    start = sum(place[a].start * stride for a, stride in zip(order, strides, strict=True))
    size = math.prod(shape[inner:]) * itemsize
    for index in itertools.product(*map(range, shape[:inner])):
        yield start + sum(n * stride for n, stride in zip(index, strides, strict=False)), size


def _parts(memory: memoryview, runs: Iterator[tuple[int, int]], most: int) -> Iterator[tuple[int, memoryview]]:
    """The memory's bytes in order, each part with its offset in the buffer."""
    end = 0
    for offset, size in runs:
        run, end = memory[end : end + size], end + size
        yield from ((offset + at, run[at : at + most]) for at in range(0, size, most))
