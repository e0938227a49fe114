"""The launches of ranking.cl, for both families."""

from collections.abc import Iterator

from clsched.formula import Builder, from_order_key, order_key
from clsched.kernels.blocks import Blocks
from clsched.kernels.body import Body
from clsched.kernels.functions import ELEMENTS
from clsched.kernels.layout import Axis, Launch, Stride, Tables, Target, ceil_div, divisor, indexable, longs
from clsched.kernels.programs import Loop, computing_source
from clsched.reduction import Reduction
from clsched.view import Copy

_SHORT_BLOCK = 256  # One work-item takes such a block by itself, and for a selection in digits of 4 bits.
_GPU_ITEMS = 1 << 16  # So many keep a GPU busy.
_CPU_UNIT_MEMBERS = 1 << 12
_USUAL_LABELS = 64  # How many different values a mode's block is taken to have at most, for its cost.


def ranking_launches(copy: Copy, reduction: Reduction, target: Target, tables: Tables) -> Iterator[Launch]:
    assert copy.formula
    builder, (x, *rank) = Builder.continuing(copy.formula)
    body, group = Body.of(builder.formula(key := order_key(x), *rank), tables), target.group_size
    (found,) = (ending := Builder([key.dtype])).operands
    bits = 8 * key.dtype.itemsize
    settings = ("IS_SELECTION", bool(rank)), ("T", ELEMENTS[max(key.dtype.itemsize, 4)]), ("KEY_BITS", bits)
    loop = Loop(("ranking.cl",), body.formula, 1, copy.itemsize, settings)
    source = computing_source(target, loop._replace(ending=ending.formula(from_order_key(found, reduction.result))))

    for blocks in map(Blocks.of, indexable(copy)):
        members, results, sources = blocks.count_of(reduced=True), blocks.count_of(reduced=False), len(blocks.starts)
        inner, *outer = [axis.in_bytes() for axis in blocks.axes if axis.reduced] or [Axis(1, 0, 0, (0,) * sources)]
        if not rank:
            sharers, digit_bits, passes = 1 if members <= _SHORT_BLOCK else group, 0, min(members, _USUAL_LABELS)
        else:
            sharers = 1  # Neighbours read neighbouring elements: members if those lie together, or else results.
            while (
                sharers < group
                and sharers * 8 <= members
                and (blocks.axes[0].reduced or results * sharers < _GPU_ITEMS)
            ):
                sharers *= 2
            digit_bits = 8 if members > _SHORT_BLOCK and (sharers >= 16 or group == 1) else 4
            passes = bits // digit_bits
        rounds = 1 if group > 1 else min(ceil_div(_CPU_UNIT_MEMBERS, members), results)
        # Results that read the same members come first, so that they find those in the cache.
        kept = sorted((axis for axis in blocks.axes if not axis.reduced), key=lambda axis: axis.src > 0)
        grid, fields, _ = tables.pack(
            [Stride(axis.in_bytes()) for axis in kept], None,
            body.scalar_places, tables.grid([Stride(axis) for axis in outer], sources), longs(*inner.strides),
            *divisor(inner.size), results, members, rounds, sharers.bit_length() - 1, digit_bits,
            sources=sources,
        )  # fmt: skip
        units, local_bytes = (
            ceil_div(results * sharers, group * rounds),
            max(4 * group // sharers << digit_bits, 16 * group),
        )
        reads = results * members * passes
        cost = max(reads * (2 if group > 1 else 8), body.cost(reads, target.family))
        name = "selection" if rank else "shared_mode" if sharers > 1 else "mode"
        yield Launch(name, grid, fields, units, blocks.starts, blocks.dst_start, local_bytes, cost, source=source)
