"""Where the elements of a tensor lie, if that is not in one buffer. These are plain values, which plans depend on."""

from typing import NamedTuple

from clsched.tensor import Shape
from clsched.view import Box, box_shape


class GridMap(NamedTuple):
    """A space that is cut into blocks of one shape. Each block is a row-major buffer."""

    space: Box
    block: Shape
    held: Box
    """The part of the space that the tensor has here."""


class BlockMap(NamedTuple):
    grids: tuple[GridMap, ...]
    """Each element of the tensor is held by one of them."""
    patches: tuple[Box, ...] = ()
    """Regions, perhaps with steps, whose elements lie in a block of their own instead. A later one hides an earlier."""

    @property
    def fine(self) -> bool:
        """Whether any grid has more than one block."""
        return any(grid.block != box_shape(grid.space) for grid in self.grids)


class BlockRead(NamedTuple):
    """A block as one of a plan's sources."""

    input: int
    layer: int
    """A position among the input's grids, and then its patches."""
    block: Box
    box: Box
    """All that the plan reads of it lies in here. It may have steps."""
