"""One OpenCL device with its own context, queues, memory pool and kernels."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from clsched.device.configured import ConfiguredOperator
from clsched.device.importing import Importer
from clsched.device.memory import Buffer, Pinned, Pool, default_capacity, shares_host_memory
from clsched.device.program import Program
from clsched.device.queues import STAGING_SLOTS, CommandQueue
from clsched.errors import InvalidArgument
from clsched.graph.form import Form
from clsched.graph.graph import Graph
from clsched.graph.plan import Move, Plan, Role, Slot
from clsched.graph.planner import plan
from clsched.kernels import Target
from clsched.limits import CHUNK_BYTES, GIB, MIB, PIECE_BYTES
from clsched.ops import Operator
from clsched.tensor import Array, TensorInfo, integer, raw_bytes
from clsched.view import Copy, View

Family = Literal["gpu", "cpu"]

_GROUP_SIZE = 256
_STAGING_PIECES = 24
_CACHED_COPIES = 1024


def kind_of(device: cl.Device) -> str:
    kinds = {cl.device_type.GPU: "gpu", cl.device_type.CPU: "cpu"}
    return next((kind for bit, kind in kinds.items() if device.type & bit), "accelerator")


class Queues(NamedTuple):
    """A device's command queues, which work side by side."""

    upload: CommandQueue
    compute: CommandQueue
    download: CommandQueue
    urgent: CommandQueue
    overtaking: CommandQueue


class Device:
    """Made by `open_devices`. Use it from one event loop at a time."""

    name: str
    kind: str
    """"gpu", "cpu" or "accelerator"."""
    compute: CommandQueue
    """The queue for kernels."""

    def __init__(self, device: cl.Device, memory: int | None, family: Family | None) -> None:
        """Builds the kernels, which takes seconds."""
        self.name, self.kind = device.name.strip(), kind_of(device)
        on_host = self.kind == "cpu"
        self.context = cl.Context([device])
        self.program = _build(self.context, family or ("cpu" if on_host else "gpu"))

        capacity = min(memory or default_capacity(device), device.global_mem_size)
        # NVIDIA reports a quarter of the card as its largest allocation, but grants the rest too.
        largest = capacity if "NVIDIA" in device.vendor else min(capacity, device.max_mem_alloc_size)
        max_idle = min(capacity, GIB) if shares_host_memory(device) else capacity
        self.pool = Pool(self.context, capacity, largest, max_idle)
        self.importer = Importer(self.context) if Importer.supports(device) else None
        self.compute_units: int = device.max_compute_units
        self.window_cost = self.compute_units * (16 if on_host else 4) * MIB
        """About a third of a millisecond of work on a GPU, and some milliseconds on a CPU."""
        self.queues = Queues(*(CommandQueue(self.context, name) for name in Queues._fields))
        self.compute = self.queues.compute
        self._staging = Pinned(self.context, _STAGING_PIECES * PIECE_BYTES)
        self.pieces = self._staging.split(PIECE_BYTES)
        """Pinned memory that belongs to no queue, for the scheduler to lend."""
        self.configure_copy = lru_cache(_CACHED_COPIES)(self._configure_copy)
        """Plans a copy between two views of bytes."""
        self._slot_permits = asyncio.Semaphore(STAGING_SLOTS)

    def configure(self, op: Operator | Graph, src: TensorInfo | Sequence[TensorInfo] = ()) -> ConfiguredOperator:
        """Plans an operator for sources like `src`, or a whole graph. It may run on any thread.

        It builds the kernels of any formula that is new to the device, in some tenths of a second each.
        """
        sources = (src,) if isinstance(src, TensorInfo) else tuple(src)
        graph = op if isinstance(op, Graph) else Graph.of(op, sources)
        if sources and graph.inputs != sources:
            raise InvalidArgument("src differs from the graph's inputs; leave it out")
        configured = self.configure_values(graph, graph.outputs)
        configured.build()
        return configured

    def configure_values(self, graph: Graph, values: Sequence[int], form: Form | None = None) -> ConfiguredOperator:
        """Plans the part of a graph that gives these values, unbuilt. With its form, it serves any parameters."""
        for value in values:
            self.pool.check(graph.values[value].nbytes, f"{graph.label(value)}: a result")
        planned = plan(graph, values, form)
        self.pool.check(planned.workspace_bytes, "the graph's workspace")  # Before a window is listed for all of it.
        viewed = [graph.inputs[graph.nodes[v - len(graph.inputs)].operands[0]] for v in (form.views if form else ())]
        results = tuple(graph.values[value] for value in values)
        return ConfiguredOperator((*graph.inputs, *viewed), results, planned, self.program, self.pool, self.window_cost)

    def _configure_copy(self, src: View, dst: View) -> ConfiguredOperator:
        source, result = (TensorInfo([view.extent().stop], np.uint8) for view in (src, dst))
        move = Move((Slot(Role.SOURCE),), Slot(Role.DESTINATION), Copy((src,), dst, 1))
        return ConfiguredOperator((source,), (result,), Plan((move,)), self.program, self.pool, self.window_cost)

    def allocate(self, nbytes: int) -> Buffer:
        """A buffer from the pool. Release it when no command uses it any more."""
        self.compute.check_open()
        if (nbytes := integer("allocate: nbytes", nbytes)) < 0:
            raise InvalidArgument(f"cannot allocate {nbytes} bytes")
        return self.pool.allocate(nbytes)

    async def upload(self, array: ArrayLike) -> Buffer:
        """A new buffer with the array's elements in row-major order."""
        array = np.asarray(array)
        info = TensorInfo(array.shape, array.dtype)
        buffer = self.allocate(info.nbytes)
        try:
            await self._transfer(buffer, np.ascontiguousarray(array, info.dtype), upload=True)
        except BaseException:
            buffer.release()
            raise
        return buffer

    async def download(self, buffer: Buffer, info: TensorInfo) -> Array:
        """The buffer's contents as a new array."""
        if buffer.nbytes < info.nbytes:
            raise InvalidArgument(f"a buffer of {buffer.nbytes} bytes does not hold {info}")
        array = np.empty(info.shape, info.dtype)
        await self._transfer(buffer, array, upload=False)
        return array

    async def close(self) -> None:
        """Waits for all enqueued work, and frees the queues and the pool."""
        for queue in self.queues:
            await asyncio.to_thread(queue.close)
        await asyncio.to_thread(self._staging.close)
        self.pool.trim(0)

    def pin(self, memory: Array) -> Pinned:
        return Pinned(self.context, memory)

    def import_memory(self, descriptor: int, nbytes: int) -> Buffer:
        """Memory on this card that another process has exported. Blocks. It is outside the pool's count."""
        assert self.importer
        return Buffer(self.pool, self.importer.open(descriptor, nbytes), nbytes, imported=True)

    async def _transfer(self, buffer: Buffer, array: Array, *, upload: bool) -> None:
        queue, host = self.queues.upload if upload else self.queues.download, raw_bytes(array)
        async with self._slot_permits:
            slot = queue.slots.pop()
            try:
                for start in range(0, len(host), CHUNK_BYTES):
                    queue.check_open()
                    piece = host[start : start + CHUNK_BYTES]
                    if upload:
                        slot[: len(piece)] = piece
                        await queue.wait([queue.write(buffer, start, slot[: len(piece)])])
                    else:
                        await queue.wait([queue.read(buffer, start, slot[: len(piece)])])
                        piece[:] = slot[: len(piece)]
            finally:
                queue.slots.append(slot)


def _build(context: cl.Context, family: Family) -> Program:
    (device,) = context.devices
    group = 1 if family == "cpu" else min(_GROUP_SIZE, device.max_work_group_size, device.max_work_item_sizes[0])
    ampere = "cl_nv_device_attribute_query" in device.extensions and device.compute_capability_major_nv >= 8
    program = Program(context, Target(family, group, device.local_mem_size, ampere, "cl_khr_fp64" in device.extensions))
    while program.largest_group < program.target.group_size:  # known only once the kernels are compiled
        program = Program(context, program.target._replace(group_size=program.largest_group))
    return program
