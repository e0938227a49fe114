"""A tensor as a lazy xarray.DataArray. Needs the `xarray` extra."""

from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

from clsched.errors import InvalidArgument, brief
from clsched.labels import Axis
from clsched.netcdf import Packing, packing_of
from clsched.ops import Patches, Restride, Take
from clsched.tensor import Array, Shape
from clsched_client import sync

__all__ = ["to_xarray"]


def to_xarray(tensor: sync.Tensor) -> xarray.DataArray:
    """The tensor with its name, its attrs, and the positions that it has. Packed values are decoded."""
    if not isinstance(tensor, sync.Tensor):
        raise InvalidArgument(f"to_xarray takes a tensor of the synchronous client, not {brief(tensor)}")
    array = xarray.open_dataarray(tensor, engine=_Backend, cache=False)  # type: ignore[arg-type]
    array.name = tensor.name
    return array


class _Backend(BackendEntrypoint):
    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xarray.Dataset:
        tensor: sync.Tensor = filename_or_obj
        names = [axis.name if axis else f"dim_{number}" for number, axis in enumerate(tensor.axes)]
        placed = [(axis, size) for axis, size in zip(tensor.axes, tensor.shape, strict=True) if axis and axis.placed]
        packing = packing_of(_origin(tensor).attrs, tensor.dtype)
        attrs = {key: value for key, value in tensor.attrs.items() if not packing or key not in packing.spent}
        values = xarray.Variable(names, _Lazy(_Values(tensor, packing)), attrs)
        coords = {axis.name: _coordinate(axis, size) for axis, size in placed}
        return xarray.Dataset({"": values}, coords)  # No axis can have this name.


def _origin(tensor: sync.Tensor) -> sync.Tensor:
    """The tensor whose stored numbers these are, if they have only been picked and moved."""
    expression = tensor._expression
    while isinstance(expression.op, Restride | Take | Patches):
        (expression,) = expression.operands
    return tensor._with(expression)


def _coordinate(axis: Axis, size: int) -> xarray.Variable:
    return xarray.Variable(axis.name, axis.positions(size), {"units": axis.unit} if axis.unit else None)


class _Lazy(indexing.LazilyIndexedArray):
    """xarray (2026.9) mistakes some empty slices with a negative step for full ones, and fails on others."""

    __slots__ = ()

    def _updated_key(self, new_key: indexing.ExplicitIndexer) -> Any:
        return _with_plain_empties(super()._updated_key(_with_plain_empties(new_key, self.shape)), self.array.shape)


def _with_plain_empties(key: indexing.ExplicitIndexer, shape: Shape) -> indexing.ExplicitIndexer:
    items = zip(key.tuple, shape, strict=False)
    return type(key)(tuple(slice(0) if isinstance(i, slice) and not range(size)[i] else i for i, size in items))


class _Values(BackendArray):
    def __init__(self, tensor: sync.Tensor, packing: Packing | None) -> None:
        self._tensor, self._packing = tensor, packing
        self.shape, self.dtype = tensor.shape, packing.dtype if packing else tensor.dtype

    def __getstate__(self) -> dict[str, Any]:
        """Dask tells xarray's arrays apart by their pickles, and the tensor may have changed since the last one."""
        return vars(self) | {"_look": self._tensor.__dask_tokenize__()}

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        """The key has an integer, a slice or a list of positions for each axis."""
        part = self._tensor[tuple(slice(None) if isinstance(item, np.ndarray) else item for item in key)]
        for axis, item in enumerate(item for item in key if isinstance(item, slice | np.ndarray)):
            if isinstance(item, np.ndarray):
                part = part.take(item, axis)
        return self._packing.unpack(part.read()) if self._packing else part.read()
