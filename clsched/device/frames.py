"""Messages in pinned memory, so that a device writes a download's chunk straight into what gRPC sends.

gRPC takes nothing but `bytes`, so a frame is a `bytes` object that is written through its address. Nobody can see one
change: it is lent only while nothing else refers to it, which is CPython's own rule for growing a string in place.
"""

import contextlib
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from clsched.device.memory import Pinned
from clsched.tensor import Array
from clsched.wire.chunks import FRAME_BYTES

FRAMES = 16


class Loan(NamedTuple):
    message: bytes
    """Holding this keeps the frame. Hold it until the device has written `data`, and read it only then."""
    data: memoryview


class _Frame:
    def __init__(self, context: cl.Context) -> None:
        self.message = bytes(FRAME_BYTES)
        memory = _writable(self.message)
        self.pin, self.writable = Pinned(context, memory), memory.data
        self._idle_references = sys.getrefcount(self.message)

    @property
    def idle(self) -> bool:
        return sys.getrefcount(self.message) == self._idle_references


class Frames:
    """Owned by the event loop's thread. Nobody waits for a frame, so a stalled reader that holds one delays nobody."""

    def __init__(self, context: cl.Context) -> None:
        self._frames = [_Frame(context) for _ in range(FRAMES)]

    def lend(self, head: bytes, size: int, tail: bytes) -> Loan | None:
        """A message with a gap of `size` bytes between `head` and `tail`, if that fills a frame and one is idle."""
        if len(head) + size + len(tail) == FRAME_BYTES:
            for frame in self._frames:
                if frame.idle:
                    start, end = len(head), len(head) + size
                    frame.writable[:start], frame.writable[end:] = head, tail
                    return Loan(frame.message, frame.writable[start:end])
        return None

    def close(self) -> None:
        """Blocks. No command may still write to a frame."""
        for frame in self._frames:
            with contextlib.suppress(cl.Error):  # a lost device fails this too
                frame.pin.close()
        self._frames = []


def _writable(message: bytes) -> Array:
    """An array over the same memory, which keeps `message` alive."""
    interface = np.frombuffer(message, np.uint8).__array_interface__
    address, _ = interface["data"]
    return np.asarray(SimpleNamespace(owner=message, __array_interface__=interface | {"data": (address, False)}))
