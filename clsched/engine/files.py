"""The source that reads a file under the data root."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager

import numpy as np

from clsched.device import Buffer
from clsched.engine.spec import Source
from clsched.labels import Attrs, Axes
from clsched.limits import CHUNK_BYTES, MIB
from clsched.queue.device_job import DeviceJob
from clsched.store.clients import Tenant
from clsched.store.files import DataRoot
from clsched.tasks import wait_out
from clsched.tensor import Shape, raw_bytes
from clsched.view import Box, View, box_shape, whole_box

_SLAB_BYTES = 4 * MIB
_DECODED_BYTES = 16 * MIB  # A piece of a chunked file is larger, so that its rows make long uploads.
_THREADS = 4
_UPLOADS_IN_FLIGHT = 16


class FileSource(Source):
    """A tensor in a file under the data root, which is decoded piece by piece on other threads."""

    croppable = True
    axes: Axes
    """The labels of the whole tensor. Like `attrs`, they are known once `inspect` has returned."""
    attrs: Attrs

    def __init__(self, root: DataRoot, tenant: Tenant, path: str, key: str | None) -> None:
        self._root, self._tenant, self._path, self._key = root, tenant, path, key

    async def inspect(self) -> None:
        reader = self._reader = await asyncio.to_thread(
            lambda: self._root.open(self._tenant, self._path).one(self._key)
        )
        self.info, self.axes, self.attrs = reader.info, reader.axes, reader.attrs
        self.order = None if reader.order == tuple(range(reader.info.ndim)) else reader.order
        self._box = whole_box(reader.info.shape)

    def crop(self, box: Box) -> None:
        self._box = box

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        reader = self._reader
        chunk_size = math.prod(reader.chunk)
        large = chunk_size * reader.info.dtype.itemsize > _DECODED_BYTES
        turn: AbstractAsyncContextManager[None] = self._root.large_chunks if large else contextlib.nullcontext()
        pieces = reader.pieces(self._box, _SLAB_BYTES if chunk_size == 1 else _DECODED_BYTES)

        async def work(*_: int) -> None:
            for piece, place in pieces:
                async with turn:
                    await self._move(device_job, buffer, piece, place)

        # Each worker counts as one of the job's pieces in flight, which bounds the memory of a job with many files.
        await device_job.in_pieces(1 if reader.sequential else _THREADS, work, 1)

    async def _move(self, device_job: DeviceJob, buffer: Buffer, piece: Box, place: tuple[slice, ...]) -> None:
        """The buffer, and so the piece, has its axes in the file's order."""
        order, dtype = self._reader.order, self.info.dtype
        shape = tuple(len(piece[a]) for a in order)
        async with _host_memory(device_job, math.prod(shape) * dtype.itemsize) as memory:
            out = np.frombuffer(memory, dtype).reshape(shape).transpose(np.argsort(order))
            decoded = asyncio.ensure_future(asyncio.to_thread(self._reader.read, piece, out))
            decoded.add_done_callback(asyncio.Future.exception)  # An error that loses to a cancellation needs no log.
            await wait_out(decoded)  # The thread writes to the memory until it ends, even if the job is cancelled.
            decoded.result()
            whole = box_shape(self._box)
            runs = _runs(tuple(whole[a] for a in order), tuple(place[a].start for a in order), shape, dtype.itemsize)
            await _upload(device_job, buffer, memory, runs)


def _runs(whole: Shape, corner: Shape, shape: Shape, itemsize: int) -> Iterator[tuple[int, int]]:
    """The offset and the size in bytes of each contiguous run that a box has in a row-major tensor."""
    strides = [stride * itemsize for stride in View.contiguous(whole).strides]
    inner = max((a for a in range(len(shape)) if shape[a] != whole[a]), default=0)
    start = sum(position * stride for position, stride in zip(corner, strides, strict=True))
    for index in itertools.product(*map(range, shape[:inner])):
        yield (
            start + sum(n * stride for n, stride in zip(index, strides, strict=False)),
            math.prod(shape[inner:]) * itemsize,
        )


@contextlib.asynccontextmanager
async def _host_memory(device_job: DeviceJob, nbytes: int) -> AsyncIterator[memoryview]:
    yield raw_bytes(np.empty(nbytes, np.uint8))


async def _upload(device_job: DeviceJob, buffer: Buffer, memory: memoryview, runs: Iterator[tuple[int, int]]) -> None:
    """Writes the memory's bytes, in order, to those runs of the buffer."""

    def parts() -> Iterator[tuple[int, memoryview]]:
        end = 0
        for offset, size in runs:
            run, end = memory[end : end + size], end + size
            yield from ((offset + at, run[at : at + CHUNK_BYTES]) for at in range(0, size, CHUNK_BYTES))

    left = parts()
    while batch := list(itertools.islice(left, _UPLOADS_IN_FLIGHT)):
        for step in [device_job.upload(buffer, offset, data) for offset, data in batch]:
            await step
