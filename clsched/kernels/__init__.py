"""From a copy to OpenCL source and launch geometry. Pure: nothing here touches a device."""

# mypy: implicit-reexport
# ruff: noqa: F401
from collections.abc import Iterator

from clsched.compute import Counting, Reduction
from clsched.kernels import cpu, gpu
from clsched.kernels.gpu_tiles import tiles
from clsched.kernels.histogram import histogram_launches
from clsched.kernels.layout import Launch, Layout, Tables, Target, indexable
from clsched.kernels.programs import ELEMENTS, computing_kernels, computing_source, copying_source
from clsched.kernels.reduction import reduction_launches
from clsched.view import Copy, View


def launches(copy: Copy, target: Target, tables: Tables) -> list[Launch]:
    """They must run in this order."""
    if isinstance(copy.compute, Reduction):
        return list(reduction_launches(copy, target, tables))
    if isinstance(copy.compute, Counting):
        return list(histogram_launches(copy, target, tables))
    choose = gpu.choose if target.family == "gpu" else cpu.choose
    return [choose(Layout.of(part), target, tables) for part in indexable(copy)]


def samples(target: Target, tables: Tables) -> Iterator[tuple[Copy, Launch]]:
    """A small copy for every kernel that only moves bits."""
    wide, tall = View.contiguous((40, 37)), View.contiguous((37, 40))
    crop = Copy(wide.narrow(1, 2, 33), View.contiguous((40, 33)), 1)
    yield crop, (gpu.rows if target.family == "gpu" else cpu.rows)(Layout.of(crop), target, tables)
    flip = Copy(View((40, 37), (37, -1), 36), wide, 1)
    if target.family == "cpu" and (launch := cpu.shuffles(Layout.of(flip), target, tables)):
        yield flip, launch
    for size in ELEMENTS:
        transpose = Copy(wide.permute((1, 0)), tall, size)
        for kernel in (gpu.elements, tiles) if target.family == "gpu" else (cpu.blocks, cpu.gather):
            if launch := kernel(Layout.of(transpose), target, tables):
                yield transpose, launch
