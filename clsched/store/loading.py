"""Bringing boxes of files to the device: into a job's own buffer, or into the pages of cached blocks."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from clsched.boxes import Box, box_shape, box_size, cells, index_of, overlap, part_at, pieces, view_of, whole_box
from clsched.device import Buffer
from clsched.limits import MIB, PIECE_BYTES
from clsched.queue.cache import CachedBlock
from clsched.queue.device_job import DeviceJob, succeeded
from clsched.queue.transfers import Layer
from clsched.queue.worker import DISK_THREADS
from clsched.region import EVERYWHERE, Region
from clsched.store.backing import Backing
from clsched.store.grid import Grid
from clsched.tasks import for_each, in_thread
from clsched.tensor import Array

_LEAST_PIECE_BYTES = MIB  # A smaller one is not worth another thread.
_READERS = DISK_THREADS + 2  # So the threads read on while some pieces cross the bus.


class Wanted(NamedTuple):
    grid: Grid
    block: CachedBlock
    """The job pins it."""
    box: Box
    """It may have steps."""


async def fetch(device_job: DeviceJob, backing: Backing, box: Box, buffer: Buffer, region: Region = EVERYWHERE) -> None:
    """Fills a buffer with a box, which may have steps, or at least with what lies in the region."""
    # About half of a job's memory is being filled at a time, and the threads share that. Each piece costs the loop.
    nbytes = max(buffer.nbytes, device_job.booking.need // 2)
    most = min(max(nbytes // (1 if backing.sequential else DISK_THREADS), _LEAST_PIECE_BYTES), PIECE_BYTES)
    parts = pieces(box, backing.chunk, most // backing.chunk_bytes, backing.order)
    parts = (part for piece in parts for part in near(backing, piece, region)) if region else parts

    async def upload(piece: Box) -> None:
        async with backing.turn(), device_job.disk_thread() as thread:
            uploads = await _transfer(device_job, thread, backing, piece, Layer(box, buffer))
        await succeeded(uploads)

    async def read_into(array: Array, piece: Box) -> None:
        async with backing.turn(), device_job.disk_thread() as thread:
            await in_thread(partial(backing.read, piece, array[index_of(piece, box)]), thread)

    if device_job.worker.device.kind == "cpu" and buffer.nbytes:
        async with device_job.mapped(buffer) as memory:
            array = np.frombuffer(memory, backing.info.dtype).reshape(box_shape(box))
            await for_each(parts, partial(read_into, array), 1 if backing.sequential else DISK_THREADS)
    else:
        await for_each(parts, upload, 1 if backing.sequential else _READERS)


def near(backing: Backing, box: Box, region: Region) -> list[Box]:
    """The box, or only those of its chunks that the region touches."""
    if not region or not (grain := backing.grain).skips:
        return [box]
    chunks = list(pieces(box, grain.chunk, 1, backing.order)) if region.touches(box) else []
    touched = [chunk for chunk in chunks if region.touches(chunk)]
    return [box] if chunks and len(touched) == len(chunks) else touched


async def load(device_job: DeviceJob, wanted: Sequence[Wanted]) -> None:
    """Returns when the device has those boxes, all of one tensor. Jobs that want the same page read it once."""
    missing = [each for each in wanted if not each.block.complete and _missing(*each) is not None]
    cache, missed = device_job.worker.cache, len({each.block for each in missing})
    cache.misses += missed
    cache.hits += len({each.block for each in wanted}) - missed
    if not missing:
        return
    backing, parts = missing[0].grid.backing, itertools.chain.from_iterable(map(_pieces, missing))
    assert backing
    if backing.sequential:
        parts = itertools.chain(sorted(parts, key=lambda part: [part[0][axis].start for axis in backing.order]))

    async def work(part: tuple[Box, Wanted]) -> None:
        await _load_piece(device_job, *part)
        await asyncio.sleep(0)  # Thousands of pieces in a row may be there already, and need no other await.

    await for_each(parts, work, 1 if backing.sequential else DISK_THREADS)


def _pieces(wanted: Wanted) -> Iterator[tuple[Box, Wanted]]:
    for piece in cells(wanted.block.box, wanted.grid.page_and_piece[1], wanted.box):
        yield piece, wanted._replace(box=overlap(wanted.box, piece) or ())


async def _load_piece(device_job: DeviceJob, piece: Box, wanted: Wanted) -> None:
    grid, block, _ = wanted
    while _missing(*wanted) is not None:
        if piece in block.loading:
            await block.loading[piece].wait()
            continue
        # The piece is claimed only once it has a thread, so an urgent job never waits for one that stands in a queue.
        assert grid.backing
        async with grid.backing.turn(), device_job.disk_thread() as thread:
            if piece in block.loading or (box := _missing(*wanted)) is None:
                continue
            assert block.buffer
            block.loading[piece] = asyncio.Event()
            try:
                await succeeded(await _transfer(device_job, thread, grid.backing, box, Layer(block.box, block.buffer)))
            except BaseException:
                device_job.when_idle(lambda: block.loading.pop(piece).set())
                raise
            block.loading.pop(piece).set()
            if not block.complete:
                _pages(grid, block, box)[...] = True
                block.complete = _missing(grid, block, block.box) is None


async def _transfer(
    device_job: DeviceJob, thread: Executor, backing: Backing, box: Box, target: Layer
) -> "list[asyncio.Future[None]]":
    """Reads a box into pinned memory, and gives its uploads. One that is too large for that is decoded first."""
    dtype, decoded, uploads = backing.info.dtype, None, list["asyncio.Future[None]"]()
    if box_size(box) * dtype.itemsize > PIECE_BYTES:
        await in_thread(partial(backing.read, box, decoded := np.empty(box_shape(box), dtype)), thread)
    ones, order = (1,) * len(box), range(len(box))
    for part in [box] if decoded is None else pieces(box, ones, PIECE_BYTES // dtype.itemsize, order):
        async with device_job.staging(uploads) as pinned:
            memory = pinned[: box_size(part) * dtype.itemsize]
            out = np.frombuffer(memory, dtype).reshape(box_shape(part))
            if decoded is None:
                await in_thread(partial(backing.read, part, out), thread)
            else:
                await in_thread(partial(np.copyto, out, decoded[index_of(part, box)]), thread)
            view = view_of(part, target.box).in_bytes(dtype.itemsize)
            uploads.append(device_job.upload_view(target.buffer, view, memory))
    return uploads


def _missing(grid: Grid, block: CachedBlock, box: Box) -> Box | None:
    """A box of whole pages around those that this one touches and the device lacks, up to the tensor's last row."""
    assert grid.backing
    whole = whole_box(grid.backing.info.shape)
    if block.complete or (inside := overlap(box, whole)) is None or (pages := _pages(grid, block, inside)).all():
        return None
    spans = []
    for axis, (span, own, size) in enumerate(zip(inside, block.box, grid.page_and_piece[0], strict=True)):
        lacking = np.flatnonzero(~pages.all(axis=tuple(other for other in range(pages.ndim) if other != axis)))
        first = span[0] - (span[0] - own.start) % size
        spans.append(range(first + int(lacking[0]) * size, min(first + (int(lacking[-1]) + 1) * size, own.stop)))
    return overlap(tuple(spans), whole)


def _pages(grid: Grid, block: CachedBlock, box: Box) -> Array:
    """A view of the flags of the pages that lie around the box."""
    page = grid.page_and_piece[0]
    if block.pages is None:
        block.pages = np.zeros([-(-len(span) // size) for span, size in zip(block.box, page, strict=True)], bool)
    spans = zip(box, block.box, page, strict=True)
    places = (range((s[0] - own.start) // size, (s[-1] - own.start) // size + 1) for s, own, size in spans)
    return part_at(block.pages, tuple(places))
