"""The OpenCL source of each kernel: which files it is made of, and with which definitions."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from itertools import product

from clsched.kernels.gpu_pooling import POOLING_LOADS
from clsched.kernels.gpu_shapes import per_word
from clsched.kernels.gpu_tiles import LOADS
from clsched.kernels.layout import GRID_RANK, WIDEST, Target
from clsched.kernels.reduction_tile import REDUCE_LOADS, SHORT_BATCH

ELEMENTS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}

_SIZES = (1, 2, 4, 8)
_METHODS = {"greatest": "GREATEST", "sum": "INTEGER_SUM", "float_sum": "FLOAT_SUM"}
_COPY_FILES = {"gpu": ("gpu_rows.cl",), "cpu": ("cpu_rows.cl", "cpu_shuffles.cl")}
_SIZED_COPY_FILES = {"gpu": ("gpu_elements.cl", "gpu_tiles.cl"), "cpu": ("cpu_blocks.cl", "cpu_gather.cl")}


def copying_source(target: Target) -> str:
    """All the kernels that only move bits, as one OpenCL C 1.2 program."""
    sections = [_section(name) for name in _COPY_FILES[target.family]]
    for size, name in product(ELEMENTS, _SIZED_COPY_FILES[target.family]):
        sections.append(_section(name, VARIANT=size, SIZE=size, ELEMENT=ELEMENTS[size]))
    return _program(target, sections)


def computing_kernels(target: Target) -> list[str]:
    return list(_computing(target))


def computing_source(target: Target, kernels: Iterable[str]) -> str:
    """Some of the kernels that compute, as one program."""
    needed = [section for kernel in kernels for section in _computing(target)[kernel]]
    return _program(target, [_section("lanes.cl"), _section("floats.cl", WIDTH=1), *needed])


@cache
def _computing(target: Target) -> dict[str, list[str]]:
    """Each kernel has its sizes compiled in, and takes its dtypes and its shapes as arguments."""
    return dict([*_converting(target), *_reducing(target)])


def _converting(target: Target) -> Iterator[tuple[str, list[str]]]:
    for source, size in product(_SIZES, _SIZES):
        on_gpu = {"convert": WIDEST // max(source, size), "tiles": per_word(size)}
        for kernel, width in (on_gpu if target.family == "gpu" else {"convert": 16}).items():
            terms = _sized(f"{source}_to_{size}", size, width) | {"SOURCE_SIZE": source}
            terms |= {"SOURCE_ELEMENT": ELEMENTS[source], "SOURCE_LANE": ELEMENTS[max(source, 4)]}
            shared = [_section("floats.cl", WIDTH=width), _section("conversion.cl", **terms)]
            yield f"{kernel}_{source}_to_{size}", [*shared, _section(f"{target.family}_{kernel}.cl", **terms)]


def _reducing(target: Target) -> Iterator[tuple[str, list[str]]]:
    for size in _SIZES:
        terms = _sized(str(size), size, WIDEST // size)
        yield f"histogram_{size}", [_section("floats.cl", WIDTH=WIDEST // size), _section("histogram.cl", **terms)]
        width = WIDEST // size if target.family == "gpu" else 16
        for method, name in _METHODS.items():
            if target.float64 or (method, size) != ("float_sum", 8):
                terms = _sized(f"{method}_{size}", size, width) | {"METHOD": name}
                shared = [_section("floats.cl", WIDTH=width), _section("reduction.cl", **terms)]
                for kernel in ("reduce", "pooling") if target.family == "gpu" else ("reduce",):
                    yield f"{kernel}_{method}_{size}", [*shared, _section(f"{target.family}_{kernel}.cl", **terms)]


def _sized(variant: str, size: int, width: int) -> dict[str, object]:
    return {"VARIANT": variant, "SIZE": size, "ELEMENT": ELEMENTS[size], "LANE": ELEMENTS[max(size, 4)], "WIDTH": width}


def _program(target: Target, sections: list[str]) -> str:
    settings = {"LOADS": LOADS, "POOLING_LOADS": POOLING_LOADS, "REDUCE_LOADS": REDUCE_LOADS}
    settings |= {"SHORT_BATCH": SHORT_BATCH, "GRID_RANK": GRID_RANK}
    settings |= {"GROUP": target.group_size, "PREFETCH_HINT": target.prefetch_hint, "FLOAT64": target.float64}
    header = [f"#define {name} {value:d}" for name, value in settings.items()]
    return "\n".join([*header, _section("grid.cl"), _section(f"{target.family}_words.cl"), *dict.fromkeys(sections)])


def _section(name: str, **definitions: object) -> str:
    """A file, with definitions that last as long as it does."""
    before = "".join(f"#define {key} {value}\n" for key, value in definitions.items())
    return f'{before}#line 1 "{name}"\n{_read(name)}' + "".join(f"#undef {key}\n" for key in definitions)


@cache
def _read(name: str) -> str:
    return (files(__package__) / "cl" / name).read_text(encoding="utf-8")
