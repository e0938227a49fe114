"""The tile loop. A few tiles are in flight, so that one is read while another computes and a third is written."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterator
from functools import partial

from clsched.boxes import box_size, run_count, view_of
from clsched.device import Buffer
from clsched.engine.plans import Run
from clsched.engine.schedule import Planned, Schedule
from clsched.engine.spec import JobSpec
from clsched.graph.cropping import Leaf
from clsched.graph.form import ALIGNMENT
from clsched.graph.grain import Access
from clsched.graph.passes import Destination, Temporary
from clsched.graph.tiling import IN_FLIGHT, Tile
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import Call, DeviceJob, succeeded
from clsched.queue.policy import Lane
from clsched.queue.transfers import Layer, paste
from clsched.tasks import together
from clsched.view import Box, whole_box

OnThread = Callable[[Callable[[], Planned | None]], Awaitable[Planned | None]]


class _Flight:
    def __init__(self, need: int) -> None:
        self.need, self.computed, self.written = need, asyncio.Event(), asyncio.Event()


class TileLoop:
    """If a tile fails, its buffers stay with the DeviceJob, which frees them when its steps have ended."""

    def __init__(self, device_job: DeviceJob, spec: JobSpec, schedule: Schedule) -> None:
        self._job, self._spec, self._schedule = device_job, spec, schedule
        self._in_place: dict[Hashable, Buffer] = {}  # What sources have lent, and the temporaries.
        self._in_order: dict[int, contextlib.AbstractAsyncContextManager[None]] = {}
        self._done = 0.0

    def borrow(self) -> bool:
        """Gives False if a source cannot lend its memory after all. Nothing has been read then."""
        for number in self._schedule.lent:
            if (buffer := self._spec.sources[number].lend(self._job)) is None:
                return False
            self._in_place[number] = buffer
        return True

    async def run(self, on_thread: OnThread) -> None:
        if isinstance(tiles := self._schedule.tiles, list):
            for planned in tiles:
                await self._fly(*planned)
        else:
            fly = partial(self._fly_on, tiles, on_thread, asyncio.Lock(), deque[_Flight]())
            await together(fly() for _ in range(IN_FLIGHT))
            for buffer in self._in_place.values():
                self._job.free(buffer)

    async def _fly_on(
        self, tiles: Iterator[Planned], on_thread: OnThread, turn: asyncio.Lock, flights: deque[_Flight]
    ) -> None:
        while True:
            async with turn:
                if (planned := await on_thread(partial(next, tiles, None))) is None:
                    return
                tile, budget = planned[0], self._schedule.budget
                while flights and (
                    flights[0].written.is_set() or tile.spent or tile.need + sum(each.need for each in flights) > budget
                ):
                    await flights.popleft().written.wait()
                for temporary in tile.spent:
                    self._job.free(self._in_place.pop(temporary))
                earlier = flights[-1] if flights else None
                flights.append(flight := _Flight(tile.need))
            await self._fly(*planned, earlier, flight)
            flight.written.set()
            self._done += tile.work
            if self._spec.on_progress and tile.work:
                self._spec.on_progress(round(self._done), round(self._schedule.work))

    async def _fly(
        self, tile: Tile, run: Run | None, earlier: _Flight | None = None, flight: _Flight | None = None
    ) -> None:
        job, reads, inputs = self._job, list[tuple[Leaf, Buffer]](), list[Buffer]()
        for number, (leaf, info) in enumerate(zip(tile.leaves, tile.form.inputs, strict=True)):
            if leaf.holder is None:
                buffer: Buffer | None = job.worker.pool.empty
            elif leaf.in_place:
                buffer = self._whole(leaf.holder)
            else:
                target = tile.targets[tile.form.outputs.index(number)] if tile.direct else None
                is_lent = not target and info.size
                if not (buffer := self._spec.sources[leaf.holder].lend(job, leaf.box) if is_lent else None):  # type: ignore[call-overload]
                    buffer = self._part(*target) if target else job.allocate(info.nbytes)
                    reads.append((leaf, buffer))
            assert buffer
            inputs.append(buffer)
        await together(self._read(*each) for each in reads)
        if earlier:
            await earlier.computed.wait()
        writes, spare = await self._compute(tile, run, inputs) if run else ([], [])
        if flight:
            flight.computed.set()
        await together(self._spec.sinks[number].write(job, box, buffer) for number, box, buffer in writes)
        for buffer in spare:
            job.free(buffer)

    async def _read(self, leaf: Leaf, buffer: Buffer) -> None:
        number = leaf.holder
        assert isinstance(number, int)
        source = self._spec.sources[number]
        if number not in self._in_order:
            in_order = source.grain(self._job.worker).access is Access.IN_ORDER
            self._in_order[number] = asyncio.Lock() if in_order else contextlib.nullcontext()
        async with self._in_order[number]:
            await source.read(self._job, leaf.box, buffer)

    async def _compute(
        self, tile: Tile, run: Run, inputs: list[Buffer]
    ) -> tuple[list[tuple[int, Box, Buffer]], list[Buffer]]:
        """Gives what has yet to be written to the sinks, and the buffers to free after that."""
        job, plan = self._job, run.plan
        placed = {n: buffer for n in plan.computed if (buffer := self._lent(*tile.targets[n]))}
        outputs = {n: job.allocate(plan.results[n].nbytes) for n in plan.computed if n not in placed}
        scratch = [job.allocate(run.operator.workspace()), job.allocate(len(run.tables or b""))]
        steps = [
            job.upload(scratch[1], at, memoryview(run.tables or b"")[at : at + CHUNK_BYTES], lane=Lane.COMPUTE)
            for at in range(0, scratch[1].nbytes, CHUNK_BYTES)
        ]
        results = [placed.get(n) or outputs[n] for n in plan.computed]
        call = Call(run.operator, run.pack(inputs, results, scratch[0]), scratch[1] if steps else None)
        await succeeded(steps + job.compute([call]))

        writes, taken, needed = [], set[Buffer](), set[Buffer]()
        for number, (target, box) in enumerate(tile.targets):
            if number in placed:
                continue
            buffer = outputs.get(number) or run.passed(number, inputs)
            if isinstance(target, Temporary):
                whole = Layer(whole_box(target.info.shape), self._whole(target))
                await paste(job, target.info.dtype, [Layer(box, buffer)], [whole])
                continue
            if number in plan.passed:
                origin, keeps = (
                    inputs[plan.passed[number]],
                    self._spec.sinks[target].grain(job.worker).access is Access.WHOLE,
                )
                # A sink may be slow, and must not keep a cached block pinned.
                if job.pins(origin) or (keeps and (buffer in taken or not job.owns(buffer))):
                    await job.copy(buffer, buffer := job.allocate(buffer.nbytes))
                    outputs[number] = buffer
                else:
                    needed.add(origin)
                taken.update([buffer] * keeps)
            writes.append((target, box, buffer))
        own = [each for each, leaf in zip(inputs, tile.leaves, strict=True) if not isinstance(leaf.holder, Temporary)]
        for buffer in (*scratch, *(each for each in own if each not in needed)):
            job.free(buffer)
        return writes, [*own, *outputs.values()]

    def _whole(self, holder: Hashable) -> Buffer:
        if holder not in self._in_place:
            assert isinstance(holder, Temporary)
            self._in_place[holder] = self._job.allocate(holder.info.nbytes)
        return self._in_place[holder]

    def _part(self, target: Destination, box: Box) -> Buffer:
        """The box is contiguous."""
        assert isinstance(target, Temporary)
        itemsize, start = (
            target.info.dtype.itemsize,
            view_of(box, whole_box(target.info.shape)).offset if all(box) else 0,
        )
        return self._whole(target).part(start * itemsize, box_size(box) * itemsize)

    def _lent(self, target: Destination, box: Box) -> Buffer | None:
        """Where kernels can write a box of a target directly, if they can."""
        if isinstance(target, int):
            return self._spec.sinks[target].lend(self._job, box)
        part = self._part(target, box) if run_count(box, target.info.shape) == 1 else None
        return part if part and part.offset % ALIGNMENT == 0 else None
