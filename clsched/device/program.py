"""A device's kernels.

A GPU builds all of them before it serves. A CPU takes far longer over each, so it builds a kernel that computes only
when a plan first needs it. The driver keeps what it has built on disk.
"""

import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clsched.device.memory import Buffer
from clsched.device.queues import CommandQueue, Event
from clsched.kernels import Launch, Target, computing_kernels, computing_source, copying_source

# pyopencl sets typed arguments many times faster. The last is local memory, which only some kernels take.
_ARGUMENT_TYPES = [None, np.int64, None, np.int64, None, np.uint32, np.uint32, np.void, np.void, None]
_CPU_GROUPS_PER_CORE = 8  # Enough to even out the cores. Each group walks its share of the tiles in order.


class Program:
    """Setting arguments and enqueueing are not atomic together, so one thread at a time may launch."""

    def __init__(self, context: cl.Context, target: Target) -> None:
        self.target = target
        self.launches = 0
        (self._device,) = context.devices
        self._context, self._building = context, threading.Lock()
        self._max_groups = _CPU_GROUPS_PER_CORE * self._device.max_compute_units if target.family == "cpu" else 1 << 31
        self.kernels = self._build(copying_source(target))
        if self._device.type & cl.device_type.GPU and not self._device.type & cl.device_type.CPU:
            self.kernels |= self._build(computing_source(target, computing_kernels(target)))

    @property
    def largest_group(self) -> int:
        """The work-group size that every kernel, as compiled, can run with."""
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        sizes: list[Any] = [kernel.get_work_group_info(query, self._device) for kernel in self.kernels.values()]
        return int(min(sizes))

    def prepare(self, launches: Iterable[Launch]) -> None:
        """Builds whichever of their kernels are missing. Blocks, and is safe from any thread."""
        for launch in launches:
            if launch.kernel not in self.kernels:
                with self._building:
                    if launch.kernel not in self.kernels:
                        self.kernels[launch.kernel] = self._build_one(launch)

    def _build_one(self, launch: Launch) -> cl.Kernel:
        kernel = self._build(computing_source(self.target, [launch.kernel]))[launch.kernel]
        if self.target.family == "cpu":
            # PoCL generates a kernel's code at its first launch, which would hold up a queue. This one does no work.
            nothing = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, 256)
            scratch = [cl.LocalMemory(launch.local_bytes)] if launch.local_bytes else ()
            kernel.set_args(nothing, 0, nothing, 0, nothing, 0, 0, launch.grid, launch.fields, *scratch)
            cl.enqueue_nd_range_kernel(cl.CommandQueue(self._context), kernel, (1,), (1,)).wait()
        return kernel

    def _build(self, source: str) -> dict[str, cl.Kernel]:
        options = ["-cl-std=CL1.2", "-w"]  # PoCL would print its count of warnings into the server's log.
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # NVIDIA logs every build.
            program = cl.Program(self._context, source).build(options)
        kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
        for kernel in kernels.values():
            kernel.set_scalar_arg_dtypes(_ARGUMENT_TYPES[: kernel.num_args])
        return kernels

    def enqueue(self, queue: CommandQueue, launch: Launch, units: range, buffers: Sequence[Buffer]) -> Event:
        """The buffers are the source, the destination and the tables."""
        (src, dst, tables), kernel, group = buffers, self.kernels[launch.kernel], self.target.group_size
        scratch = [cl.LocalMemory(launch.local_bytes)] if launch.local_bytes else ()
        places = src.raw, launch.src_start + src.offset, dst.raw, launch.dst_start + dst.offset, tables.raw or src.raw
        kernel.set_args(*places, units.start, units.stop, launch.grid, launch.fields, *scratch)
        self.launches += 1
        groups = min(len(units), self._max_groups)
        return cl.enqueue_nd_range_kernel(queue.raw, kernel, (groups * group,), (group,))
