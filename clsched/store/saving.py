"""Data on its way into a tensor, and writing it from a device to the state directory."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial

from clsched.boxes import Box, box_size, overlap, view_of, within
from clsched.device import Buffer
from clsched.errors import Error
from clsched.graph.grain import WHOLE, Grain
from clsched.limits import MIB, PIECE_BYTES
from clsched.queue.block import Block
from clsched.queue.device_job import DeviceJob
from clsched.queue.threads import DISK_THREADS
from clsched.queue.worker import Worker
from clsched.store.contents import Contents
from clsched.store.segments import Segment, SegmentFolder
from clsched.store.stored import Stored
from clsched.tasks import abandonable, for_each, in_thread, outcome
from clsched.tensor import TensorInfo

Visit = Callable[[Worker], AbstractAsyncContextManager[DeviceJob]]
"""Gives a job on that device, in the flow of whoever asked for the change."""

_SEGMENT_COST = 2 * MIB  # Making a file durable takes about as long as writing this much.
_MOST_UNSEALED = 128  # Runs of segments.
_RUN_SEGMENTS = 8  # A cancellation waits for them all.


class Draft:
    """What a job makes for a region of a tensor. It is one block on the device, unless it is *spilled* to segments."""

    def __init__(self, worker: Worker, info: TensorInfo, region: Box) -> None:
        """The info is the tensor's, as that is to be."""
        self.worker, self.info, self.region = worker, info, region
        self.block: Block | None = None
        """The transaction has one hold on it."""
        self.spilled_to: SegmentFolder | None = None
        self._writer = _Writer()

    @property
    def grain(self) -> Grain:
        if self.spilled_to:
            return Grain(chunk=Stored(self.spilled_to, self.info).slab, chunk_bytes=_SEGMENT_COST)
        return WHOLE

    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        """The box counts from the region's corner."""
        if self.spilled_to:
            await self._writer.write(device_job, Stored(self.spilled_to, self.info), within(self.region, box), buffer)
        else:
            self.block = device_job.keep(buffer)

    async def saved(self, visit: Visit, stored: Stored) -> Stored:
        """That version with this data in it. Its files are on the disk, but in no catalog yet."""
        async with visit(self.block.worker if self.block else self.worker) as device_job:
            if self.block:
                await self._writer.write(device_job, stored, self.region, self.block.buffer)
            return await self._writer.stacked(device_job, stored, self.region)

    def close(self) -> None:
        block, self.block = self.block, None
        self._writer.close()
        if block:
            block.release()


async def saved(visit: Visit, folder: SegmentFolder, contents: Contents) -> Stored:
    """All of a tensor that is only on its device. The caller holds the contents."""
    stored = Stored(folder, contents.info)
    async with visit(contents.worker) as device_job:
        for box, buffer, shown in contents.layers():
            with contextlib.closing(_Writer()) as writer:
                await writer.write(device_job, stored, region := box if shown is None else shown, buffer)
                stored = await writer.stacked(device_job, stored, region)
    return stored


class _Writer:
    """The segments of one region. They are sealed behind the writes, so the disk and the device are both kept busy."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._sealing: deque[asyncio.Task[None]] = deque()

    async def write(self, device_job: DeviceJob, stored: Stored, box: Box, buffer: Buffer) -> None:
        async def seal(run: list[Segment]) -> None:
            async with device_job.disk_thread(to_flush=True) as thread:
                await in_thread(partial(_seal, run), thread)

        async def write(run: list[Segment]) -> None:
            # Slabs are contiguous in the tensor and follow each other, and so do their parts of the box in the buffer.
            start, nbytes = view_of(run[0].box, box).offset * itemsize, sum(segment.nbytes for segment in run)
            for offset in range(0, nbytes, PIECE_BYTES):
                async with device_job.disk_thread() as thread, device_job.staging() as pinned:
                    memory = pinned[: nbytes - offset]
                    await device_job.download(buffer.part(start + offset, len(memory)), memory)
                    await in_thread(partial(_extend, run, memory), thread)
            self._segments += run
            self._sealing.append(asyncio.create_task(seal(run)))
            await self._sealed(all_but=_MOST_UNSEALED)

        itemsize, parts = stored.info.dtype.itemsize, (overlap(box, slab) or () for slab in stored.slabs(box))
        segments = (Segment(stored.folder, part, itemsize) for part in parts)
        await for_each(_runs(segments, min(box_size(box) * itemsize // DISK_THREADS, PIECE_BYTES)), write, DISK_THREADS)

    async def stacked(self, device_job: DeviceJob, stored: Stored, region: Box) -> Stored:
        """That version under the segments, which make up the region, once those are on the disk."""
        await self._sealed(all_but=0)
        stored = stored.under(self._segments, region)
        for slab in filter(stored.is_overgrown, stored.slabs(region)):
            # The write itself is sound, even if the disk is full or older data is damaged. The next one tries again.
            with contextlib.suppress(Error):
                async with device_job.disk_thread() as thread:
                    stored = stored.with_slab(await in_thread(partial(stored.rewritten, slab), thread))
        return stored

    def close(self) -> None:
        self._segments.clear()
        while self._sealing:
            abandonable(self._sealing.pop()).cancel()

    async def _sealed(self, all_but: int) -> None:
        while len(self._sealing) > all_but:
            await outcome(self._sealing.popleft())


def _runs(segments: Iterable[Segment], most: int) -> Iterator[list[Segment]]:
    """Neighbours of up to so many bytes together, which share a download and a thread. A larger one is alone."""
    run, nbytes = list[Segment](), 0
    for segment in segments:
        if run and (nbytes + segment.nbytes > most or len(run) == _RUN_SEGMENTS):
            yield run
            run, nbytes = [], 0
        run.append(segment)
        nbytes += segment.nbytes
    if run:
        yield run


def _extend(run: list[Segment], memory: memoryview) -> None:
    for segment in run:
        segment.extend(memory[: segment.nbytes])
        memory = memory[segment.nbytes :]


def _seal(run: list[Segment]) -> None:
    for segment in run:
        segment.seal()
