"""A copy as the kernels see it: axes with strides in bytes, and the tables that describe a launch (see grid.cl)."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from clsched.compute import Conversion
from clsched.tensor import Array
from clsched.view import Copy, coalesce

WIDEST = 16
"""The bytes of the widest element. Buffers are a multiple of this long, so aligned loads may pass a tensor's end."""

GRID_RANK = 8
Field = int | bytes | Array

_MAX_ELEMENTS = 1 << 30  # in one launch; leaves 31-bit indices room for the overlap of tiles


class Target(NamedTuple):
    """What the choice of a kernel needs to know of a device."""

    family: Literal["gpu", "cpu"]
    group_size: int
    local_bytes: int
    prefetch_hint: bool = False
    float64: bool = True


class Launch(NamedTuple):
    kernel: str
    grid: bytes
    fields: bytes
    units: int
    """Work-groups on a GPU, tiles on a CPU. A window is a range of them."""
    src_start: int
    dst_start: int
    local_bytes: int = 0
    cost: int = 0
    """The bytes that a plain copy would write in about the same time."""
    reads_scratch: bool = False
    scratch_end: int = 0
    """If it is not 0, the launch writes to the copy's scratch memory, up to this byte, and not to its destination."""


class Axis(NamedTuple):
    size: int
    src: int
    dst: int
    term: int = 0


class Layout(NamedTuple):
    """Axes go from the destination's innermost to its outermost, and there is at least one."""

    axes: tuple[Axis, ...]
    itemsize: int
    src_start: int
    dst_start: int
    origins: Array | None
    conversion: Conversion | None = None
    """With one, `itemsize` is the destination's, and the origins may have a third column for the terms."""
    first_term: int = 0

    @staticmethod
    def of(copy: Copy) -> "Layout":
        """Merges axes, and widens the element as far as alignment allows."""
        order = sorted(range(len(copy.dst.shape)), key=lambda a: -copy.dst.strides[a])
        views = coalesce(*[view.permute(order) for view in (copy.src, copy.dst, copy.terms) if view])
        units = copy.src_itemsize, copy.itemsize, 1, 1  # Terms and picks are counted, and not measured in bytes.
        strides = [[stride * unit for stride in view.strides] for view, unit in zip(views, units, strict=False)]
        axes = tuple(map(Axis, views[0].shape, *strides))[::-1] or (Axis(1, *units[:2]),)
        origins = None if copy.origins is None else copy.origins * units[: copy.origins.shape[1]]
        layout = Layout(axes, copy.itemsize, copy.src.offset * units[0], copy.dst.offset * units[1], origins)
        if isinstance(copy.compute, Conversion):
            return layout._replace(conversion=copy.compute, first_term=copy.terms.offset if copy.terms else 0)
        if not layout.row_bytes:
            return layout
        wide = math.gcd(layout.row_bytes, layout.alignment("src", 1), layout.alignment("dst", 1))
        row, outer = Axis(layout.row_bytes // wide, wide, wide), axes[1:]
        return layout._replace(axes=(row, *outer) if row.size > 1 or not outer else outer, itemsize=wide)

    @property
    def src_itemsize(self) -> int:
        return self.conversion.source.itemsize if self.conversion else self.itemsize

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

    def alignment(self, side: Literal["src", "dst"], skip: int, more: Iterable[int] = (), most: int = WIDEST) -> int:
        """The power of two, up to `most`, that divides a side's start, origins, and strides after the first `skip`."""
        column = 1 + (side == "dst")
        origins = 0 if self.origins is None else int(np.bitwise_or.reduce(self.origins[:, column - 1]))
        start = self.dst_start if side == "dst" else self.src_start
        return math.gcd(most, start, origins, *[axis[column] for axis in self.axes[skip:]], *more)

    def source_order(self) -> list[int]:
        """The axes' numbers, from the source's innermost to its outermost."""
        return sorted(range(len(self.axes)), key=lambda a: abs(self.axes[a].src))

    def contiguous(self, side: Literal["src", "dst"]) -> list[int]:
        """The numbers of a side's innermost axes, for as long as they lie one after another without a gap."""
        chain, run = [], self.src_itemsize if side == "src" else self.itemsize
        for a in self.source_order() if side == "src" else range(len(self.axes)):
            if (abs(self.axes[a].src) if side == "src" else self.axes[a].dst) != run:
                break
            chain.append(a)
            run *= self.axes[a].size
        return chain


def indexable(copy: Copy) -> Iterator[Copy]:
    """Halves a copy along its longest axis until 32-bit indices can count each part."""
    if copy.nbytes // copy.itemsize <= _MAX_ELEMENTS:
        yield copy
        return
    size = max(copy.src.shape, default=1)
    if copy.origins is not None and len(copy.origins) > 1:
        halves = [copy._replace(origins=half) for half in np.array_split(copy.origins, 2)]
    else:
        axis, cut = copy.src.shape.index(size), 1 << (size - 1).bit_length() - 1
        halves = []
        for span in ((0, cut), (cut, size - cut)):
            src, dst = copy.src.narrow(axis, *span), copy.dst.narrow(axis, *span)
            halves.append(copy._replace(src=src, dst=dst, terms=copy.terms and copy.terms.narrow(axis, *span)))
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
        """Where each table of origins begins that follows picks, with the number of each row's."""
        self.terms: list[tuple[int, Conversion]] = []
        """Where the terms lie that are parameters."""

    def pack(
        self, grid: Sequence[Stride], origins: Array | None, *fields: Field, listed_at: int = -1, first_term: int = 0
    ) -> tuple[bytes, bytes, int]:
        """A launch's Grid, its kernel's own struct, and how many places the grid has.

        An array among the fields becomes a table, and stands in the struct as its offset. Bytes stand there as they
        are. The origins are the grid's slowest axis, or number `listed_at`.
        """
        axes: list[Stride | Array] = [stride for stride in grid if stride.steps > 1]
        if origins is not None:
            axes.insert(len(axes) if listed_at < 0 else listed_at, origins)
        if len(axes) > GRID_RANK:
            axes[GRID_RANK - 1 :] = [_listed(axes[GRID_RANK - 1 :])]
        rows = [
            (a.axis.src, a.axis.dst, *divisor(a.steps), a.step, a.axis.size - a.extent, a.axis.term % (1 << 32))
            if isinstance(a, Stride)
            else (0, 0, *divisor(len(a)), 0, *self._append_origins(a))
            for a in axes
        ]
        packed = b"".join(_AXIS.pack(*row) for row in rows).ljust(GRID_RANK * _AXIS.size, b"\0")
        own = [f if isinstance(f, bytes) else _UINT.pack(f if isinstance(f, int) else self.append(f)) for f in fields]
        return packed + struct.pack("=2I", len(rows), first_term), b"".join(own), math.prod(row[2] for row in rows)

    def append(self, table: Array) -> int:
        """Gives the table's offset, which is aligned for any vector."""
        self.data += bytes(-len(self.data) % _TABLE_ALIGNMENT)
        start = len(self.data)
        self.data += table.tobytes()
        return start

    def _append_origins(self, origins: Array) -> tuple[int, int]:
        """The offsets of their places and of their terms. The second is 0 only if they have no terms."""
        start, terms, picks = self.append(origins[:, :2]), origins[:, 2:3], origins[:, 3:]
        if picks.any():
            self.picks.append((start, picks.flatten()))
        return start, self.append(terms.astype(np.uint32)) if terms.any() else 0


_AXIS, _UINT = struct.Struct("=2q6I"), struct.Struct("=I")
_TABLE_ALIGNMENT = 32


def _listed(axes: list[Stride | Array]) -> Array:
    """The (src, dst, term, pick) places of several axes of a grid, as one."""
    places = np.zeros((1, 4), np.int64)
    for axis in axes:
        if isinstance(axis, Stride):
            positions = np.minimum(np.arange(axis.steps) * axis.step, axis.axis.size - axis.extent)
            axis = np.outer(positions, axis.axis[1:])
        places = (np.pad(axis, ((0, 0), (0, 4 - axis.shape[1])))[:, None] + places).reshape(-1, 4)
    return places
