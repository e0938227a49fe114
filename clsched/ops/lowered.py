"""The operators that only tiles are made of. No client sends them, and they know no quantization."""

from collections.abc import Sequence
from dataclasses import dataclass

from clsched.compute import Conversion, Reduction
from clsched.ops.base import Operator, Part
from clsched.ops.conversion import Converter
from clsched.tensor import DType, TensorInfo
from clsched.view import View


@dataclass(frozen=True)
class Convert(Converter):
    """Any conversion, spelled out. Its terms vary along `axis`, if it has one."""

    given: Conversion
    axis: int | None
    dtype: DType

    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        return self.given, self.axis


@dataclass(frozen=True)
class Reduce(Operator):
    """Any reduction, spelled out. The reduced axes stay, with size 1."""

    axes: Sequence[int]
    reduction: Reduction

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        shape = [1 if axis in self.axes else size for axis, size in enumerate(sources[0].shape)]
        return TensorInfo(shape, self.reduction.result)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        order = [axis for axis in range(result.ndim) if axis not in self.axes] + sorted(self.axes)
        view = View.contiguous(sources[0].shape).permute(order)
        return [Part(0, view, compute=self.reduction, reduced=len(self.axes))]
