"""A part of a tensor on a device: one resident block, or blocks that are cached from files."""

import math
import operator
from functools import cached_property

from clsched.boxes import Box, box_shape, box_size, run_shape, run_shape_in
from clsched.limits import KIB, MIB, footprint
from clsched.queue.block import Block
from clsched.queue.cache import CachedBlock
from clsched.queue.worker import Worker
from clsched.store.backing import Backing
from clsched.tensor import Shape

_BLOCK_SHARE, _MOST_BLOCK_BYTES = 128, 64 * MIB  # Of a fine grid's block. The share is of the device's memory.
_CHUNK_SHARE = 8  # Only a chunk over this share is cut, and so decoded more than once.
_PAGE_BYTES = 256 * KIB
_LOADED_BYTES = 4 * MIB  # Each is decoded on one thread, so a plane should have several.


class Grid:
    """Versions of a tensor share it. Its space may reach past their last row, to leave room for appends."""

    def __init__(self, space: Box, data: Block | Backing, block_shape: Shape | None = None) -> None:
        self.space, self.block_shape = space, block_shape or tuple(max(size, 1) for size in box_shape(space))
        self.block = data if isinstance(data, Block) else None
        self.backing = None if isinstance(data, Block) else data
        """It has what the blocks have, or would have if they were loaded."""
        self.cached: dict[Box, CachedBlock] = {}
        self.users = 0
        """The versions that are made of it."""
        self.claimed = space[0].stop if space else 0
        """The end of the rows that some version has. Only a version that ends there may take more of the room."""

    @staticmethod
    def fine(space: Box, backing: Backing, worker: Worker) -> "Grid":
        """Small blocks of whole chunks, with about as many along each axis, so that any plane touches few of them."""
        capacity, itemsize, shape = worker.pool.capacity, backing.info.dtype.itemsize, box_shape(space)
        unit = tuple(max(min(size, step), 1) for size, step in zip(shape, backing.chunk, strict=True))
        if math.prod(unit) * itemsize > capacity // _CHUNK_SHARE:
            unit = run_shape_in(backing.order, unit, capacity // _CHUNK_SHARE // itemsize)
        units = [max(-(-size // step), 1) for size, step in zip(shape, unit, strict=True)]
        counts, most = list(units), min(capacity // _BLOCK_SHARE, _MOST_BLOCK_BYTES)
        while math.prod(counts) * math.prod(unit) * itemsize > most and max(counts, default=1) > 1:
            axis = min((a for a, count in enumerate(counts) if count > 1), key=lambda a: units[a] / counts[a])
            counts[axis] = -(-counts[axis] // 2)
        return Grid(space, backing, tuple(map(min, map(operator.mul, counts, unit), shape)))

    @cached_property
    def is_single(self) -> bool:
        return all(size >= len(span) for size, span in zip(self.block_shape, self.space, strict=True))

    @property
    def whole(self) -> Block | CachedBlock | None:
        """The block that has all of it now, if any does."""
        if self.block or not self.is_single:
            return self.block
        block = self.cached_block(self.space)
        return block if block.complete or not block.nbytes else None

    @cached_property
    def page_and_piece(self) -> tuple[Shape, Shape]:
        """The shapes of the least that is loaded of a block, and of the most that is loaded at once."""
        assert self.backing
        itemsize = self.backing.info.dtype.itemsize
        page = run_shape(self.block_shape, _PAGE_BYTES // itemsize, self.backing.chunk)
        return page, run_shape(self.block_shape, _LOADED_BYTES // itemsize, page)

    def cached_block(self, box: Box) -> CachedBlock:
        assert self.backing
        if (block := self.cached.get(box)) is None:
            group = None if self.is_single else id(self)  # The grid itself would make a cycle.
            block = self.cached[box] = CachedBlock(box, box_size(box) * self.backing.info.dtype.itemsize, group)
        return block


def fits(nbytes: int, worker: Worker, share: float = 0.75) -> bool:
    """Whether a tensor is best one block on the device: that is the fastest to read, but must leave room for jobs."""
    return footprint(nbytes) <= min(worker.pool.largest, share * worker.pool.capacity)
