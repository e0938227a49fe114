"""Each channel's name, colour, histogram and contrast limits, from a sample of its values."""

import asyncio
import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from clsched import images
from clsched.errors import ResourceExhausted
from clsched.limits import MIB
from clsched.web.image import Image
from clsched_client import Tensor

_BINS = 256
_SAMPLE_SIZE = 1 << 18
_SAMPLE_PLANES = 8  # A tensor in a file is read only where these cross it.
_SAMPLES_IN_MEMORY = 4
_MOST_SCANNED_BYTES = 1024 * MIB  # Reading all of a larger file would keep its viewer waiting.
_MOST_CHANNELS = 16  # More than these share one histogram.
_CACHED_TENSORS = 64


class Histogram(NamedTuple):
    """Equal bins from `least` to `most`, and the contrast limits. NaNs and infinities are left out."""

    counts: list[int]
    least: float
    most: float
    low: float
    high: float


class Histograms:
    """Keeps those of the tensors that were last looked at."""

    def __init__(self) -> None:
        self._cache: LRUCache[object, list[Histogram]] = LRUCache(_CACHED_TENSORS)
        self._turns = asyncio.Semaphore(_SAMPLES_IN_MEMORY)

    async def of(self, tensor: Tensor) -> list[Histogram]:
        """One for each channel, or else one for all."""
        key = tensor.version, tensor.shape
        if key not in self._cache:
            async with self._turns:
                self._cache[key] = self._cache.get(key) or await _measured(Image.of(tensor))
        return self._cache[key]


async def _measured(image: Image) -> list[Histogram]:
    values, axis = image.values, image.channel_axis
    if axis is not None and 0 < values.shape[axis] <= _MOST_CHANNELS:
        channels = values.permute([axis, *(other for other in range(values.ndim) if other != axis)])
    else:
        channels = values.expand_dims(0)
    sample = await channels[:, *_sample(channels.shape[1:], _SAMPLE_SIZE // len(channels))].read()
    rows = sample.reshape(len(sample), -1)
    is_blank = (rows == rows[:, :1]).all(axis=1).any()
    if is_blank and sample.size < values.size and values.nbytes <= _MOST_SCANNED_BYTES:
        # The sample may have missed all that there is to see, such as a few cells on an empty background.
        with contextlib.suppress(ResourceExhausted):
            others = tuple(range(1, channels.ndim))
            rows = np.column_stack([rows, await channels.min(others).read(), await channels.max(others).read()])
    return await asyncio.to_thread(lambda: [_histogram(row) for row in rows])


def _histogram(values: NDArray[Any]) -> Histogram:
    finite = np.sort(values[np.isfinite(values)].astype(np.float64))  # NumPy sorts small integers more slowly.
    least, most, low, high = images.window_of(finite)
    if not finite.size:
        return Histogram([0] * _BINS, least, most, low, high)
    # With fewer integers than bins, the bins between them would be empty.
    bins = _BINS if values.dtype.kind == "f" else int(min(_BINS, most - least + 1))
    shares = np.arange(1, bins) / bins
    ends = np.searchsorted(finite, least * (1 - shares) + most * shares)
    counts = np.diff(ends, prepend=0, append=finite.size).clip(0).tolist()
    return Histogram(counts, least, most, low, high)


def channel_labels(tensor: Tensor, image: Image) -> list[tuple[str, str]]:
    """A name and a colour for each channel. The names are the attribute `channels`, which files may give."""
    if (axis := image.channel_axis) is None:
        return [(tensor.name or "", "FFFFFF")]
    names = ["real", "imaginary"] if axis == tensor.ndim else tensor.attrs.get("channels")
    labels = images.channel_labels(names, image.values.shape[axis], are_last=axis == image.values.ndim - 1)
    return [(name or f"channel {number}", colour) for number, (name, colour) in enumerate(labels)]


def _sample(shape: tuple[int, ...], size: int) -> list[slice]:
    """Evenly spaced positions. The steps are odd, since patterns in data tend to repeat at even distances."""
    steps = [1] * len(shape)
    while True:
        index = [slice(min(step, n) // 2, None, step) for n, step in zip(shape, steps, strict=True)]
        counts = [len(range(n)[part]) for n, part in zip(shape, index, strict=True)]
        if math.prod(counts) <= size:
            return index
        candidates = counts[:-2] if math.prod(counts[:-2]) > _SAMPLE_PLANES else counts
        axis = counts.index(max(candidates))
        steps[axis] += 2 * (1 + steps[axis] // 8)
