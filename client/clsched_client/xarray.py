"""A tensor as a lazy xarray.DataArray. Needs the `xarray` extra."""

from typing import Any, Self

import numpy as np
import xarray

from clsched.errors import InvalidArgument, brief
from clsched.labels import Axis
from clsched.netcdf import packing_of
from clsched.ops import Patches, Restride, Take
from clsched_client import sync
from clsched_client._interop.duck import DuckArray

__all__ = ["to_xarray"]


def to_xarray(tensor: sync.Tensor) -> xarray.DataArray:
    """The tensor with its name, its attrs, and the positions that it has. Packed values are decoded.

    Its indexing, arithmetic and reductions stay on the device until `.values` or `.load()`.
    """
    if not isinstance(tensor, sync.Tensor):
        raise InvalidArgument(f"to_xarray takes a tensor of the synchronous client, not {brief(tensor)}")
    names = [axis.name if axis else f"dim_{number}" for number, axis in enumerate(tensor.axes)]
    placed = [(axis, size) for axis, size in zip(tensor.axes, tensor.shape, strict=True) if axis and axis.placed]
    packing = packing_of(_origin(tensor).attrs, tensor.dtype)
    attrs = {key: value for key, value in tensor.attrs.items() if not packing or key not in packing.spent}
    coords = {axis.name: _coordinate(axis, size) for axis, size in placed}
    return DataArray(DuckArray(tensor, packing), coords, names, tensor.name, attrs)


class DataArray(xarray.DataArray):  # type: ignore[no-untyped-call]
    """xarray takes any array that computes to be in memory already. These two calls are to read it all the same."""

    __slots__ = ()

    def load(self, **options: Any) -> Self:
        if isinstance(self.data, DuckArray):
            self.data = self.values
        return super().load(**options)

    def chunk(self, *args: Any, from_array_kwargs: Any = None, **options: Any) -> Self:
        reading = {"getitem": _block, "meta": np.ndarray} if isinstance(self.data, DuckArray) else {}
        return super().chunk(*args, from_array_kwargs=reading | (from_array_kwargs or {}), **options)


def _block(array: DuckArray, index: Any, *options: Any) -> Any:
    return np.asarray(array[index])


def _origin(tensor: sync.Tensor) -> sync.Tensor:
    """The tensor whose stored numbers these are, if they have only been picked and moved."""
    expression = tensor._expression
    while isinstance(expression.op, Restride | Take | Patches):
        (expression,) = expression.operands
    return tensor._with(expression)


def _coordinate(axis: Axis, size: int) -> xarray.Variable:
    return xarray.Variable(axis.name, axis.positions(size), {"units": axis.unit} if axis.unit else None)
