"""Suites of cases: files, seeded random layouts, and the operators that assemble their result.

suites/hptt57.json holds the shapes of the TTC and HPTT benchmark (Springer et al.), converted to row-major.
"""

import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.kernels.peers import Call
from clsched import (
    AsType,
    ConcatLayer,
    Downsample,
    Graph,
    Histogram,
    Index,
    InputLayer,
    Max,
    Mean,
    Min,
    OperatorLayer,
    PadLayer,
    PermuteLayer,
    Rescale,
    StackLayer,
    Stream,
    Sum,
    TakeLayer,
)


@dataclass
class Case:
    name: str
    graph: Graph
    expected: Callable[[np.ndarray], np.ndarray]
    """For a case that computes, it is what the operator is applied to."""
    call: Call | None = None
    """For a case that the peers can run too."""
    constant: float = 0
    """The share of the source that is one value."""

    @property
    def computes(self) -> bool:
        return bool(self.call and self.call.op)

    @property
    def copy_bytes(self) -> int:
        """The size of a plain copy with the same traffic."""
        written = self.graph.results[0].nbytes
        return (self.graph.inputs[0].nbytes + written) // 2 if self.computes else written


_OPERATORS = {op.name: op for op in (AsType, Rescale, Min, Max, Sum, Mean, Downsample, Histogram)}


def load(suite: str, shrink: int) -> list[Case]:
    """`suite` is a JSON file, `random:SEED` or `assembly`. Each first axis is divided by `shrink`."""
    if suite == "assembly":
        return list(_assembly(shrink))
    seed = suite.removeprefix("random:")
    entries = _random(int(seed)) if seed != suite else json.loads(Path(suite).read_text(encoding="utf-8-sig"))
    return [_layout_case(entry, shrink) for entry in entries]


def _layout_case(entry: dict[str, Any], shrink: int) -> Case:
    """An entry stands for x[index].transpose(axes).op(**args), made contiguous."""
    shape = (max(2, entry["shape"][0] // shrink), *entry["shape"][1:])
    index = tuple(slice(*bounds) for bounds in entry.get("index") or ())
    axes, op, args = tuple(entry["axes"] or range(len(shape))), entry.get("op"), dict(entry.get("args", {}))
    if isinstance(args.get("axis"), list):
        args["axis"] = tuple(args["axis"])
    stream = Stream() << InputLayer(shape, entry["dtype"]) << OperatorLayer(Index(index)) << PermuteLayer(axes)
    if op:
        stream << OperatorLayer(_OPERATORS[op](**args))
    call = Call(index, axes, op, args)
    return Case(entry["name"], stream.finalize(), lambda x: x[index].transpose(axes), call, entry.get("constant", 0))


def _random(seed: int) -> Iterator[dict[str, Any]]:
    """24 permutations of about 224 MiB. A fifth have a tiny innermost axis, and a third are flipped or cropped."""
    rng = random.Random(seed)
    for number in range(24):
        dtype = np.dtype(("uint8", "uint16", "float32", "float64")[number % 4])
        rank, count = rng.choice((2, 3, 3, 4, 4, 5, 6, 8)), (224 << 20) // dtype.itemsize
        shares = np.array([rng.uniform(0.4, 1.6) for _ in range(rank)])
        shape = [max(2, round(size)) for size in count ** (shares / shares.sum())]
        if rank > 2 and number % 5 == 0:
            shape[-1] = rng.choice((2, 3, 4, 5))
        longest = int(np.argmax(shape))
        shape[longest] = max(2, round(shape[longest] * count / math.prod(shape)))
        axes = list(range(rank))
        while axes == sorted(axes):
            rng.shuffle(axes)
        kinds = [[None], [None], [None, None, -1]]
        index = [rng.choice([*kinds, [1, -1] if n > 20 else [None]]) for n in shape] if number % 3 == 0 else None
        yield {"name": f"{dtype} {shape} {axes}", "shape": shape, "dtype": dtype, "index": index, "axes": axes}


def _assembly(shrink: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    rows = 16384 // shrink

    for name, width, cuts in (("aligned", 4096, (1024, 2048)), ("odd", 4099, (1031, 2062))):
        stream = Stream() << InputLayer((rows, width))
        parts = stream.split(cuts, axis=1)
        stream << ConcatLayer(*parts[::-1], axis=1)
        yield Case(f"concatenate, {name} rows", stream.finalize(), lambda x, c=cuts: np.hstack(np.split(x, c, 1)[::-1]))

    for name, widths in (("aligned", ((8, 8), (16, 16))), ("odd", ((1, 2), (3, 4)))):
        stream = Stream() << InputLayer((rows, 4096)) << PadLayer(widths)
        yield Case(f"pad, {name} rows", stream.finalize(), lambda x, widths=widths: np.pad(x, widths))

    for name, width in (("4 KiB", 1024), ("4 KiB + 4 B", 1025)):
        order = rng.permutation(4 * rows)
        stream = Stream() << InputLayer((4 * rows, width)) << TakeLayer(order)
        yield Case(f"take, rows of {name}", stream.finalize(), lambda x, order=order: x[order])

    count = 1024 // shrink
    corners = zip(rng.permutation(count), *rng.integers(0, 33, (2, count)), strict=True)
    crops = [np.s_[n, y : y + 224, x : x + 224] for n, y, x in corners]
    stream = Stream() << InputLayer((count, 256, 256, 3), "uint8")
    stream << StackLayer(*(stream.branch() << OperatorLayer(Index(crop)) for crop in crops))
    stream << PermuteLayer((0, 3, 1, 2))
    yield Case(
        "stacked crops to NCHW", stream.finalize(), lambda x: np.stack([x[c] for c in crops]).transpose(0, 3, 1, 2)
    )
