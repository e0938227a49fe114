"""Operators that only change a view, and the four moves that they are made of."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from clsched.errors import BadIndex, InvalidArgument, ResourceExhausted, brief
from clsched.ops.base import Operator, Part, mixed_axis
from clsched.tensor import Quantization, Shape, TensorInfo, normal_axes
from clsched.view import View, coalesce

IndexItem = int | slice | EllipsisType | None

MAX_QUANTIZED_POSITIONS = 1 << 20
"""Bounds the per-axis values that a few bytes of request (a broadcast, a tile) can make a server spell out."""


class Selection(NamedTuple):
    """The elements of `view` in row-major order, under `shape`.

    The two shapes differ only after a reshape that strides cannot express, which must be an operator's last move.
    """

    view: View
    shape: Shape
    quantization: Quantization | None

    @staticmethod
    def whole(info: TensorInfo) -> "Selection":
        return Selection(View.contiguous(info.shape), info.shape, info.quantization)

    @property
    def quantized_axis(self) -> int | None:
        return None if self.quantization is None else self.quantization.axis

    def index(self, items: Sequence[IndexItem]) -> "Selection":  # type: ignore[override]
        """NumPy's basic indexing."""
        ellipses = items.count(...)
        spare = len(self.shape) - (len(items) - items.count(None) - ellipses)
        if ellipses > 1:
            raise BadIndex("an index may hold only one ellipsis")
        if spare < 0:
            raise BadIndex(f"{len(self.shape) - spare} indices are too many for shape {self.shape}")
        shape: list[int] = []
        strides: list[int] = []
        axis, offset, quantization = 0, self.view.offset, self.quantization
        quantized = self.quantized_axis
        for item in items if ellipses else (*items, ...):
            if item is None:
                shape.append(1)
                strides.append(0)
            elif item is ...:
                if quantization and quantized is not None and axis <= quantized < axis + spare:
                    quantization = quantization.moved(len(shape) + quantized - axis)
                shape += self.shape[axis : axis + spare]
                strides += self.view.strides[axis : axis + spare]
                axis += spare
            else:
                size, stride = self.shape[axis], self.view.strides[axis]
                if isinstance(item, slice):
                    if item.step == 0:
                        raise InvalidArgument(f"the step on axis {axis} is zero")
                    span = range(size)[item]
                    shape.append(len(span))
                    strides.append(stride * span.step if len(span) > 1 else 0)
                    offset += stride * span.start
                elif -size <= item < size:
                    offset += stride * (item % size)
                else:
                    raise BadIndex(f"index {item} is out of range for axis {axis}, whose size is {size}")
                if quantization and axis == quantized:
                    quantization = quantization.picked(item, len(shape) - 1 if isinstance(item, slice) else None)
                axis += 1
        return Selection(View(tuple(shape), tuple(strides), offset), tuple(shape), quantization)

    def permute(self, axes: Sequence[int]) -> "Selection":
        if len(axes) != len(self.shape):
            raise InvalidArgument(f"axes {brief(axes)} must name each of the {len(self.shape)} axes once")
        axes = normal_axes(axes, len(self.shape))
        view, quantization = self.view.permute(axes), self.quantization
        if quantization and quantization.axis is not None:
            quantization = quantization.moved(axes.index(quantization.axis))
        return Selection(view, view.shape, quantization)

    def reshape(self, shape: Shape) -> "Selection":
        size = math.prod(self.shape)
        if shape.count(-1) > 1 or min(shape, default=0) < -1:
            raise InvalidArgument(f"shape {brief(shape)} may hold one -1 and no other negative size")
        known = abs(math.prod(shape))
        if -1 in shape and known and size % known == 0:
            shape = tuple(size // known if n == -1 else n for n in shape)
        elif -1 in shape or known != size:
            raise InvalidArgument(f"the {size} elements of shape {self.shape} do not fill shape {brief(shape)}")
        quantization = self.quantization
        if quantization and quantization.axis is not None:
            quantization = quantization.moved(_surviving_axis(quantization.axis, self.shape, shape))
        return Selection(self.view.reshape(shape) or self.view, shape, quantization)

    def broadcast(self, shape: Shape) -> "Selection":
        added = len(shape) - len(self.shape)
        fits = added >= 0 and all(size in (1, shape[added + axis]) for axis, size in enumerate(self.shape))
        if not fits or min(shape, default=0) < 0:
            raise InvalidArgument(f"shape {self.shape} does not broadcast to {brief(shape)}")
        quantization = self.quantization
        if quantization and (axis := quantization.axis) is not None:
            quantization = repeated(quantization, added + axis, shape[added + axis])
        return Selection(self.view.broadcast(shape), shape, quantization)

    def quantized(self, quantization: Quantization | None) -> "Selection":
        return Selection(self.view, self.shape, quantization)


def repeated(quantization: Quantization, axis: int, size: int) -> Quantization:
    """Per-axis values, repeated as a whole until they cover `size` positions."""
    if size > MAX_QUANTIZED_POSITIONS:
        message = f"a quantized axis cannot be stretched to {size}; the limit is {MAX_QUANTIZED_POSITIONS}"
        raise ResourceExhausted(message)
    return quantization.picked(np.arange(size) % max(1, np.size(quantization.scale)), axis)


def _surviving_axis(axis: int, old: Shape, new: Shape) -> int:
    """Where a reshape leaves `axis` whole: the same size, with as many elements before it."""
    before = math.prod(old[:axis])
    matches = [a for a, size in enumerate(new) if size == old[axis] and math.prod(new[:a]) == before]
    if not matches:
        raise mixed_axis(axis, f"split or merged by a reshape from {old} to {brief(new)}")
    return axis if axis in matches else matches[0]


class ViewOperator(Operator):
    """An operator whose result is a selection of its one source. It needs no kernel of its own."""

    @abstractmethod
    def select(self, whole: Selection) -> Selection:
        """The result, given all of the source."""

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        selection = self.select(Selection.whole(sources[0]))
        return TensorInfo(selection.shape, sources[0].dtype, selection.quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        return [Part(0, self.select(Selection.whole(sources[0])).view)]


@dataclass(frozen=True)
class Restride(ViewOperator):
    """Any selection, spelled out. A chain of view operators folds into one of these."""

    selection: Selection

    def select(self, whole: Selection) -> Selection:
        view, shape, _ = self.selection
        if len(view.shape) != len(view.strides) or min(view.shape, default=0) < 0 or view.size != math.prod(shape):
            given = f"sizes {brief(view.shape)} and strides {brief(view.strides)}"
            raise InvalidArgument(f"{given} cannot give shape {brief(shape)}")
        if not view.fits(size := whole.view.size):
            raise InvalidArgument(f"{brief(view)} reaches outside its source of {size} elements", "OUT_OF_BOUNDS")
        return self.selection

    def then(self, following: Selection) -> "Restride | None":
        """This selection and one taken from its result, as a single selection, if strides can say that."""
        if 0 in following.shape:
            return Restride(following)
        view = coalesce(following.view)[0].through(self.selection.view)
        return None if view is None else Restride(Selection(view, following.shape, following.quantization))
