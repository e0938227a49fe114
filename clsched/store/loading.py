"""Bringing the pages of cached blocks to the device, from their files."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from clsched.boxes import box_size, cells, overlap, run_shape, view_of
from clsched.device import Buffer
from clsched.formats.reader import part_of
from clsched.limits import MIB, PIECE_BYTES
from clsched.queue.cache import CachedBlock
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import DISK_THREADS
from clsched.store.backing import Backing
from clsched.store.grid import Grid
from clsched.tasks import in_thread, together
from clsched.tensor import Array, Shape
from clsched.view import Box, View, box_shape, whole_box

_HOST_BYTES = 64 * MIB  # Of the chunks that one job decodes at once, unless a single one is larger.


class Wanted(NamedTuple):
    grid: Grid
    block: CachedBlock
    """The job has it in use."""
    box: Box
    """It may have steps."""


async def load(device_job: DeviceJob, wanted: Sequence[Wanted]) -> None:
    """Returns when the device has those boxes, all of one tensor. Jobs that want the same page read it once."""
    missing = [each for each in wanted if not each.block.complete and _missing(*each) is not None]
    cache, missed = device_job.worker.cache, len({each.block for each in missing})
    cache.misses += missed
    cache.hits += len({each.block for each in wanted}) - missed
    if not missing:
        return
    grid = missing[0].grid
    assert grid.backing
    async with device_job.disk_thread() as thread:
        await in_thread(grid.backing.check, thread)
    pieces = itertools.chain.from_iterable(map(_pieces, missing))
    if order := grid.backing.order:
        pieces = itertools.chain(sorted(pieces, key=lambda piece: [piece[0][axis].start for axis in order]))

    async def work() -> None:
        for piece, each in pieces:
            await _load_piece(device_job, piece, each)
            await asyncio.sleep(0)  # Thousands of pieces in a row may be there already, and need no other await.

    await together(work() for _ in range(_threads(grid.backing, grid.page_and_piece[1])))


def _threads(backing: Backing, piece: Shape) -> int:
    nbytes = box_size(whole_box(piece)) * backing.info.dtype.itemsize
    return 1 if backing.order else max(1, min(DISK_THREADS, _HOST_BYTES // nbytes))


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
                await _transfer(device_job, thread, grid.backing, box, block.buffer, block.box)
            except BaseException:
                device_job.when_idle(lambda: block.loading.pop(piece).set())
                raise
            block.loading.pop(piece).set()
            if not block.complete:
                _pages(grid, block, box)[...] = True
                block.complete = _missing(grid, block, block.box) is None


async def _transfer(
    device_job: DeviceJob, thread: Executor, backing: Backing, box: Box, buffer: Buffer, holder: Box
) -> None:
    dtype, decoded = backing.info.dtype, None
    if box_size(box) * dtype.itemsize > PIECE_BYTES:
        decoded = np.empty(box_shape(box), dtype)
        await in_thread(partial(backing.read, box, decoded), thread)
    for part in cells(box, run_shape(box_shape(box), PIECE_BYTES // dtype.itemsize), box):
        async with device_job.staging() as pinned:
            memory, view = pinned[: box_size(part) * dtype.itemsize], view_of(part, holder)
            out = np.frombuffer(memory, dtype).reshape(view.shape)
            if decoded is None:
                await in_thread(partial(backing.read, part, out), thread)
            else:
                start = view_of(part, box).offset
                await in_thread(partial(np.copyto, out.ravel(), decoded.ravel()[start : start + out.size]), thread)
            strides = tuple(stride * dtype.itemsize for stride in view.strides)
            in_bytes = View((*view.shape, dtype.itemsize), (*strides, 1), view.offset * dtype.itemsize)
            await device_job.upload_view(buffer, in_bytes, memory)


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
    places = (
        slice((span[0] - own.start) // size, (span[-1] - own.start) // size + 1)
        for span, own, size in zip(box, block.box, page, strict=True)
    )
    return part_of(block.pages, places)
