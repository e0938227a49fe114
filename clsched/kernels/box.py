"""Choosing a tile: a box of the copy whose rows are long in both the source and the destination."""

import math
from collections.abc import Callable, Sequence

from clsched.kernels.layout import Layout, ceil_div, round_up

Box = list[int]
"""An extent for each axis of a layout."""


def grow(layout: Layout, fits: Callable[[Box], bool], line_bytes: int) -> Box:
    """Doubles the run in the destination and the run in the source by turns, for as long as the box fits."""
    orders = range(len(layout.axes)), layout.source_order()

    def box_for(runs: Sequence[int]) -> Box:
        box = [1] * len(layout.axes)
        for order, run_bytes in zip(orders, runs, strict=True):
            cover(box, layout, order, run_bytes, line_bytes)
        return box

    low, high, best = 0, 36, [1] * len(layout.axes)
    while high - low > 1:
        turn = (low + high) // 2
        if fits(box := box_for((1 << (turn + 1) // 2, 1 << turn // 2))):
            low, best = turn, box
        else:
            high = turn
    return best


def cover(box: Box, layout: Layout, order: Sequence[int], run_bytes: int, line_bytes: int) -> None:
    """Widens the box along axes in the given order, until they make a run of about `run_bytes`."""
    run = layout.itemsize
    for a in order:
        size, wanted = layout.axes[a].size, ceil_div(run_bytes, run)
        if 2 * size > 3 * wanted:
            # Equal tiles overlap least. Ending them on whole lines keeps aligned rows aligned.
            whole_lines = line_bytes // math.gcd(line_bytes, run)
            extent = ceil_div(size, ceil_div(size, wanted))
            box[a] = max(box[a], min(size, round_up(extent, whole_lines)) if wanted >= 2 * whole_lines else extent)
            return
        box[a] = size
        run *= size


def destination_run(layout: Layout, box: Box) -> int:
    """How many of the innermost axes make up one evenly spaced row of the box in the destination."""
    count = 1
    for inner, outer, extent, outer_extent in zip(layout.axes, layout.axes[1:], box, box[1:], strict=False):
        if extent < inner.size or outer.dst != inner.dst * inner.size or outer_extent == 1:
            break
        count += 1
    return count


def tile_axes(layout: Layout, box: Box, *, source_first: bool) -> list[int]:
    """The order in which to step from tile to tile: along the axes on which each side's rows go on, by turns.

    Tiles that share a cache line, or a page of memory, then run at nearly the same time.
    """
    sides = [[a for a in order if box[a] < layout.axes[a].size] for order in (range(len(box)), layout.source_order())]
    return list(dict.fromkeys(a for pair in zip(*sides[:: -1 if source_first else 1], strict=True) for a in pair))
