"""The operators that only tiles are made of. No client sends them, and they know no quantization."""

from collections.abc import Sequence
from dataclasses import dataclass

from clsched.compute import Conversion, Reduction
from clsched.ops.base import Operator, Part
from clsched.ops.conversion import Converter
from clsched.tensor import DType, TensorInfo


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
        return [Part.reducing(sources[0].shape, self.axes, self.reduction)]
