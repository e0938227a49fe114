"""A tensor's data in files, for which the device is a cache."""

import contextlib
import math
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager

from clsched.boxes import Box, run_shape_in
from clsched.errors import Error
from clsched.graph.grain import Access, Grain
from clsched.limits import KIB
from clsched.queue.waiter import Waiter
from clsched.tensor import Array, Shape, TensorInfo

_GAP_BYTES = 16 * KIB  # A smaller gap is read across.
_RUN_BYTES = 48 * KIB  # Starting to read somewhere else takes about as long as reading this much.


class Backing(ABC):
    """It never changes. Any number of threads may read it at once."""

    info: TensorInfo
    chunk: Shape
    """The least that is worth reading. Chunks start at 0."""
    order: tuple[int, ...]
    """The axes as they lie in the files, from the slowest to the fastest."""
    sequential = False
    """Whether it is quick to read only from front to back."""
    parallel = False
    """Whether it decodes on threads of its own, so that few large reads are best."""
    failure: Error | None = None
    """Once its file is known to have changed, what the device still has of it serves no more either."""

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.info.dtype.itemsize

    @property
    def grain(self) -> Grain:
        if self.sequential:
            return Grain(Access.IN_ORDER, decodes=True, layout=self.order)
        chunk = run_shape_in(self.order, self.info.shape, _GAP_BYTES // self.info.dtype.itemsize, self.chunk)
        return Grain(
            Access.ANY, chunk, run_bytes=_RUN_BYTES, decodes=self.decodes, layout=self.order, skips=self.decodes
        )

    @property
    def decodes(self) -> bool:
        return self.chunk_bytes >= KIB

    @abstractmethod
    def read(self, box: Box, out: Array) -> None:
        """Blocks. The box may have steps."""

    async def ready(self, waiter: Waiter) -> None:
        """It comes before the first read."""
        return

    def turn(self, waiter: Waiter) -> AbstractAsyncContextManager[None]:
        """It is held around each read, and bounds the host memory of all reads together."""
        return contextlib.nullcontext()

    def within(self, space: Box) -> "Backing":
        """One that is the same inside that space, and may keep fewer files alive."""
        return self
