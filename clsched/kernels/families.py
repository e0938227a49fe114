"""The two families of kernels, and the way from a copy to its launches."""

from collections.abc import Iterator
from importlib.resources import files

from clsched.kernels import cpu, gpu
from clsched.kernels.gpu_tiles import LOADS, tiles
from clsched.kernels.layout import GRID_RANK, Launch, Layout, Tables, Target, indexable
from clsched.view import Copy, View

_ELEMENTS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}
_FILES = {"gpu": ("gpu_rows.cl",), "cpu": ("cpu_rows.cl", "cpu_shuffles.cl")}
_SIZED_FILES = {"gpu": ("gpu_elements.cl", "gpu_tiles.cl"), "cpu": ("cpu_blocks.cl", "cpu_gather.cl")}


def launches(copy: Copy, target: Target, tables: Tables) -> list[Launch]:
    choose = gpu.choose if target.family == "gpu" else cpu.choose
    return [choose(Layout.of(part), target, tables) for part in indexable(copy)]


def samples(target: Target, tables: Tables) -> Iterator[tuple[Copy, Launch]]:
    """A small copy for every kernel of the program."""
    wide, tall = View.contiguous((40, 37)), View.contiguous((37, 40))
    crop = Copy(wide.narrow(1, 2, 33), View.contiguous((40, 33)), 1)
    yield crop, (gpu.rows if target.family == "gpu" else cpu.rows)(Layout.of(crop), target, tables)
    flip = Copy(View((40, 37), (37, -1), 36), wide, 1)
    if target.family == "cpu" and (launch := cpu.shuffles(Layout.of(flip), target, tables)):
        yield flip, launch
    for size in _ELEMENTS:
        transpose = Copy(wide.permute((1, 0)), tall, size)
        for kernel in (gpu.elements, tiles) if target.family == "gpu" else (cpu.blocks, cpu.gather):
            if launch := kernel(Layout.of(transpose), target, tables):
                yield transpose, launch


def program_source(target: Target) -> str:
    """All the kernels that a device will ever need, as one OpenCL C 1.2 program."""
    settings = {
        "GROUP": target.group_size,
        "LOADS": LOADS,
        "GRID_RANK": GRID_RANK,
        "PREFETCH_HINT": target.prefetch_hint,
    }
    parts = [f"#define {name} {value:d}" for name, value in settings.items()]
    parts += [_read("grid.cl"), *map(_read, _FILES[target.family])]
    for size, element in _ELEMENTS.items():
        parts += [f"#define SIZE {size}\n#define ELEMENT {element}", *map(_read, _SIZED_FILES[target.family])]
        parts.append("#undef SIZE\n#undef ELEMENT")
    return "\n".join(parts)


def _read(name: str) -> str:
    return f'#line 1 "{name}"\n' + (files(__package__) / "cl" / name).read_text(encoding="utf-8")
