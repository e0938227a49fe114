"""Random converting and reducing graphs that reach every kernel, run in-process and checked.

Run as a module, it checks one family on the first device: that is how the Oclgrind test uses it.
"""

import asyncio
import functools
import sys
from unittest import mock

import numpy as np

import clsched
from clsched import TensorPack
from clsched.graph import quantiles
from clsched.graph.expression import Expression, flatten
from clsched.kernels import gpu
from clsched_client._lazy import Lazy
from tests.support import oracles
from tests.support.layouts import simulated_device


def lazy(*arrays):
    """Tensors of no client, to make expressions of. Each stands for an array, or for a TensorInfo."""
    return [Lazy(None, Expression(clsched.TensorInfo(each.shape, each.dtype), source=each)) for each in arrays]


async def evaluate(device, tensor):
    """The result goes between guard bytes, into memory that is not zero."""
    flat = flatten([tensor._expression])
    with mock.patch.object(gpu, "FEW_ELEMENTS", 256):  # Otherwise only megabytes would reach the tiles.
        configured = device.configure(flat.graph([tensor._expression]))
    (info,) = configured.results
    poison = np.full(info.nbytes + 64, 0xA5, np.uint8)
    pack = TensorPack([await device.upload(leaf.source) for leaf in flat.leaves], await device.upload(poison))
    await configured.run(pack, device.compute)
    whole = await device.download(pack.dst[0], clsched.TensorInfo(poison.shape, np.uint8))
    for buffer in (*pack.src, *pack.dst):
        buffer.release()
    assert (whole[info.nbytes :] == 0xA5).all()
    return whole[: info.nbytes].view(info.dtype).reshape(info.shape)


def applied(array, operators):
    return functools.reduce(Lazy._apply, operators, *lazy(array))


async def run(device, array, *operators):
    return await evaluate(device, applied(array, operators))


def random_view(rng, dtype, count, values=oracles.sample):
    """An array, the operators that crop, stride, flip and permute it, and their result."""
    rank = int(rng.choice([1, 2, 2, 3, 3, 4, 6]))
    shares = rng.uniform(0.2, 1.8, rank)
    shape = [max(1, round(n)) for n in count ** (shares / shares.sum())]
    if rng.random() < 0.3:
        shape = [n if n < 16 else n // 16 * 16 for n in shape]
    if rng.random() < 0.25:
        shape.append(int(rng.integers(2, 5)))
    array, cuts = (
        values(tuple(shape), dtype, int(rng.integers(1000))),
        [np.s_[:]] * 5 + [np.s_[::-1], np.s_[::2], np.s_[1:]],
    )
    index = tuple(cuts[rng.integers(len(cuts) if n > 1 else 1)] for n in shape)
    axes = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    return array, [clsched.Index(index), clsched.Permute(axes)], array[index].transpose(axes)


async def check_conversion(device, rng, source, result, count):
    array, operators, view = random_view(rng, source, count)
    if rng.random() < 0.3:
        oracles.assert_equal(await run(device, array, *operators, clsched.AsType(result)), oracles.cast(view, result))
        return
    axis = int(rng.integers(view.ndim))
    shape = (view.shape[axis], *[1] * (view.ndim - 1 - axis)) if rng.random() < 0.7 else ()
    scale, offset = rng.uniform(-2, 2, shape), rng.uniform(-9, 9, shape)
    operators.append(clsched.Rescale(scale, offset, dtype=result))
    expected = oracles.rescale(view, scale, offset, result)
    if rng.random() < 0.3:
        operators.append(clsched.Flip([axis]))
        expected = np.flip(expected, axis)
    oracles.assert_equal(await run(device, array, *operators), expected)


async def check_reduction(device, rng, dtype, method, count):
    array, operators, view = random_view(rng, dtype, count)
    if method != "sum" and rng.random() < 0.5:
        factors = [int(rng.choice([1, 2, 2, 3, 4, 8, 50])) for _ in view.shape]
        result = await run(device, array, *operators, clsched.Downsample(factors, method))
        oracles.assert_downsampled(result, np.ascontiguousarray(view), factors, method)
    else:
        axes = tuple(a for a in range(view.ndim) if rng.random() < 0.6)
        result = await run(device, array, *operators, getattr(clsched, method.title())(axes))
        oracles.assert_reduced(result, view, method, axes)


async def check_histogram(device, rng, dtype, count):
    array, operators, view = random_view(rng, dtype, count)
    values = view.astype("f8") if (dtype.itemsize == 1 and oracles.is_float(dtype)) or dtype.kind == "b" else view
    bins = int(rng.choice([1, 7, 64] if oracles.is_float(dtype) and dtype.itemsize < 4 else [1, 10, 256, 1000, 20_000]))
    ends = (-2.0, 2.0) if oracles.is_float(dtype) else sorted(float(end) * 1.25 for end in rng.choice(view.ravel(), 2))
    if dtype.itemsize == 1 and oracles.is_float(dtype):
        bins = 1 if bins == 1 else 4
    if ends[0] == ends[1]:
        ends = (0, 1)
    result = await run(device, array, *operators, clsched.Histogram(bins, ends))
    oracles.assert_equal(result, np.histogram(values, bins, ends)[0])


def random_partner(rng, shape, dtype):
    """A tensor that broadcasts to the shape, with its axes stored in any order and some reversed, and its array."""
    shape = [size if rng.random() < 0.6 else 1 for size in shape]
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    index = tuple(slice(None, None, rng.choice([1, 1, 1, -1])) for _ in shape)
    array = oracles.sample([shape[axis] for axis in order], np.dtype(dtype), int(rng.integers(1000)))
    return [each.transpose(np.argsort(order))[index] for each in (*lazy(array), array)]


async def check_formula(device, rng, dtypes, count, method=None):
    """A formula of three tensors and a number, perhaps with a reduction after it."""
    array, operators, view = random_view(rng, np.dtype(dtypes[0]), count)
    partners = zip(*(random_partner(rng, view.shape, dtype) for dtype in dtypes[1:]), strict=True)
    with np.errstate(all="ignore"):
        pairs = zip((applied(array, operators), view), partners, strict=True)
        tensor, expected = (np.where(x > b, x - a, a * 3) for x, (a, b) in pairs)
    axes = tuple(a for a in range(view.ndim) if rng.random() < 0.6)
    if method is None:
        oracles.assert_equal(await evaluate(device, tensor), expected)
    else:
        oracles.assert_statistic(await evaluate(device, getattr(tensor, method)(axes)), expected, method, axes)


def with_ties_and_nans(shape, dtype, seed):
    """Signed integers are halved, since NumPy's quantile lets the difference of two overflow."""
    array = oracles.sample(shape, dtype, seed)
    array = array >> 1 if dtype.kind == "i" else array
    rng, flat = np.random.default_rng(seed), array.reshape(-1)
    flat[rng.integers(flat.size, size=flat.size)] = rng.choice(flat[:5], flat.size)
    if oracles.is_float(dtype):
        flat[rng.integers(flat.size, size=rng.choice([0, 2, flat.size // 2]))] = np.nan
    return array


async def check_statistic(device, rng, dtype, kind, count, skip_nan=False, short_block=quantiles.SHORT_BLOCK):
    array, operators, view = random_view(rng, np.dtype(dtype), count, with_ties_and_nans)
    axes = tuple(a for a in range(view.ndim) if rng.random() < 0.6)
    first = [[rng.random(), 1.0]] if kind is clsched.Quantile else []
    with mock.patch.object(quantiles, "SHORT_BLOCK", short_block):
        result = await run(device, array, *operators, kind(*first, axes, skip_nan=skip_nan))
    oracles.assert_statistic(result, view, "nan" * skip_nan + kind.name, axes, *first)


def labels(shape, dtype, seed):
    """Runs of a few labels, some of them negative if they can be."""
    rng, size = np.random.default_rng(seed), int(np.prod(shape))
    return np.resize(np.repeat(rng.integers(-3, 12, size), rng.integers(1, 9, size)), shape).astype(dtype)


async def check_mode(device, rng, dtype, count):
    array, operators, view = random_view(rng, np.dtype(dtype), count, labels)
    factors = [int(rng.choice([1, 2, 2, 3, 4, 20])) if axis < 3 else 1 for axis in range(view.ndim)]
    result = await run(device, array, *operators, clsched.Downsample(factors, "mode"))
    oracles.assert_downsampled(result, np.ascontiguousarray(view), factors, "mode")


async def check_bincount(device, rng, dtype, count, weights=None):
    array, operators, view = random_view(rng, np.dtype(dtype), count, labels)
    length = int(rng.choice([1, 9, 5000, 20_000]))
    given, values = random_partner(rng, view.shape, weights) if weights else (None, None)
    inside = (view >= 0) & (view < length)
    values = np.broadcast_to(values, view.shape)[inside].astype("f8") if weights else None
    expected = np.bincount(view[inside].astype(int), values, length).astype("f8" if weights else "i8")
    result = await evaluate(device, applied(array, operators).bincount(length, given))
    np.testing.assert_allclose(result, expected, 1e-9, 1e-9, strict=True)


async def check_some(device, seed, count):
    """A few cases for each of some kernels that between them use every line of the source."""
    rng, named = np.random.default_rng(seed), np.dtype
    for source, result in (("u1", "f4"), ("f8", "i2")):
        for _ in range(6):
            await check_conversion(device, rng, named(source), named(result), count)
    for dtype, method in (("u1", "max"), ("i2", "mean"), ("f4", "sum"), ("i8", "mean")):
        for _ in range(5):
            await check_reduction(device, rng, named(dtype), method, count)
    for dtype, method in (("u1", "max"), ("f4", "mean")):
        array = oracles.sample((7, 20, 31), named(dtype), seed)
        result = await run(device, array, clsched.Downsample((2, 2, 3), method))
        oracles.assert_downsampled(result, array, (2, 2, 3), method)
    for dtype in ("u1", "f4"):
        for _ in range(2):
            await check_histogram(device, rng, named(dtype), count)
    for method in (None, None, None, None, "max", "max", "sum", "argmax", "argmax", "var"):
        await check_formula(device, rng, ("u2", "f2", "u1"), count, method)
    for short_block in (quantiles.SHORT_BLOCK, quantiles.SHORT_BLOCK, 0):
        await check_statistic(
            device, rng, "i2", clsched.Median, count // 8 if short_block else 8, short_block=short_block
        )
    for weights in (None, "f4", "f4"):
        await check_mode(device, rng, "u1", count // 2)
        await check_bincount(device, rng, "i2", count, weights)


async def main(family):
    device = await simulated_device(family)
    await check_some(device, 0, 2500)
    print(device.name, device.program.builds)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
