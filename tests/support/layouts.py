"""Random copies that reach every kernel, and a harness that runs them between guard bytes.

Run as a module, it checks one family on the first device: that is how the Oclgrind test uses it.
"""

import asyncio
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pyopencl as cl

from clsched.device import Buffer, open_devices
from clsched.kernels import Tables, gpu, gpu_shapes, launches
from clsched.view import Copy, View

GUARD = 64


def random_copy(rng, nbytes):
    """A permuted, cropped, strided and flipped view, going to all or part of a destination, perhaps several times."""
    itemsize, rank = int(rng.choice([1, 1, 2, 4, 8, 16])), int(rng.choice([1, 2, 2, 3, 3, 4, 5, 6, 12]))
    shares = rng.uniform(0.2, 1.8, rank)
    shape = [max(1, round(n)) for n in (nbytes / itemsize) ** (shares / shares.sum())]
    if rng.random() < 0.3:
        shape = [n if n < 16 else n // 16 * 16 for n in shape]
    steps = [int(rng.choice([1, 1, 1, 1, 1, -1, 2, -3])) if rank < 6 else int(rng.choice([1, -1])) for _ in shape]
    margins = rng.integers(0, 4, (2, rank)) * (rng.random((2, 1)) < 0.4) * (rank < 6)
    whole = View.contiguous(tuple(int(n * abs(s) + m) for n, s, m in zip(shape, steps, margins[0], strict=True)))
    firsts = [int(m) + (n - 1) * max(0, -s) for n, s, m in zip(shape, steps, margins[0], strict=True)]
    strides = tuple(s * step for s, step in zip(whole.strides, steps, strict=True))
    src = View(tuple(shape), strides, int(np.dot(firsts, whole.strides)))
    src = src.permute(rng.permutation(rank) if rng.random() < 0.75 else range(rank))
    outer = View.contiguous(tuple(int(n + m) for n, m in zip(src.shape, margins[1], strict=True)))
    dst = View(src.shape, outer.strides, int(np.dot(margins[1], outer.strides)) + GUARD)
    origins = np.stack([rng.integers(0, 50, 3), np.arange(3) * outer.size], axis=1) if rng.random() < 0.2 else None
    return Copy((src,), dst, itemsize, origins)


def check_copy(device, copy, rng):
    """Runs the copy in two windows, and compares the whole destination buffer. Gives the kernels that it used."""
    origins = np.zeros((1, 2), int) if copy.origins is None else copy.origins
    ends = [
        (view.extent().stop + origins[:, side].max()) * copy.itemsize
        for side, view in enumerate((*copy.sources, copy.dst))
    ]
    source = rng.integers(0, 256, -(-ends[0] // 16) * 16, np.uint8)
    expected = np.full(ends[1] + GUARD, 0xA5, np.uint8)
    result, tables = expected.copy(), Tables(bytes(16))
    for origin in origins:
        src, dst = (
            np.ndarray(
                v.shape,
                f"V{copy.itemsize}",
                data,
                (v.offset + at) * copy.itemsize,
                np.multiply(v.strides, copy.itemsize),
            )
            for v, data, at in zip((*copy.sources, copy.dst), (source, expected), origin, strict=True)
        )
        dst[...] = src

    # Otherwise only copies of megabytes would reach the tiles, and their search.
    with mock.patch.object(gpu, "FEW_ELEMENTS", 256), mock.patch.object(gpu_shapes, "SEARCHED_BYTES", 20_000):
        planned = launches(copy, device.program.target, tables)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    src, dst, table_buffer = (cl.Buffer(device.context, flags, hostbuf=data) for data in (source, result, tables.data))
    buffers = [Buffer(device.pool, raw, 0) for raw in (src, dst, table_buffer)]
    for launch in planned:
        for units in filter(None, (range(launch.units // 3), range(launch.units // 3, launch.units))):
            device.program.enqueue(device.compute, launch, units, buffers)
    cl.enqueue_copy(device.compute.raw, result, dst)
    assert np.array_equal(result, expected), (planned[0].kernel, copy)
    return [launch.kernel for launch in planned]


def check_random_copies(device, seed, sizes):
    rng = np.random.default_rng(seed)
    return Counter(kernel for nbytes in sizes for kernel in check_copy(device, random_copy(rng, nbytes), rng))


async def simulated_device(family):
    """Oclgrind takes 48 bytes for each byte of a buffer, so the scheduler's staging memory is left out."""
    with mock.patch("clsched.device.device._STAGING_PIECES", 1):
        return (await open_devices(kernels=family))[0]


if __name__ == "__main__":
    device = asyncio.run(simulated_device(sys.argv[1]))
    print(device.name, dict(check_random_copies(device, 0, map(int, sys.argv[2:]))))
