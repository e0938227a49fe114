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
from clsched.graph.stream import *  # noqa: F403
from clsched.ops import *  # noqa: F403
from clsched.tensor import Quantization as Quantization
from clsched.tensor import TensorInfo as TensorInfo

__version__ = "0.3.0"

if not typing.TYPE_CHECKING:  # Type checkers find the same names in the imports above.
    __all__ = [name for name in dir() if name[0].isupper()]
