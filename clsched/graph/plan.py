"""What the planner gives: copies between the slots of a tensor pack, in the order in which they must run."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from clsched.compute import Conversion, Counting, Formula, Reduction
from clsched.limits import format_size
from clsched.tensor import Array
from clsched.view import Copy


class Role(IntEnum):
    SOURCE = 0
    DESTINATION = 1
    WORKSPACE = 2
    CONSTANTS = 3


class Slot(NamedTuple):
    role: Role
    number: int = 0

    def __str__(self) -> str:
        return (f"input {self.number}", f"output {self.number}", "workspace", "constant")[self.role]


class Move(NamedTuple):
    source: Slot
    target: Slot
    copy: Copy


class Gather(NamedTuple):
    """A take or some patches, whose origins may differ from run to run."""

    value: int
    origins: Array
    steps: Array
    """By how many bytes a pick moves in its buffer, for each position along a column of the origins."""


@dataclass(frozen=True)
class Plan:
    moves: tuple[Move, ...]
    workspace_bytes: int = 0
    constants: bytes = b""
    gathers: tuple[Gather, ...] = ()
    """Their picks are numbered from 1 on, one gather after another."""

    def __str__(self) -> str:
        written = sum(move.copy.nbytes for move in self.moves)
        lines = [f"launches: {len(self.moves)}, bytes moved: {written:,}, workspace: {self.workspace_bytes:,}"]
        for number, (source, target, copy) in enumerate(self.moves, 1):
            times = "" if copy.origins is None else f"{len(copy.origins)} x "
            layout = f"{times}{list(copy.src.shape)} with strides {list(copy.src.strides)} -> {list(copy.dst.strides)}"
            lines.append(f"{number:3}. {source} -> {target}: {layout}, {format_size(copy.nbytes)}{_computed(copy)}")
        return "\n".join(lines)


def _computed(copy: Copy) -> str:
    match copy.compute:
        case Conversion(source, result, formula):
            return f", {'cast' if formula is Formula.NONE else formula.name.lower()} {source} to {result}"
        case Reduction(method, source, _, _, block):
            return f", {method} of {source}{list(block.shape)}"
        case Counting(source, _, _, block):
            return f", histogram of {source}{list(block.shape)}"
    return ""
