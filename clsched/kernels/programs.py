"""The OpenCL source of each program: which files it is made of, and with which definitions."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from importlib.resources import files
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np

from clsched.errors import InvalidArgument
from clsched.formula import Formula, Step
from clsched.kernels.body import ending_source, formula_source
from clsched.kernels.functions import ELEMENTS, is_small_float, lane_dtype, lane_type
from clsched.kernels.layout import MINOR_RANK, Target, grid_rank
from clsched.tensor import FLOAT64, DType, is_integer, unsigned_like

LOADS = 5
"""The chunks that a work-item of gpu_tiles.cl has in flight. A tile takes one round of them."""

_COPY_FILES = {"gpu": ("gpu_rows.cl",), "cpu": ("cpu_rows.cl", "cpu_shuffles.cl")}
_SIZED_COPY_FILES = {"gpu": ("gpu_elements.cl", "gpu_tiles.cl"), "cpu": ("cpu_blocks.cl", "cpu_gather.cl")}
_CACHED_SOURCES = 128


class Access(IntEnum):
    """How the elements that are loaded together lie in a source, as in lanes.cl."""

    DENSE = 0
    SAME = 1
    LISTED = 2
    POSITION = 3

    @staticmethod
    def of(strides: Iterable[int], dense: Iterable[int]) -> "Access":
        """`dense` has the strides that it would have along the same axes if its elements lay together."""
        own = list(strides)
        return Access.DENSE if own == list(dense) else Access.LISTED if any(own) else Access.SAME


class Loop(NamedTuple):
    """All that is compiled into a program that computes. It has no size, stride or offset, and no client's number."""

    files: tuple[str, ...]
    """They have the kernels."""
    formula: Formula
    width: int
    """The lanes that the formula takes at once."""
    result_size: int
    settings: tuple[tuple[str, object], ...] = ()
    accesses: tuple[Access, ...] = ()
    fixed: tuple[bool, ...] = ()
    """Whether each source stays in place from step to step."""
    ending: Formula | None = None
    """What a reduction makes of its outcome."""
    volumes: int = 0
    """The buffers that it samples, which come after its sources."""
    volume_dtype: DType | None = None


def copying_source(target: Target) -> str:
    """All the kernels that only move bits, as one OpenCL C 1.2 program."""
    sections = [_section(name) for name in _COPY_FILES[target.family]]
    for size, name in product(ELEMENTS, _SIZED_COPY_FILES[target.family]):
        sections.append(_section(name, VARIANT=size, SIZE=size, ELEMENT=ELEMENTS[size], LEAD=0))
    return _program(target, 1, sections, may_list=True)


@lru_cache(_CACHED_SOURCES)
def computing_source(target: Target, loop: Loop) -> str:
    formula, sizes = loop.formula, [dtype.itemsize for dtype in loop.formula.operands]
    if not target.float64 and (formula.needs_float64 or (loop.ending and loop.ending.needs_float64)):
        raise InvalidArgument("the job works in float64, which this device does not have", "NO_FLOAT64")
    scalars = sum(step.function == "scalar" for step in formula.steps)
    sections = [_defined(SCALARS=scalars), _section("lanes.cl")]
    if loop.ending:
        sections += [*_library(loop.ending, 1), _within(ending_source(loop.ending), WIDTH=1)]
    sections += _library(formula, loop.width)
    if loop.volume_dtype is not None:
        sections += _library(Formula((Step("operand", loop.volume_dtype, (0,)),), (0,)), loop.width)
    by_source = {"SIZE_OF(n)": sizes, "ACCESS_OF(n)": loop.accesses, "IS_FIXED(n)": loop.fixed}
    sections.append(_defined(**{name: _lookup(values) for name, values in by_source.items()}))
    sections.append(_defined(WIDTH=loop.width, RESULT=ELEMENTS[loop.result_size], **dict(loop.settings)))
    sections += formula_source(formula), *map(_section, loop.files)
    return _program(target, len(sizes), sections, loop.volumes, may_list=loop.ending is None)


def _library(formula: Formula, width: int) -> Iterator[str]:
    """The functions of the dtypes that a formula has."""
    for function, dtype, (argument, *_) in formula.steps:
        lanes = {"T": lane_type(dtype), "U": ELEMENTS[lane_dtype(dtype).itemsize], "WIDTH": width}
        if is_integer(dtype):
            yield _section("integers.cl", **lanes)
        else:
            log2_e = "M_LOG2E" if dtype == FLOAT64 else "M_LOG2E_F"
            yield _section("reals.cl", IS_DOUBLE=int(dtype == FLOAT64), LOG2_E=log2_e, **lanes)
        if is_small_float(dtype):
            yield _section("small_floats.cl", VARIANT=dtype.name, WIDTH=width, **_format(dtype))
        if function == "bin":
            yield _section("bins.cl", T=lane_type(formula.steps[argument].dtype), WIDTH=width)


@cache
def _format(dtype: DType) -> dict[str, object]:
    """The definitions of small_floats.cl."""

    def bits(value: object) -> int:
        return int(np.asarray(value).astype(dtype).view(unsigned_like(dtype)))

    info = ml_dtypes.finfo(dtype)
    words = {"SIGN": 1 << 8 * dtype.itemsize - 1, "REBIAS": max(126 + info.minexp, 0) << 23, "LARGEST": bits(info.max)}
    words |= {"INFINITE": bits(np.inf) if np.isinf(np.asarray(np.inf).astype(dtype)) else 0, "INVALID": bits(np.nan)}
    return {"SHIFT": 23 - info.nmant, **{name: f"{word:#x}u" for name, word in words.items()}}


def _program(target: Target, sources: int, sections: list[str], volumes: int = 0, *, may_list: bool) -> str:
    """A reduction lists no origins, and builds sooner without the code for them."""
    arguments = [f"global const uchar *restrict src{n}, long start{n}" for n in range(sources)]
    arguments += [f"global const uchar *restrict volume{n}, long volume_start{n}" for n in range(volumes)]
    header = _defined(
        GROUP=target.group_size,
        AMPERE=target.ampere,
        FLOAT64=target.float64,
        LOADS=LOADS,
        MAY_LIST=may_list,
        GRID_RANK=grid_rank(sources),
        MINOR_RANK=MINOR_RANK,
        SOURCES=sources,
        SOURCE_ARGUMENTS=", ".join(arguments),
        **{"FOR_VOLUMES(DO)": " ".join(f"DO({n})" for n in range(volumes))},
        **{"FOR_SOURCES(DO)": " ".join(f"DO({n})" for n in range(sources))},
        SOURCE_POINTERS=f"{{{', '.join(f'src{n}' for n in range(sources))}}}",
        SOURCE_STARTS=f"{{{', '.join(f'start{n}' for n in range(sources))}}}",
    )
    return "\n".join([header, _section("grid.cl"), _section(f"{target.family}_words.cl"), *dict.fromkeys(sections)])


def _lookup(values: Sequence[int]) -> str:
    """Value number n, as an expression that a compiler can work out."""
    return f"({''.join(f'(n) == {n} ? {value:d} : ' for n, value in enumerate(values))}0)"


def _defined(**definitions: object) -> str:
    return "".join(
        f"#define {key} {int(value) if isinstance(value, bool) else value}\n" for key, value in definitions.items()
    )


def _within(text: str, **definitions: object) -> str:
    """Some text, with definitions that last as long as it does."""
    return _defined(**definitions) + text + "".join(f"#undef {key}\n" for key in definitions)


def _section(name: str, **definitions: object) -> str:
    return _within(f'#line 1 "{name}"\n{_read(name)}', **definitions)


@cache
def _read(name: str) -> str:
    return (files(__package__) / "cl" / name).read_text(encoding="utf-8")


def fetching(items: int, sizes: Sequence[int], accesses: Sequence[Access]) -> dict[str, object]:
    """The definitions of fetching.cl."""
    words = (
        items * size // 4 + 2 if kind is Access.DENSE else items * max(size // 4, 1)
        for size, kind in zip(sizes, accesses, strict=True)
    )
    return {"ITEMS": items, "FETCHED_WORDS": max(words)}
