"""The operators: stateless values that validate metadata and describe their work as views."""

# mypy: implicit-reexport
# ruff: noqa: F401, F403, F405, RUF022
from clsched.ops.assembly import Concatenate, Pad, Patches, Take
from clsched.ops.base import Operator, Part, TensorPack
from clsched.ops.conversion import AsType, Dequantize, Quantize, Rescale, ViewAs
from clsched.ops.counting import Bincount, Histogram
from clsched.ops.downsampling import Downsample
from clsched.ops.elementwise import Elementwise, Pointwise
from clsched.ops.layout import *
from clsched.ops.reduction import (
    AllOf,
    AnyOf,
    ArgMax,
    ArgMin,
    Max,
    Mean,
    Median,
    Min,
    Quantile,
    Reducer,
    Selector,
    Std,
    Sum,
    Var,
)
from clsched.ops.resampling import Resample, Resize, Sample
from clsched.ops.selection import Restride, Selection, ViewOperator
from clsched.ops.slicing import Flip, Index, Slice, StridedSlice

__all__ = ["Concatenate", "Pad", "Patches", "Take", "TensorPack", "Flip", "Index", "Slice", "StridedSlice"]
__all__ += ["AsType", "Dequantize", "Quantize", "Rescale", "ViewAs", "Downsample", "Histogram", "Max", "Mean", "Min"]
__all__ += ["Broadcast", "ChannelShuffle", "DepthToSpace", "ExpandDims", "Permute", "Rearrange", "Reshape"]
__all__ += ["SpaceToDepth", "Squeeze", "Sum", "Tile", "Elementwise", "Var", "Std", "ArgMin", "ArgMax", "AnyOf"]
__all__ += ["AllOf", "Median", "Quantile", "Bincount", "Resample", "Sample", "Resize"]
