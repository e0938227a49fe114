"""Device memory in a bounded pool, and host memory that a device can reach at full speed."""

import contextlib
import ctypes
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyopencl as cl

from clsched.errors import ResourceExhausted
from clsched.limits import MIB, footprint, format_size
from clsched.tensor import Array

_MAX_IDLE_BLOCKS = 1024
_HUGE_PAGE_FROM = 4 * MIB
_LIBC, _MADV_POPULATE_WRITE = ctypes.CDLL(None), 23
_HOST_RESERVE_BYTES = 160 * MIB  # Room for two more of glibc's heaps, and a few threads.
_CARD_SHARE, _HOST_SHARE = 0.9, 0.6  # The host's memory is needed by others too, and by this process itself.


class Buffer:
    """Device memory for `nbytes`. Made by `Device.allocate`, with undefined contents."""

    __slots__ = ("imported", "nbytes", "offset", "pool", "raw")

    def __init__(
        self, pool: "Pool", raw: cl.Buffer | None, nbytes: int, offset: int = 0, imported: bool = False
    ) -> None:
        self.pool, self.raw, self.nbytes, self.offset, self.imported = pool, raw, nbytes, offset, imported

    def part(self, offset: int, nbytes: int) -> "Buffer":
        """Some of the same memory, which is never to be released."""
        return Buffer(self.pool, self.raw, nbytes, self.offset + offset, self.imported)

    def release(self) -> None:
        """Returns the memory to the pool. No enqueued command may still use it."""
        if (raw := self.raw) is not None:
            self.raw = None
            self.pool.recycle(raw, footprint(self.nbytes))
        self.nbytes = 0


@dataclass
class _Fresh:
    """A mapped block that has yet to get all its pages in one use. A cancelled job may leave it with few."""

    address: int
    missing_bytes: int = 0


class Pool:
    """Blocks in use and idle blocks together stay within `capacity`. Owned by the event loop's thread."""

    def __init__(self, context: cl.Context, capacity: int, largest: int, max_idle: int) -> None:
        self.capacity, self.largest = capacity, largest
        self.used = self.idle = 0
        self.empty = Buffer(self, None, 0)
        self.make_room: Callable[[int], None] = lambda nbytes: None
        """It is asked to release that much more before an allocation fails."""
        self._context, self._max_idle = context, max_idle
        self._on_host = bool(context.devices[0].type & cl.device_type.CPU)
        self._by_size: dict[int, dict[int, cl.Buffer]] = defaultdict(dict)
        self._by_age: dict[int, int] = {}  # id of an idle block -> its size, oldest first
        self._fresh: dict[int, _Fresh] = {}  # By the block's id.

    def check(self, nbytes: int, what: str = "a tensor") -> None:
        if footprint(nbytes) > self.largest:
            bound = "memory" if self.largest == self.capacity else "largest allocation"
            limit = f"the limit of {format_size(self.largest)}, the device's {bound}"
            raise ResourceExhausted(f"{what} of {format_size(nbytes)} is over {limit}", "TENSOR_TOO_LARGE")

    def allocate(self, nbytes: int) -> Buffer:
        if not (size := footprint(nbytes)):
            return Buffer(self, None, 0)  # OpenCL has no empty buffers
        if self.capacity - self.used < size <= self.largest:
            self.make_room(self.used + size - self.capacity)
        if size in self._by_size:
            block = self._take(next(reversed(self._by_size[size])))
        else:
            self.check(nbytes)
            if size > (free := self.capacity - self.used):
                message = f"{format_size(nbytes)} does not fit in the {format_size(free)} that is free"
                raise ResourceExhausted(message, "OUT_OF_MEMORY")
            self.trim(free - size)
            block = self._new_block(size)
        self.used += size
        if fresh := self._fresh.get(id(block)):
            fresh.missing_bytes = nbytes
        return Buffer(self, block, nbytes)

    def recycle(self, block: cl.Buffer, size: int) -> None:
        self.used -= size
        if (fresh := self._fresh.get(id(block))) and fresh.missing_bytes <= 0:
            del self._fresh[id(block)]
        self.idle += size
        self._by_size[size][id(block)], self._by_age[id(block)] = block, size
        if self.idle > self._max_idle or len(self._by_age) > _MAX_IDLE_BLOCKS:
            self.trim(self._max_idle)

    def is_fresh(self, buffer: Buffer) -> bool:
        """Whether it lies in the host's memory, and may have no pages yet."""
        return id(buffer.raw) in self._fresh

    def populate(self, buffer: Buffer) -> None:
        """Blocks, on any thread. Gives a fresh buffer its pages, and changes no byte. An old kernel does nothing."""
        _advise(self._fresh[id(buffer.raw)].address + buffer.offset, buffer.nbytes, _MADV_POPULATE_WRITE)

    def count_populated(self, buffer: Buffer) -> None:
        self._fresh[id(buffer.raw)].missing_bytes -= buffer.nbytes

    def discard(self, staging: memoryview) -> None:
        """Gives back the pages of idle staging memory, and with them its bytes. A card's stay locked."""
        if self._on_host:
            _advise(np.frombuffer(staging, np.uint8).ctypes.data, len(staging), mmap.MADV_DONTNEED)

    def trim(self, idle_bytes: int) -> None:
        """Gives the oldest idle blocks back to the driver."""
        while self.idle > idle_bytes or len(self._by_age) > _MAX_IDLE_BLOCKS:
            self._fresh.pop(oldest := next(iter(self._by_age)), None)
            self._take(oldest).release()

    def read_only(self, data: bytearray) -> Buffer:
        """A copy of some tables, which is outside the pool's count and never to be released. Safe from any thread."""
        try:
            raw = cl.Buffer(self._context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        except cl.MemoryError:
            message = f"the device has no {format_size(len(data))} to spare for a plan's tables"
            raise ResourceExhausted(message, "OUT_OF_MEMORY") from None
        return Buffer(self, raw, len(data))

    def _new_block(self, size: int) -> cl.Buffer:
        if not self._on_host:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        try:
            check_host_room(size)
        except ResourceExhausted:
            self.trim(0)
            check_host_room(size)
        if size < _HUGE_PAGE_FROM or not hasattr(mmap, "MADV_HUGEPAGE"):
            # Without this flag PoCL allocates at the first use, which is later than the check above.
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        # A transpose touches a new page with each row, so on small pages it waits mostly for the TLB.
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        block = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        self._fresh[id(block)] = _Fresh(np.frombuffer(memory, np.uint8).ctypes.data)
        return block

    def _take(self, key: int) -> cl.Buffer:
        size = self._by_age.pop(key)
        block = self._by_size[size].pop(key)
        if not self._by_size[size]:
            del self._by_size[size]
        self.idle -= size
        return block


def _advise(address: int, nbytes: int, advice: int) -> None:
    """For the whole pages among those bytes. Unlike `mmap.madvise`, it holds no interpreter lock."""
    start, end = address + -address % mmap.PAGESIZE, address + nbytes - (address + nbytes) % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(end - start, 0)), advice)


def check_host_room(nbytes: int) -> None:
    """PoCL and gRPC abort the process when an allocation fails, so tensors must never take the last of the host."""
    try:
        mmap.mmap(-1, nbytes + _HOST_RESERVE_BYTES, mmap.MAP_PRIVATE).close()
    except OSError:
        message = "the host has no more memory or address space to spare; see `ulimit -v`"
        raise ResourceExhausted(message, "OUT_OF_MEMORY") from None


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
        mapped, _ = cl.enqueue_map_buffer(self._queue, self._block, access, 0, (self._block.size,), np.dtype(np.uint8))
        self.bytes: Any = mapped

    def split(self, size: int) -> list[memoryview]:
        whole = memoryview(self.bytes)
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    def close(self) -> None:
        with contextlib.suppress(cl.Error):  # The device may be lost, or closed already.
            self.bytes.base.release(self._queue).wait()
            self._block.release()


def shares_host_memory(device: cl.Device) -> bool:
    """A CPU does, and so does an integrated GPU, which reports most of the host's memory as its own."""
    return bool(device.type & cl.device_type.CPU or device.host_unified_memory)


def default_capacity(device: cl.Device) -> int:
    if not shares_host_memory(device):
        return int(device.global_mem_size * _CARD_SHARE)
    return int(min([device.global_mem_size, *container_limits()]) * _HOST_SHARE)


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, of which drivers know nothing."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            # Version 2 has one hierarchy, with no name. A container may see only the group's own part of it.
            group, name = PurePosixPath(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
