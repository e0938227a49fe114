"""Where a resampling takes its samples, as plain values. Kernels find positions in fixed point, which is exact.

So a sample does not depend on the tile that it is in, and a position far along an axis is as good as one near 0.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from clsched.tensor import Array, DType, Shape, unsigned_like

LONGEST_AXIS = 1 << 30
"""That one run takes, in a source or a result. A position has 31 bits before its point, and 32 after."""

_ONE = 2.0**32
_HUGE, _BEYOND_ANY_AXIS = 2.0**90, 2.0**64  # A float32 holds any sum of indices times numbers up to the first.
_DOUBT = 2.0**-8  # Of a position that is worked out in float64.


@dataclass(frozen=True, eq=False)
class Sampling:
    """Result n has, at index i, the value of source `which[n]` at the position `matrices[n] @ (*i, 1)`."""

    matrices: Array
    """They have a row for each axis of the sources."""
    which: Array
    shape: Shape
    """Of one result."""
    axes: tuple[int, ...]
    """Along the other axes of the sources, every position is whole and inside."""
    interpolates: bool
    """Otherwise it takes the nearest element, or the later of two."""
    fill: Array | None
    """What lies outside, in `dtype`. With none, the edge goes on."""
    dtype: DType
    """That of the samples. It is the sources' own, or a float that it works in."""

    @property
    def structure(self) -> Hashable:
        """All that a plan depends on."""
        return self.matrices.shape, self.shape, self.axes, self.interpolates, self.fill is None, self.dtype.num

    @cached_property
    def rounded(self) -> Array:
        """The matrices in multiples of 2^-32. For the nearest element they round up, so that a tie stays one."""
        sizes = abs(self.matrices)
        # Past every axis only a position's sign counts, which shrinking all of a row's huge numbers alike keeps.
        shrunk = sizes / np.maximum(sizes.max(axis=2, keepdims=True) / _HUGE, 1)
        bounded = np.copysign(np.maximum(shrunk, np.minimum(sizes, _BEYOND_ANY_AXIS)), self.matrices)
        return (np.rint if self.interpolates else np.ceil)(bounded * _ONE) / _ONE  # type: ignore[no-any-return]

    def of_box(self, picks: range, box: Sequence[range]) -> "Sampling":
        """That of some of the results, and of a box of each."""
        change = np.diag([*(span.step for span in box), 1.0])
        change[:-1, -1] = [span.start for span in box]
        matrices, shape = self.rounded[list(picks)] @ change, tuple(map(len, box))
        return replace(self, matrices=matrices, which=self.which[list(picks)], shape=shape)

    def bounds(self, shapes: Array) -> tuple[Array, Array]:
        """Where the box that each result reads starts and stops, given the shape of its source. It may be empty."""
        matrices = self.rounded
        reaches, origins = matrices[..., :-1] * np.subtract(self.shape, 1), matrices[..., -1]
        low, high = (origins + side(reaches, 0).sum(axis=2) for side in (np.minimum, np.maximum))
        doubt = _DOUBT * (matrices % 1).any(axis=2)
        first, last = np.floor(low - doubt), np.ceil(high + doubt)
        margin = int(self.fill is None)
        return first.clip(0, shapes - margin).astype(np.int64), (last + 1).clip(margin, shapes).astype(np.int64)

    def within(self, starts: Array, which: Array) -> "Sampling":
        """The same samples, from sources that begin at those positions of the old ones."""
        matrices = self.rounded.copy()
        matrices[..., -1] -= starts
        return replace(self, matrices=matrices, which=which)

    def records(self, shapes: Array, strides: Array, offsets: Array) -> bytes:
        """A Record of resample.cl for each result. The arguments have a row for each source, and count in bytes."""
        axes, count, (shapes, strides, offsets) = (
            list(self.axes),
            len(self.which),
            (each[self.which] for each in (shapes, strides, offsets)),
        )
        carried = [axis for axis in range(shapes.shape[1]) if axis not in axes]
        columns = self.rounded.transpose(0, 2, 1)
        moves = columns[..., carried].astype(np.int64) @ strides[:, carried, None]
        moves[:, -1, 0] += offsets
        positions = columns[..., axes]
        positions[:, -1] += 0 if self.interpolates else 0.5
        # Sums wrap around in fixed point. Where they may, an estimate in float32 tells whether they have.
        whole = np.floor(positions)
        fixed = (whole % _ONE).astype(np.int64) << 32 | ((positions - whole) * _ONE).astype(np.int64)
        may_wrap = (np.array([*self.shape, 1.0]) @ abs(positions) > 1.5 * LONGEST_AXIS).any(axis=1)
        estimates = positions.astype(np.float32).view(np.uint32)
        fill = 0 if self.fill is None else self.fill.view(unsigned_like(self.dtype)).astype(np.int64)
        head = np.stack(np.broadcast_arrays(self.which, may_wrap, fill), axis=1)
        steps = np.concatenate([fixed, estimates, moves], axis=2).reshape(count, -1)
        corners = strides[:, axes] @ (np.arange(1 << len(axes)) >> np.arange(len(axes))[:, None] & 1)
        fields = head, shapes[:, axes], strides[:, axes], corners, steps
        return np.concatenate(fields, axis=1, dtype=np.int64).tobytes()
