"""Choosing a tile: a box of the copy whose rows are long in both the source and the destination."""

import math
from collections.abc import Callable, Sequence

from clsched.kernels.layout import Layout, ceil_div, even_share, round_up

Box = list[int]
"""An extent for each axis of a layout."""

_PAGE_BYTES = 4096


def grow(layout: Layout, fits: Callable[[Box], bool], line_bytes: int) -> Box:
    """Doubles the run in the destination and the run in the source by turns, for as long as the box fits."""
    sides = (range(len(layout.axes)), layout.itemsize), (layout.source_order(), layout.src_itemsize)

    def box_for(runs: Sequence[int]) -> Box:
        box = [1] * len(layout.axes)
        for (order, itemsize), run_bytes in zip(sides, runs, strict=True):
            cover(box, layout, order, itemsize, run_bytes, line_bytes)
        return box

    low, high, best = 0, 36, [1] * len(layout.axes)
    while high - low > 1:
        turn = (low + high) // 2
        if fits(box := box_for((1 << (turn + 1) // 2, 1 << turn // 2))):
            low, best = turn, box
        else:
            high = turn
    return best


def cover(box: Box, layout: Layout, order: Sequence[int], itemsize: int, run_bytes: int, line_bytes: int) -> None:
    """Widens the box along axes in the given order, until they make a run of about `run_bytes`."""
    run = itemsize
    for a in order:
        size, wanted = layout.axes[a].size, ceil_div(run_bytes, run)
        if 2 * size > 3 * wanted:
            # Equal tiles overlap least. Ending them on whole lines keeps aligned rows aligned.
            whole_lines = line_bytes // math.gcd(line_bytes, run)
            extent = even_share(size, wanted)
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
    """The order in which to step from tile to tile, so that tiles which share a line or a page run close together.

    The first step goes along one side's rows. The next ones make the source's rows up to a page, and the rest go
    through the destination in order.
    """
    stepped = [a for a, axis in enumerate(layout.axes) if box[a] < axis.size]
    in_source = [a for a in layout.source_order() if a in stepped]
    within_page = [a for a in in_source if abs(layout.axes[a].src) * box[a] < _PAGE_BYTES]
    return list(dict.fromkeys([*(in_source if source_first else stepped)[:1], *within_page, *stepped]))
