"""The tables of histogram.cl, for both families."""

import struct
from collections.abc import Iterator

import numpy as np

from clsched.compute import FLOAT64, Counting, is_integer
from clsched.kernels.formats import bits_of, pack_format, values_of
from clsched.kernels.layout import WIDEST, Axis, Launch, Stride, Tables, Target, ceil_div, divisor, indexable
from clsched.tensor import Array, DType
from clsched.view import Copy, View, coalesce

_COUNTERS = 8320  # In local memory: 32 copies of 256 bins and the two outside them.
_GPU_COPIES, _CPU_COPIES = 32, 4
_UNIT_WORDS = 16 << 10


def histogram_launches(copy: Copy, target: Target, tables: Tables) -> Iterator[Launch]:
    """More bins than local memory holds take several passes over the source."""
    counting = copy.compute
    assert isinstance(counting, Counting)
    dtype, edges = counting.source, np.frombuffer(counting.edges, counting.precision)
    size, bins, room = dtype.itemsize, len(edges) - 1, min(_COUNTERS, target.local_bytes // 4)
    if size == 1:
        passes = [(0, bins, _edges_reached(values_of(np.arange(256), dtype), edges).astype(np.uint32) - 1)]
    else:
        keys = _least_keys(dtype, edges)
        passes = [(at, min(room - 2, bins - at), keys[at : at + room - 1]) for at in range(0, bins, room - 2)]
    whole = _upwards(copy.read)
    views = [part.src for part in indexable(Copy(whole, whole, size))]
    for first_bin, count, table in passes:
        if not len(table):
            break
        slots = 256 if size == 1 else len(table) + 1
        copies = min(room // slots, _GPU_COPIES if target.family == "gpu" else _CPU_COPIES).bit_length() - 1
        estimate = bytes(16) if size == 1 else _estimate(dtype, table, edges[first_bin : first_bin + count + 1])
        common = tables.append(table), len(table), slots, count, copies, estimate
        for view in views:
            dense = view.strides[-1:] == (1,)
            row_bytes = view.shape[-1] * size if dense else size
            rows = list(zip(view.shape, view.strides, strict=True))[: -1 if dense else None]
            words = ceil_div(row_bytes + WIDEST - size, WIDEST)
            total = view.size * size // row_bytes * words
            grid, fields, _ = tables.pack(
                [Stride(Axis(n, stride * size, 0)) for n, stride in reversed(rows)], None,
                pack_format(dtype), *divisor(words), *divmod(row_bytes, WIDEST), total, _UNIT_WORDS, *common,
            )  # fmt: skip
            starts = view.offset * size, (copy.dst.offset + first_bin) * copy.itemsize
            cost = total * WIDEST * (1 if target.family == "gpu" else 8 // size)
            local_bytes = 4 * slots << copies
            yield Launch(f"histogram_{size}", grid, fields, ceil_div(total, _UNIT_WORDS), *starts, local_bytes, cost)


def _upwards(view: View) -> View:
    """The same elements in the order in which they lie, since counting them takes any order."""
    order = sorted(range(len(view.shape)), key=lambda a: (view.strides[a] != 0, -abs(view.strides[a])))
    return coalesce(View(view.shape, tuple(map(abs, view.strides)), view.extent().start).permute(order))[0]


def _edges_reached(values: Array, edges: Array) -> Array:
    """NumPy compares in the edges' dtype. The last edge belongs to the last bin, so only passing it reaches it."""
    with np.errstate(invalid="ignore"):
        rounded, edges = values.astype(edges.dtype).astype(FLOAT64), edges.astype(FLOAT64)
    return np.searchsorted(edges[:-1], rounded, side="right") + ~(rounded <= edges[-1])  # type: ignore[no-any-return]


def _key_values(keys: Array, dtype: DType) -> Array:
    """Keys are unsigned, and in the order of the values that they stand for."""
    sign = keys.dtype.type(1 << 8 * dtype.itemsize - 1)
    if dtype.kind == "u":
        return values_of(keys, dtype)
    return values_of(keys ^ sign if is_integer(dtype) else np.where(keys & sign, keys ^ sign, ~keys), dtype)


def _least_keys(dtype: DType, edges: Array) -> Array:
    """For each edge that any value reaches, the least key that does. They are all found by one bisection."""
    unsigned = np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
    ones = (1 << 8 * dtype.itemsize) - 1
    top = ones if is_integer(dtype) else bits_of(np.inf, dtype) | (ones + 1) // 2
    count = int(_edges_reached(_key_values(np.array([top], unsigned), dtype), edges)[0])
    low, high = np.full(count, ones - top, unsigned), np.full(count, top, unsigned)
    wanted = np.append(edges[:-1].astype(FLOAT64), np.nextafter(float(edges[-1]), np.inf))[:count]
    for _ in range(8 * dtype.itemsize):
        middle = low + (high - low) // 2
        reached = _key_values(middle, dtype).astype(edges.dtype).astype(FLOAT64) >= wanted
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return high


def _estimate(dtype: DType, keys: Array, edges: Array) -> bytes:
    """The estimate's `low`, `scale`, `offset` and `margin`.

    It never falls as the element rises. So it is enough to see how it misses at the two values beside each edge.
    """
    with np.errstate(all="ignore"):
        low, scale = np.float32(edges[0]), np.float32((len(edges) - 1) / (np.float64(edges[-1]) - np.float64(edges[0])))
        numbers, under = np.arange(len(keys)), keys > 0

        def misses(keys: Array, numbers: Array) -> Array:
            values = _key_values(keys, dtype)
            finite = np.isfinite(values)
            return ((values.astype(np.float32) - low) * scale - numbers)[finite]

        least = misses(keys, numbers).min(initial=0.5)
        most = misses(keys[under] - 1, numbers[under]).max(initial=-0.5)
        # Half the gap is what an estimate may be off by. The rest allows for the rounding of its last addition.
        doubt = (most - least) / 2 + (len(edges) + 2) * 2.0**-22
        if not (doubt < 0.25 and 0 < scale < np.inf):
            return struct.pack("=4f", 0, 0, 0, -1)
        return struct.pack("=4f", low, scale, 0.5 - (most + least) / 2, 0.5 - doubt)
