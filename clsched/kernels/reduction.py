"""The launches of a reduction: one, or several that pass partial results through scratch memory."""

import math
from collections.abc import Iterable, Iterator

from clsched.compute import FLOAT32, FLOAT64, Reduction, is_integer
from clsched.kernels.arithmetic import Arithmetic, SourceAxis
from clsched.kernels.gpu_pooling import pooling
from clsched.kernels.layout import Launch, Tables, Target, round_up
from clsched.kernels.reduction_tile import Tile
from clsched.tensor import DTYPES, DType
from clsched.view import Copy


def reduction_launches(copy: Copy, target: Target, tables: Tables) -> Iterator[Launch]:
    """Each launch but the last writes to scratch memory, after what the launch before it wrote there."""
    reduction = copy.compute
    assert isinstance(reduction, Reduction) and copy.origins is None
    source, count = reduction.source, math.prod(reduction.stencil.shape)
    kept = zip(copy.src.shape, copy.src.strides, copy.dst.strides, strict=True)
    given = [SourceAxis(size, src, dst * copy.itemsize, False) for size, src, dst in kept]
    given += [SourceAxis(size, src, 0, True) for size, src in zip(*reduction.stencil, strict=True)]
    axes, src_start, dst_start = _normalized(given, copy.src.offset, copy.dst.offset * copy.itemsize)
    src_start *= source.itemsize
    # A mean needs its sum whole, and a sum of 64-bit integers may not fit 64 bits.
    overflows = reduction.method == "mean" and is_integer(source) and 8 * source.itemsize + count.bit_length() > 63
    divide_by = (reduction.members or count) if reduction.method == "mean" else 1
    last = Arithmetic(reduction, source, reduction.result, divide_by)
    if target.family == "gpu" and (launch := pooling(axes, last, src_start, dst_start, target, tables)):
        yield launch
        return
    scratch = 0
    while True:
        tile = Tile(axes, source, target, divisible=not (overflows and is_integer(reduction.result)))
        if tile.parts == 1:
            launch = tile.launch(last._replace(source=source), src_start, dst_start, 0, tables)
            yield launch._replace(reads_scratch=scratch > 0)
            return
        partial = _partial_dtype(reduction, source, tile.elements_per_result, overflows=overflows)
        results, finals, stride = [], [], 1
        for axis in axes:
            results.append(axis if axis.reduced else axis._replace(dst=stride * partial.itemsize))
            if not axis.reduced:
                finals.append(axis._replace(src=stride))
                stride *= axis.size
        tile.axes, part_bytes = results, stride * partial.itemsize
        launch = tile.launch(Arithmetic(reduction, source, partial), src_start, scratch, part_bytes, tables)
        end = scratch + round_up(tile.parts * part_bytes, 256)
        yield launch._replace(reads_scratch=scratch > 0, scratch_end=end)
        axes, source, src_start, scratch = [*finals, SourceAxis(tile.parts, stride, 0, True)], partial, scratch, end


def _normalized(axes: Iterable[SourceAxis], src_start: int, dst_start: int) -> tuple[list[SourceAxis], int, int]:
    """Every axis is walked upwards in the source, innermost first, and neighbours of one kind are merged."""
    merged: list[SourceAxis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: (abs(a.src) or math.inf, a.reduced)):
        if axis.src < 0:
            src_start, dst_start = src_start + (axis.size - 1) * axis.src, dst_start + (axis.size - 1) * axis.dst
            axis = axis._replace(src=-axis.src, dst=-axis.dst)
        last = merged[-1] if merged else None
        if last and axis[1:] == (last.src * last.size, last.dst * last.size, last.reduced):
            merged[-1] = last._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    return merged, src_start, dst_start


def _partial_dtype(reduction: Reduction, source: DType, count: int, *, overflows: bool) -> DType:
    if reduction.method in ("min", "max"):
        return source
    if not is_integer(source):
        return FLOAT64 if source == FLOAT64 else FLOAT32
    if overflows:
        return reduction.result
    bits = 32 if 8 * source.itemsize + count.bit_length() < 32 else 64
    return DTYPES[f"{'' if source.kind == 'i' else 'u'}int{bits}"]
