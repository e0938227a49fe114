"""Building the commonest formulas before any job asks for them."""

import contextlib
from collections.abc import Iterator
from functools import partial

from clsched import ops
from clsched.device import Device
from clsched.errors import Error
from clsched.tasks import in_thread
from clsched.tensor import TensorInfo

_SHAPE = 64, 256, 256  # No shape is compiled in, but how rows are read is.
_DTYPES = "uint16", "float32", "uint8", "int16"


def common() -> Iterator[tuple[ops.Operator, TensorInfo]]:
    """Those that a viewer needs, and conversions for models."""
    for dtype in _DTYPES:
        reductions = ops.Downsample([2] * len(_SHAPE)), ops.Histogram(256, (0, 255)), ops.Max(0), ops.Min(), ops.Mean(0)
        for op in (*reductions, ops.Rescale(2, dtype="uint8"), ops.Rescale(2)):
            yield op, TensorInfo(_SHAPE, dtype)


async def prebuild(device: Device) -> None:
    """One at a time, so that a job's own build waits for no more than that. Cancelling it waits likewise."""
    for op, source in common():
        with contextlib.suppress(Error):  # The device may lack float64, or the memory.
            await in_thread(partial(device.configure, op, source))
