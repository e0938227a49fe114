"""Operators that reorder, regroup or repeat all of a tensor's elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from einops import EinopsError, array_api

from clsched.errors import InvalidArgument, brief
from clsched.ops.base import mixed_axis
from clsched.ops.selection import Selection, ViewOperator, repeated
from clsched.tensor import Shape, normal_axes, normal_axis


@dataclass(frozen=True)
class Permute(ViewOperator):
    """NumPy's transpose: axis i of the result is axis `axes[i]` of the source."""

    axes: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        return whole.permute(self.axes)


@dataclass(frozen=True)
class Reshape(ViewOperator):
    """NumPy's reshape. One size may be -1."""

    shape: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        return whole.reshape(tuple(self.shape))


@dataclass(frozen=True)
class Squeeze(ViewOperator):
    """Removes the given size-1 axes."""

    axes: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        axes = normal_axes(self.axes, len(whole.shape))
        if any(whole.shape[axis] != 1 for axis in axes):
            raise InvalidArgument(f"axes {self.axes} of shape {whole.shape} are not all of size 1")
        return whole.index([0 if axis in axes else slice(None) for axis in range(len(whole.shape))])


@dataclass(frozen=True)
class ExpandDims(ViewOperator):
    """Inserts size-1 axes at the given positions of the result."""

    axes: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        rank = len(whole.shape) + len(self.axes)
        axes = normal_axes(self.axes, rank)
        return whole.index([None if axis in axes else slice(None) for axis in range(rank)])


@dataclass(frozen=True)
class Broadcast(ViewOperator):
    """NumPy's broadcast_to."""

    shape: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        return whole.broadcast(tuple(self.shape))


@dataclass(frozen=True)
class Tile(ViewOperator):
    """NumPy's tile."""

    reps: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        if min(self.reps, default=0) < 0:
            raise InvalidArgument(f"repetitions {brief(self.reps)} must be 0 or more")
        whole = whole.index([None] * (len(self.reps) - len(whole.shape)))
        pairs = list(zip((1,) * (len(whole.shape) - len(self.reps)) + tuple(self.reps), whole.shape, strict=True))
        shape, quantization = tuple(map(math.prod, pairs)), whole.quantization
        if quantization and quantization.axis is not None:
            quantization = repeated(quantization, quantization.axis, shape[quantization.axis])
        spread = whole.quantized(None).index([None, slice(None)] * len(pairs)).broadcast(sum(pairs, ()))
        return spread.reshape(shape).quantized(quantization)


@dataclass(frozen=True)
class ChannelShuffle(ViewOperator):
    """ShuffleNet's shuffle: `axis` is read as (groups, rest) and written as (rest, groups)."""

    groups: int
    axis: int = 1

    def select(self, whole: Selection) -> Selection:
        shape, quantization = whole.shape, whole.quantization
        axis = normal_axis(self.axis, len(shape))
        if self.groups < 1 or shape[axis] % self.groups:
            raise InvalidArgument(f"{self.groups} groups do not divide axis {axis}, whose size is {shape[axis]}")
        groups = (self.groups, shape[axis] // self.groups)
        if quantization and quantization.axis == axis:
            quantization = quantization.picked(np.arange(shape[axis]).reshape(groups).T.ravel(), axis)
        split = whole.quantized(None).reshape((math.prod(shape[:axis]), *groups, math.prod(shape[axis + 1 :])))
        return split.permute((0, 2, 1, 3)).reshape(shape).quantized(quantization)


@dataclass(frozen=True)
class Rearrange(ViewOperator):
    """einops' rearrange. `sizes` holds (axis name, size) pairs."""

    pattern: str
    sizes: tuple[tuple[str, int], ...] = ()

    def select(self, whole: Selection) -> Selection:
        try:
            result: _EinopsArray = array_api.rearrange(_EinopsArray(whole), self.pattern, **dict(self.sizes))
        except InvalidArgument as error:
            if error.reason == "QUANTIZED_AXIS" and whole.quantized_axis is not None:  # by its number in the source
                raise mixed_axis(whole.quantized_axis, f"split or merged by {brief(self.pattern)}") from None
            raise
        except (EinopsError, ValueError, ZeroDivisionError) as error:
            cause = brief(str(error).strip().splitlines()[-1].strip())
            raise InvalidArgument(f"{brief(self.pattern)} does not apply to shape {whole.shape}: {cause}") from None
        return result.selection


class _EinopsArray:
    """As much of the array API as einops needs to rearrange a selection. It is its own namespace."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.shape, self.ndim = selection, selection.shape, len(selection.shape)

    def __array_namespace__(self) -> Any:
        return _EinopsArray

    def reshape(self, shape: Shape) -> "_EinopsArray":
        return _EinopsArray(self.selection.reshape(tuple(shape)))

    def permute_dims(self, axes: Shape) -> "_EinopsArray":
        return _EinopsArray(self.selection.permute(axes))


@dataclass(frozen=True)
class _BlockMove(ViewOperator):
    _pattern: ClassVar[str]
    block_size: int
    layout: str = "NCHW"
    mode: str = "DCR"

    def select(self, whole: Selection) -> Selection:
        depths = {"DCR": "(y x c)", "CRD": "(c y x)"}
        layouts = {"NCHW": "n {c} {h} {w}", "NHWC": "n {h} {w} {c}"}
        if self.block_size < 1 or self.mode not in depths or self.layout not in layouts:
            given = brief((self.block_size, self.layout, self.mode))
            raise InvalidArgument(f"needs a positive block size, layout NCHW or NHWC, and mode DCR or CRD, not {given}")
        axes, depth = layouts[self.layout].format, depths[self.mode]
        pattern = self._pattern.format(spatial=axes(c="c", h="(h y)", w="(w x)"), deep=axes(c=depth, h="h", w="w"))
        return Rearrange(pattern, (("y", self.block_size), ("x", self.block_size))).select(whole)


class SpaceToDepth(_BlockMove):
    """ONNX's SpaceToDepth. Mode CRD is PyTorch's pixel_unshuffle."""

    _pattern = "{spatial} -> {deep}"


class DepthToSpace(_BlockMove):
    """ONNX's DepthToSpace. Mode CRD is PyTorch's pixel_shuffle."""

    _pattern = "{deep} -> {spatial}"
