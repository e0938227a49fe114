"""GPU memory that another process has exported, such as a CUDA array: `cl_khr_external_memory_opaque_fd`.

pyopencl wraps none of the extension, so it is called through ctypes, in the same loader that pyopencl uses.
"""

import contextlib
import ctypes
import inspect
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from clsched.device.memory import Buffer
from clsched.device.queues import CommandQueue, Event, failure
from clsched.errors import InvalidArgument

_DEVICE_UUID, _OPAQUE_FD = 0x106A, 0x2060
_UUID_BYTES = 16
_Handover = ctypes.CFUNCTYPE(c_int32, c_void_p, c_uint32, c_void_p, c_uint32, c_void_p, POINTER(c_void_p))


class Importer:
    """Commands may use imported memory only between `acquire` and `release` on their queue."""

    @staticmethod
    def supports(device: cl.Device) -> bool:
        return {"cl_khr_external_memory_opaque_fd", "cl_khr_device_uuid"} <= set(device.extensions.split())

    def __init__(self, context: cl.Context) -> None:
        (device,), self._context = context.devices, context
        # A library's handle also finds the symbols of those that it depends on.
        loader = ctypes.CDLL(inspect.getfile(cl.Buffer))
        uuid = ctypes.create_string_buffer(_UUID_BYTES)
        loader.clGetDeviceInfo(c_void_p(device.int_ptr), _DEVICE_UUID, c_size_t(_UUID_BYTES), uuid, None)
        self.uuid = uuid.raw
        """It is the same as CUDA's."""
        self._create, find = loader.clCreateBufferWithProperties, loader.clGetExtensionFunctionAddressForPlatform
        self._create.argtypes = c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, POINTER(c_int32)
        self._create.restype = find.restype = c_void_p
        find.argtypes = c_void_p, c_char_p
        names = b"clEnqueueAcquireExternalMemObjectsKHR", b"clEnqueueReleaseExternalMemObjectsKHR"
        self._acquire, self._release = (_Handover(find(device.platform.int_ptr, name)) for name in names)

    def open(self, descriptor: int, nbytes: int) -> cl.Buffer:
        """Blocks. The descriptor stays the caller's, and the memory outlives both it and its exporter."""
        # The driver gets a descriptor of its own, since it may close that when the memory is released.
        given = os.dup(descriptor)
        properties, code = (c_uint64 * 3)(_OPAQUE_FD, given, 0), c_int32()
        memory = self._create(self._context.int_ptr, properties, cl.mem_flags.READ_WRITE, nbytes, None, byref(code))
        if code.value or not memory:
            os.close(given)
            wanted = f"{nbytes} bytes of memory on this card (driver code {code.value})"
            raise InvalidArgument(f"the descriptor is not that of {wanted}", "BAD_DESCRIPTOR")
        return cl.Buffer.from_int_ptr(memory, retain=False)  # type: ignore[return-value]

    @staticmethod
    def close(whole: Buffer) -> None:
        """Blocks."""
        with contextlib.suppress(cl.Error):  # The device may be lost.
            assert whole.raw
            whole.raw.release()

    def acquire(self, queue: CommandQueue, buffers: Sequence[Buffer]) -> Event:
        return _enqueue(self._acquire, queue, buffers)

    def release(self, queue: CommandQueue, buffers: Sequence[Buffer]) -> Event:
        return _enqueue(self._release, queue, buffers)


def _enqueue(handover: Any, queue: CommandQueue, buffers: Sequence[Buffer]) -> Event:
    objects, event = {buffer.raw.int_ptr for buffer in buffers if buffer.raw}, c_void_p()
    if code := handover(queue.raw.int_ptr, len(objects), (c_void_p * len(objects))(*objects), 0, None, byref(event)):
        raise failure(code, "handing over shared GPU memory")
    return cl.Event.from_int_ptr(event.value or 0, retain=False)
