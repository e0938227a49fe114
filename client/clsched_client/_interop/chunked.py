"""Data that the client reads only as a server asks for it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clsched.boxes import Box, box_shape, box_size, pieces, slices
from clsched.errors import InvalidArgument
from clsched.labels import attrs_json
from clsched.limits import MIB
from clsched.tensor import Array, TensorInfo, integers
from clsched_client._interop.arrays import as_array

_PART_BYTES = 16 * MIB


class Chunked:
    """An array for `client.tensor` that need not fit in memory, such as a data set of a file.

    `read` takes a tuple with a slice for each axis, and gives that part. It is called on another thread, and may be
    asked for a part again. `chunks` is the shape of what it decodes at once, and `order` has the axes as they lie, from
    the slowest to the fastest. A tensor that is kept of it as it stands has the `attrs`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        read: Callable[[tuple[slice, ...]], Any],
        *,
        chunks: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        info, self._read, self._attrs = TensorInfo(shape, dtype), read, attrs_json(attrs) if attrs else ""
        self.shape, self.dtype, self.nbytes = info.shape, info.dtype, info.nbytes
        chunks = (1,) * info.ndim if chunks is None else integers("chunks", chunks)
        self._order = tuple(range(info.ndim)) if order is None else integers("order", order)
        if len(chunks) != info.ndim or min(chunks, default=1) < 1 or sorted(self._order) != list(range(info.ndim)):
            raise InvalidArgument(f"chunks need a size of 1 or more for each axis of {info}, and order each axis once")
        self._chunk = tuple(chunks[axis] for axis in self._order)

    def _parts(self, box: Box) -> Iterator[Box]:
        """Consecutive parts of a box, both with the axes as they lie. Each is a whole layer of chunks, or several."""
        thick = next((axis for axis, size in enumerate(self._chunk) if size > 1 and len(box[axis]) > 1), len(box))
        layer = math.prod(self._chunk[: thick + 1]) * box_size(box[thick + 1 :]) * self.dtype.itemsize
        unit = *self._chunk[: thick + 1], *(span.stop for span in box[thick + 1 :])
        return pieces(box, unit, _PART_BYTES // layer, range(len(box)))

    def _part(self, stored: Box) -> Array:
        box = tuple(stored[self._order.index(axis)] for axis in range(len(stored)))
        part, wanted = as_array(self._read(slices(box))), TensorInfo(box_shape(box), self.dtype)
        if not isinstance(part, np.ndarray) or (part.shape, part.dtype.name) != (wanted.shape, wanted.dtype.name):
            raise InvalidArgument(f"read gave {part.dtype}{list(part.shape)} for a part that is {wanted}")
        if part.dtype == np.bool_:  # Devices count on true being 1.
            part = part.view(np.uint8).astype(bool)
        return part.transpose(self._order)
