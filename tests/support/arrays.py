"""Random data, and comparison bit for bit."""

import math

import numpy as np

from clsched.tensor import DTYPES

ALL_DTYPES = list(DTYPES)


def noise(shape, dtype="uint16", seed=0):
    dtype = np.dtype(DTYPES.get(dtype, dtype))
    data = np.random.default_rng(seed).integers(
        0, 2 if dtype.kind == "b" else 256, math.prod(shape) * dtype.itemsize, np.uint8
    )
    return data.view(dtype).reshape(shape)


def assert_same(result, expected):
    expected = np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert result.flags.c_contiguous
    assert result.flags.writeable
    same = result.tobytes() == expected.astype(result.dtype).tobytes()
    assert same
