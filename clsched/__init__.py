"""clsched's operators and graphs, usable in-process without gRPC.

Everything here is pure metadata. `clsched.device` runs it on an OpenCL device, and `clsched_client` on a server.
Names that are not exported from one of those three are private.
"""

import typing

from clsched.errors import Error as Error
from clsched.errors import InvalidArgument as InvalidArgument
from clsched.errors import ResourceExhausted as ResourceExhausted
from clsched.errors import Unavailable as Unavailable
from clsched.graph.graph import Graph as Graph
from clsched.graph.stream import AsTypeLayer as AsTypeLayer
from clsched.graph.stream import ChannelShuffleLayer as ChannelShuffleLayer
from clsched.graph.stream import ConcatLayer as ConcatLayer
from clsched.graph.stream import DepthToSpaceLayer as DepthToSpaceLayer
from clsched.graph.stream import DequantizeLayer as DequantizeLayer
from clsched.graph.stream import DownsampleLayer as DownsampleLayer
from clsched.graph.stream import FlipLayer as FlipLayer
from clsched.graph.stream import HistogramLayer as HistogramLayer
from clsched.graph.stream import InputLayer as InputLayer
from clsched.graph.stream import MaxLayer as MaxLayer
from clsched.graph.stream import MeanLayer as MeanLayer
from clsched.graph.stream import MinLayer as MinLayer
from clsched.graph.stream import OperatorLayer as OperatorLayer
from clsched.graph.stream import OutputLayer as OutputLayer
from clsched.graph.stream import PadLayer as PadLayer
from clsched.graph.stream import PatchesLayer as PatchesLayer
from clsched.graph.stream import PermuteLayer as PermuteLayer
from clsched.graph.stream import QuantizeLayer as QuantizeLayer
from clsched.graph.stream import RescaleLayer as RescaleLayer
from clsched.graph.stream import ReshapeLayer as ReshapeLayer
from clsched.graph.stream import SliceLayer as SliceLayer
from clsched.graph.stream import SpaceToDepthLayer as SpaceToDepthLayer
from clsched.graph.stream import StackLayer as StackLayer
from clsched.graph.stream import Stream as Stream
from clsched.graph.stream import StridedSliceLayer as StridedSliceLayer
from clsched.graph.stream import SumLayer as SumLayer
from clsched.graph.stream import TakeLayer as TakeLayer
from clsched.graph.stream import TileLayer as TileLayer
from clsched.graph.stream import ViewAsLayer as ViewAsLayer
from clsched.ops import AsType as AsType
from clsched.ops import Broadcast as Broadcast
from clsched.ops import ChannelShuffle as ChannelShuffle
from clsched.ops import Concatenate as Concatenate
from clsched.ops import DepthToSpace as DepthToSpace
from clsched.ops import Dequantize as Dequantize
from clsched.ops import Downsample as Downsample
from clsched.ops import ExpandDims as ExpandDims
from clsched.ops import Flip as Flip
from clsched.ops import Histogram as Histogram
from clsched.ops import Index as Index
from clsched.ops import Max as Max
from clsched.ops import Mean as Mean
from clsched.ops import Min as Min
from clsched.ops import Pad as Pad
from clsched.ops import Patches as Patches
from clsched.ops import Permute as Permute
from clsched.ops import Quantize as Quantize
from clsched.ops import Rearrange as Rearrange
from clsched.ops import Rescale as Rescale
from clsched.ops import Reshape as Reshape
from clsched.ops import Slice as Slice
from clsched.ops import SpaceToDepth as SpaceToDepth
from clsched.ops import Squeeze as Squeeze
from clsched.ops import StridedSlice as StridedSlice
from clsched.ops import Sum as Sum
from clsched.ops import Take as Take
from clsched.ops import TensorPack as TensorPack
from clsched.ops import Tile as Tile
from clsched.ops import ViewAs as ViewAs
from clsched.tensor import Quantization as Quantization
from clsched.tensor import TensorInfo as TensorInfo

__version__ = "0.2.0"

if not typing.TYPE_CHECKING:  # Type checkers find the same names in the imports above.
    __all__ = [name for name in dir() if name[0].isupper()]
