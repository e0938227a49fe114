"""Computing on inputs that lie in blocks, which may have to come from their files a few at a time."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from clsched.boxes import box_size
from clsched.device import Buffer, ConfiguredOperator
from clsched.device.configured import Window
from clsched.device.memory import footprint
from clsched.engine.spec import Source
from clsched.graph.block_map import BlockRead
from clsched.graph.plan import Role
from clsched.limits import MIB
from clsched.ops import TensorPack
from clsched.queue.cache import CachedBlock
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import Worker
from clsched.store.grid import Grid
from clsched.store.loading import Wanted, load
from clsched.view import Box

_STAGE_SHARE, _MOST_STAGE_BYTES = 16, 1024 * MIB  # The share is of the device's memory.

_BlockKey = tuple[int, int, Box]  # An input, a layer and a block's box.


class Stage(NamedTuple):
    """Windows whose blocks are on the device together."""

    windows: list[Window]
    reads: list[int]
    """Positions among the operator's reads. Only those of cached blocks are here."""


class Paging:
    """The order in which a plan takes its cached blocks. Like the plan, it holds none of them.

    A grid that is one large block is pinned by the job's ticket, so that any number of jobs can share it. The small
    blocks of a fine grid come and go stage by stage, within memory that the job reserves for the largest stage.
    """

    def __init__(self, operator: ConfiguredOperator, sources: Sequence[Source], worker: Worker) -> None:
        self._operator, self._inputs = operator, len(sources)
        self._pinned: dict[_BlockKey, BlockRead] = {}
        self._cached: set[int] = set()
        sizes: dict[_BlockKey, int] = {}  # Of the small blocks.
        for number, read in enumerate(operator.reads):
            if (grid := _grid(sources, read)) and grid.backing:
                self._cached.add(number)
                if grid.is_single:
                    self._pinned[read[:3]] = read
                else:
                    sizes[read[:3]] = footprint(box_size(read.block) * grid.backing.info.dtype.itemsize)
        most = min(worker.pool.capacity // _STAGE_SHARE, _MOST_STAGE_BYTES)
        staged = list(self._stages(sizes, most))
        self.stages = [stage for stage, _ in staged]
        self.need = max(nbytes for _, nbytes in staged)
        self._touched = sum(sizes.values())

    @property
    def loads(self) -> bool:
        """Whether any of the blocks may have to come from a file."""
        return bool(self._cached)

    def pins(self, sources: Sequence[Source]) -> dict[Hashable, int]:
        blocks = (_cached_block(sources, read)[1] for read in self._pinned.values())
        return {block: footprint(block.nbytes) for block in blocks}

    def resident(self, sources: Sequence[Source], empty: Buffer) -> list[Buffer]:
        """A buffer for each read. Those of cached blocks are empty until their stage."""
        buffers = []
        for read in self._operator.reads:
            contents = sources[read.input].contents
            assert contents
            grid = _grid(sources, read)
            block = grid.block if grid else contents.patches[read.layer - len(contents.grids)].block
            buffers.append(block.buffer if block else empty)
        return buffers

    async def compute(self, device_job: DeviceJob, sources: Sequence[Source], pack: TensorPack[Buffer]) -> None:
        ticket, buffers = device_job.ticket, list(pack.src)
        scanning = self._touched + ticket.total - self.need > device_job.worker.policy.memory.room
        for stage in self.stages:
            used: dict[CachedBlock, Buffer] = {}
            wanted: dict[int, list[Wanted]] = defaultdict(list)
            for number in stage.reads:
                read = self._operator.reads[number]
                grid, block = _cached_block(sources, read)
                if block not in used:
                    used[block] = device_job.use_cached(block, scanning=scanning and not grid.is_single)
                buffers[self._inputs + number] = used[block]
                wanted[read.input].append(Wanted(grid, block, read.box))
            for number, boxes in wanted.items():
                with sources[number].naming_errors():
                    await load(device_job, boxes)
            await device_job.compute(self._operator, stage.windows, TensorPack(buffers, pack.dst, pack.workspace))
            device_job.release_cached(used)

    def _stages(self, sizes: dict[_BlockKey, int], most: int) -> Iterator[tuple[Stage, int]]:
        """Each with the bytes of its small blocks. A stage may end inside a window."""
        stage, blocks, nbytes = Stage([], []), set[_BlockKey](), 0
        for window in self._operator.windows:
            cost, start = window.cost // len(window.dispatches), 0
            for position, dispatch in enumerate(window.dispatches):
                number = dispatch.source.number - self._inputs
                if dispatch.source.role is not Role.SOURCE or number not in self._cached:
                    continue
                key = self._operator.reads[number][:3]
                size = 0 if key in blocks else sizes.get(key, 0)
                if size and nbytes and nbytes + size > most:
                    if position > start:
                        stage.windows.append(Window(window.dispatches[start:position], cost * (position - start)))
                    yield stage, nbytes
                    stage, blocks, nbytes, start = Stage([], []), set(), 0, position
                blocks.add(key)
                nbytes += size
                if stage.reads[-1:] != [number]:
                    stage.reads.append(number)
            stage.windows.append(Window(window.dispatches[start:], cost * (len(window.dispatches) - start)))
        yield stage, nbytes


def _grid(sources: Sequence[Source], read: BlockRead) -> Grid | None:
    """It is None for a patch."""
    contents = sources[read.input].contents
    assert contents
    return contents.grids[read.layer] if read.layer < len(contents.grids) else None


def _cached_block(sources: Sequence[Source], read: BlockRead) -> tuple[Grid, CachedBlock]:
    grid = _grid(sources, read)
    assert grid
    return grid, grid.cached_block(read.block)
