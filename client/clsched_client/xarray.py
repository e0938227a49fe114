"""A tensor as a lazy xarray.DataArray. Needs the `xarray` extra."""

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
    return xarray.DataArray(DuckArray(tensor, packing), coords, names, tensor.name, attrs)


def _origin(tensor: sync.Tensor) -> sync.Tensor:
    """The tensor whose stored numbers these are, if they have only been picked and moved."""
    expression = tensor._expression
    while isinstance(expression.op, Restride | Take | Patches):
        (expression,) = expression.operands
    return tensor._with(expression)


def _coordinate(axis: Axis, size: int) -> xarray.Variable:
    return xarray.Variable(axis.name, axis.positions(size), {"units": axis.unit} if axis.unit else None)
