"""Running operators on OpenCL devices, in-process. This is the only package that touches the driver.

```python
(device, *_) = await open_devices()
src = await device.upload(array)
configured = device.configure(Permute((1, 0)), TensorInfo(array.shape, array.dtype))
dst = device.allocate(configured.results[0].nbytes)
await configured.run(TensorPack(src=src, dst=dst), device.compute)
result = await device.download(dst, configured.results[0])
```
"""

from clsched.device import caches  # noqa: F401
from clsched.device.configured import ConfiguredOperator
from clsched.device.device import Device
from clsched.device.discovery import open_devices
from clsched.device.memory import Buffer
from clsched.device.queues import CommandQueue

__all__ = ["Buffer", "CommandQueue", "ConfiguredOperator", "Device", "open_devices"]
