"""How a device makes one element from a block of many. These are plain values."""

from typing import Literal, NamedTuple

from clsched.formula import Constant
from clsched.tensor import DType, Shape

Method = Literal["min", "max", "sum", "mean", "var", "std", "argmax", "mode", "select"]
"""
- A `mean` whose result is an integer is exact, and rounds half to even.
- `argmax` takes unsigned keys, and gives the row-major position of the first of the greatest.
- `mode` gives the least of the commonest values.
- `select` gives the value that sorting would put at the formula's second result, with NaNs last.
"""

MOST_POSITIONS = (1 << 32) - 1
"""In one block of an `argmax`."""


class Stencil(NamedTuple):
    """The elements that go into one result, as each source's strides from the first of them."""

    shape: Shape = ()
    strides: tuple[tuple[int, ...], ...] = ()


class Reduction(NamedTuple):
    method: Method
    result: DType
    skips_nan: bool = False
    """For `argmax` a NaN is a key of 0, and a block of nothing else gives -1."""
    ddof: float = 0
    members: int = 0
    """If the stencil covers partial sums, this is how many elements went into them all."""
    stencil: Stencil = Stencil()

    @property
    def takes_moments(self) -> bool:
        """Whether it counts the numbers, and sums them and their squares, in float64."""
        return self.method in ("var", "std") or (self.method == "mean" and self.skips_nan)


class Counting(NamedTuple):
    """Adds 1, or the formula's second result, to the bin of each element. A block's bins lie in a row."""

    bins: int
    edges: Constant | None = None
    """Bin i has edges[i] <= x < edges[i + 1], and the last bin its upper edge too. With none, bin i has x == i."""
    stencil: Stencil = Stencil()


Aggregate = Reduction | Counting
