"""Bringing boxes of files to the device: into a job's own buffer, or into the pages of cached blocks."""

import asyncio
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from clsched.boxes import (
    Box,
    box_shape,
    box_size,
    cell_count,
    cells,
    hull,
    index_of,
    overlap,
    part_at,
    pieces,
    view_of,
    whole_box,
)
from clsched.device import Buffer
from clsched.limits import MIB, PIECE_BYTES
from clsched.queue.cache import CachedBlock
from clsched.queue.device_job import DeviceJob, succeeded
from clsched.queue.threads import DISK_THREADS
from clsched.queue.transfers import Layer
from clsched.region import Region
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


class _Lack(NamedTuple):
    """Whole pages around those that a job wants of one piece of a block, and that the device lacks."""

    wanted: Wanted
    piece: Box
    box: Box


async def fetch(device_job: DeviceJob, backing: Backing, box: Box, buffer: Buffer, region: Region) -> None:
    """Fills a buffer with a box, which may have steps, or at least with what lies in the region."""
    # About half of a job's memory is being filled at a time.
    most = _piece_bytes(backing, max(buffer.nbytes, device_job.booking.need // 2))
    parts = pieces(box, backing.chunk, most // backing.chunk_bytes, backing.order)
    parts = (part for piece in parts for part in near(backing, piece, region)) if region else parts

    async def upload(piece: Box) -> None:
        async with backing.turn(device_job.waiter), device_job.disk_thread() as thread:
            uploads = await _transfer(device_job, thread, backing, piece, [Layer(box, buffer)])
        await succeeded(uploads)

    async def read_into(array: Array, piece: Box) -> None:
        async with backing.turn(device_job.waiter), device_job.disk_thread() as thread:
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
    """Returns when the device has those boxes, all of one grid. Jobs that want the same page read it once."""
    missing = [each for each in wanted if not each.block.complete and not _pages(*each).all()]
    cache, missed = device_job.worker.cache, len({each.block for each in missing})
    cache.misses += missed
    cache.hits += len({each.block for each in wanted}) - missed
    if not missing:
        return
    grid, parts = missing[0].grid, itertools.chain.from_iterable(map(_pieces, missing))
    backing, page = grid.backing, grid.page_and_piece[0]
    assert backing
    if backing.sequential:
        parts = itertools.chain(sorted(parts, key=lambda part: [part[1][axis].start for axis in backing.order]))
    itemsize, pages = backing.info.dtype.itemsize, sum(cell_count(each.block.box, page, each.box) for each in missing)
    most = _piece_bytes(backing, pages * math.prod(page) * itemsize) // itemsize

    async def work(run: list[_Lack]) -> None:
        await _load_run(device_job, backing, run)
        await asyncio.sleep(0)  # Thousands of pieces in a row may be there already, and need no other await.

    await for_each(_runs(itertools.starmap(_lack, parts), most), work, 1 if backing.sequential else _READERS)


def _piece_bytes(backing: Backing, nbytes: int) -> int:
    """The threads share so many bytes. Each piece costs the loop and the reader some time."""
    threads = 1 if backing.sequential or backing.parallel else DISK_THREADS
    return min(max(nbytes // threads, _LEAST_PIECE_BYTES), PIECE_BYTES)


def _pieces(wanted: Wanted) -> Iterator[tuple[Wanted, Box]]:
    for piece in cells(wanted.block.box, wanted.grid.page_and_piece[1], wanted.box):
        yield Wanted(wanted.grid, wanted.block, overlap(wanted.box, piece) or ()), piece


def _runs(lacks: Iterable[_Lack | None], most: float) -> Iterator[list[_Lack]]:
    """Neighbours that make one box of up to so many elements. A piece that lacks nothing ends a run."""
    run, around = list[_Lack](), Box()
    for lack in lacks:
        both = hull([around, lack.box]) if lack and run else ()
        if lack and run and box_size(around) + box_size(lack.box) == box_size(both) <= most:
            run, around = [*run, lack], both
            continue
        if run or not lack:
            yield run
        run, around = ([lack], lack.box) if lack else ([], ())
    yield run


async def _load_run(device_job: DeviceJob, backing: Backing, lacks: list[_Lack]) -> None:
    while lacks:
        # Pieces are claimed only once they have a thread, so an urgent job never waits for one that stands in a queue.
        async with backing.turn(device_job.waiter), device_job.disk_thread() as thread:
            lacks = [own for lack in lacks if (own := _lack(lack.wanted, lack.piece))]
            if run := next(_runs((each for each in lacks if each.piece not in each.wanted.block.loading), math.inf)):
                await _fill_pages(device_job, thread, backing, run)
                lacks = [lack for lack in lacks if lack not in run]
                continue
        for lack in lacks:
            if loading := lack.wanted.block.loading.get(lack.piece):
                with device_job.waiter.waiting_for("the disk"):
                    await loading.wait()


async def _fill_pages(device_job: DeviceJob, thread: Executor, backing: Backing, run: list[_Lack]) -> None:
    ended, targets = asyncio.Event(), []
    for (_, block, _), piece, box in run:
        assert block.buffer
        block.loading[piece] = ended
        targets.append(Layer(block.box, block.buffer, box))

    def end() -> None:
        for lack in run:
            lack.wanted.block.loading.pop(lack.piece, None)
        ended.set()

    try:
        await succeeded(await _transfer(device_job, thread, backing, hull(lack.box for lack in run), targets))
    except BaseException:
        device_job.when_idle(end)
        raise
    end()
    for (grid, block, _), _, box in run:
        if not block.complete:
            _pages(grid, block, box)[...] = True
            block.complete = bool(_pages(grid, block, block.box).all())


async def _transfer(
    device_job: DeviceJob, thread: Executor, backing: Backing, box: Box, targets: Sequence[Layer]
) -> "list[asyncio.Future[None]]":
    """Reads a box into pinned memory, and gives its uploads. One that is too large for that is decoded first."""
    dtype, decoded, uploads = backing.info.dtype, None, list["asyncio.Future[None]"]()
    if box_size(box) * dtype.itemsize > PIECE_BYTES:
        await in_thread(partial(backing.read, box, decoded := np.empty(box_shape(box), dtype)), thread)
    ones, order = (1,) * len(box), range(len(box))
    for part in [box] if decoded is None else pieces(box, ones, PIECE_BYTES // dtype.itemsize, order):
        async with device_job.staging(uploads) as pinned:
            memory = pinned[: box_size(part) * dtype.itemsize]
            out, views = np.frombuffer(memory, dtype).reshape(box_shape(part)), []
            if decoded is None:
                await in_thread(partial(backing.read, part, out), thread)
            else:
                await in_thread(partial(np.copyto, out, decoded[index_of(part, box)]), thread)
            for holder, buffer, shown in targets:
                if (own := part if shown is None else overlap(part, shown)) is not None:
                    source, view = (view_of(own, each).in_bytes(dtype.itemsize) for each in (part, holder))
                    views.append((source, buffer, view))
            uploads.append(device_job.upload_views(memory, views))
    return uploads


def _lack(wanted: Wanted, piece: Box) -> _Lack | None:
    """It reaches no further than the tensor's last row."""
    grid, block, box = wanted
    if block.complete or (had := np.count_nonzero(pages := _pages(*wanted))) == pages.size:
        return None
    assert grid.backing
    spans = []
    for axis, (span, own, size) in enumerate(zip(box, block.box, grid.page_and_piece[0], strict=True)):
        others = tuple(other for other in range(pages.ndim) if other != axis)
        low, high = np.flatnonzero(~pages.all(others))[[0, -1]].tolist() if had else (0, pages.shape[axis] - 1)
        first, end = span[0] - (span[0] - own.start) % size, min(own.stop, grid.backing.info.shape[axis])
        spans.append(range(first + low * size, min(first + (high + 1) * size, end)))
    return _Lack(wanted, piece, tuple(spans))


def _pages(grid: Grid, block: CachedBlock, box: Box) -> Array:
    """A view of the flags of the pages that lie around the box, up to the tensor's last row."""
    assert grid.backing
    if (inside := overlap(box, whole_box(grid.backing.info.shape))) is None:
        return np.ones(0, bool)
    page = grid.page_and_piece[0]
    if block.pages is None:
        block.pages = np.zeros([-(-len(span) // size) for span, size in zip(block.box, page, strict=True)], bool)
    spans = zip(inside, block.box, page, strict=True)
    places = (range((s[0] - own.start) // size, (s[-1] - own.start) // size + 1) for s, own, size in spans)
    return part_at(block.pages, tuple(places))
