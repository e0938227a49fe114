"""Turns a graph into a plan, in time that grows linearly with the graph."""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress

import numpy as np

from clsched.compute import Compute, Conversion, Counting, Reduction
from clsched.graph.form import Form
from clsched.graph.fusion import Piece, convert, pick, place, pull, reduce, resize
from clsched.graph.graph import Graph, Node
from clsched.graph.plan import Gather, Move, Plan, Role, Slot
from clsched.ops import Part, Rescale, Restride
from clsched.tensor import Array, TensorInfo
from clsched.view import Copy, View, coalesce, offsets

# Fusing costs time for each piece and each use. A value stays a recipe while that product is small; a large recipe
# with one use (a stack of crops) is carried through a few operators more. Anything else is written out.
_FUSION_BUDGET = 16
_MAX_AGE = 4

_ALIGNMENT = 256  # of each temporary in the workspace
_CONSTANT_BYTES = 16  # a constant fills the widest word that a kernel loads


@dataclass
class _Value:
    info: TensorInfo
    pieces: list[Piece]
    age: int = 0
    """How many operators the oldest piece has been carried through."""


def plan(graph: Graph, outputs: Sequence[int] | None = None, form: Form | None = None) -> Plan:
    """`outputs` are the values to write, if they are not the graph's own.

    With the graph's form, the plan serves any parameters. Each of the form's views then reads a source of its own,
    after the graph's inputs, which is its input moved by the change of its offset.
    """
    planner = _Planner(graph, graph.outputs if outputs is None else outputs, form)
    moves, workspace_bytes = _lay_out(planner.plan(), [info.nbytes for info in planner.temporaries])
    constants = b"".join(bits * (_CONSTANT_BYTES // len(bits)) for bits in planner.constants)
    return Plan(moves, workspace_bytes, constants, tuple(planner.gathers))


def passed_through(graph: Graph) -> dict[int, int]:
    """The outputs that need no kernel, since they are a contiguous part of an input, each with that input."""
    passed, inputs = {}, len(graph.inputs)
    for number, value in enumerate(graph.outputs):
        if value < inputs:
            passed[number] = value
        elif isinstance((node := graph.nodes[value - inputs]).op, Restride) and node.operands[0] < inputs:
            view = node.op.selection.view
            if view.size and coalesce(view)[0].strides in ((), (1,)):
                passed[number] = node.operands[0]
    return passed


class _Planner:
    def __init__(self, graph: Graph, outputs: Sequence[int], form: Form | None) -> None:
        self.nodes, self.outputs = _live_and_shared(graph, outputs)
        self.graph, self.form = graph, form
        self.aliases = {value: n for n, value in enumerate(form.views if form else (), len(graph.inputs))}
        self.gathers: list[Gather] = []
        self.picks = 1
        self.slots: list[Slot] = []  # by Piece.buffer; a temporary's number is its own until `_lay_out`
        self.temporaries: list[TensorInfo] = []
        self.constants: dict[bytes, int] = {}  # bits -> position among the constants
        self.moves: list[Move] = []
        self.values = {n: _Value(info, self._whole(Slot(Role.SOURCE, n), info)) for n, info in enumerate(graph.inputs)}
        self.slots.append(Slot(Role.CONSTANTS))
        self.unwritten: dict[int, list[int]] = defaultdict(list)  # value -> the outputs that still await it
        for number, value in enumerate(self.outputs):
            self.unwritten[value].append(number)

    def plan(self) -> list[Move]:
        uses = Counter(operand for node in self.nodes.values() for operand in node.operands)
        for number, node in self.nodes.items():
            value = self._fuse(number, node)
            weight = sum(1 if piece.table is None else 1 + len(piece.table) // 1024 for piece in value.pieces)
            readers = uses[number] + len(self.unwritten[number])
            costly = weight > 1 and weight * readers > _FUSION_BUDGET and (readers > 1 or value.age > _MAX_AGE)
            if costly or (readers > 1 and _reduces(value.pieces)):
                self._write(number)
        for number in self.outputs:
            while self.unwritten[number]:
                self._write(number)
        return self.moves

    def _fuse(self, number: int, node: Node) -> _Value:
        info = self.graph.values[number]
        value = self.values[number] = _Value(info, [])
        for part in node.op.parts([self.values[n].info for n in node.operands], info) if info.size else ():
            if 0 in part.src.shape:
                continue
            if isinstance(part.source, bytes):
                position = self.constants.setdefault(part.source, len(self.constants))
                source = View((), (), position * _CONSTANT_BYTES // len(part.source))
                constant = _Value(TensorInfo((), info.dtype), [Piece.of(len(self.graph.inputs), source)])
                pieces = self._through(part, constant, number)
            else:
                operand = self.values[origin := node.operands[part.source]]
                if number in self.aliases:
                    operand = _Value(operand.info, self._whole(Slot(Role.SOURCE, self.aliases[number]), operand.info))
                elif self.form and isinstance(node.op, Rescale) and isinstance(part.compute, Conversion):
                    part = part._replace(compute=part.compute._replace(parameter=self.form.arguments[node.op]))
                if (pieces := self._through(part, operand, number)) is None:
                    self._write(origin)
                    pieces = self._through(part, operand, number)
                value.age = max(value.age, operand.age + 1 if len(operand.pieces) > 1 else 0)
            assert pieces is not None, "every part fuses with a value that is written out"
            if isinstance(part.compute, Counting):  # It adds to the zeros of the parts before it.
                (piece,), target = pieces, self._write(number)
                copy = Copy(piece.src, View.contiguous(info.shape), info.dtype.itemsize, compute=piece.compute)
                self.moves.append(Move(self.slots[piece.buffer], target, copy))
            else:
                value.pieces += pieces
        return value

    def _write(self, number: int) -> Slot:
        """Writes a value to an output that awaits it, or else to a temporary. From then on it is read from there."""
        value = self.values[number]
        if self.unwritten[number]:
            target = Slot(Role.DESTINATION, self.unwritten[number].pop())
        else:
            target = Slot(Role.WORKSPACE, len(self.temporaries))
            self.temporaries.append(value.info)
        self.moves += [Move(self.slots[b], target, copy) for b, copy in _batch(value.pieces, value.info.dtype.itemsize)]
        value.pieces, value.age = self._whole(target, value.info), 0
        return target

    def _whole(self, slot: Slot, info: TensorInfo) -> list[Piece]:
        self.slots.append(slot)
        return [Piece.of(len(self.slots) - 1, View((info.size,), (1,)))] if info.size else []

    def _through(self, part: Part, operand: _Value, number: int) -> list[Piece] | None:
        """The pieces of a value that a part gives, or None if its operand must be written out first."""
        itemsize = self.graph.values[number].dtype.itemsize
        if not part.picks:
            if (read := _read(part, operand, itemsize)) is None or any(map(_outgrows_table, read)):
                return None
            return read if part.dst is None else place(read, part.dst)
        if _reduces(operand.pieces) or not (picked := pick(operand.pieces, part.src.shape, *part.picks)):
            return None
        (piece, steps), origins = picked, part.picks.origins
        if self.form:
            stored = piece.compute.source.itemsize if piece.compute else itemsize
            self.gathers.append(Gather(number, origins, steps * stored))
            piece, self.picks = piece._replace(first_pick=self.picks), self.picks + len(origins)
        return [piece]


def _read(part: Part, operand: _Value, itemsize: int) -> list[Piece] | None:
    pieces, info = operand.pieces, operand.info
    if isinstance(part.compute, Conversion):
        return convert(pieces, part.compute, part.terms)
    if part.compute:
        return reduce(pieces, part.src, part.reduced, part.compute)
    if itemsize != info.dtype.itemsize:
        return resize(pieces, info.dtype.itemsize, itemsize)
    # A reduction is never computed twice for the same element.
    return None if _reduces(pieces) and part.src.may_repeat() else pull(pieces, info.size, part.src)


def _reduces(pieces: list[Piece]) -> bool:
    return any(isinstance(piece.compute, Reduction) for piece in pieces)


def _outgrows_table(piece: Piece) -> bool:
    """Whether overlapping views of a gather would need more origins than the request had indices."""
    return piece.table is not None and math.prod(compress(piece.lookup.shape, piece.lookup.strides)) > len(piece.table)


def _live_and_shared(graph: Graph, wanted: Sequence[int]) -> tuple[dict[int, Node], list[int]]:
    """The nodes that the outputs need, by value, with equal nodes made one; and the outputs in those terms."""
    canonical = list(range(len(graph.inputs)))
    first: dict[Node, int] = {}
    for number, node in enumerate(graph.nodes, len(graph.inputs)):
        canonical.append(first.setdefault(Node(node.op, tuple(canonical[n] for n in node.operands)), number))
    outputs = [canonical[output] for output in wanted]
    live = set(outputs)
    for node, number in reversed(first.items()):
        if number in live:
            live.update(node.operands)
    return {number: node for node, number in first.items() if number in live}, outputs


def _batch(pieces: list[Piece], itemsize: int) -> Iterator[tuple[int, Copy]]:
    """One copy for all the pieces that differ only in where they start. Reductions have one each."""
    groups: dict[tuple[int, Compute | None, tuple[View, ...]], list[Array]] = defaultdict(list)
    for piece in pieces:
        if piece.table is None and (len(pieces) == 1 or isinstance(piece.compute, Reduction)):
            yield piece.buffer, Copy(piece.src, piece.dst, itemsize, None, piece.compute, piece.terms)
            continue
        views = [piece.src, piece.dst, *piece.views[3:]]
        looked_up = [axis for axis, stride in enumerate(piece.lookup.strides) if stride]
        regular = [axis for axis, stride in enumerate(piece.lookup.strides) if not stride]
        if piece.table is None:
            starts = np.array([[view.offset for view in views]])
        else:
            starts = np.stack([_positions(view.permute(looked_up)) for view in views], axis=1)
            starts[:, 0] += piece.table[picks := _positions(piece.lookup.permute(looked_up))]
        starts = np.pad(starts, ((0, 0), (0, 4 - len(views))))
        if piece.first_pick:
            starts[:, 3] = piece.first_pick + picks
        shapes = coalesce(*(view.permute(regular)._replace(offset=0) for view in views))
        groups[piece.buffer, piece.compute, shapes].append(starts)
    for (buffer, compute, shapes), starts_of_pieces in groups.items():
        origins = np.concatenate(starts_of_pieces) if len(starts_of_pieces) > 1 else starts_of_pieces[0]
        src, dst, *terms = (view._replace(offset=at) for view, at in zip(shapes, origins[0].tolist(), strict=False))
        origins[:, :3] -= origins[0, :3].copy()
        yield buffer, Copy(src, dst, itemsize, origins if len(origins) > 1 or origins.any() else None, compute, *terms)


def _positions(view: View) -> Array:
    return offsets(zip(view.shape[::-1], view.strides[::-1], strict=True)) + view.offset


def _lay_out(moves: list[Move], temporaries: list[int]) -> tuple[tuple[Move, ...], int]:
    """Gives each temporary a region of the workspace. A region is free again after the last move that touches it."""
    last_use = {slot.number: n for n, move in enumerate(moves) for slot in move[:2] if slot.role is Role.WORKSPACE}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, region), sorted
    regions: dict[int, int] = {}
    for n, (source, target, _) in enumerate(moves):
        if target.role is Role.WORKSPACE and target.number not in regions:
            needed = -(-temporaries[target.number] // _ALIGNMENT) * _ALIGNMENT
            if not free:
                free.append((0, len(sizes)))
                sizes.append(0)
            size, region = free.pop(min(bisect_left(free, (needed, 0)), len(free) - 1))
            regions[target.number], sizes[region] = region, max(size, needed)
        for slot in (source, target):
            if slot.role is Role.WORKSPACE and last_use[slot.number] == n:
                insort(free, (sizes[regions[slot.number]], regions[slot.number]))
    starts = [0, *accumulate(sizes)]

    def settle(slot: Slot, view: View, itemsize: int) -> tuple[Slot, View]:
        if slot.role is not Role.WORKSPACE:
            return slot, view
        return Slot(Role.WORKSPACE), view._replace(offset=view.offset + starts[regions[slot.number]] // itemsize)

    settled = []
    for source, target, copy in moves:
        source, src = settle(source, copy.src, copy.src_itemsize)
        target, dst = settle(target, copy.dst, copy.itemsize)
        settled.append(Move(source, target, copy._replace(src=src, dst=dst)))
    return tuple(settled), starts[-1]
