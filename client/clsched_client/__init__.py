"""The asynchronous client of clsched.

```python
async with connect("127.0.0.1:50051") as client:
    volume = await client.put(array, name="scan")
    image = await volume[:, 120, ::-1].T.read(priority="high")
```

`clsched_client.sync` has the same calls without `await`, `clsched_client.acl` takes Arm Compute Library's axis order,
and `clsched_client.dask` and `clsched_client.xarray` work with those libraries. Modules whose names start with an
underscore are private.
"""

from clsched.errors import (
    AlreadyExists,
    Cancelled,
    DeadlineExceeded,
    Error,
    Internal,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from clsched.labels import Axis
from clsched.tensor import Quantization, TensorInfo
from clsched_client import acl
from clsched_client._client import Client, Tensor, connect
from clsched_client._interop.arrays import to_torch
from clsched_client._interop.chunked import Chunked
from clsched_client._lazy import concatenate, stack
from clsched_client._transport.connection import TLS
from clsched_client._transport.values import DeviceStatus, JobTimes

__all__ = [
    "TLS",
    "AlreadyExists",
    "Axis",
    "Cancelled",
    "Chunked",
    "Client",
    "DeadlineExceeded",
    "DeviceStatus",
    "Error",
    "Internal",
    "InvalidArgument",
    "JobTimes",
    "NotFound",
    "PermissionDenied",
    "Quantization",
    "ResourceExhausted",
    "Tensor",
    "TensorInfo",
    "Unauthenticated",
    "Unavailable",
    "acl",
    "concatenate",
    "connect",
    "stack",
    "to_torch",
]
