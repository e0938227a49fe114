"""An operator or a graph, made ready for one device. It holds no tensors, so it can serve many jobs at once."""

from typing import Any, NamedTuple

import pyopencl as cl

from clsched.device.memory import Buffer, Pool
from clsched.device.program import Kernels, Program
from clsched.device.queues import CommandQueue, Event, failure
from clsched.errors import Internal, InvalidArgument
from clsched.graph.plan import Plan, Role, Slot
from clsched.kernels import Launch, Tables, launches
from clsched.kernels.layout import ceil_div, round_up
from clsched.kernels.parameters import Parameters
from clsched.ops import TensorPack
from clsched.reduction import Counting
from clsched.tensor import TensorInfo
from clsched.view import Copy, View

LAUNCH_COST = 32 << 10
"""What a launch costs however little it moves, in bytes of a plain copy."""

WINDOW_LAUNCHES = 16  # enqueueing them holds the event loop for a few hundred microseconds

_Infos = tuple[TensorInfo, ...]


class Dispatch(NamedTuple):
    """Some of one launch's units of work."""

    launch: Launch
    units: range
    slots: tuple[Slot, ...]
    """Its sources, and then its target."""


class Window(NamedTuple):
    """As much work as may be enqueued at once without keeping urgent jobs waiting."""

    dispatches: list[Dispatch]
    cost: int


class ConfiguredOperator:
    """Made by `Device.configure`."""

    def __init__(
        self, sources: _Infos, results: _Infos, plan: Plan, program: Program, pool: Pool, window_cost: int
    ) -> None:
        self.sources, self.results = sources, results
        self._program, self._pool, self._workspace_bytes = program, pool, plan.workspace_bytes
        self._src_bytes, self._dst_bytes = [info.nbytes for info in sources], [info.nbytes for info in results]
        sizes = self._src_bytes, self._dst_bytes, [plan.workspace_bytes], [len(plan.constants)]
        tables = Tables(plan.constants)
        self.parameters = Parameters(plan, tables)
        self.windows: list[Window] = []
        """To be enqueued in this order, on one queue."""
        scratch = round_up(plan.workspace_bytes, 256)  # Each copy may use what lies after the plan's own workspace.
        programs: dict[str, Launch] = {}
        for slots, target, copy in plan.moves:
            _check_bounds(copy, [sizes[role][number] for role, number in (*slots, target)])
            planned = launches(copy, program.target, tables)
            self.parameters.follow(copy)
            for launch in planned:
                programs.setdefault(launch.source, launch)
                self._add(_dispatch(launch, slots, target, scratch), window_cost)
                if launch.scratch_end:
                    self._workspace_bytes = max(self._workspace_bytes, scratch + launch.scratch_end)
        pool.check(self._workspace_bytes, "the graph's workspace")
        self._tables = pool.read_only(tables.data) if tables.data else pool.empty
        self.launches = sum(len(window.dispatches) for window in self.windows)
        self.generated = [launch for source, launch in programs.items() if source]
        """A launch of each program that has to be built, and held, while it is enqueued."""
        self._held: list[Kernels] = []
        self.host_bytes = 3 * len(tables.data) + 1024 * self.launches + sum(map(len, programs))
        """About how much memory it holds, outside the pool."""
        self.cost = sum(window.cost for window in self.windows)

    def workspace(self) -> int:
        """The bytes of scratch memory that a run needs."""
        return self._workspace_bytes

    def built(self) -> list[Kernels] | None:
        """Its programs, unless one has yet to be built."""
        found = [kernels for launch in self.generated if (kernels := self._program.built(launch))]
        return found if len(found) == len(self.generated) else None

    def build(self) -> None:
        """Builds its programs, and holds them for as long as it lasts. Blocks."""
        self._held = [self._program.build(launch) for launch in self.generated]

    async def run(self, pack: TensorPack[Buffer], queue: CommandQueue) -> None:
        """Enqueues the work without blocking, and awaits it. A pack with no workspace borrows one from the pool.

        If cancelled, it still returns only when the device has finished with the pack's buffers.
        """
        queue.check_open()
        self._check(pack)
        borrowed = self._pool.allocate(0 if pack.workspace else self._workspace_bytes)
        pack = TensorPack(pack.src, pack.dst, pack.workspace or borrowed)
        events: list[Event] = []
        try:
            for window in self.windows:
                self.enqueue(window, pack, queue, events, None)
        except cl.Error as error:
            raise failure(error.code, "a launch") from error
        finally:
            try:
                await queue.wait(events)
            finally:
                borrowed.release()

    def enqueue(
        self, window: Window, pack: TensorPack[Buffer], queue: CommandQueue, events: list[Event], tables: Buffer | None
    ) -> None:
        """Appends each launch's event as it is made, so that the caller has them even if a later launch fails.

        `tables` has what `parameters` gave for this run, if that differs from the plan's own.
        """
        own = tables or self._tables  # The constants lie at the start of the tables.
        buffers: Any = (pack.src, pack.dst, (pack.workspace,), (own,))
        for launch, units, slots in window.dispatches:
            places = [*[buffers[role][number] for role, number in slots], own]
            events.append(self._program.enqueue(queue, launch, units, places))

    def _add(self, whole: Dispatch, window_cost: int) -> None:
        launch = whole.launch
        per_window = ceil_div(launch.units, ceil_div(launch.cost or 1, window_cost))
        for start in range(0, launch.units, per_window):
            dispatch = whole._replace(units=whole.units[start : start + per_window])
            cost = LAUNCH_COST + launch.cost * len(dispatch.units) // launch.units
            last = self.windows[-1] if self.windows else None
            if last and last.cost + cost <= window_cost and len(last.dispatches) < WINDOW_LAUNCHES:
                self.windows[-1] = Window([*last.dispatches, dispatch], last.cost + cost)
            else:
                self.windows.append(Window([dispatch], cost))

    def _check(self, pack: TensorPack[Buffer]) -> None:
        workspace = [pack.workspace] if pack.workspace else []
        wanted = {"src": self._src_bytes, "dst": self._dst_bytes, "workspace": [self._workspace_bytes] * len(workspace)}
        for (slot, sizes), buffers in zip(wanted.items(), (pack.src, pack.dst, workspace), strict=True):
            if (count := len(buffers)) != len(sizes):
                raise InvalidArgument(f"the pack has {count} buffers in {slot}, and the operator needs {len(sizes)}")
            what = f"the pack's {slot}"
            for buffer, nbytes in zip(buffers, sizes, strict=True):
                if not isinstance(buffer, Buffer) or buffer.pool is not self._pool:
                    raise InvalidArgument(f"{what} is not a buffer of the device that the operator is configured for")
                if buffer.nbytes < nbytes:
                    raise InvalidArgument(f"{what} holds {buffer.nbytes} bytes, and the operator needs {nbytes}")
        written = [*pack.dst, *workspace]
        if len(set(written)) < len(written) or not set(written).isdisjoint(pack.src):
            raise InvalidArgument("a buffer that the operator writes may stand in the pack only once")


def _dispatch(launch: Launch, sources: tuple[Slot, ...], target: Slot, start: int) -> Dispatch:
    """All of a launch. The scratch memory that it may read or write is the workspace, from `start` on."""
    if launch.reads_scratch:
        launch, sources = launch._replace(starts=[start + at for at in launch.starts]), (Slot(Role.WORKSPACE),)
    if launch.scratch_end:
        launch, target = launch._replace(dst_start=start + launch.dst_start), Slot(Role.WORKSPACE)
    return Dispatch(launch, range(launch.units), (*sources, target))


def _check_bounds(copy: Copy, buffer_bytes: list[int]) -> None:
    """The last line of defence: a kernel checks nothing, and on a CPU it runs inside this process."""
    bins = copy.aggregate.bins if isinstance(copy.aggregate, Counting) else 1
    views = *copy.reads, View((*copy.dst.shape, bins), (*copy.dst.strides, 1), copy.dst.offset)
    for side, (view, itemsize) in enumerate(zip(views, (*copy.source_itemsizes, copy.itemsize), strict=True)):
        extent, nbytes = view.extent(), buffer_bytes[side]
        low, high = (0, 0) if copy.origins is None else (copy.origins[:, side].min(), copy.origins[:, side].max())
        if view.size and (extent.start + low < 0 or (extent.stop + high) * itemsize > nbytes):
            raise Internal(f"a planned view reaches outside its buffer of {nbytes} bytes", "OUT_OF_BOUNDS")
