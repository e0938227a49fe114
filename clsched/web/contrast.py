"""Each channel's histogram and contrast limits, from a sample of its values, and its true range."""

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
from clsched.web.image import Image, where
from clsched_client import Client, Tensor

_BINS = 256
_MARGIN = 0.25  # The bins reach this share of the window's width beyond it.
_SAMPLE_SIZE, _LEAST_CHANNEL_SAMPLE = 1 << 18, 1 << 12
_SAMPLE_PLANES = 8  # A tensor in a file is read only where these cross it.
_SAMPLES_IN_MEMORY = 4
_MOST_SCANNED_BYTES = 1024 * MIB  # Reading all of a larger file would keep its viewer waiting.
_CACHED_HISTOGRAMS = 4096


class Histogram(NamedTuple):
    """NaNs and infinities are left out."""

    least: float
    """Of the sample. Likewise `most`."""
    most: float
    low: float
    """The contrast limits."""
    high: float
    first: float
    """The ends of the equal bins. Outliers count in the outer ones, so that they cannot squeeze the rest into one."""
    last: float
    counts: list[int]


class Part(NamedTuple):
    channels: range
    row: int | None = None
    """A position along axis 0."""
    projected: int | None = None
    """An axis along which only the greatest value counts."""


class Histograms:
    """Keeps those of the tensors that were last looked at."""

    def __init__(self, client: Client) -> None:
        self._client, self._turns = client, asyncio.Semaphore(_SAMPLES_IN_MEMORY)
        self._cache: LRUCache[object, list[Histogram]] = LRUCache(_CACHED_HISTOGRAMS, len)

    async def of(self, tensor: Tensor, part: Part | None = None) -> list[Histogram]:
        """One for each channel of the part, which by default is all."""
        key = tensor.version, tensor.shape, part
        if (found := self._cache.get(key)) is None:
            async with self._turns:
                image = Image.of(tensor)
                found = self._cache.get(key) or await self._measured(image, part or Part(range(image.channel_count)))
                self._cache[key] = found
        return found

    async def extremes(self, values: Tensor, axes: tuple[int, ...] | None = None) -> list[NDArray[Any]]:
        """The least and the greatest of all its finite values. Where it has none, they are infinite."""
        is_float = values.dtype.kind == "f"
        low, high = (where(np.isfinite(values), values, end) if is_float else values for end in (np.inf, -np.inf))
        return await self._client.read([low.min(axes), high.max(axes)])

    async def _measured(self, image: Image, part: Part) -> list[Histogram]:
        (wanted, row, projected), axis = part, image.channel_axis
        if not wanted:
            return []
        values = image.channel(slice(wanted.start, wanted.stop))
        values = values if row is None or axis == 0 else values[row : row + 1]
        if projected is not None and projected != axis:
            values = values.downsample([max(n, 1) if a == projected else 1 for a, n in enumerate(values.shape)], "max")
        if axis is None:
            channels = values.expand_dims(0)
        else:
            channels = values.permute([axis, *(other for other in range(values.ndim) if other != axis)])
        size = max(_SAMPLE_SIZE // len(channels), _LEAST_CHANNEL_SAMPLE)
        sample = await channels[:, *_sample(channels.shape[1:], size)].read()
        rows = sample.reshape(len(sample), -1)
        is_blank = ((rows == rows[:, :1]) | ~np.isfinite(rows)).all(axis=1).any()
        if is_blank and sample.size < values.size and values.nbytes <= _MOST_SCANNED_BYTES:
            # The sample may have missed all that there is to see, such as a few cells on an empty background.
            with contextlib.suppress(ResourceExhausted):
                rows = np.column_stack([rows, *await self.extremes(channels, tuple(range(1, channels.ndim)))])
        if image.colours and len(wanted) == image.channel_count:
            return await asyncio.to_thread(_of_photo, rows, image.colours)
        return await asyncio.to_thread(lambda: [_histogram(row) for row in rows])


def _of_photo(rows: NDArray[Any], count: int) -> list[Histogram]:
    """Its colours keep their proportions only in one window that starts at black. Alpha's is all of its range."""
    (least, most, _, high), dtype = images.window_of(_ordered(rows[:count])), rows.dtype
    full = float(np.iinfo(dtype).max) if dtype.kind in "iu" else 1.0
    white = full if dtype == np.uint8 or (dtype.kind == "f" and most <= 1) else high
    colours = _histogram(rows[:count], (min(least, 0), white))
    alphas = [
        _histogram(row, (0, max(_ordered(row).max(initial=0), 1) if dtype.itemsize > 2 else full))
        for row in rows[count:]
    ]
    return [colours] * count + alphas


def _histogram(values: NDArray[Any], window: tuple[float, float] | None = None) -> Histogram:
    least, most, low, high = images.window_of(finite := _ordered(values))
    low, high = map(float, window) if window and window[0] < window[1] else (low, high)
    margin = _MARGIN * high - _MARGIN * low
    first, last = min(max(least, low - margin), low), max(min(most, high + margin), high)
    if values.dtype.kind != "f":
        first, last = float(math.floor(first)), float(math.ceil(last))
    # With fewer integers than bins, the bins between them would be empty.
    bins = _BINS if values.dtype.kind == "f" else int(min(_BINS, last - first + 1))
    shares = np.arange(1, bins) / bins
    ends = np.searchsorted(finite, first * (1 - shares) + last * shares)
    return Histogram(least, most, low, high, first, last, np.diff(ends, prepend=0, append=finite.size).clip(0).tolist())


def _ordered(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.sort(values[np.isfinite(values)].astype(np.float64))  # NumPy sorts small integers more slowly.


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
