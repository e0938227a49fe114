"""Restates a plan's moves for inputs that lie in many blocks, so that each move reads one of them.

Operators know nothing of blocks. Whatever they do is a move by now, and a move is cut along the blocks' borders:

- A copy or a conversion becomes one for each block that it touches. A histogram adds up by itself.
- A reduction is cut between its results first. Results whose members lie in several blocks get a partial result from
  each, and then those are reduced.

What cannot be read in place is *staged*: written to a small temporary just before the moves that read it. That goes for
a region under patches, for an input that a view crosses at a slant, and for a temporary too large for the device.

Moves come block by block, so a job needs only a few blocks on the device at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from clsched.boxes import box_size, cell_count, cells, hull, overlap, run_shape, subtract, view_of
from clsched.compute import FLOAT32, FLOAT64, Block, Counting, Reduction, is_integer
from clsched.errors import ResourceExhausted
from clsched.graph.block_map import BlockMap, BlockRead
from clsched.graph.nest import Fragment, Nest, Spans, groups, narrowed
from clsched.graph.plan import Move, Role, Slot
from clsched.limits import MIB
from clsched.tensor import DTYPES, DType, Shape, TensorInfo
from clsched.view import Box, Copy, View, box_shape

MAX_MOVES = 1 << 17

_FAN_IN = 8  # So many partial results are reduced at once. A float sum is rounded once for each level of that tree.
_STAGED_SHARE, _MOST_STAGED_BYTES = 64, 128 * MIB  # Of the device's memory, for one temporary.
_LARGE_SHARE = 8  # A temporary over this share of it is never written whole.


class _Extent(NamedTuple):
    """A box of a value, all of which one buffer holds."""

    box: Box
    holder: Box
    """The box that the buffer has in row-major order."""
    slot: Callable[[Box], Slot]
    """Given the part that is about to be read."""


class _Piece(NamedTuple):
    extent: _Extent
    fragment: Fragment


def split(
    moves: Sequence[Move],
    inputs: Sequence[TensorInfo],
    temporaries: list[TensorInfo],
    maps: Mapping[int, BlockMap],
    memory: int,
) -> tuple[list[Move], list[BlockRead]]:
    """The new moves, and the blocks that they read as sources after the inputs. It adds to the temporaries."""
    splitter = _Splitter(inputs, temporaries, maps, memory)
    counted = {move.target for move in moves if isinstance(move.copy.compute, Counting)}
    for move in moves:
        large = move.target.role is Role.WORKSPACE and temporaries[move.target.number].nbytes > memory // _LARGE_SHARE
        if large and move.target not in counted:  # Counts are added up, and so cannot be made in parts.
            splitter.writers[move.target].append(move)
        else:
            splitter.emit(move)
    return splitter.moves, splitter.reads


class _Splitter:
    def __init__(
        self, inputs: Sequence[TensorInfo], temporaries: list[TensorInfo], maps: Mapping[int, BlockMap], memory: int
    ) -> None:
        self.moves: list[Move] = []
        self.reads: list[BlockRead] = []
        self.writers: dict[Slot, list[Move]] = defaultdict(list)
        """The moves that would write each temporary that is only ever staged."""
        self._inputs, self._temporaries, self._maps = inputs, temporaries, maps
        self._staged_bytes = min(memory // _STAGED_SHARE, _MOST_STAGED_BYTES)
        # A reduction that is cut between its results takes a pass over the blocks for each part. Small blocks come from
        # files and may be gone by the next pass, so there the partial results get more memory.
        self._partial_bytes = memory // _LARGE_SHARE if any(each.fine for each in maps.values()) else self._staged_bytes
        self._last_staged: dict[tuple[Slot, int], tuple[Box, Slot]] = {}
        self._work = 0

    def emit(self, move: Move) -> None:
        source, target, copy = move
        if source in self.writers:
            self._through_row(move, self._temporaries[source.number], self.writers[source])
        elif source.role is not Role.SOURCE or source.number not in self._maps:
            self._add(move)
        elif (info := self._inputs[source.number]).dtype.itemsize == copy.src_itemsize and (
            nest := Nest.reading(copy, info.shape)
        ):
            # Origins are taken block by block, since those of a gather may lie all over a huge tensor.
            grain = [
                min(sizes) for sizes in zip(*(grid.block for grid in self._maps[source.number].grids), strict=True)
            ]
            for rows in groups(nest.starts // grain if self._maps[source.number].fine else nest.starts[:, :0]):
                bounds = nest.bounds(Fragment(nest.whole, rows))
                self._cut(target, copy, nest, rows, self._extents(source, bounds))
        else:
            whole = View.contiguous(info.shape)
            self._through_row(move, info, [Move(source, target, Copy(whole, whole, info.dtype.itemsize))])

    def _extents(self, source: Slot, bounds: Box) -> Iterator[_Extent]:
        block_map, itemsize = self._maps[source.number], self._inputs[source.number].dtype.itemsize
        around = hull([bounds])
        patched = [part for patch in block_map.patches if (part := overlap(patch, around)) is not None]
        hidden = hull(patched) if patched else None
        for layer, block, box in _blocks(block_map, bounds):
            for rest in [box] if hidden is None else subtract(box, hidden):
                yield _Extent(rest, block, partial(self._read, source, layer, block))
        if hidden is not None:
            for box in _cells(hidden, run_shape(box_shape(hidden), self._staged_bytes // itemsize), bounds):
                yield _Extent(box, box, partial(self._staged, source, itemsize, box, partial(self._patch, source, box)))

    def _patch(self, source: Slot, box: Box, target: Slot) -> None:
        """Writes a box of an input as it is under its patches."""
        block_map, itemsize = self._maps[source.number], self._inputs[source.number].dtype.itemsize
        patches = [(layer, patch, patch) for layer, patch in enumerate(block_map.patches, len(block_map.grids))]
        for layer, block, held in [*_blocks(block_map, box), *patches]:
            if (part := overlap(held, box)) is not None:
                copy = Copy(view_of(part, block), view_of(part, box), itemsize)
                self._add(Move(self._read(source, layer, block, part), target, copy))

    def _through_row(self, move: Move, info: TensorInfo, writers: list[Move]) -> None:
        """Reads a value as one row, which any view can walk. Its writers stage one stretch of it after another."""
        source, target, copy = move
        itemsize = copy.src_itemsize
        size, word = info.nbytes // itemsize, max(info.dtype.itemsize // itemsize, 1)
        nest = Nest.reading(copy, (size,))
        assert nest, "a view within its buffer never leaves a single row"
        # Whole planes or rows cut the moves into the fewest fragments. No stretch cuts an element of either size.
        run = math.prod(run_shape(info.shape, self._staged_bytes // info.dtype.itemsize)) * info.dtype.itemsize
        stretch = -(-run // itemsize)
        rows = np.arange(len(nest.starts))
        (touched,) = bounds = nest.bounds(Fragment(nest.whole, rows))
        wanted = (range(touched[0] // word * word, (touched[-1] // word + 1) * word),)

        def write(box: Box, staged: Slot) -> None:
            for writer in writers:
                own = writer.copy.itemsize
                part = range(box[0].start * itemsize // own, box[0].stop * itemsize // own)
                writing = Nest.writing(writer.copy, info.nbytes // own)
                for fragment in writing.inside((part,), np.arange(len(writing.starts))):
                    piece = writing.part(fragment)
                    moved = piece.dst._replace(offset=piece.dst.offset - part.start)
                    self.emit(Move(writer.source, staged, piece._replace(dst=moved)))

        boxes = filter(None, (overlap(cell, wanted) for cell in _cells((range(size),), (stretch,), bounds)))
        extents = (
            _Extent(box, box, partial(self._staged, source, itemsize, box, partial(write, box))) for box in boxes
        )
        self._cut(target, copy, nest, rows, extents)

    def _cut(self, target: Slot, copy: Copy, nest: Nest, rows: np.ndarray, extents: Iterator[_Extent]) -> None:
        pieces = []
        for extent in extents:
            self._count()
            for fragment in nest.inside(extent.box, rows):
                self._count()
                pieces.append(_Piece(extent, fragment))
        if isinstance(copy.compute, Reduction):
            self._reduce(target, copy.compute, nest, pieces, nest.whole[: nest.kept])
        else:
            for piece in pieces:
                self._add_piece(nest, piece, target)

    def _reduce(self, target: Slot, reduction: Reduction, nest: Nest, pieces: list[_Piece], results: Spans) -> None:
        """Halves the results until every piece has members of all of them, and their partial results are few."""
        if len(pieces) == 1:
            self._add_piece(nest, pieces[0], target)
            return
        members = math.prod(count for _, count in nest.whole[nest.kept :])
        dtype = _partial_dtype(reduction, members)
        count = math.prod(count for _, count in results)
        levels = math.ceil(math.log(len(pieces), _FAN_IN))
        nbytes = count * (levels * _FAN_IN * dtype.itemsize if dtype else members * reduction.source.itemsize)
        if border := _border(pieces, results) or (nbytes > self._partial_bytes and _middle(results)):
            loop, at = border
            first, steps = results[loop]
            for half in ((first, at - first), (at, first + steps - at)):
                some = [part for piece in pieces if (part := _clipped(piece, loop, half))]
                self._reduce(target, reduction, nest, some, (*results[:loop], half, *results[loop + 1 :]))
            return
        whole = nest.part(Fragment(results + nest.whole[nest.kept :], pieces[0].fragment.rows))
        if dtype:
            self._combine(nest, pieces, dtype, reduction._replace(members=members), target, whole.dst)
        else:
            self._gather(nest, pieces, reduction, target, whole)

    def _combine(
        self, nest: Nest, pieces: list[_Piece], dtype: DType, last: Reduction, target: Slot, dst: View
    ) -> None:
        """`last` is the reduction that gives `dst` from the partial results."""
        each = -(-len(pieces) // _FAN_IN)
        batches = [pieces[start : start + each] for start in range(0, len(pieces), each)]
        partials, row = self._temporary(TensorInfo((len(batches), dst.size), dtype)), View.contiguous(dst.shape)
        inner = last._replace(method="sum" if last.method == "mean" else last.method, result=dtype, members=0)
        for number, batch in enumerate(batches):
            place = row._replace(offset=number * dst.size)
            if len(batch) > 1:
                self._combine(nest, batch, dtype, inner, partials, place)
            else:
                source, copy = self._resolve(nest, batch[0])
                assert isinstance(copy.compute, Reduction)
                compute = inner._replace(block=copy.compute.block)
                self._add(Move(source, partials, Copy(copy.src, place, dtype.itemsize, None, compute)))
        compute = last._replace(source=dtype, block=Block((len(batches),), (dst.size,)))
        self._add(Move(partials, target, Copy(row, dst, last.result.itemsize, None, compute)))

    def _gather(self, nest: Nest, pieces: list[_Piece], reduction: Reduction, target: Slot, whole: Copy) -> None:
        """Brings the members themselves together, where no dtype could hold their partial sums."""
        kept, together = nest.kept, View.contiguous(whole.read.shape)
        gathered = self._temporary(TensorInfo(together.shape, reduction.source))
        for piece in pieces:
            source, copy = self._resolve(nest, piece)
            place = narrowed(together, tuple((0, size) for size in together.shape[:kept]) + piece.fragment.spans[kept:])
            self._add(Move(source, gathered, Copy(copy.read, place, reduction.source.itemsize)))
        compute = reduction._replace(block=Block(together.shape[kept:], together.strides[kept:]))
        firsts = View(together.shape[:kept], together.strides[:kept])
        self._add(Move(gathered, target, whole._replace(src=firsts, compute=compute)))

    def _add_piece(self, nest: Nest, piece: _Piece, target: Slot) -> None:
        source, copy = self._resolve(nest, piece)
        self._add(Move(source, target, copy))

    def _resolve(self, nest: Nest, piece: _Piece) -> tuple[Slot, Copy]:
        extent, fragment = piece
        return extent.slot(nest.bounds(fragment)), nest.part(fragment, extent.holder)

    def _read(self, source: Slot, layer: int, block: Box, box: Box) -> Slot:
        self.reads.append(BlockRead(source.number, layer, block, box))
        return Slot(Role.SOURCE, len(self._inputs) + len(self.reads) - 1)

    def _staged(self, source: Slot, itemsize: int, box: Box, write: Callable[[Slot], None], wanted: Box) -> Slot:
        """Only a value's latest temporary is used again, so that the earlier ones' memory is free."""
        last = self._last_staged.get((source, itemsize))
        if last is None or last[0] != box:
            write(staged := self._temporary(TensorInfo((box_size(box) * itemsize,), np.uint8)))
            last = self._last_staged[source, itemsize] = box, staged
        return last[1]

    def _temporary(self, info: TensorInfo) -> Slot:
        self._temporaries.append(info)
        return Slot(Role.WORKSPACE, len(self._temporaries) - 1)

    def _add(self, move: Move) -> None:
        self._count()
        self.moves.append(move)

    def _count(self) -> None:
        self._work += 1
        if self._work > 3 * MAX_MOVES:  # An extent, its fragment and its move each count.
            raise _too_many_pieces()


def _cells(space: Box, shape: Shape, wanted: Box) -> Iterator[Box]:
    """They are counted first. Listing too many could fill the host's memory, and cutting them holds up other plans."""
    if cell_count(space, shape, wanted) > MAX_MOVES:
        raise _too_many_pieces()
    return cells(space, shape, wanted)


def _too_many_pieces() -> ResourceExhausted:
    message = f"the job reads more than {MAX_MOVES} pieces of blocks, which is the limit; run it in parts"
    return ResourceExhausted(message, "LIMIT_BLOCKS")


def _blocks(block_map: BlockMap, bounds: Box) -> Iterator[tuple[int, Box, Box]]:
    """Each block that the bounds touch: its layer, its box, and the part of that which the tensor has there."""
    for layer, (space, shape, held) in enumerate(block_map.grids):
        if (wanted := overlap(bounds, held)) is not None:
            for block in _cells(space, shape, wanted):
                yield layer, block, overlap(block, held) or ()


def _partial_dtype(reduction: Reduction, members: int) -> DType | None:
    """It is None for an exact mean whose sum may not fit 64 bits."""
    source = reduction.source
    if reduction.method in ("min", "max"):
        return source
    if not is_integer(source):
        return FLOAT64 if source == FLOAT64 else FLOAT32
    wraps = reduction.method == "sum" and is_integer(reduction.result)
    if wraps or 8 * source.itemsize + members.bit_length() <= 63:
        return DTYPES["int64" if source.kind == "i" else "uint64"]
    return None if is_integer(reduction.result) else reduction.result


def _border(pieces: list[_Piece], results: Spans) -> tuple[int, int] | None:
    """A loop over the results, and the middle one of the steps at which pieces begin or end inside it."""
    for loop, (first, count) in enumerate(results):
        spans = {piece.fragment.spans[loop] for piece in pieces}
        if borders := sorted({at for start, steps in spans for at in (start, start + steps)} - {first, first + count}):
            return loop, borders[len(borders) // 2]
    return None


def _middle(results: Spans) -> tuple[int, int] | None:
    return next(((loop, first + count // 2) for loop, (first, count) in enumerate(results) if count > 1), None)


def _clipped(piece: _Piece, loop: int, span: tuple[int, int]) -> _Piece | None:
    spans = piece.fragment.spans
    start, stop = max(spans[loop][0], span[0]), min(sum(spans[loop]), sum(span))
    if start >= stop:
        return None
    return _Piece(
        piece.extent, piece.fragment._replace(spans=(*spans[:loop], (start, stop - start), *spans[loop + 1 :]))
    )
