"""Proof that a device works: before it serves, and again after one of its commands has failed."""

import numpy as np
import pyopencl as cl

from clsched.device.device import Device
from clsched.errors import Internal
from clsched.kernels import launches
from clsched.view import Copy, View

_FLAGS = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR


def run(device: Device) -> None:
    """Launches every kernel, since PoCL generates a kernel's code at its first launch, and checks a transpose. Blocks."""
    program, context, queue = device._program, device._context, device.compute
    matrix = np.random.default_rng().integers(0, 1 << 16, (300, 260), np.uint16)
    result = np.zeros_like(matrix.T, order="C")
    transpose = Copy(View.contiguous(matrix.shape).permute((1, 0)), View.contiguous(result.shape), matrix.itemsize)
    (launch,) = launches(transpose, program.target)
    src, dst, tables, blank = (cl.Buffer(context, _FLAGS, hostbuf=data) for data in (matrix, result, launch.tables, bytes(256)))
    for name in program.kernels:  # blank tables describe no work
        program.enqueue(queue, launch._replace(kernel=name), range(1), src, 0, dst, blank, 0, None)
    program.enqueue(queue, launch, range(launch.units), src, 0, dst, tables, 0, None)
    cl.enqueue_copy(queue._queue, result, dst)
    program.launches = 0
    if not np.array_equal(result, matrix.T):
        raise Internal("a test transpose gave a wrong result")


def responds(device: Device) -> bool:
    """Whether every queue can still move bytes to the device and back. Blocks, and may run beside other work."""
    sent = np.random.default_rng().integers(0, 256, 256, np.uint8)
    try:
        for queue in device._queues:
            buffer, received = cl.Buffer(device._context, cl.mem_flags.READ_WRITE, sent.nbytes), np.zeros_like(sent)
            cl.enqueue_copy(queue._queue, buffer, sent)
            cl.enqueue_copy(queue._queue, received, buffer)
            if not np.array_equal(sent, received):
                return False
    except cl.Error:
        return False
    return True
