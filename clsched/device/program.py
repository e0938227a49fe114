"""A device's kernels.

Those that only copy are built before the device serves. Each formula has a program of its own, which is built when a
job first needs it. The latest of those stay in memory, and the driver keeps them on disk.
"""

import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pyopencl as cl
from cachetools import LRUCache

from clsched.device import caches
from clsched.device.memory import Buffer
from clsched.device.queues import CommandQueue, Event
from clsched.kernels import Launch, Target, copying_source

KEPT_PROGRAMS = 128
"""That many stay built when no job holds them."""

# pyopencl sets typed arguments many times faster. The last is local memory, which only some kernels take.
_SOURCE_TYPES, _OTHER_TYPES = [None, np.int64], [None, np.int64, None, np.uint32, np.uint32, np.void, np.void, None]
_CPU_GROUPS_PER_CORE = 8  # Enough to even out the cores. Each group walks its share of the tiles in order.

# NVIDIA logs every build. Builds run on several threads at once, and no filter can be set for just one of those.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


class Kernels(dict[str, cl.Kernel]):
    """Those of one program, by name. It stays built for as long as something holds this."""


class Program:
    """Setting arguments and enqueueing are not atomic together, so one thread at a time may launch."""

    def __init__(self, context: cl.Context, target: Target) -> None:
        self.target = target
        self.launches = self.builds = 0
        (self._device,) = context.devices
        self._context, self._lock = context, threading.Lock()
        self._max_groups = _CPU_GROUPS_PER_CORE * self._device.max_compute_units if target.family == "cpu" else 1 << 31
        self.kernels = self._build(copying_source(target), 1)
        # NVIDIA holds up all of a context's queues while it generates code. So that is done in a context that has none,
        # and the real one then finds the code in the driver's cache.
        self._aside = cl.Context([self._device]) if "NVIDIA" in self._device.vendor else None
        self._built = weakref.WeakValueDictionary({"": self.kernels})
        self._kept: LRUCache[str, Kernels] = LRUCache(KEPT_PROGRAMS)
        self._building = weakref.WeakValueDictionary[str, threading.Lock]()

    @property
    def largest_group(self) -> int:
        """The work-group size that every copying kernel, as compiled, can run with."""
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        sizes: list[Any] = [kernel.get_work_group_info(query, self._device) for kernel in self.kernels.values()]
        return int(min(sizes))

    def built(self, launch: Launch) -> Kernels | None:
        """Its program, if that needs no building. It is safe from any thread."""
        with self._lock:
            if (kernels := self._built.get(launch.source)) and launch.source:
                self._kept[launch.source] = kernels
            return kernels

    def build(self, launch: Launch) -> Kernels:
        """Its program. Blocks, and is safe from any thread."""
        with self._lock:
            turn = self._building.setdefault(launch.source, threading.Lock())
        with turn:
            if kernels := self.built(launch):
                return kernels
            if self._aside:
                self._compiled(launch.source, self._aside)
            kernels = self._build(launch.source, len(launch.starts))
            if self.target.family == "cpu":
                self._generate(kernels.values(), launch)
            caches.trim()
            with self._lock:
                self._built[launch.source] = self._kept[launch.source] = kernels
                self.builds += 1
            return kernels

    def _generate(self, kernels: Iterable[cl.Kernel], launch: Launch) -> None:
        """PoCL generates a kernel's code at its first launch, which would hold up a queue. These do no work."""
        queue, nothing = cl.CommandQueue(self._context), cl.Buffer(self._context, cl.mem_flags.READ_WRITE, 256)
        scratch = [cl.LocalMemory(launch.local_bytes)] if launch.local_bytes else ()
        places: list[Any] = [nothing, 0] * (len(launch.starts) + 1)
        for kernel in kernels:
            kernel.set_args(*places, nothing, 0, 0, launch.grid, launch.fields, *scratch)
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,)).wait()

    def _compiled(self, source: str, context: cl.Context) -> cl.Program:
        options = ["-cl-std=CL1.2", "-w"]  # PoCL would print its count of warnings into the server's log.
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program: cl.Program = cl.Program(context, source).build(options, cache_dir=caches.BINARIES)
        return program

    def _build(self, source: str, sources: int) -> Kernels:
        program = self._compiled(source, self._context)
        kernels = Kernels({kernel.function_name: kernel for kernel in program.all_kernels()})
        for kernel in kernels.values():
            kernel.set_scalar_arg_dtypes((_SOURCE_TYPES * sources + _OTHER_TYPES)[: kernel.num_args])
        return kernels

    def enqueue(self, queue: CommandQueue, launch: Launch, units: range, buffers: Sequence[Buffer]) -> Event:
        """The buffers are the sources, the destination and the tables. The caller holds the launch's Kernels."""
        *sources, dst, tables = buffers
        kernel, group, places = self._built[launch.source][launch.kernel], self.target.group_size, list[Any]()
        for buffer, start in zip_longest(sources, launch.starts):
            # The start of a source that is never read is a position, which no buffer's offset may move.
            places += (buffer.raw, start + buffer.offset) if buffer and buffer.raw else (dst.raw, start)
        places += dst.raw, launch.dst_start + dst.offset
        scratch = [cl.LocalMemory(launch.local_bytes)] if launch.local_bytes else ()
        kernel.set_args(*places, tables.raw or places[0], units.start, units.stop, launch.grid, launch.fields, *scratch)
        self.launches += 1
        groups = min(len(units), self._max_groups)
        return cl.enqueue_nd_range_kernel(queue.raw, kernel, (groups * group,), (group,))
