"""The operators: stateless values that validate metadata and describe their work as views."""

from clsched.ops.assembly import Concatenate, Pad, Patches, Take
from clsched.ops.base import Operator, Part
from clsched.ops.conversion import AsType, Converter, Dequantize, Quantize, Rescale, ViewAs
from clsched.ops.layout import (
    Broadcast,
    ChannelShuffle,
    DepthToSpace,
    ExpandDims,
    Permute,
    Rearrange,
    Reshape,
    SpaceToDepth,
    Squeeze,
    Tile,
)
from clsched.ops.pack import TensorPack
from clsched.ops.reduction import Downsample, Histogram, Max, Mean, Min, Reducer, Sum
from clsched.ops.selection import Restride, Selection, ViewOperator
from clsched.ops.slicing import Flip, Index, Slice, StridedSlice

__all__ = [
    "AsType",
    "Broadcast",
    "ChannelShuffle",
    "Concatenate",
    "Converter",
    "DepthToSpace",
    "Dequantize",
    "Downsample",
    "ExpandDims",
    "Flip",
    "Histogram",
    "Index",
    "Max",
    "Mean",
    "Min",
    "Operator",
    "Pad",
    "Part",
    "Patches",
    "Permute",
    "Quantize",
    "Rearrange",
    "Reducer",
    "Rescale",
    "Reshape",
    "Restride",
    "Selection",
    "Slice",
    "SpaceToDepth",
    "Squeeze",
    "StridedSlice",
    "Sum",
    "Take",
    "TensorPack",
    "Tile",
    "ViewAs",
    "ViewOperator",
]
