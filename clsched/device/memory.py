"""Device memory in a bounded pool, and host memory that a device can reach at full speed."""

import contextlib
import mmap
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from clsched.errors import ResourceExhausted
from clsched.kernels.layout import round_up
from clsched.limits import MIB, format_size
from clsched.tensor import Array

_MAX_IDLE_BLOCKS = 1024
_HUGE_PAGE_FROM = 4 * MIB


@lru_cache(1024)
def footprint(nbytes: int) -> int:
    """The memory that a buffer takes. Sizes are rounded up by at most a sixteenth, so that blocks get reused."""
    return round_up(nbytes, min(max(1 << nbytes.bit_length() >> 5, 256), 2 * MIB))


class Buffer:
    """Device memory for `nbytes`. Made by `Device.allocate`, with undefined contents."""

    __slots__ = ("_block", "_pool", "nbytes")

    def __init__(self, pool: "Pool", block: cl.Buffer | None, nbytes: int) -> None:
        self._pool, self._block, self.nbytes = pool, block, nbytes

    def release(self) -> None:
        """Returns the memory to the pool. No enqueued command may still use it."""
        if (block := self._block) is not None:
            self._block = None
            self._pool.recycle(block, footprint(self.nbytes))
        self.nbytes = 0


class Pool:
    """Blocks in use and idle blocks together stay within `capacity`. Owned by the event loop's thread."""

    def __init__(self, context: cl.Context, capacity: int, largest: int, max_idle: int) -> None:
        self.capacity, self.largest = capacity, largest
        self.used = self.idle = 0
        self._context, self._max_idle = context, max_idle
        self._on_host = bool(context.devices[0].type & cl.device_type.CPU)
        self._by_size: dict[int, dict[int, cl.Buffer]] = defaultdict(dict)
        self._by_age: dict[int, int] = {}  # id of an idle block -> its size, oldest first

    def check(self, nbytes: int, what: str = "a tensor") -> None:
        if footprint(nbytes) > self.largest:
            raise ResourceExhausted(
                f"{what} of {format_size(nbytes)} is over the limit of {format_size(self.largest)}, the device's "
                + ("memory" if self.largest == self.capacity else "largest allocation"),
                "TENSOR_TOO_LARGE",
            )

    def allocate(self, nbytes: int) -> Buffer:
        if not (size := footprint(nbytes)):
            return Buffer(self, None, 0)  # OpenCL has no empty buffers
        if size in self._by_size:
            block = self._take(next(reversed(self._by_size[size])))
        else:
            self.check(nbytes)
            if self.used + size > self.capacity:
                free = format_size(self.capacity - self.used)
                raise ResourceExhausted(
                    f"{format_size(nbytes)} does not fit in the {free} that is free", "OUT_OF_MEMORY"
                )
            self.trim(self.capacity - self.used - size)
            block = self._new_block(size)
        self.used += size
        return Buffer(self, block, nbytes)

    def recycle(self, block: cl.Buffer, size: int) -> None:
        self.used -= size
        self.idle += size
        self._by_size[size][id(block)], self._by_age[id(block)] = block, size
        self.trim(self._max_idle)

    def trim(self, idle_bytes: int) -> None:
        """Gives the oldest idle blocks back to the driver."""
        while self.idle > idle_bytes or len(self._by_age) > _MAX_IDLE_BLOCKS:
            self._take(next(iter(self._by_age))).release()

    def _new_block(self, size: int) -> cl.Buffer:
        if size < _HUGE_PAGE_FROM or not self._on_host or not hasattr(mmap, "MADV_HUGEPAGE"):
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        # A transpose touches a new page with each row, so on small pages it waits mostly for the TLB.
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError:
            raise ResourceExhausted(f"the host has no {format_size(size)} to spare", "OUT_OF_MEMORY") from None
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def _take(self, key: int) -> cl.Buffer:
        size = self._by_age.pop(key)
        block = self._by_size[size].pop(key)
        if not self._by_size[size]:
            del self._by_size[size]
        self.idle -= size
        return block


class Pinned:
    """Page-locked host memory. On NVIDIA, a transfer from any other kind blocks its caller, at a fifth of the speed.

    Making and closing one takes about half a second for each GiB, so do neither on the event loop.
    """

    def __init__(self, context: cl.Context, memory: int | Array) -> None:
        """Allocates that many bytes, or pins an array of bytes in place."""
        flags = cl.mem_flags
        if isinstance(memory, int):
            self._block = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, memory)
        else:
            self._block = cl.Buffer(context, flags.READ_WRITE | flags.USE_HOST_PTR, hostbuf=memory)
        self._queue = cl.CommandQueue(context)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        self.bytes: Any = cl.enqueue_map_buffer(
            self._queue, self._block, access, 0, (self._block.size,), np.dtype(np.uint8)
        )[0]

    def close(self) -> None:
        self.bytes.base.release(self._queue).wait()
        self._block.release()
