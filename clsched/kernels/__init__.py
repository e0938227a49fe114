"""From a copy to OpenCL source and launch geometry. Pure: nothing here touches a device.

A kernel is picked after contiguous axes are merged, and neighbouring elements are joined into wider ones.

| Family | Kernel | For |
|---|---|---|
| GPU | `elements` | Aligned rows, as 16-byte words; also small or scattered copies |
| GPU | `rows` | Long unaligned rows: aligned loads and stores, with a shift between |
| GPU | `tiles` | Every other copy, through local memory, with a formula if there is one |
| GPU | `pooling` | Reductions with few members for each result, such as a halving |
| Both | `map` | Formulas along rows |
| Both | `reduce` | Other reductions |
| Both | `count` | Histograms, `bincount`, and the digits of a large block's quantile |
| Both | `selection` | Quantiles of small blocks |
| Both | `mode` | Modes. A GPU's work-items share a long block in `shared_mode` |
| Both | `resample` | Samples, with a formula and perhaps a projection after them |
| CPU | `rows` | Contiguous rows, with streaming stores |
| CPU | `blocks` | Transposes, in registers |
| CPU | `shuffles` | Channels, reversed rows and small strides |
| CPU | `gather` | Every other copy |

Indices are 32 bits wide and offsets 64, so a copy of over 2^30 elements is halved.
"""

# mypy: implicit-reexport
# ruff: noqa: F401
from collections.abc import Iterator

from clsched.kernels import cpu, gpu
from clsched.kernels.counting import counting_launches
from clsched.kernels.cpu_map import cpu_map
from clsched.kernels.functions import ELEMENTS
from clsched.kernels.gpu_map import gpu_map
from clsched.kernels.gpu_tiles import tiles
from clsched.kernels.layout import Launch, Layout, Tables, Target, indexable
from clsched.kernels.programs import copying_source
from clsched.kernels.ranking import ranking_launches
from clsched.kernels.reduction import reduction_launches
from clsched.kernels.resampling import resampling_launch
from clsched.reduction import Counting
from clsched.view import Copy, View


def launches(copy: Copy, target: Target, tables: Tables) -> list[Launch]:
    """They must run in this order."""
    if copy.samples:
        return [resampling_launch(copy, copy.samples, target, tables)]
    if isinstance(copy.aggregate, Counting):
        return list(counting_launches(copy, copy.aggregate, target, tables))
    if copy.aggregate:
        launch = ranking_launches if copy.aggregate.method in ("select", "mode") else reduction_launches
        return list(launch(copy, copy.aggregate, target, tables))
    choose = {"gpu": (gpu.choose, gpu_map), "cpu": (cpu.choose, cpu_map)}[target.family][bool(copy.formula)]
    return [choose(Layout.of(part), target, tables) for part in indexable(copy)]


def samples(target: Target, tables: Tables) -> Iterator[tuple[Copy, Launch]]:
    """A small copy for every kernel that only moves bits."""
    wide, tall = View.contiguous((40, 37)), View.contiguous((37, 40))
    crop = Copy((wide.narrow(1, 2, 33),), View.contiguous((40, 33)), 1)
    yield crop, (gpu.rows if target.family == "gpu" else cpu.rows)(Layout.of(crop), target, tables)
    flip = Copy((View((40, 37), (37, -1), 36),), wide, 1)
    if target.family == "cpu" and (launch := cpu.shuffles(Layout.of(flip), tables)):
        yield flip, launch
    for size in ELEMENTS:
        transpose = Copy((wide.permute((1, 0)),), tall, size)
        for kernel in (gpu.elements, tiles) if target.family == "gpu" else (cpu.blocks, cpu.gather):
            if launch := kernel(Layout.of(transpose), target, tables):
                yield transpose, launch
