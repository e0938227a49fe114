"""A formula on a GPU: the geometry of gpu_map.cl, and when the tiles of gpu_tiles.cl take its place."""

import math
from typing import NamedTuple

from clsched.kernels import gpu
from clsched.kernels.body import Body, as_bits
from clsched.kernels.functions import ELEMENTS
from clsched.kernels.gpu_shapes import LINE_BYTES, SECTOR_BYTES
from clsched.kernels.gpu_tiles import tiles
from clsched.kernels.layout import (
    WIDEST,
    Axis,
    Launch,
    Layout,
    Stride,
    Tables,
    Target,
    ceil_div,
    divisor,
    even_share,
    longs,
    round_up,
)
from clsched.kernels.programs import Access, Loop, computing_source, fetching

_STEPS, _MORE_STEPS = 2, 4  # Steps cost registers, so more pay only where they save loads or scarce instructions.
_MOST_LISTED_ITEMS, _MOST_HEAVY_ITEMS = 8, 4
_SHORT_ROW = 32
_STRETCH = 1 << 15  # What stays in place for a longer row would leave the cache before the next steps need it.
_NEAR_BYTES = 16  # Elements that lie further apart, or among other rows', are better read through a tile.


class _Row(NamedTuple):
    """Contiguous results, along one axis or two."""

    inner: Axis
    outer: Axis
    others: list[Axis]

    @staticmethod
    def of(layout: Layout, sizes: list[int]) -> "_Row":
        (first, *others), nothing = layout.axes, Axis(1, 0, 0, (0,) * len(sizes))
        if first.dst != layout.itemsize:
            return _Row(nothing, Axis(1, layout.src_itemsize, layout.itemsize, tuple(sizes)), list(layout.axes))
        # Joining two axes changes how sources are read, and so takes another kernel. A small tensor is not worth that.
        is_short = first.size < _SHORT_ROW and layout.count > gpu.FEW_ELEMENTS
        if is_short and others and others[0].dst == first.size * first.dst:
            return _Row(first, others[0], others[1:])
        return _Row(nothing, first, others)

    @property
    def length(self) -> int:
        return self.inner.size * self.outer.size

    def access(self, source: int, size: int) -> Access:
        dense = size * (self.inner.size > 1), size * self.inner.size
        return Access.of((self.inner.sources[source], self.outer.sources[source]), dense)


def gpu_map(layout: Layout, target: Target, tables: Tables) -> Launch:
    """Both kernels are in one program, so that a new shape finds whichever it needs."""
    assert layout.formula
    body, size = Body.of(as_bits(layout.formula), tables), layout.itemsize
    row = _Row.of(layout, sizes := body.sizes)
    accesses = [row.access(n, each) for n, each in enumerate(sizes)]
    items = WIDEST // max(
        size, *(each for each, kind in zip(sizes, accesses, strict=True) if kind is not Access.SAME), 1
    )
    items = min(items, _MOST_LISTED_ITEMS if Access.LISTED in accesses else items)
    items = items if body.is_light else min(items, _MOST_HEAVY_ITEMS)
    most_steps = _MORE_STEPS if accesses == [Access.DENSE] and body.is_light and not body.is_trivial else _STEPS
    stepped = max(row.others, key=layout.reuse, default=None)
    fixed = [not any(axis.sources[n] for axis in (row.outer, *row.others)) for n in range(len(sizes))]
    if stepped and layout.reuse(stepped):
        fixed = [
            old or (kind is not Access.SAME and not s)
            for old, kind, s in zip(fixed, accesses, stepped.sources, strict=True)
        ]
        most_steps = _MORE_STEPS if body.is_light else _STEPS
    else:
        stepped = row.others[0] if row.others and row.length < most_steps * items * target.group_size // 2 else None

    may_tile = accesses[layout.lead] is Access.LISTED
    settings = fetching(items, sizes, accesses) | {"STEPS": most_steps, "IS_LIGHT": body.is_light}
    settings |= {"LEAD": layout.lead, "VARIANT": "map", "SIZE": size, "ELEMENT": ELEMENTS[size]} if may_tile else {}
    files = "fetching.cl", "gpu_results.cl", "gpu_map.cl", *["gpu_tiles.cl"] * may_tile
    loop = Loop(files, body.formula, 1, size, tuple(settings.items()), tuple(accesses), tuple(fixed))
    apart = abs(row.outer.src)
    is_scattered = apart > _NEAR_BYTES or any(0 < abs(axis.src) < apart for axis in row.others)
    if may_tile and is_scattered and gpu.is_worth_a_tile(layout):
        launch = tiles(layout, target, tables, body.scalar_places)
    else:
        launch = _along_rows(layout, row, stepped, _Word(body, accesses, items, most_steps), target, tables)
    cost = max(launch.cost, body.cost(layout.count, "gpu"))
    return launch._replace(cost=cost, source=computing_source(target, loop))


class _Word(NamedTuple):
    """What one work-item does."""

    body: Body
    accesses: list[Access]
    items: int
    most_steps: int


def _along_rows(layout: Layout, row: _Row, stepped: Axis | None, word: _Word, target: Target, tables: Tables) -> Launch:
    """The steps go along that axis, or with None along the row."""
    (body, accesses, items, steps), size = word, layout.itemsize
    rows = layout._replace(axes=(row.outer, *row.others))
    grid, step_along = [Stride(axis) for axis in row.others if axis is not stepped], 0
    if stepped and row.inner.size == 1 and row.length > 2 * _STRETCH:
        stretch = round_up(even_share(row.length, _STRETCH), LINE_BYTES)
        *starts, end = (stride * (row.length - stretch) for stride in row.outer.strides)
        rows = rows._replace(axes=(*rows.axes, Axis(2, 0, end, tuple(starts))))  # The last one ends with the row.
        grid.append(Stride(row.outer, stretch, stretch))
        row = row._replace(outer=row.outer._replace(size=stretch))
    words = ceil_div(row.length + items - rows.alignment("dst", 1, most=items * size) // size, items)
    if stepped:
        # A work-item's words must all be aligned, so its steps are some rows apart. Its neighbours take those between.
        period = items * size // math.gcd(items * size, stepped.dst)
        if stepped.size < 2 * period:
            period, steps = 1, 1
        steps = even_share(ceil_div(stepped.size, period), min(steps, stepped.size // period))
        step = [stride * period for stride in stepped.strides]
        grid[:0] = Stride(stepped._replace(size=period)), Stride(stepped, period * steps, period * steps)
    else:
        words = round_up(
            ceil_div(words, steps), row.inner.size * (LINE_BYTES // WIDEST if words > target.group_size else 1)
        )
        step_along = words * items
        step = [stride * (step_along // row.inner.size) for stride in row.outer.strides]
    dense = [(n, each * items) for n, each in enumerate(body.sizes) if accesses[n] is Access.DENSE]
    aligned = all(rows.alignment(n, 1, most=most) == most for n, most in [*dense, (len(accesses), size * items)])
    count = words * math.prod(stride.steps for stride in grid) * (1 if layout.origins is None else len(layout.origins))
    packed, fields, _ = tables.pack(
        grid, layout.origins,
        body.scalar_places, longs(*step, *row.inner.sources, *row.outer.sources),
        *divisor(words), *divisor(row.inner.size), row.length, count, steps, step_along, int(aligned), 0,
        sources=len(accesses),
    )  # fmt: skip
    moving = [n for n in range(len(accesses)) if not stepped or stepped.sources[n]]
    read = sum(min(SECTOR_BYTES, abs(row.outer.sources[n])) for n in moving)
    cost = count * steps * items * (size + read) // 2
    return Launch("map", packed, fields, ceil_div(count, target.group_size), layout.starts, layout.dst_start, cost=cost)
