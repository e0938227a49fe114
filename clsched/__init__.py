"""clsched's operators and graphs, usable in-process without gRPC.

Everything here is pure metadata. `clsched.device` runs it on an OpenCL device, and `clsched_client` on a server.
Names that are not exported from one of those three are private.
"""

from clsched.errors import Error, InvalidArgument, ResourceExhausted, Unavailable
from clsched.graph.graph import Graph
from clsched.graph.stream import (
    ChannelShuffleLayer, ConcatLayer, DepthToSpaceLayer, FlipLayer, InputLayer, OperatorLayer, OutputLayer, PadLayer,
    PermuteLayer, ReshapeLayer, SliceLayer, SpaceToDepthLayer, StackLayer, Stream, StridedSliceLayer, TakeLayer, TileLayer,
)
from clsched.ops import (
    Broadcast, ChannelShuffle, Concatenate, DepthToSpace, ExpandDims, Flip, Index, Pad, Permute, Rearrange, Reshape,
    Slice, SpaceToDepth, Squeeze, StridedSlice, Take, TensorPack, Tile,
)
from clsched.tensor import Quantization, TensorInfo

__all__ = [
    "Broadcast", "ChannelShuffle", "ChannelShuffleLayer", "ConcatLayer", "Concatenate", "DepthToSpace",
    "DepthToSpaceLayer", "Error", "ExpandDims", "Flip", "FlipLayer", "Graph", "Index", "InputLayer", "InvalidArgument",
    "OperatorLayer", "OutputLayer", "Pad", "PadLayer", "Permute", "PermuteLayer", "Quantization", "Rearrange", "Reshape",
    "ReshapeLayer", "ResourceExhausted", "Slice", "SliceLayer", "SpaceToDepth", "SpaceToDepthLayer", "Squeeze",
    "StackLayer", "Stream", "StridedSlice", "StridedSliceLayer", "Take", "TakeLayer", "TensorInfo", "TensorPack", "Tile",
    "TileLayer", "Unavailable",
]
