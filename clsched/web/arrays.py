"""Zarr v3 arrays whose chunks are expressions, and the groups that hold them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numcodecs import Blosc
from numpy.typing import NDArray

from clsched.errors import InvalidArgument, brief
from clsched.formats.ome_zarr import Json
from clsched_client import Tensor

Method = Literal["mean", "stride"]

# LZ4 keeps up with a fast network, and Blosc leaves a block as it is when compressing it does not pay.
_BLOSC = {"cname": "lz4", "clevel": 5, "blocksize": 0}


class ZarrArray(NamedTuple):
    """`source`, downsampled by `factors`, and then cast to `dtype`."""

    source: Tensor
    dtype: np.dtype[Any]
    chunk_shape: Sequence[int]
    names: Sequence[str]
    attributes: Json
    factors: Sequence[int]
    method: Method = "mean"
    key_encoding: tuple[str, str] = "default", "/"

    @property
    def shape(self) -> list[int]:
        return [-(-size // factor) for size, factor in zip(self.source.shape, self.factors, strict=True)]

    def metadata(self) -> Json:
        dtype, (encoding, separator) = self.dtype, self.key_encoding
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunk_shape}},
            "chunk_key_encoding": {"name": encoding, "configuration": {"separator": separator}},
            "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "blosc", "configuration": _BLOSC | {"shuffle": "shuffle", "typesize": dtype.itemsize}},
            ],
            "dimension_names": self.names,
            "attributes": self.attributes,
        }

    def chunk(self, position: Sequence[int]) -> Tensor:
        """The chunk's values, without the padding of one at an edge."""
        spans = [extent * factor for extent, factor in zip(self.chunk_shape, self.factors, strict=True)]
        grid = [-(-size // span) for size, span in zip(self.source.shape, spans, strict=True)]
        if len(position) != len(grid) or not all(0 <= at < count for at, count in zip(position, grid, strict=True)):
            raise InvalidArgument(f"chunk {brief(list(position))} is outside the grid of {grid} chunks")
        box = self.source[tuple(slice(at * span, (at + 1) * span) for at, span in zip(position, spans, strict=True))]
        values = box.downsample(self.factors, self.method) if max(self.factors, default=1) > 1 else box
        return values if values.dtype == self.dtype else values.astype(self.dtype)

    def encoded(self, values: NDArray[Any]) -> bytes:
        """Blocks, but lets other threads run."""
        if list(values.shape) != list(self.chunk_shape):
            whole = np.zeros(self.chunk_shape, values.dtype)
            whole[tuple(map(slice, values.shape))] = values
            values = whole
        return Blosc(**_BLOSC, shuffle=Blosc.SHUFFLE).encode(values.reshape(-1))  # type: ignore[no-any-return]


def group_metadata(arrays: Mapping[str, ZarrArray], attributes: Json) -> Json:
    """It repeats the arrays' metadata, since HTTP has no way to list a group."""
    members = {path: array.metadata() for path, array in arrays.items()}
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attributes,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members},
    }
