"""Workloads for the operators, on small tensors."""

import ml_dtypes
import numpy as np

from clsched_client import Axis, Quantization, Tensor, concatenate
from tests.soak.job import Job, check
from tests.soak.world import AXES, SMALL
from tests.support import oracles
from tests.support.resampling import resampled, turned


async def _expect(job: Job, tensor: Tensor, expected: np.ndarray) -> None:
    check(await tensor.read(**job.options), expected)


async def plane(job: Job) -> None:
    tensor, array = job.source()
    position = job.rng.randrange(len(array))
    await _expect(job, tensor[position], array[position])


async def read(job: Job) -> None:
    await _expect(job, *job.view())


async def graph(job: Job) -> None:
    tensor, array = job.view()
    outputs = [concatenate([tensor, tensor], 1), tensor.pad(1), tensor.take([0, -1, 0], 2)]
    expected = np.concatenate([array, array], 1), np.pad(array, 1), array.take([0, -1, 0], 2)
    for result, each in zip(await job.client.read(outputs, **job.options), expected, strict=True):
        check(result, each)


async def put(job: Job) -> None:
    array = job.rng.choice(SMALL)
    job.remember(await job.client.put(array, **job.options), array)


async def keep(job: Job) -> None:
    """The shape stays, or the resident tensors would shrink away."""
    (tensor, array), axis = job.source(), job.rng.randrange(3)
    job.remember(await tensor.flip(axis).keep(**job.options), np.flip(array, axis))


async def delete(job: Job) -> None:
    """Jobs that have begun on the tensor must still finish."""
    unnamed = job.world.unnamed
    tensor = unnamed.pop(job.rng.randrange(len(unnamed)))[0] if unnamed else await job.client.zeros(1, "u1")
    await tensor.delete()


async def astype(job: Job) -> None:
    (tensor, array), dtype = job.view(), job.rng.choice(("u1", "i4", "f4", ml_dtypes.bfloat16))
    await _expect(job, tensor.astype(dtype), array.astype(dtype))


async def rescale(job: Job) -> None:
    (tensor, array), dtype = job.view(), np.dtype(job.rng.choice(("u1", "f4")))
    scale, offset = job.rng.choice(((0.003, -9), (0.0071, 4)))
    await _expect(job, tensor.rescale(scale, offset, dtype=dtype), oracles.rescale(array, scale, offset, dtype))


async def quantize(job: Job) -> None:
    (tensor, array), (scale, zero) = job.view(), job.rng.choice(((100.0, 0), (300.0, 7)))
    expected = np.clip(np.rint(array.astype("f4") / scale) + zero, 0, 255).astype("u1")
    await _expect(job, tensor.astype("f4").quantize(Quantization(scale, zero), "u1"), expected)


async def dequantize(job: Job) -> None:
    array, zero = job.rng.choice(SMALL), job.rng.choice((0, 7))
    scales = np.arange(1, array.shape[2] + 1, dtype="f4") / 8
    tensor = job.client.tensor(array, quantization=Quantization(scales.tolist(), zero, axis=2))
    await _expect(job, tensor.dequantize(), (array.astype("f4") - zero) * scales)


async def view(job: Job) -> None:
    (tensor, array), dtype = job.view(), job.rng.choice(("u1", "i2", "f2"))
    await _expect(job, tensor.view(dtype), array.copy().view(dtype))


async def reduce(method: str, job: Job) -> None:
    (tensor, array), axis, keepdims = job.view(), job.rng.choice((None, 0, 1, 2, (0, 2))), job.rng.random() < 0.5
    result = await getattr(tensor, method)(axis, keepdims=keepdims).read(**job.options)
    # These sums are exact in float64, so a mean can differ only in how it was divided.
    expected = getattr(array, method)(axis, keepdims=keepdims)
    check(result, result if method == "mean" and _is_near(result, expected) else expected)


def _is_near(result: np.ndarray, expected: np.ndarray) -> bool:
    same_kind = (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return same_kind and (abs(result - expected) <= 1e-12 * expected).all()


async def downsample(job: Job) -> None:
    (tensor, array), method = job.view(), job.rng.choice(("mean", "min", "max", "stride"))
    factors = job.rng.choice(((2, 2, 2), (1, 2, 2), (3, 1, 4)))
    await _expect(job, tensor.downsample(factors, method), oracles.downsample(array.copy(), factors, method))


async def histogram(job: Job) -> None:
    (tensor, array), bins, ends = job.view(), job.rng.choice((7, 256)), (job.rng.choice((0, 999)), 60_000)
    await _expect(job, tensor.histogram(bins, ends), np.histogram(array, bins, ends)[0])


async def patches(job: Job) -> None:
    tensor, array = job.source()
    shape = [min(size, 3) for size in array.shape]
    origins = [[job.rng.randint(0, n - m) for n, m in zip(array.shape, shape, strict=True)] for _ in range(5)]
    boxes = [array[z:, y:, x:][: shape[0], : shape[1], : shape[2]] for z, y, x in origins]
    await _expect(job, tensor.patches(origins, shape), np.stack(boxes))


async def formula(job: Job) -> None:
    (tensor, array), number = job.view(), job.rng.randrange(1, 999)
    make = job.rng.choice((lambda t: (t - t[0]) * number, lambda t: np.where(t > 60 * number, t // number, 7).max(1)))
    await _expect(job, make(tensor), make(array))


async def median(job: Job) -> None:
    (tensor, array), axis = job.view(), job.rng.randrange(3)
    await _expect(job, tensor.median(axis), np.median(array, axis))


async def resample(job: Job) -> None:
    (tensor, array), shape = job.source(), (6, 7, 8)
    matrix = turned(np.random.default_rng(job.rng.getrandbits(32)), array.shape, shape)
    await _expect(job, tensor.resample(matrix, shape, order=0), resampled(array, matrix, shape, 0).astype(array.dtype))


async def labels(job: Job) -> None:
    array, attrs = job.rng.choice(SMALL), {"number": job.rng.random()}
    kept = await job.client.tensor(array, axes=AXES)[6::-2].T.keep(attrs=attrs, **job.options)
    copy = await kept.keep(**job.options)
    assert (copy.axes, copy.attrs) == ((AXES[2], AXES[1], Axis("z", -5, 16, "millimeter")), attrs)
    await _expect(job, copy, array[6::-2].T)


async def dicts(job: Job) -> None:
    pairs = {key: job.view() for key in "abc"}
    kept = await job.client.keep({key: tensor for key, (tensor, _) in pairs.items()}, **job.options)
    results = await job.client.read(kept, **job.options)
    for key, (_, array) in pairs.items():
        check(results[key], array)
