"""Running operators on OpenCL devices, in-process. This is the only package that touches the driver.

```python
(device, *_) = await open_devices()
src = await device.upload(array)
configured = device.configure(Permute((1, 0)), TensorInfo(array.shape, array.dtype))
dst = device.allocate(configured.results[0].nbytes)
await configured.run(TensorPack(src=src, dst=dst), device.compute)
result = await device.download(dst, configured.results[0])
```

docs/api.md lists what programs may rely on. The scheduler also uses the following, and nothing else:

| Of | Members | For |
|---|---|---|
| `Device` | `pool`, `pin`, `pieces` | Memory, on the device and on the host |
| | `importer`, `import_memory` | Memory that a client has on the same card |
| | `queues`, `window_cost`, `compute_units`, `program.launches` | Sizing and counting its steps |
| | `configure_values`, `configure_copy` | Planning some of a graph's outputs, or a copy |
| `ConfiguredOperator` | `generated`, `built` | Having its programs built before it runs |
| | `windows`, `launches`, `cost`, `host_bytes`, `parameters`, `enqueue` | Running it a window at a time |
| `CommandQueue` | `slots`, `write`, `read`, `copy`, `beacon`, `watch` | Transfers, and awaiting commands |
| `selftest` | `responds` | Telling a failed command from a lost device |

Members named `raw` and `context` are pyopencl's own objects, and stay inside this package.
"""

from clsched.device import caches  # noqa: F401
from clsched.device.configured import ConfiguredOperator
from clsched.device.device import Device
from clsched.device.discovery import open_devices
from clsched.device.memory import Buffer
from clsched.device.queues import CommandQueue

__all__ = ["Buffer", "CommandQueue", "ConfiguredOperator", "Device", "open_devices"]
