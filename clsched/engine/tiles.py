"""The tile loop. A few tiles are in flight, so that one is read while another computes and a third is written."""

import asyncio
import contextlib
from collections.abc import Hashable, Iterator
from functools import partial

from clsched.boxes import Box, box_size, run_count, view_of, whole_box
from clsched.device import Buffer
from clsched.engine.endpoint import JobSpec
from clsched.engine.planner import Planner
from clsched.engine.plans import Run
from clsched.engine.schedule import Planned, Schedule
from clsched.graph.cropping import Leaf
from clsched.graph.form import ALIGNMENT
from clsched.graph.grain import Access
from clsched.graph.passes import Destination, Temporary
from clsched.graph.tiling import IN_FLIGHT, Tile
from clsched.limits import CHUNK_BYTES, footprint
from clsched.queue.device_job import DeviceJob, Invocation, succeeded
from clsched.queue.policy import Lane
from clsched.queue.transfers import Layer, paste
from clsched.tasks import Budget, together

_Write = tuple[int, Box, Buffer]


class TileLoop:
    """If a tile fails, its buffers stay with the DeviceJob, which frees them when its steps have ended."""

    def __init__(self, device_job: DeviceJob, spec: JobSpec, schedule: Schedule, planner: Planner, cost: float) -> None:
        """`cost` is about that of all its steps."""
        self._job, self._spec, self._schedule, self._planner, self._cost = device_job, spec, schedule, planner, cost
        self._in_place: dict[Hashable, Buffer] = {}  # What sources have lent, and the temporaries.
        self._in_order: dict[int, asyncio.Lock] = {}
        self._computed: asyncio.Event | None = None  # That of the latest tile.
        self._done = 0.0

    @property
    def progress(self) -> float:
        """From 0 to 1. A job of one tile is measured by its steps."""
        schedule = self._schedule
        if isinstance(schedule.tiles, list):
            return min(self._job.account.cost_done / max(self._cost, 1), 1)
        return min(self._done / max(schedule.work, 1), 1)

    def borrow(self) -> bool:
        """Gives False if a source cannot lend its memory after all. Nothing has been read then."""
        for number in self._schedule.lent:
            if (buffer := self._spec.sources[number].lend(self._job)) is None:
                return False
            self._in_place[number] = buffer
        return True

    async def run(self) -> None:
        if isinstance(tiles := self._schedule.tiles, list):
            for tile, run in tiles:
                await self._write(*await self._compute(tile, run, await self._read(tile)))
        else:
            fly = partial(self._fly, tiles, asyncio.Lock(), Budget(self._schedule.budget))
            await together(fly() for _ in range(IN_FLIGHT))
            for buffer in self._in_place.values():
                self._job.free(buffer)

    async def _fly(self, tiles: Iterator[Planned], turn: asyncio.Lock, budget: Budget) -> None:
        """Takes one tile after another from its reads to its writes. Tiles compute in the order in which they come."""
        while True:
            async with turn:
                if (planned := await self._planner.on_thread(self._spec, partial(next, tiles, None))) is None:
                    return
                tile, run = planned
                # Every tile holds something until it is written, so one that takes more than all waits for them all.
                await budget.reserve(need := budget.limit + 1 if tile.spent else tile.need or 1)
                for temporary in tile.spent:
                    self._job.free(self._in_place.pop(temporary))
                earlier, self._computed = self._computed, (computed := asyncio.Event())
            inputs = await self._read(tile)
            if earlier:
                await earlier.wait()
            writes, held = await self._compute(tile, run, inputs)
            computed.set()
            left = min(need, sum(footprint(buffer.nbytes) for buffer in held if self._job.owns(buffer)) or 1)
            budget.release(need - left)
            await self._write(writes, held)
            budget.release(left)
            self._done += tile.work
            if self._spec.on_progress and tile.work:
                self._spec.on_progress(round(self._done), round(self._schedule.work))

    async def _read(self, tile: Tile) -> list[Buffer]:
        """Gives a buffer for each leaf."""
        job, reads, inputs = self._job, [], []
        for number, (leaf, info) in enumerate(zip(tile.leaves, tile.form.inputs, strict=True)):
            if leaf.holder is None or leaf.in_place:
                inputs.append(job.worker.pool.empty if leaf.holder is None else self._whole(leaf.holder))
                continue
            assert isinstance(leaf.holder, int)
            source = self._spec.sources[leaf.holder]
            if tile.direct:
                reads.append((leaf, buffer := self._part(*tile.targets[tile.form.outputs.index(number)])))
            elif info.size and (lent := source.lend(job, leaf.box)):
                buffer = lent
            else:
                reads.append((leaf, buffer := job.allocate(info.nbytes)))
            inputs.append(buffer)
        if reads:
            await together(self._read_leaf(*each) for each in reads)
        return inputs

    async def _read_leaf(self, leaf: Leaf, buffer: Buffer) -> None:
        assert isinstance(leaf.holder, int)
        source = self._spec.sources[leaf.holder]
        in_order = source.grain(self._job.worker).access is Access.IN_ORDER
        async with self._in_order.setdefault(leaf.holder, asyncio.Lock()) if in_order else contextlib.nullcontext():
            await source.read(self._job, leaf.box, buffer, leaf.region)

    async def _compute(self, tile: Tile, run: Run | None, inputs: list[Buffer]) -> tuple[list[_Write], set[Buffer]]:
        """Gives what has yet to be written to the sinks, and the buffers to free after that."""
        if run is None:
            return [], set()
        job, plan, writes, held, taken = self._job, run.plan, list[_Write](), set[Buffer](), set[Buffer]()
        # A kernel may compute an element twice, so an accumulator is not written in place while it is read.
        read = {leaf.holder for leaf in tile.leaves if isinstance(leaf.holder, Temporary)}
        direct = [n for n in plan.computed if tile.targets[n][0] not in read]
        placed = {n: buffer for n in direct if (buffer := self._lent(*tile.targets[n]))}
        outputs = {n: placed.get(n) or job.allocate(plan.results[n].nbytes) for n in plan.computed}
        await self._launch(run, inputs, list(outputs.values()))
        for number, (target, box) in enumerate(tile.targets):
            if number in placed:
                continue
            buffer = holder = outputs.get(number) or run.passed(number, inputs)
            if isinstance(target, Temporary):
                whole = Layer(whole_box(target.info.shape), self._whole(target))
                await paste(job, target.info.dtype, [Layer(box, buffer)], [whole])
                continue
            if number in plan.passed:
                keeps = self._spec.sinks[target].grain(job.worker).access is Access.WHOLE
                # A sink may be slow, and must not keep a cached block pinned.
                holder = inputs[plan.passed[number]]
                if job.pins(holder) or (keeps and (buffer in taken or not job.owns(buffer))):
                    await job.copy(buffer, holder := job.allocate(buffer.nbytes))
                    buffer = holder
                taken.update([buffer] if keeps else [])
            writes.append((target, box, buffer))
            held.add(holder)
        lasting = {each for each, leaf in zip(inputs, tile.leaves, strict=True) if leaf.holder in read}
        for buffer in {*inputs, *outputs.values()} - held - lasting:
            job.free(buffer)
        return writes, held - lasting

    async def _launch(self, run: Run, inputs: list[Buffer], results: list[Buffer]) -> None:
        job, data = self._job, memoryview(run.tables or b"")
        kernels = await self._planner.built(self._spec, job.worker, run.operator)
        workspace, tables = job.allocate(run.operator.workspace()), job.allocate(len(data))
        for buffer in (*results, workspace):
            await job.populate(buffer)
        starts, pack = range(0, len(data), CHUNK_BYTES), run.pack(inputs, results, workspace)
        steps = [job.upload(tables, at, data[at : at + CHUNK_BYTES], lane=Lane.COMPUTE) for at in starts]
        await succeeded(steps + job.compute([Invocation(run.operator, pack, tables if data else None)]))
        del kernels  # They had to stay built until every window was enqueued.
        job.free(workspace)
        job.free(tables)

    async def _write(self, writes: list[_Write], held: set[Buffer]) -> None:
        await together(self._spec.sinks[number].write(self._job, box, buffer) for number, box, buffer in writes)
        for buffer in held:
            self._job.free(buffer)

    def _whole(self, holder: Hashable) -> Buffer:
        if holder not in self._in_place:
            assert isinstance(holder, Temporary)
            self._in_place[holder] = self._job.allocate(holder.info.nbytes)
        return self._in_place[holder]

    def _part(self, target: Destination, box: Box) -> Buffer:
        """The box is contiguous."""
        assert isinstance(target, Temporary)
        start = view_of(box, whole_box(target.info.shape)).offset if all(box) else 0
        return self._whole(target).part(start * target.info.dtype.itemsize, box_size(box) * target.info.dtype.itemsize)

    def _lent(self, target: Destination, box: Box) -> Buffer | None:
        """Where kernels can write a box of a target directly, if they can."""
        if isinstance(target, int):
            return self._spec.sinks[target].lend(self._job, box)
        part = self._part(target, box) if run_count(box, target.info.shape) == 1 else None
        return part if part and part.offset % ALIGNMENT == 0 else None
