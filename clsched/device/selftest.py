"""Proof that a device works: before it serves, and again after one of its commands has failed."""

import numpy as np
import pyopencl as cl

from clsched.device.device import Device
from clsched.device.memory import Buffer
from clsched.errors import Internal
from clsched.kernels import Tables, samples

_FLAGS = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR


def run(device: Device) -> None:
    """Launches and checks every kernel that moves bits, which also makes PoCL generate its code. Blocks."""
    program, context, queue, tables = device.program, device.context, device.compute, Tables()
    tests = list(samples(program.target, tables))
    noise = np.random.default_rng().integers(0, 256, 1 << 15, np.uint8)
    src, dst, table_buffer = (cl.Buffer(context, _FLAGS, hostbuf=data) for data in (noise, noise, tables.data))
    buffers = [Buffer(device.pool, raw, raw.size) for raw in (src, dst, table_buffer)]
    for copy, launch in tests:
        (view,), size = copy.sources, copy.itemsize
        expected = np.ndarray(view.shape, f"V{size}", noise, view.offset * size, [s * size for s in view.strides])
        result = np.empty(expected.nbytes, np.uint8)
        cl.enqueue_fill_buffer(queue.raw, dst, bytes(1), 0, noise.nbytes)
        program.enqueue(queue, launch, range(launch.units), buffers)
        cl.enqueue_copy(queue.raw, result, dst)
        if result.tobytes() != expected.tobytes():
            raise Internal(f"the kernel {launch.kernel} gave a wrong result")
    program.launches = 0


def responds(device: Device) -> bool:
    """Whether every queue can still move bytes to the device and back. Blocks, and may run beside other work."""
    sent = np.random.default_rng().integers(0, 256, 256, np.uint8)
    try:
        for queue in device.queues:
            buffer, received = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, sent.nbytes), np.zeros_like(sent)
            cl.enqueue_copy(queue.raw, buffer, sent)
            cl.enqueue_copy(queue.raw, received, buffer)
            if not np.array_equal(sent, received):
                return False
    except cl.Error:
        return False
    return True
