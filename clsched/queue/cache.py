"""The blocks on a device that also lie in a file, and so can give way.

Admission does not count them, any more than the pool's idle memory: an allocation that finds no room evicts some. A
block that a job uses cannot be evicted, so it is *pinned*, and counts as reserved for that long.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import chain

from clsched.boxes import Box
from clsched.device import Buffer
from clsched.device.memory import Pool
from clsched.errors import ResourceExhausted
from clsched.limits import footprint
from clsched.queue.admission import Booking, State
from clsched.queue.policy import Policy
from clsched.tensor import Array


class CachedBlock:
    """A box of a tensor. It is on the device if it has a buffer, which is then filled page by page as jobs need."""

    __slots__ = ("booking", "box", "buffer", "complete", "group", "loading", "nbytes", "pages", "stale", "users")

    def __init__(self, box: Box, nbytes: int, group: Hashable | None) -> None:
        """The small blocks of one tensor have a group in common."""
        self.box, self.nbytes, self.group = box, nbytes, group
        self.booking: Booking | None = None
        """That of the job that used it last."""
        self.buffer: Buffer | None = None
        self.complete = False
        self.pages: Array | None = None
        """Which of them have been loaded, until it is complete."""
        self.loading: dict[Box, asyncio.Event] = {}
        """The parts that some job is writing now. Each event is set when the device has finished with that."""
        self.users = 0
        self.stale = False
        """It is to be dropped when its users have finished, and gets no new ones."""


class Cache:
    """Owned by the event loop's thread.

    The least recently used block goes first. But before it go those of a group that has over half of the device, as it
    has in a scan by many small jobs. What a running job has read stays, since the next job is likely to read beside it.
    """

    def __init__(self, pool: Pool, policy: Policy) -> None:
        self.nbytes = self.hits = self.misses = self.evictions = 0
        self._pool, self._policy = pool, policy
        self._recent: OrderedDict[CachedBlock, None] = OrderedDict()
        self._groups: Counter[Hashable] = Counter()  # The bytes of each.
        pool.make_room = self._make_room

    def pin(self, block: CachedBlock, booking: Booking) -> Buffer | None:
        """Keeps the block on the device until `unpin`, if there is memory to spare. Its buffer may be new."""
        if block.stale or not self._policy.memory.pin(0 if block.users else footprint(block.nbytes)):
            return None
        block.users, block.booking = block.users + 1, booking
        try:
            if block.buffer is None:
                self._add(block, self._pool.allocate(block.nbytes))
        except ResourceExhausted:
            self.unpin(block)
            return None
        self._recent.move_to_end(block)
        return block.buffer

    def unpin(self, block: CachedBlock) -> None:
        block.users -= 1
        if not block.users:
            if block.stale:
                self.drop(block)
            self._policy.unpinned(footprint(block.nbytes))

    def adopt(self, block: CachedBlock, buffer: Buffer) -> None:
        """Takes over a buffer that has all of the block's data."""
        self._add(block, buffer)
        block.complete = True

    def drop(self, block: CachedBlock) -> None:
        block.stale = block.users > 0
        if (buffer := block.buffer) and not block.stale:
            del self._recent[block]
            self._count(block, -1)
            block.buffer, block.pages, block.complete = None, None, False
            buffer.release()

    def _add(self, block: CachedBlock, buffer: Buffer) -> None:
        block.buffer, self._recent[block] = buffer, None
        self._count(block, 1)

    def _count(self, block: CachedBlock, sign: int) -> None:
        self.nbytes += sign * footprint(block.nbytes)
        if block.group:
            self._groups[block.group] += sign * footprint(block.nbytes)
            if not self._groups[block.group]:
                del self._groups[block.group]

    def _make_room(self, nbytes: int) -> None:
        leaving: set[CachedBlock] = set()
        large = {group for group, held in self._groups.items() if 2 * held > self._pool.capacity}
        ended = (b for b in self._recent if b.group in large and b.booking and b.booking.state is not State.RUNNING)
        for block in chain(ended if large else (), self._recent):
            if nbytes <= 0:
                break
            if not block.users and block not in leaving:
                leaving.add(block)
                nbytes -= footprint(block.nbytes)
        for block in leaving:
            self.drop(block)
        self.evictions += len(leaving)
