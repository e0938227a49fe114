"""The launches of count.cl, for both families."""

import math
from collections.abc import Iterator

from clsched.formula import Builder
from clsched.kernels.bins import bin_of, margin_scalar
from clsched.kernels.blocks import Blocks
from clsched.kernels.body import Body
from clsched.kernels.functions import ELEMENTS
from clsched.kernels.layout import Axis, Launch, Stride, Tables, Target, ceil_div, divisor, indexable, longs
from clsched.kernels.programs import Access, Loop, computing_source, fetching
from clsched.reduction import Counting, Stencil
from clsched.tensor import DTYPES, UINT64, is_integer
from clsched.view import Copy, View

_LOCAL_BYTES = 33 << 10  # That is 32 copies of 256 counts, and of the spare one.
_COPIES = {"gpu": 32, "cpu": 4}
_UNIT_BYTES, _LOADED_BYTES = 256 << 10, 32  # Of a unit of work, and that a work-item has in flight.
_MOST_STEPS, _MOST_ITEMS, _MOST_HEAVY_ITEMS = 2, 16, 4
_GLOBAL_COST = 16  # Of adding to a bin in the destination, in bytes of a plain copy.


def counting_launches(copy: Copy, counting: Counting, target: Target, tables: Tables) -> Iterator[Launch]:
    assert copy.formula
    builder, (x, *weights) = Builder.continuing(copy.formula)
    label = bin_of(x, counting.edges.array, tables) if counting.edges else x
    label = label.astype(UINT64 if label.dtype.itemsize == 8 else DTYPES["uint32"])
    body = Body.of(builder.formula(label, *weights), tables)
    counter_bytes = 8 if weights else 4
    room = min(_LOCAL_BYTES, target.local_bytes) // counter_bytes
    shift = max((copies := min(room // (counting.bins + 1), _COPIES[target.family])).bit_length() - 1, 0)
    local_bytes = counter_bytes * (counting.bins + 1) << shift if copies else 8
    settings = {"IS_WEIGHTED": bool(weights), "WEIGHT(x)": "x.second" if weights else 1}
    if counting.edges and is_integer(x.dtype) and target.family == "gpu":
        settings["MARGIN"] = f"s{margin_scalar(body.formula)}"

    for blocks in _indexable(copy):
        sizes, lead, axes = body.sizes, blocks.lead, [axis for axis in blocks.axes if axis.reduced]
        row, *rows = [axis.in_bytes() for axis in axes] or [Axis(1, 0, 0, tuple(sizes))]
        accesses = [Access.of([stride], [size]) for stride, size in zip(row.sources, sizes, strict=True)]
        widest = max(
            size for size, kind in zip(sizes, accesses, strict=True) if kind is not Access.SAME or size == sizes[lead]
        )
        items = min(_LOADED_BYTES // widest, _MOST_ITEMS if body.is_light else _MOST_HEAVY_ITEMS)
        steps, unit_words = min(_LOADED_BYTES // (items * widest), _MOST_STEPS), _UNIT_BYTES // (items * widest)
        words, row_count = (
            ceil_div(row.size + (items - 1) * (accesses[lead] is Access.DENSE), items),
            math.prod(axis.size for axis in rows),
        )
        block_count = blocks.count_of(reduced=False)
        grid, fields, _ = tables.pack(
            [Stride(axis) for axis in (*rows, *(axis.in_bytes() for axis in blocks.axes if not axis.reduced))], None,
            body.scalar_places, longs(*row.sources), *divisor(words), *divisor(block_count), row.size, row_count,
            unit_words, counting.bins, int(copies > 0), shift, counter_bytes << shift, 0,
            sources=len(sizes),
        )  # fmt: skip
        own = settings | fetching(items, sizes, accesses) | {"LEAD": lead, "LABEL": ELEMENTS[label.dtype.itemsize]}
        own["STEPS"] = steps
        loop = Loop(("fetching.cl", "count.cl"), body.formula, 1, copy.itemsize, tuple(own.items()), tuple(accesses))
        count, units = block_count * row_count * words * items, block_count * ceil_div(row_count * words, unit_words)
        cost = count * max(sum(sizes), 8 * (target.family == "cpu"), _GLOBAL_COST * (not copies))
        cost, source = max(cost, body.cost(count, target.family)), computing_source(target, loop)
        yield Launch("count", grid, fields, units, blocks.starts, blocks.dst_start, local_bytes, cost, source=source)


def _indexable(copy: Copy) -> Iterator[Blocks]:
    """Counts only add up, so a block may be cut anywhere."""
    assert copy.aggregate
    reads, kept = tuple(copy.reads), len(copy.dst.shape)
    dst = View(reads[0].shape, copy.dst.strides + (0,) * len(copy.aggregate.stencil.shape), copy.dst.offset)
    for part in indexable(copy._replace(sources=reads, dst=dst)):
        *firsts, dst = (View(view.shape[:kept], view.strides[:kept], view.offset) for view in (*part.sources, part.dst))
        stencil = Stencil(part.dst.shape[kept:], tuple([view.strides[kept:] for view in part.sources]))
        yield Blocks.of(
            copy._replace(sources=tuple(firsts), dst=dst, aggregate=copy.aggregate._replace(stencil=stencil))
        )
