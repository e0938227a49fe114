"""The operators: stateless values that validate metadata and describe their work as views."""

# mypy: implicit-reexport
# ruff: noqa: F401, F403, F405, RUF022
from clsched.ops.assembly import Concatenate, Pad, Patches, Take
from clsched.ops.base import Operator, Part, TensorPack
from clsched.ops.conversion import AsType, Converter, Dequantize, Quantize, Rescale, ViewAs
from clsched.ops.layout import *
from clsched.ops.reduction import Downsample, Histogram, Max, Mean, Min, Reducer, Sum
from clsched.ops.selection import Restride, Selection, ViewOperator
from clsched.ops.slicing import Flip, Index, Slice, StridedSlice

__all__ = ["Concatenate", "Pad", "Patches", "Take", "TensorPack", "Flip", "Index", "Slice", "StridedSlice"]
__all__ += ["AsType", "Dequantize", "Quantize", "Rescale", "ViewAs", "Downsample", "Histogram", "Max", "Mean", "Min"]
__all__ += ["Broadcast", "ChannelShuffle", "DepthToSpace", "ExpandDims", "Permute", "Rearrange", "Reshape"]
__all__ += ["SpaceToDepth", "Squeeze", "Sum", "Tile"]
