"""Writing what is on a device to the state directory."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from clsched.boxes import overlap, view_of
from clsched.device import Buffer
from clsched.errors import Error
from clsched.limits import PIECE_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import DISK_THREADS, Worker
from clsched.store.contents import Contents
from clsched.store.segments import Segment, SegmentFolder
from clsched.store.stored import Stored
from clsched.tasks import in_thread, together
from clsched.view import Box

Visit = Callable[[Worker], AbstractAsyncContextManager[DeviceJob]]
"""Gives a job on that device, in the flow of whoever asked for the change."""


async def saved(visit: Visit, folder: SegmentFolder, contents: Contents) -> Stored:
    """All of a tensor that is only on its device. The caller holds the contents."""
    stored = Stored(folder, contents.info)
    layers = [(box, grid.block) for grid, box in contents.parts()] + [
        (each.box, each.block) for each in contents.patches
    ]
    async with visit(contents.worker) as device_job:
        for box, block in layers:
            assert block
            stored = await written(device_job, stored, box, block.buffer)
    return stored


async def written(device_job: DeviceJob, stored: Stored, region: Box, buffer: Buffer) -> Stored:
    """The version that has the buffer's elements in that region. Its files are on the disk, but in no catalog yet."""
    slabs = list(stored.slabs(region))
    segments, left = list[Segment](), iter(slabs)

    async def work() -> None:
        for slab in left:
            part = overlap(region, slab)
            assert part is not None
            # A slab is contiguous in the tensor, and so its part of the region is in the buffer.
            start, segment = view_of(part, region).offset * itemsize, Segment(stored.folder, part, itemsize)
            await _write(device_job, segment, buffer.part(start, segment.nbytes))
            segments.append(segment)

    itemsize = stored.info.dtype.itemsize
    await together(work() for _ in slabs[:DISK_THREADS])
    stored = stored.under(segments)
    for slab in filter(stored.is_overgrown, slabs):
        # The write itself is sound, even if the disk is full or older data is damaged. The next one tries again.
        with contextlib.suppress(Error):
            async with device_job.disk_thread() as thread:
                stored = stored.with_slab(await in_thread(partial(stored.rewritten, slab), thread))
    return stored


async def _write(device_job: DeviceJob, segment: Segment, buffer: Buffer) -> None:
    for offset in range(0, buffer.nbytes, PIECE_BYTES):
        async with device_job.disk_thread() as thread, device_job.staging() as pinned:
            await device_job.download_into(buffer, offset, memory := pinned[: buffer.nbytes - offset])
            await in_thread(partial(segment.extend, memory), thread)
    async with device_job.disk_thread() as thread:
        await in_thread(segment.seal, thread)
