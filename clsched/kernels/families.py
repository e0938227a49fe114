"""The two families of kernels, and the way from a copy to its launches."""

from importlib.resources import files

from clsched.kernels import cpu, gpu
from clsched.kernels.layout import Launch, Layout, Target, indexable
from clsched.view import Copy

_ELEMENTS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}
_SIZED_FILES = {"gpu": ("gpu_elements.cl", "gpu_tiles.cl"), "cpu": ("cpu_blocks.cl", "cpu_gather.cl")}
_LOADS = 5


def launches(copy: Copy, target: Target) -> list[Launch]:
    choose = gpu.choose if target.family == "gpu" else cpu.choose
    return [choose(Layout.of(part), target) for part in indexable(copy)]


def program_source(target: Target) -> str:
    """All the kernels that a device will ever need, as one OpenCL C 1.2 program."""
    parts = [f"#define GROUP {target.group_size}\n#define LOADS {_LOADS}", _read("grid.cl"), _read(f"{target.family}_rows.cl")]
    for size, element in _ELEMENTS.items():
        parts += [f"#define SIZE {size}\n#define ELEMENT {element}", *map(_read, _SIZED_FILES[target.family])]
        parts.append("#undef SIZE\n#undef ELEMENT")
    return "\n".join(parts)


def _read(name: str) -> str:
    return f'#line 1 "{name}"\n' + (files(__package__) / "cl" / name).read_text(encoding="utf-8")
