"""A tensor as an OME-Zarr 0.5 image, for viewers. Each level is computed from level 0."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument
from clsched.formats.ome_zarr import Json, arrangement, image_metadata
from clsched.units import ome_unit
from clsched.web.arrays import Method, ZarrArray
from clsched.web.contrast import Histogram, channel_labels
from clsched.web.image import Image
from clsched_client import Axis, Tensor

_CHUNK_SHAPES = {2: (512, 512), 3: (32, 128, 128)}  # By the number of axes of space.
_COARSEST_SIZE = 128  # napari draws a volume from its last level, so that one must not be too small.
_MOST_LISTED_CHANNELS = 1024


class Pyramid:
    def __init__(self, tensor: Tensor, method: Method) -> None:
        self._tensor, self._method, self._image = tensor, method, Image.of(tensor)
        values, axes, kinds = self._image
        if tensor.ndim < 2 or values.ndim > 5:
            parts = ", with one more for the parts of a complex number" * (values.ndim > tensor.ndim)
            raise InvalidArgument(f"OME-Zarr holds 2 to 5 axes, and this tensor has {tensor.ndim}{parts}; use /zarr/")
        # Viewers give channels no positions, and refuse a unit that OME-Zarr does not have.
        axes = tuple(
            Axis(axis.name) if kind == "channel" else replace(axis, unit=ome_unit(axis, kind))
            for axis, kind in zip(axes, kinds, strict=True)
        )
        index, order, self._axes = arrangement(values.shape, axes, kinds)
        self._kinds = [kinds[number] for number in order]
        source, dtype = _readable(values[index] if any(part.step for part in index) else values, method)
        source = source if order == sorted(order) else source.permute(order)

        apart = values.ndim - kinds.count("space")
        usual, names = (1,) * apart + _CHUNK_SHAPES[values.ndim - apart], [axis.name for axis in self._axes]
        self.arrays: dict[str, ZarrArray] = {}
        for level in range(max(2, 1 + ((max(source.shape[apart:]) - 1) // _COARSEST_SIZE).bit_length())):
            factors = [1] * apart + [1 << level] * (values.ndim - apart)
            # The tensor's axis 0 may grow, and a reader's idea of a chunk must stay good when it does.
            chunk_shape = [
                extent if number == 0 else min(extent, -(-size // factor) or 1)
                for number, extent, size, factor in zip(order, usual, source.shape, factors, strict=True)
            ]
            self.arrays[str(level)] = ZarrArray(source, dtype, chunk_shape, names, {}, factors, method)

    def attributes(self, histograms: Sequence[Histogram], suffix: str) -> Json:
        levels = {path + suffix: self._placed(array.factors) for path, array in self.arrays.items()}
        ome = image_metadata(levels, self._kinds, name=self._tensor.name, type=self._method)
        axis = self._image.channel_axis
        if axis is None or self._image.values.shape[axis] <= _MOST_LISTED_CHANNELS:
            channels = [
                {"label": name, "color": colour, "active": True, "window": _window(histograms[n % len(histograms)])}
                for n, (name, colour) in enumerate(channel_labels(self._tensor, self._image))
            ]
            ome["omero"] = {"channels": channels, "rdefs": {"model": "color" if len(channels) > 1 else "greyscale"}}
        return {"ome": ome}

    def _placed(self, factors: Sequence[int]) -> list[Axis]:
        """A mean lies at the centre of its block, and a stride's sample at the block's first position."""
        return [
            axis.sampled((factor - 1) / 2 if self._method == "mean" else 0, factor)
            for axis, factor in zip(self._axes, factors, strict=True)
        ]


def _readable(values: Tensor, method: Method) -> tuple[Tensor, np.dtype[Any]]:
    """What to downsample, and the dtype to serve it in. neuroglancer reads neither int64 nor float64."""
    if values.dtype == np.int64:  # Labels must stay distinct, so they keep their bits.
        values = values.view(np.uint64) if method == "stride" else values.astype(np.float32)
    # Casting float64 first would take device memory for a copy of all that a chunk covers.
    return values, np.dtype(np.float32) if values.dtype == np.float64 else values.dtype


def _window(histogram: Histogram) -> Json:
    return {"min": histogram.least, "max": histogram.most, "start": histogram.low, "end": histogram.high}
