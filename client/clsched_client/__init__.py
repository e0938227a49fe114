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

import typing

from clsched.errors import *  # noqa: F403
from clsched.labels import Axis as Axis
from clsched.tensor import Quantization as Quantization
from clsched.tensor import TensorInfo as TensorInfo
from clsched_client import acl as acl
from clsched_client._client import Client as Client
from clsched_client._client import Tensor as Tensor
from clsched_client._client import connect as connect
from clsched_client._interop.arrays import to_torch as to_torch
from clsched_client._interop.chunked import Chunked as Chunked
from clsched_client._lazy import concatenate as concatenate
from clsched_client._lazy import sample as sample
from clsched_client._lazy import stack as stack
from clsched_client._transport.connection import TLS as TLS
from clsched_client._transport.values import DeviceStatus as DeviceStatus
from clsched_client._transport.values import JobStatus as JobStatus
from clsched_client._transport.values import JobTimes as JobTimes
from clsched_client._transport.values import TenantStatus as TenantStatus

if not typing.TYPE_CHECKING:  # Type checkers find the same names in the imports above.
    __all__ = [name for name in dir() if name[0] != "_" and name != "typing"]
