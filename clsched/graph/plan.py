"""What the planner gives: copies between the slots of a tensor pack, in the order in which they must run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from clsched.formula import LEAVES
from clsched.limits import format_size
from clsched.reduction import Reduction
from clsched.sampling import Sampling
from clsched.tensor import Array
from clsched.view import Copy, View


class Role(IntEnum):
    SOURCE = 0
    DESTINATION = 1
    WORKSPACE = 2
    CONSTANTS = 3
    SAMPLES = 4
    """The result of a resampling, as if it lay somewhere. No finished plan has one."""


class Slot(NamedTuple):
    role: Role
    number: int = 0

    def __str__(self) -> str:
        return (f"input {self.number}", f"output {self.number}", "workspace", "constant")[self.role]


class Move(NamedTuple):
    sources: tuple[Slot, ...]
    target: Slot
    copy: Copy


class Gather(NamedTuple):
    """What a take or some patches read of one buffer, at origins that may differ from run to run."""

    value: int
    origins: Array
    steps: Array
    """By how many bytes a pick moves in its buffer, for each position along a column of the origins."""


class Resampling(NamedTuple):
    """The records of a resampling, whose matrices and sources may differ from run to run."""

    value: int
    start: int
    """Where they lie among the constants."""
    views: Sequence[View]
    """Those that its sources have in this plan."""
    itemsize: int

    def records(self, sampling: Sampling, views: Sequence[View]) -> bytes:
        """A launch's buffers start where the plan's own views do."""
        shapes, strides, offsets = (np.array(each, np.int64) for each in zip(*views, strict=True))
        offsets -= [view.offset for view in self.views]
        return sampling.records(shapes, strides * self.itemsize, offsets * self.itemsize)


@dataclass(frozen=True)
class Plan:
    moves: tuple[Move, ...]
    workspace_bytes: int = 0
    constants: bytes = b""
    gathers: tuple[Gather, ...] = ()
    """Their picks are numbered from 1 on, one gather after another."""
    parameters: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Each value whose formula's constants may differ from run to run, with where each of those lies."""
    resamplings: tuple[Resampling, ...] = ()

    def __str__(self) -> str:
        written = sum(copy.nbytes for _, _, copy in self.moves if not (copy.samples and copy.samples.volumes.start))
        lines = [f"launches: {len(self.moves)}, bytes moved: {written:,}, workspace: {self.workspace_bytes:,}"]
        for number, (sources, target, copy) in enumerate(self.moves, 1):
            times = "" if copy.origins is None else f"{len(copy.origins)} x "
            strides = ", ".join(str(list(view.strides)) for view in copy.sources)
            layout = f"{times}{list(copy.dst.shape)} with strides {strides} -> {list(copy.dst.strides)}"
            ends = f"{', '.join(map(str, sources))} -> {target}"
            lines.append(f"{number:3}. {ends}: {layout}, {', '.join([format_size(copy.nbytes), *_computed(copy)])}")
        return "\n".join(lines)


def _computed(copy: Copy) -> Iterator[str]:
    if copy.samples:
        yield "interpolate" if copy.samples.sampling.interpolates else "take the nearest"
    for function, dtype, _ in copy.formula.steps if copy.formula else ():
        if function not in LEAVES:
            yield f"cast to {dtype}" if function == "cast" else function
    if (aggregate := copy.aggregate) and copy.formula:
        name = aggregate.method if isinstance(aggregate, Reduction) else "histogram"
        yield f"{name} of {copy.formula.dtype}{list(aggregate.stencil.shape)}"
