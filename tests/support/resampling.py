"""Random resamplings, checked against SciPy. Run as a module, it checks one family for the Oclgrind test."""

import asyncio
import sys

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from clsched_client import sample
from tests.support import oracles
from tests.support.computing import evaluate, lazy, random_partner
from tests.support.layouts import simulated_device


def turned(rng, source, shape, count=None):
    """A matrix that turns and scales about the centres, or a stack of them. No position is near a tie."""
    if count is not None:
        return np.stack([turned(rng, source, shape) for _ in range(count)])
    linear = Rotation.random(rng=rng).as_matrix()[: len(source), np.arange(len(shape)) % 3] * rng.uniform(0.6, 1.5)
    offset = (np.subtract(source, 1) - linear @ np.subtract(shape, 1)) / 2 + rng.uniform(-2, 2, len(source))
    return np.column_stack([np.rint(linear * 1024), np.rint(offset * 1024) + 0.5]) / 1024


def sheared(rng, source, shape, count=None):
    """The same for flips, shifts and strides, with fractions on one axis."""
    if count is not None:
        return np.stack([sheared(rng, source, shape) for _ in range(count)])
    linear = np.eye(max(len(source), len(shape)))[: len(source), rng.permutation(len(shape))]
    linear *= rng.choice([1, 1, -1, 2], len(shape))
    linear[axis := rng.integers(len(source)), rng.integers(len(shape))] += rng.integers(-800, 800) / 1024
    offset = np.where(linear.sum(1) < 0, np.subtract(source, 1), 0) + rng.choice([0.0, 0, 1, -1], len(source))
    offset[axis] += (rng.integers(-1024, 1024) + 0.5) / 1024
    return np.column_stack([linear, offset])


def resampled(array, matrix, shape, order=1, mode="constant", fill=0):
    """In float64."""
    if np.ndim(matrix) == 3:
        return np.stack([resampled(array, each, shape, order, mode, fill) for each in matrix])
    if array.ndim > len(matrix):
        return np.stack([resampled(each, matrix, shape, order, mode, fill) for each in array])
    positions = np.tensordot(matrix, [*np.indices(shape), np.ones(shape)], 1).reshape(len(matrix), -1)
    mode = {"constant": "grid-constant", "edge": "nearest"}[mode]
    return ndimage.map_coordinates(array.astype("f8"), positions, order=order, mode=mode, cval=fill).reshape(shape)


def assert_near(result, expected, dtype):
    """It is within the rounding of the dtype, and a millionth of the largest value."""
    assert (result.shape, result.dtype) == (expected.shape, np.dtype(dtype))
    slack = abs(expected[np.isfinite(expected)]).max(initial=0) * 1e-6
    if result.dtype.kind in "iu":
        limits = np.iinfo(result.dtype)
        np.testing.assert_allclose(result.astype("f8"), expected.clip(limits.min, limits.max), 0, 0.5 + slack)
    else:
        np.testing.assert_allclose(result.astype("f8"), expected, 2.0 ** (5 - 6 * min(result.itemsize, 4)), slack)


def values(rng, shape, dtype):
    return rng.uniform(0, 120, shape).astype(dtype)


def random_volume(rng, dtype, rank, side):
    """A view of a tensor, and its array."""
    array, axes = values(rng, rng.integers(2, side, rank), dtype), rng.permutation(rank)
    index = tuple(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in axes)
    return [each[index].transpose(axes) for each in (*lazy(array), array)]


async def check_resample(device, rng, dtype, rows, side, *, result=None, draw=turned, **options):
    """It has a view before it and perhaps one after it."""
    tensor, array = random_volume(rng, dtype, rows + rng.integers(2), side)
    shape = rng.integers(1, 2 * side if draw is turned else side // 2 + 2, rng.integers(1, 4)).tolist()
    matrix = draw(rng, array.shape[-rows:], shape, rng.choice([None, 3]))
    tensor, expected = (
        tensor.resample(matrix, shape, dtype=result, **options),
        resampled(array, matrix, shape, **options),
    )
    if rng.random() < 0.5:
        index = tuple(slice(rng.integers(size), None, rng.choice([1, -1, 3])) for size in expected.shape)
        axes = rng.permutation(expected.ndim)
        tensor, expected = (each[index].transpose(axes) for each in (tensor, expected))
    assert_near(await evaluate(device, tensor), expected, result or dtype)


async def check_sample(device, rng, volumes, side):
    """Volumes of different sizes, with a formula after them."""
    tensors, arrays = zip(*(random_volume(rng, "i2", 3, side) for _ in range(volumes)), strict=True)
    which, shape = rng.integers(volumes, size=volumes + 1), rng.integers(1, side, 3).tolist()
    matrices = [turned(rng, arrays[n].shape, shape) for n in which]
    expected = np.stack([resampled(arrays[n], each, shape, fill=-9) for n, each in zip(which, matrices, strict=True)])
    partner, other = random_partner(rng, expected.shape, "u1")
    result = await evaluate(device, sample(tensors, which, matrices, shape, fill=-9, dtype="f4") * 2 + partner)
    assert_near(result, expected * 2 + other, "f4")


async def check_projection(device, rng, dtype, method, shape):
    tensor, array = random_volume(rng, dtype, 3, 12)
    stack = tensor.resample(turned(rng, array.shape, shape), shape, fill=3)
    whole = await evaluate(device, stack)
    for axis in range(len(shape)):
        oracles.assert_statistic(await evaluate(device, getattr(stack, method)(axis)), whole, method, (axis,))


async def check_huge(device, rng, mode):
    array = values(rng, (4, 5, 6), "f4")
    for scale in (2.0**31, 2.0**32, 1e15, 1e300):
        matrix = rng.choice([-1, 1], (3, 4)) * [1, 11, 121, 0.5] * scale
        positions = np.tensordot(matrix / scale, [*np.indices((9, 3, 3)), np.ones((9, 3, 3))], 1)
        expected = array[tuple(-(positions > 0).astype(int))] if mode == "edge" else np.full((9, 3, 3), 7, "f4")
        result = await evaluate(device, lazy(array)[0].resample(matrix + 0.25, (9, 3, 3), mode=mode, fill=7))
        oracles.assert_equal(result, expected)


async def main(family):
    """A few cases for each of some kernels that between them use every line of the source."""
    device, rng = await simulated_device(family), np.random.default_rng(0)
    for options in ({}, {"order": 0}, {"mode": "edge"}, {"order": 0, "mode": "edge"}):
        for draw in [turned] * 3 + [sheared] * 4:
            await check_resample(device, rng, "u1", 3, 6, draw=draw, **options)
    for mode in ("constant", "edge"):
        await check_huge(device, rng, mode)
    await check_sample(device, rng, 18, 4)
    await check_projection(device, rng, "u1", "max", (130, 12, 11))
    print(device.name, device.program.builds)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
