"""A reduction as the kernels see it: the axes of its results and of their blocks, in the order of one source."""

import math
from typing import NamedTuple

from clsched.kernels.layout import Axis, leading
from clsched.view import Copy, View


class SourceAxis(NamedTuple):
    size: int
    src: int
    """In elements of the leading source, and never negative."""
    dst: int
    reduced: bool
    sources: tuple[int, ...]
    """Each source's stride. These and `dst` are in bytes."""

    def in_bytes(self, scale: int = 1) -> Axis:
        return Axis(self.size, 0, self.dst * scale, tuple([stride * scale for stride in self.sources]))


class Blocks(NamedTuple):
    axes: list[SourceAxis]
    """Each is walked upwards in the leading source, the innermost first, and neighbours of one kind are merged."""
    lead: int
    starts: list[int]
    dst_start: int

    @staticmethod
    def of(copy: Copy, *, with_positions: bool = False) -> "Blocks":
        """The row-major position in its block may be one more source, whose elements are a byte apart."""
        views, sizes, kept = list(copy.reads), copy.source_itemsizes, len(copy.dst.shape)
        lead, shape = leading([View(v.shape, tuple(map(bool, v.strides))) for v in views], sizes), views[0].shape
        if with_positions:
            views, sizes = [*views, View.contiguous(shape[kept:]).broadcast(shape)], [*sizes, 1]
        views.append(View(shape, copy.dst.strides + (0,) * (len(shape) - kept), copy.dst.offset))
        sizes = [*sizes, copy.itemsize]
        starts = [view.offset * size for view, size in zip(views, sizes, strict=True)]
        axes: list[SourceAxis] = []
        for a in sorted(range(len(shape)), key=lambda a: (abs(views[lead].strides[a]) or math.inf, a >= kept, -a)):
            strides = [view.strides[a] * size for view, size in zip(views, sizes, strict=True)]
            if strides[lead] < 0:
                starts = [start + (shape[a] - 1) * stride for start, stride in zip(starts, strides, strict=True)]
                strides = [-stride for stride in strides]
            axis = SourceAxis(shape[a], strides[lead] // sizes[lead], strides[-1], a >= kept, tuple(strides[:-1]))
            if (
                axes
                and (last := axes[-1]).reduced == axis.reduced
                and last.in_bytes(last.size).strides == tuple(strides)
            ):
                axes[-1] = last._replace(size=last.size * axis.size)
            elif axis.size > 1:
                axes.append(axis)
        return Blocks(axes, lead, starts[:-1], starts[-1])

    def count_of(self, *, reduced: bool) -> int:
        """The members of a block, or else the results."""
        return math.prod(axis.size for axis in self.axes if axis.reduced == reduced)
