"""A tensor as an OME-Zarr 0.5 image, for viewers. Each level is computed from level 0."""

from dataclasses import replace
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument
from clsched.formats.ome_zarr import MOST_LISTED_CHANNELS, Json, channels_metadata, image_metadata
from clsched.images import arrangement, level_axes, level_factors, screen_levels
from clsched.units import ome_unit
from clsched.web.arrays import Method, ZarrArray
from clsched.web.contrast import Histograms
from clsched.web.image import Image
from clsched_client import Axis, Tensor

_CHUNK_SHAPES = {2: (512, 512), 3: (32, 128, 128)}  # By the number of axes of space.


class Pyramid:
    def __init__(self, tensor: Tensor, method: Method) -> None:
        self._tensor, self._method, self._image = tensor, method, Image.of(tensor)
        values, axes, kinds, _ = self._image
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
        count = max(len(screen_levels(source.shape, self._axes, self._kinds)), 2)
        for level, factors in zip(range(count), level_factors(self._axes, self._kinds), strict=False):
            # The tensor's axis 0 may grow, and a reader's idea of a chunk must stay good when it does.
            chunk_shape = [
                extent if number == 0 else min(extent, -(-size // factor) or 1)
                for number, extent, size, factor in zip(order, usual, source.shape, factors, strict=True)
            ]
            self.arrays[str(level)] = ZarrArray(source, dtype, chunk_shape, names, {}, factors, method)

    async def attributes(self, histograms: Histograms, suffix: str) -> Json:
        levels = {
            path + suffix: level_axes(self._axes, array.factors, self._method) for path, array in self.arrays.items()
        }
        ome = image_metadata(levels, self._kinds, name=self._tensor.name, type=self._method)
        if self._image.channel_count <= MOST_LISTED_CHANNELS:
            labels = self._image.channel_labels()
            if self._image.channel_axis is None:
                labels = [(self._tensor.name or "", colour) for _, colour in labels]
            ome["omero"] = channels_metadata(labels, [each[:4] for each in await histograms.of(self._tensor)])
        return {"ome": ome}


def _readable(values: Tensor, method: Method) -> tuple[Tensor, np.dtype[Any]]:
    """What to downsample, and the dtype to serve it in. neuroglancer reads neither int64 nor float64."""
    if values.dtype == np.int64:  # Labels must stay distinct, so they keep their bits.
        values = values.view(np.uint64) if method == "stride" else values.astype(np.float32)
    # Casting float64 first would take device memory for a copy of all that a chunk covers.
    return values, np.dtype(np.float32) if values.dtype == np.float64 else values.dtype
