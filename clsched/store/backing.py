"""A tensor's data in files, for which the device is a cache."""

import contextlib
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager

from clsched.tensor import Array, Shape, TensorInfo
from clsched.view import Box


class Backing(ABC):
    """It never changes. Any number of threads may read it at once."""

    info: TensorInfo
    chunk: Shape
    """The least that is worth reading. Chunks start at 0."""
    order: tuple[int, ...] | None = None
    """If it can be read only from front to back, this has its axes from the slowest to the fastest."""

    @abstractmethod
    def read(self, box: Box, out: Array) -> None:
        """Blocks. The box has no steps."""

    def check(self) -> None:
        """Blocks, and raises an error if the files are no longer the ones that it stands for."""
        return

    def turn(self) -> AbstractAsyncContextManager[None]:
        """It is held around each read, and bounds the host memory of all reads together."""
        return contextlib.nullcontext()

    def within(self, space: Box) -> "Backing":
        """One that is the same inside that space, and may keep fewer files alive."""
        return self
