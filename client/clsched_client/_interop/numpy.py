"""NumPy's functions on tensors. Where the device gives what NumPy would, only the result is downloaded.

Every other call goes to NumPy's own code, as it would with no hook: that keeps a few functions lazy through the
tensor's methods, and reads the whole tensor for the rest.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from clsched import ops
from clsched.errors import InvalidArgument, ResourceExhausted
from clsched.graph import compound
from clsched.graph.expression import apply
from clsched.tensor import DTYPES, integer, integers, normal_axes, normal_axis


class _OnHost(Exception):
    """These arguments need NumPy itself."""


class ArrayFunction:
    """`__array_function__`, visible on the class alone.

    That is where NumPy looks. Dask looks at an instance, and would take the hook to mean that the tensor's slices are
    arrays already, and need not be read.
    """

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if instance is not None:
            raise AttributeError("__array_function__")
        return _call


def _call(tensor: Any, function: Callable[..., Any], types: object, args: Any, kwargs: dict[str, Any]) -> Any:
    if handler := _HANDLERS.get(function):
        try:
            _check_arguments(handler, args, kwargs)
            return handler(*args, **kwargs)
        except (_OnHost, InvalidArgument, ResourceExhausted):
            # NumPy gives the answer, or its own error. It must get arrays, or it would call the tensor's methods.
            arrays = [np.asarray(x) if isinstance(x, type(tensor)) else x for x in (*args, *kwargs.values())]
            args, kwargs = tuple(arrays[: len(args)]), dict(zip(kwargs, arrays[len(args) :], strict=True))
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)


def _check_arguments(handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        given = inspect.signature(handler).bind(*args, **kwargs).arguments
        np.dtype(given.get("dtype"))
    except TypeError:
        raise _OnHost from None
    if not isinstance(given.get("keepdims", False), int | np.bool_):
        raise _OnHost


def _stored(tensor: Any) -> Any:
    """NumPy sees a quantized tensor's stored values."""
    if not hasattr(tensor, "_expression"):
        raise _OnHost
    return tensor.view(tensor.dtype) if tensor.quantization else tensor


def _read(tensor: Any, out: Any = None) -> Any:
    if out is None:
        return np.asarray(tensor)[()]
    if type(out) is not np.ndarray or (out.shape, out.dtype) != (tensor.shape, tensor.dtype):
        raise _OnHost
    out[...] = np.asarray(tensor)
    return out


def _axes(tensor: Any, axis: Any) -> tuple[int, ...]:
    if isinstance(axis, list | bool):  # NumPy refuses these.
        raise _OnHost
    return tuple(range(tensor.ndim)) if axis is None else normal_axes(integers("axis", axis), tensor.ndim)


def _extreme(method: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return _read(getattr(_stored(a), method)(_axes(a, axis), keepdims=keepdims), out)


def _total(method: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    tensor, axes = _stored(a), _axes(a, axis)
    if dtype is not None and np.dtype(dtype).kind in "iu" and method == "sum" and a.dtype.kind in "biu":
        return _read(tensor.sum(axes, keepdims=keepdims).astype(dtype), out)  # Both wrap around alike.
    if dtype is not None:
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise _OnHost
        tensor = tensor.astype(dtype)
    # NumPy rounds after every addition of narrow floats, but for float16's mean and its sums along the last axes.
    if tensor.dtype.kind not in "biuc" and tensor.dtype.itemsize < 4:
        last_axes = sorted(axes) == list(range(a.ndim - len(axes), a.ndim))
        if tensor.dtype != np.float16 or not (method == "mean" or last_axes):
            raise _OnHost
    if not tensor.size:  # NumPy warns of an empty mean.
        raise _OnHost
    if tensor.dtype.kind == "c":
        parts = tensor[..., None].view(f"f{tensor.dtype.itemsize // 2}")
        return _read(getattr(parts, method)(axes, keepdims=keepdims).view(tensor.dtype)[..., 0], out)
    return _read(getattr(tensor, method)(axes, keepdims=keepdims), out)


def _truth(method: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return _extreme(method, _stored(a).astype(bool), axis, out, keepdims)


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _total("sum", _stored(a).astype(bool), axis, keepdims=keepdims)


def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.subtract(*(_extreme(method, a, axis, keepdims=keepdims) for method in ("max", "min")))


def _histogram(a: Any, bins: Any = 10, range: Any = None) -> Any:
    if _stored(a).dtype.kind not in "iu" and a.dtype not in (DTYPES["float32"], DTYPES["float64"]):
        raise _OnHost
    ends = (_extreme("min", a), _extreme("max", a)) if range is None else range
    counts = _stored(a).histogram(bins, ends)
    ends = [np.asarray(end)[()] if isinstance(end, type(a)) else end for end in ends]
    if a.dtype.kind in "iu" and max(abs(float(end)) for end in ends) >= 2**53:  # NumPy compares these ends exactly.
        raise _OnHost
    edges = np.histogram_bin_edges(np.empty(0, a.dtype), bins, (ends[0], ends[1]))
    return np.asarray(counts), edges


def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    axes = list(range(a.ndim))
    first, second = (normal_axis(integer("axis", axis), a.ndim) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return np.asarray(a.permute(axes))


def _joined(join: Callable[..., Any], arrays: Any, axis: int = 0) -> Any:
    tensors = [_stored(array) for array in arrays]
    if not tensors or axis is None or any(tensor._session is not tensors[0]._session for tensor in tensors):
        raise _OnHost
    return np.asarray(tensors[0]._with(join([tensor._expression for tensor in tensors], axis)))


_HANDLERS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys((np.max, np.amax), partial(_extreme, "max")),
    **dict.fromkeys((np.min, np.amin), partial(_extreme, "min")),
    np.sum: partial(_total, "sum"),
    np.mean: partial(_total, "mean"),
    np.average: lambda a, axis=None, *, keepdims=False: _total("mean", a, axis, keepdims=keepdims),
    np.any: partial(_truth, "max"),
    np.all: partial(_truth, "min"),
    np.count_nonzero: _count_nonzero,
    np.ptp: _ptp,
    np.histogram: _histogram,
    np.swapaxes: _swapaxes,
    np.concatenate: partial(_joined, lambda operands, axis: apply(ops.Concatenate(axis), operands)),
    np.stack: partial(_joined, compound.stack),
}
