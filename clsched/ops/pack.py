"""The buffers of one run of a configured operator."""

from collections.abc import Sequence
from typing import Generic, TypeVar

B = TypeVar("B")


class TensorPack(Generic[B]):
    """Maps an operator's slots to buffers. `src` and `dst` are each one buffer, or a list for a graph."""

    __slots__ = ("dst", "src", "workspace")

    def __init__(self, src: B | Sequence[B], dst: B | Sequence[B], workspace: B | None = None) -> None:
        self.src: Sequence[B] = src if isinstance(src, list | tuple) else (src,)
        self.dst: Sequence[B] = dst if isinstance(dst, list | tuple) else (dst,)
        self.workspace = workspace
