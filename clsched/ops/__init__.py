"""The operators: stateless values that validate metadata and describe their work as views."""

from clsched.ops.assembly import Concatenate, Pad, Take
from clsched.ops.base import Operator, Part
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
from clsched.ops.selection import Restride, Selection, ViewOperator
from clsched.ops.slicing import Flip, Index, Slice, StridedSlice

__all__ = [
    "Broadcast",
    "ChannelShuffle",
    "Concatenate",
    "DepthToSpace",
    "ExpandDims",
    "Flip",
    "Index",
    "Operator",
    "Pad",
    "Part",
    "Permute",
    "Rearrange",
    "Reshape",
    "Restride",
    "Selection",
    "Slice",
    "SpaceToDepth",
    "Squeeze",
    "StridedSlice",
    "Take",
    "TensorPack",
    "Tile",
    "ViewOperator",
]
