"""NumPy's functions on tensors. Where the device gives what NumPy would, at most the result is downloaded.

Every other call goes to NumPy's own code, as it would with no hook: that keeps a few functions lazy through the
tensor's methods, and reads the whole tensor for the rest, with a warning if it is large.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from clsched import ops
from clsched.errors import InvalidArgument
from clsched.graph import compound
from clsched.graph.expression import apply
from clsched.limits import MIB, format_size
from clsched.tensor import FLOAT32, FLOAT64, integers, is_integer, normal_axes

ANNOUNCED_BYTES = 256 * MIB

_Function = Callable[..., Any]
_host_function: ContextVar[str] = ContextVar("host_function", default="")


class OnHost(Exception):
    """These arguments need NumPy itself."""


class ArrayFunction:
    """`__array_function__`, visible on the class alone.

    That is where NumPy looks. Dask looks at an instance, and would take the hook to mean that the tensor's slices are
    arrays already, and need not be read.
    """

    def __get__(self, instance: object, owner: type) -> _Function:
        if instance is not None:
            raise AttributeError("__array_function__")
        return _call


def serves_host_function() -> bool:
    """Whether NumPy's own code is running, which expects arrays of every call that it makes."""
    return bool(_host_function.get())


def announce(nbytes: int) -> None:
    """Call it before a tensor becomes an array."""
    if nbytes > ANNOUNCED_BYTES and (name := _host_function.get()):
        cure = "np.asarray(tensor) reads it with no warning"
        warnings.warn(f"{name} runs on the host here, and downloads {format_size(nbytes)}; {cure}", stacklevel=2)


def on_host(function: _Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls it with arrays in place of tensors."""
    return _announced(function, lambda: function(*map(_array, args), **{k: _array(v) for k, v in kwargs.items()}))


def on_device(function: _Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The lazy result of one of the functions here. It raises OnHost for any other."""
    if (handler := _ELEMENTWISE.get(function) or _RESULTS.get(function)) is None:
        raise OnHost
    try:
        given = _signature(handler).bind(*args, **kwargs).arguments
        np.dtype(given.get("dtype"))
    except TypeError:
        raise OnHost from None
    if not isinstance(given.get("keepdims", False), int | np.bool_):
        raise OnHost
    return handler(*args, **kwargs)


def _call(tensor: Any, function: _Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function not in _ELEMENTWISE and function not in _RESULTS and function not in _ARRAYS:
        return _announced(function, partial(np.empty(0).__array_function__, function, (np.ndarray,), args, kwargs))
    try:
        if function in _ELEMENTWISE:
            return on_host(function, args, kwargs) if serves_host_function() else on_device(function, args, kwargs)
        if function in _ARRAYS:
            return _ARRAYS[function](*args, **kwargs)
        names = list(_signature(function).parameters)[2:] if len(args) > 2 else []
        options = dict(zip(names, args[2:], strict=False)) | kwargs
        out = options.pop("out", None)
        result = on_device(function, args[:2], options)
        return _read(result, out) if hasattr(tensor, "submit") or out is not None else result
    except OnHost:
        return on_host(function, args, kwargs)


def _announced(function: _Function, call: Callable[[], Any]) -> Any:
    token = _host_function.set(_host_function.get() or function.__name__)
    try:
        return call()
    finally:
        _host_function.reset(token)


@cache
def _signature(handler: _Function) -> inspect.Signature:
    return inspect.signature(handler)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "_expression")


def _array(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_array, value))
    return np.asarray(value) if _is_tensor(value) else value


def _stored(tensor: Any) -> Any:
    """NumPy sees a quantized tensor's stored values."""
    if not _is_tensor(tensor):
        raise OnHost
    return tensor.view(tensor.dtype) if tensor.quantization else tensor


def _real(tensor: Any) -> Any:
    if _stored(tensor).dtype.kind == "c":
        raise OnHost
    return _stored(tensor)


def _read(tensor: Any, out: Any = None) -> Any:
    if out is None:
        return tensor.read()[()]
    if type(out) is not np.ndarray or (out.shape, out.dtype) != (tensor.shape, tensor.dtype):
        raise OnHost
    out[...] = np.asarray(tensor)
    return out


def _axes(tensor: Any, axis: Any) -> tuple[int, ...]:
    if isinstance(axis, list | bool) or not _is_tensor(tensor):  # NumPy refuses these.
        raise OnHost
    return (
        tuple(range(tensor.ndim))
        if axis is None
        else normal_axes(integers("axis", tensor._numbered(axis)), tensor.ndim)
    )


def _elementwise(function: str, *arguments: Any, out: None = None) -> Any:
    if out is not None:
        raise InvalidArgument(f"{function}: a lazy result takes no out=; use `.read(out=...)`")
    return next(filter(_is_tensor, arguments))._elementwise(function, *arguments)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if out is None and _is_tensor(a):
        return a.clip(low, high)
    if low is None or high is None:
        return _elementwise(*(("minimum", a, high) if low is None else ("maximum", a, low)), out=out)
    return _elementwise("clip", a, low, high, out=out)


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not copy:
        raise InvalidArgument("nan_to_num: a tensor is not changed in place; leave out copy")
    limit = 0 if is_integer(x.dtype) else float(ml_dtypes.finfo(x.dtype).max)
    return _elementwise("nan_to_num", x, nan, limit if posinf is None else posinf, -limit if neginf is None else neginf)


def _plain(kind: type[ops.Reducer], skip_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _real(a)._apply(kind(_axes(a, axis), keepdims=keepdims, skip_nan=skip_nan))


def _position(kind: type[ops.Reducer], skip_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if isinstance(axis, tuple):
        raise OnHost
    positions = _plain(kind, skip_nan, a, axis, keepdims=keepdims)
    if skip_nan and hasattr(a, "submit") and not is_integer(a.dtype):
        positions = positions._attached.tensor(found := positions.read())
        if (found < 0).any():
            raise InvalidArgument("All-NaN slice encountered")
    return positions


def _in_dtype(a: Any, dtype: Any) -> Any:
    if dtype is not None and np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise OnHost
    return _stored(a) if dtype is None else _real(a).astype(dtype)


def _total(
    kind: type[ops.Reducer], skip_nan: bool, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    op = kind(_axes(a, axis), keepdims=keepdims, skip_nan=skip_nan)
    if dtype is not None and np.dtype(dtype).kind in "iu" and kind is ops.Sum and is_integer(a.dtype):
        return _stored(a)._apply(op).astype(dtype)  # Both wrap around alike.
    tensor = _in_dtype(a, dtype)
    if tensor.dtype.kind == "c":
        if skip_nan:
            raise OnHost
        return tensor[..., None].view(f"f{tensor.dtype.itemsize // 2}")._apply(op).view(tensor.dtype)[..., 0]
    return tensor._apply(op)


def _spread(
    kind: type[ops.Var],
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    return _in_dtype(_real(a), dtype)._apply(kind(_axes(a, axis), ddof=ddof, keepdims=keepdims, skip_nan=skip_nan))


def _quantile(
    whole: int,
    skip_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    if method != "linear":
        raise OnHost
    if whole != 1:
        q = q / whole if type(q) in (int, float) else np.true_divide(_array(q), whole)
    axes = _axes(a, tuple(axis) if isinstance(axis, list) else axis)
    return _real(a)._apply(ops.Quantile(q, axes, keepdims=keepdims, skip_nan=skip_nan))


def _histogram(a: Any, bins: Any = 10, range: Any = None, *others: Any, **options: Any) -> Any:
    is_plain = isinstance(bins, int | np.integer) and not others and not options
    if not is_plain or (_stored(a).dtype.kind not in "iu" and a.dtype not in (FLOAT32, FLOAT64)) or not a.size:
        raise OnHost
    ends = _array([_stored(a).min(), _stored(a).max()] if range is None else range)
    try:
        counts = _stored(a).histogram(
            int(bins), ends := [end[()] if isinstance(end, np.ndarray) else end for end in ends]
        )
    except (InvalidArgument, TypeError):  # NumPy has its own errors, and takes more bins.
        raise OnHost from None
    if a.dtype.kind in "iu" and max(abs(float(end)) for end in ends) >= 2**53:  # NumPy compares these ends exactly.
        raise OnHost
    return np.asarray(counts), np.histogram_bin_edges(np.empty(0, a.dtype), bins, (ends[0], ends[1]))


def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    if not _is_tensor(x) or x.ndim != 1 or not x.size or not is_integer(x.dtype) or np.min(x) < 0:
        raise OnHost
    return np.asarray(_stored(x).bincount(max(int(np.max(x)) + 1, minlength), weights))


def _joined(join: _Function, arrays: Any, axis: int = 0) -> Any:
    tensors = [_stored(array) for array in arrays]
    if not tensors or axis is None or any(each._session is not tensors[0]._session for each in tensors):
        raise OnHost
    if len({each.dtype for each in tensors}) > 1:  # NumPy promotes them.
        raise OnHost
    return tensors[0]._with(join([each._expression for each in tensors], axis))


def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _plain(ops.Max, False, a, axis, keepdims=keepdims) - _plain(ops.Min, False, a, axis, keepdims=keepdims)


def _with_nan_forms(handler: _Function, **firsts: Any) -> dict[_Function, _Function]:
    forms = (("", False), ("nan", True))
    return {
        getattr(np, prefix + name): partial(handler, first, skips)
        for name, first in firsts.items()
        for prefix, skips in forms
    }


_ELEMENTWISE: dict[_Function, _Function] = {
    np.where: lambda condition, x, y, /: _elementwise("where", condition, x, y),
    np.clip: _clip,
    np.nan_to_num: _nan_to_num,
    **dict.fromkeys((np.round, np.around), lambda a, decimals=0, out=None: _elementwise("round", a, decimals, out=out)),
}
"""Their results stay lazy."""
_RESULTS: dict[_Function, _Function] = {
    **_with_nan_forms(_plain, min=ops.Min, max=ops.Max, median=ops.Median),
    **_with_nan_forms(_position, argmin=ops.ArgMin, argmax=ops.ArgMax),
    **_with_nan_forms(_total, sum=ops.Sum, mean=ops.Mean),
    **_with_nan_forms(_spread, var=ops.Var, std=ops.Std),
    **_with_nan_forms(_quantile, quantile=1, percentile=100),
    np.amin: partial(_plain, ops.Min, False),
    np.amax: partial(_plain, ops.Max, False),
    np.any: partial(_plain, ops.AnyOf, False),
    np.all: partial(_plain, ops.AllOf, False),
    np.average: lambda a, axis=None, *, keepdims=False: _total(ops.Mean, False, a, axis, keepdims=keepdims),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: (
        _real(a).astype(bool).sum(_axes(a, axis), keepdims=keepdims)
    ),
    np.ptp: _ptp,
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.concatenate: partial(_joined, lambda operands, axis: apply(ops.Concatenate(axis), operands)),
    np.stack: partial(_joined, compound.stack),
}
"""The synchronous client reads their results."""
_ARRAYS: dict[_Function, _Function] = {np.histogram: _histogram, np.bincount: _bincount}
"""They need to read something before they can ask for their results."""
