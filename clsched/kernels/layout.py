"""A copy as the kernels see it: axes with strides in bytes, and the tables that describe a launch (see grid.cl)."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from clsched.formula import Formula
from clsched.tensor import Array
from clsched.view import Copy, View, coalesce, offsets

WIDEST = 16
"""The bytes of the widest element. Buffers are a multiple of this long, so aligned loads may pass a tensor's end."""

MINOR_RANK = 2
Side = Literal["src", "dst"]
Field = int | bytes | Array

_MAX_ELEMENTS = 1 << 30  # in one launch; leaves 31-bit indices room for the overlap of tiles
_NEAR_BYTES = 32


class Target(NamedTuple):
    """What the choice of a kernel needs to know of a device."""

    family: Literal["gpu", "cpu"]
    group_size: int
    local_bytes: int
    ampere: bool = False
    """Whether it takes the assembly of NVIDIA's cards from that generation on."""
    float64: bool = True


class Launch(NamedTuple):
    kernel: str
    grid: bytes
    fields: bytes
    units: int
    """Work-groups on a GPU, tiles on a CPU. A window is a range of them."""
    starts: Sequence[int]
    """One for each source. A kernel may have one more than its copy, which is never read."""
    dst_start: int
    local_bytes: int = 0
    cost: int = 0
    """The bytes that a plain copy would write in about the same time."""
    reads_scratch: bool = False
    scratch_end: int = 0
    """If it is not 0, the launch writes to the copy's scratch memory, up to this byte, and not to its destination."""
    source: str = ""
    """That of the program which has the kernel, unless it only copies."""


class Axis(NamedTuple):
    size: int
    src: int
    dst: int
    sources: tuple[int, ...] = ()
    """For a formula: the stride of each of its sources, of which `src` is the leading one's."""

    @property
    def strides(self) -> tuple[int, ...]:
        """As a Place has them."""
        return *(self.sources or (self.src,)), self.dst


class Layout(NamedTuple):
    """Axes go from the destination's innermost to its outermost, and there is at least one."""

    axes: tuple[Axis, ...]
    itemsize: int
    src_itemsize: int
    starts: tuple[int, ...]
    dst_start: int
    origins: Array | None
    formula: Formula | None = None
    lead: int = 0
    """The source that tiles are shaped for."""

    @staticmethod
    def of(copy: Copy) -> "Layout":
        """Merges axes. With no formula, it also widens the element as far as alignment allows."""
        order = sorted(range(len(copy.dst.shape)), key=lambda a: -copy.dst.strides[a])
        views = coalesce(*[view.permute(order) for view in (*copy.sources, copy.dst)])
        sizes = [*copy.source_itemsizes, copy.itemsize]
        lead = leading(views[:-1], sizes)
        strides = [
            [stride * size for stride in view.strides] or [size] for view, size in zip(views, sizes, strict=True)
        ]
        columns = zip(views[0].shape or (1,), *strides, strict=True)
        axes = tuple([Axis(n, each[lead], dst, tuple(each) if copy.formula else ()) for n, *each, dst in columns])[::-1]
        *starts, dst_start = (view.offset * size for view, size in zip(views, sizes, strict=True))
        origins = None if copy.origins is None else copy.origins * (sizes + [1] * len(sizes))[: copy.origins.shape[1]]
        layout = Layout(axes, copy.itemsize, sizes[lead], tuple(starts), dst_start, origins, copy.formula, lead)
        if copy.formula or not layout.row_bytes:
            return layout
        wide = math.gcd(layout.row_bytes, layout.alignment("src", 1), layout.alignment("dst", 1))
        row, outer = Axis(layout.row_bytes // wide, wide, wide), axes[1:]
        axes = (row, *outer) if row.size > 1 or not outer else outer
        return layout._replace(axes=axes, itemsize=wide, src_itemsize=wide)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(axis.size for axis in self.axes) * (1 if self.origins is None else len(self.origins))

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def row_bytes(self) -> int:
        """The length of the innermost axis if it is contiguous on both sides, or else 0."""
        inner = self.axes[0]
        return inner.size * self.itemsize if inner.src == inner.dst == self.itemsize else 0

    def alignment(self, side: int | Side, skip: int, more: Iterable[int] = (), most: int = WIDEST) -> int:
        """The power of two, up to `most`, that divides a side's start, origins, and strides after the first `skip`.

        A number stands for that source.
        """
        column = self.lead if side == "src" else len(self.starts) if side == "dst" else side
        origins = 0 if self.origins is None else int(np.bitwise_or.reduce(self.origins[:, column]))
        start = (*self.starts, self.dst_start)[column]
        return math.gcd(most, start, origins, *[axis.strides[column] for axis in self.axes[skip:]], *more)

    def shifted(self, nbytes: int) -> "Layout":
        """With the leading source starting so much later."""
        return self._replace(starts=tuple([at + nbytes * (n == self.lead) for n, at in enumerate(self.starts)]))

    def reuse(self, axis: Axis) -> int:
        """The bytes of each element's sources that a step along an outer axis finds in the cache."""
        sizes = [dtype.itemsize for dtype in self.formula.operands] if self.formula else []
        strides = zip(sizes, axis.sources, self.axes[0].sources, strict=True)
        return sum(size for size, stride, inner in strides if abs(stride) < min(abs(inner), _NEAR_BYTES))

    def source_order(self) -> list[int]:
        """The axes' numbers, from the source's innermost to its outermost."""
        return sorted(range(len(self.axes)), key=lambda a: abs(self.axes[a].src))

    def contiguous(self, side: Side) -> list[int]:
        """The numbers of a side's innermost axes, for as long as they lie one after another without a gap."""
        chain, run = [], self.src_itemsize if side == "src" else self.itemsize
        for a in self.source_order() if side == "src" else range(len(self.axes)):
            if (abs(self.axes[a].src) if side == "src" else self.axes[a].dst) != run:
                break
            chain.append(a)
            run *= self.axes[a].size
        return chain


def leading(sources: Sequence[View], sizes: Sequence[int]) -> int:
    """The source with the most different elements. Of several, one that is transposed, and then the widest."""

    def need(n: int) -> tuple[int, bool, int]:
        shape, strides, _ = sources[n]
        return math.prod(compress(shape, strides)), any(abs(stride) > 1 for stride in strides[-1:]), sizes[n]

    return max(range(len(sources)), key=need) if len(sources) > 1 else 0


def indexable(copy: Copy) -> Iterator[Copy]:
    """Halves a copy along its longest axis until 32-bit indices can count each part."""
    if copy.nbytes // copy.itemsize <= _MAX_ELEMENTS:
        yield copy
        return
    size = max(copy.dst.shape, default=1)
    if copy.origins is not None and len(copy.origins) > 1:
        halves = [copy._replace(origins=half) for half in np.array_split(copy.origins, 2)]
    else:
        axis, cut = copy.dst.shape.index(size), 1 << (size - 1).bit_length() - 1
        halves = []
        for span in ((0, cut), (cut, size - cut)):
            sources = tuple([view.narrow(axis, *span) for view in copy.sources])
            halves.append(copy._replace(sources=sources, dst=copy.dst.narrow(axis, *span)))
    for half in halves:
        yield from indexable(half)


class Stride(NamedTuple):
    """One axis of a grid: boxes of `extent` positions, `step` apart."""

    axis: Axis
    extent: int = 1
    step: int = 1

    @property
    def steps(self) -> int:
        return ceil_div(self.axis.size - self.extent, self.step) + 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal shares, of up to `most`, that cover the total."""
    return ceil_div(total, ceil_div(total, most))


def divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, ceil_div(1 << 31 + shift, value), shift


class Tables:
    """The buffer that all the launches of a plan keep their tables in."""

    def __init__(self, constants: bytes = b"") -> None:
        self.data = bytearray(constants)
        self.picks: list[tuple[int, Array]] = []
        """Where each table of origins begins that follows picks, with the number of each row's for each source."""

    def pack(
        self, grid: Sequence[Stride], origins: Array | None, *fields: Field, sources: int = 1, listed_at: int = -1
    ) -> tuple[bytes, bytes, int]:
        """A launch's Grid, its kernel's own struct, and how many places the grid has.

        An array among the fields becomes a table, and stands in the struct as its offset. Bytes stand there as they
        are. The origins are the grid's slowest axis, or number `listed_at`.
        """
        axes: list[Stride | Array] = [stride for stride in grid if stride.steps > 1]
        if origins is not None:
            axes.insert(len(axes) if listed_at < 0 else listed_at, origins)
        own = [f if isinstance(f, bytes) else _UINT.pack(f if isinstance(f, int) else self.append(f)) for f in fields]
        count = math.prod([axis.steps if isinstance(axis, Stride) else len(axis) for axis in axes])
        return self.grid(axes, sources, grid_rank(sources)), b"".join(own), count

    def grid(self, axes: Sequence[Stride | Array], sources: int, held: int = MINOR_RANK) -> bytes:
        layout = f"={sources + 1}q5I4x"
        rows = [
            struct.pack(layout, *a.axis.strides, *divisor(a.steps), a.step, a.axis.size - a.extent)
            if isinstance(a, Stride)
            else struct.pack(layout, *[0] * (sources + 1), *divisor(len(a)), 0, self._append_origins(a, sources))
            for a in axes
        ]
        more = self.append(b"".join(rows[held:])) if len(rows) > held else 0
        return b"".join(rows[:held]).ljust(held * struct.calcsize(layout), b"\0") + struct.pack("=2I", len(rows), more)

    def append(self, table: Array | bytes) -> int:
        """Gives the table's offset, which is aligned for any vector."""
        self.data += bytes(-len(self.data) % _TABLE_ALIGNMENT)
        start = len(self.data)
        self.data += table if isinstance(table, bytes) else table.tobytes()
        return start

    def _append_origins(self, origins: Array, sources: int) -> int:
        start, picks = self.append(origins[:, : sources + 1]), origins[:, sources + 1 :]
        if picks.any():
            self.picks.append((start, picks.copy()))
        return start


_UINT = struct.Struct("=I")
_TABLE_ALIGNMENT = 32


def grid_rank(sources: int) -> int:
    """The axes that a Grid holds itself. A kernel's arguments must fit in 1 KiB."""
    return 8 if sources == 1 else 4 if sources <= 4 else 2


def longs(*values: int) -> bytes:
    return struct.pack(f"={len(values)}q", *values)


def places(axes: Iterable[tuple[int, Axis]], sources: int) -> Array:
    """A table of Places: one for every position of some axes with their extents, the first of them fastest."""
    axes = list(axes)
    return np.stack([offsets((n, axis.strides[side]) for n, axis in axes) for side in range(sources + 1)], axis=1)
