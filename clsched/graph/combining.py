"""Fusing a formula with the pieces of its operands."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from clsched.formula import Builder, Formula, Step, Term
from clsched.graph.fusion import MAX_FRAGMENTS, Piece, Read, in_one_shape, pull
from clsched.tensor import DType

MAX_OPERANDS, MAX_SCALARS, MAX_WEIGHT = 8, 24, 128
"""Of one kernel. The first two keep its arguments within OpenCL's 1 KiB, and the last bounds the time of its build."""


class Operand(NamedTuple):
    """A value that has been broadcast to the formula's shape."""

    pieces: list[Piece]
    dtype: DType


class _Cell(NamedTuple):
    """A part of the value in which each operand so far is one piece."""

    joint: Piece
    """It has the reads of them all."""
    members: tuple[Piece, ...]


def combine(formula: Formula, operands: Sequence[Operand], size: int) -> list[Piece] | None:
    """The pieces of a formula's value, which has that many elements. Its leaves are operands, scalars and literals."""
    cells: list[_Cell] | None = [_Cell(piece, (piece,)) for piece in operands[0].pieces]
    most = MAX_FRAGMENTS * max(len(operand.pieces) for operand in operands)
    for operand in operands[1:]:
        assert cells
        if len(cells) * len(operand.pieces) > MAX_FRAGMENTS * most:
            return None
        if not (cells := _crossed(cells, operand.pieces, size)) or len(cells) > most:
            return None
    pieces = [_fused(formula, cell, operands) for cell in cells or ()]
    return pieces if all(map(_fits_one_kernel, pieces)) else None


def _crossed(cells: list[_Cell], pieces: list[Piece], size: int) -> list[_Cell] | None:
    crossed = []
    for joint, members in cells:
        if (fragments := pull(pieces, size, joint.dst)) is None:
            return None
        for fragment in fragments:
            own = joint.views if len(fragments) == 1 else [fragment.dst.through(view) for view in joint.views]
            if (views := in_one_shape([*own, *fragment.views[1:]])) is None:
                return None
            wider = Piece(joint.dst, joint.reads + fragment.reads).with_views(views)
            crossed.append(_Cell(wider.coalesced(), (*members, fragment)))
    return crossed


def _fused(formula: Formula, cell: _Cell, operands: Sequence[Operand]) -> Piece:
    """What several operands read alike is read once."""
    builder, numbers, reads = Builder(), dict[object, int](), list[Read]()

    def operand_of(first: int, step: Step) -> Term | None:
        if step.function != "operand":
            return None
        read = cell.joint.reads[first + step.arguments[0]]
        if (key := (read.buffer, read.view, read.lookup, id(read.table), step.dtype)) not in numbers:
            numbers[key] = len(reads)
            reads.append(read)
        return builder.leaf("operand", step.dtype, numbers[key])

    terms, first = list[Term](), 0
    for member, (_, dtype) in zip(cell.members, operands, strict=True):
        own = member.formula or Formula((Step("operand", dtype, (0,)),), (0,))
        terms.append(builder.include(own, partial(operand_of, first))[0].view(dtype))
        first += len(member.reads)
    results = builder.include(formula, lambda step: terms[step.arguments[0]] if step.function == "operand" else None)
    return Piece(cell.joint.dst, tuple(reads), builder.formula(*results))


def _fits_one_kernel(piece: Piece) -> bool:
    assert piece.formula
    scalars = sum(step.function == "scalar" for step in piece.formula.steps)
    is_short = piece.formula.weight <= MAX_WEIGHT and len(piece.formula.steps) <= 2 * MAX_WEIGHT
    return is_short and len(piece.reads) <= MAX_OPERANDS and scalars <= MAX_SCALARS
