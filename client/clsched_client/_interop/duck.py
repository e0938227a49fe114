"""What xarray holds of a tensor: an array whose every result is another such array."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from clsched.errors import InvalidArgument
from clsched.netcdf import Packing
from clsched.tensor import DTYPE_NAMES, Array
from clsched_client._interop.numpy import OnHost, announce, on_device, on_host


class DuckArray(NDArrayOperatorsMixin):
    """Whatever the device cannot do is done by NumPy, with a warning if that downloads much."""

    def __init__(self, tensor: Any, packing: Packing | None = None) -> None:
        """The tensor has the stored numbers."""
        self._stored, self._packing = tensor.view(tensor.dtype) if tensor.quantization else tensor, packing

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype:
        return self._packing.dtype if self._packing else self._stored.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def real(self) -> Any:
        return np.asarray(self).real if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Any:
        return np.asarray(self).imag if self.dtype.kind == "c" else np.zeros_like(self)

    def round(self, decimals: int = 0, out: None = None) -> Any:
        return np.round(self, decimals)

    def astype(self, dtype: DTypeLike, **options: Any) -> Any:
        if np.dtype(dtype) == self.dtype:
            return DuckArray(self._stored, self._packing)
        is_plain = options.get("casting", "unsafe") == "unsafe" and np.dtype(dtype) in DTYPE_NAMES
        return _computed(
            np.ndarray.astype, lambda a, dtype, **_: a.astype(dtype) if is_plain else _refuse(), (self, dtype), options
        )

    def conj(self) -> Any:
        return np.conjugate(self)

    conjugate = conj

    def item(self, *index: Any) -> Any:
        return np.asarray(self).item(*index)

    def argsort(self, *args: Any, **options: Any) -> Any:
        return np.argsort(self, *args, **options)

    def searchsorted(self, *args: Any, **options: Any) -> Any:
        return np.searchsorted(self, *args, **options)

    def transpose(self, axes: Sequence[int] | None = None) -> "DuckArray":
        return DuckArray(self._stored.transpose(axes), self._packing)

    def reshape(self, *shape: Any, **options: Any) -> "DuckArray":
        return DuckArray(self._stored.reshape(*shape, **options), self._packing)

    def __array__(self, dtype: DTypeLike | None = None, /, *, copy: bool | None = None) -> Array:
        announce(self._stored.nbytes)
        stored = self._stored.read()
        return np.asarray(self._packing.unpack(stored) if self._packing else stored, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(map(_is_foreign, inputs)):
            return NotImplemented
        call = ufunc if method == "__call__" else getattr(ufunc, method)
        if isinstance(out := options.get("out", (None,))[0], DuckArray):  # As in `array += 1`.
            del options["out"]
            result = self.__array_ufunc__(ufunc, method, *inputs, **options)
            if result.shape != out.shape or not np.can_cast(result.dtype, out.dtype, "same_kind"):
                raise InvalidArgument(
                    f"{result.dtype}{list(result.shape)} cannot be written to {out.dtype}{list(out.shape)}"
                )
            return out._become(result.astype(out.dtype))
        return _computed(call, _refuse if options.keys() - {"dtype"} else call, inputs, options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(not issubclass(kind, DuckArray | np.ndarray) and not hasattr(kind, "_expression") for kind in types):
            return NotImplemented
        if function in (np.result_type, np.can_cast, np.iscomplexobj, np.shape, np.ndim, np.size):
            return function(
                *[np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, DuckArray) else x for x in args],
                **kwargs,
            )
        return _computed(function, _MOVES.get(function, lambda *a, **k: on_device(function, a, k)), args, kwargs)

    def __getitem__(self, key: Any) -> "DuckArray":
        items = [np.asarray(item) if isinstance(item, DuckArray) else item for item in np.index_exp[key]]
        several = sum(np.ndim(item) > 0 for item in items if not isinstance(item, slice)) > 1
        return DuckArray(_picked(self._stored, items) if several else self._stored[*items], self._packing)

    def __setitem__(self, key: Any, value: Any) -> None:
        """As with a file that xarray has opened, only a copy on the host changes."""
        array = on_host(np.array, (self,), {})
        array[key] = value
        self._become(array)

    def __len__(self) -> int:
        return len(self._stored)

    def __bool__(self) -> bool:
        return bool(np.asarray(self)) if self.size == 1 else bool(self._stored)

    def __float__(self) -> float:
        return float(np.asarray(self.reshape(())))

    def __dask_tokenize__(self) -> object:
        return self._stored.__dask_tokenize__()

    def __repr__(self) -> str:
        return f"[{self.size} values with dtype={self.dtype}, not yet read]"

    @property
    def _expression(self) -> Any:
        """It marks a tensor, for the functions that read those."""
        return self._stored._expression

    def _become(self, values: Any) -> "DuckArray":
        self._stored = values._values() if isinstance(values, DuckArray) else self._stored._attached.tensor(values)
        self._packing = None
        return self

    def _values(self) -> Any:
        """The tensor, unpacked."""
        if not (packing := self._packing):
            return self._stored
        values = (stored := self._stored.view(packing.integers)).astype(packing.dtype)
        for mark in packing.missing:
            values = np.where(stored == mark, math.nan, values)
        values = values if packing.scale is None else (values * packing.scale).astype(packing.dtype)
        return values if packing.offset is None else (values + packing.offset).astype(packing.dtype)


def _picked(tensor: Any, items: list[Any]) -> Any:
    """NumPy's indexing by several arrays of integers. xarray gives an item for each of the first axes."""
    items = [item for item in items if item is not ...]
    listed = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
    arrays = [np.asarray(items[axis]) for axis in listed]
    view = tensor[*[item if isinstance(item, slice) else slice(None) for item in items]]
    shape, rest = (
        np.broadcast_shapes(*(each.shape for each in arrays)),
        [a for a in range(view.ndim) if a not in listed],
    )
    spread = [each for each in arrays if each.ndim]
    if [each.shape for each in spread] == [each.shape for each in np.ix_(*map(np.ravel, spread))]:
        for axis, each in zip(listed, arrays, strict=True):  # Each picks along an axis by itself.
            is_whole = np.array_equal(each.ravel(), range(view.shape[axis]))
            view = view if is_whole else view.take(each.ravel(), axis)
        picked = view.permute(listed + rest)
    else:
        origins = np.zeros((math.prod(shape), view.ndim), np.int64)
        for axis, each in zip(listed, np.broadcast_arrays(*arrays), strict=True):
            origins[:, axis] = each.ravel() + view.shape[axis] * (each.ravel() < 0)
        picked = view.patches(origins, [1 if a in listed else size for a, size in enumerate(view.shape)])
    picked = picked.reshape(*shape, *(view.shape[a] for a in rest))
    at = listed[0] if listed[-1] - listed[0] < len(listed) else 0
    return np.moveaxis(picked, range(len(shape)), range(at, at + len(shape)))


def _computed(
    function: Callable[..., Any], lazily: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    try:
        return _wrapped(lazily(*map(_unwrapped, args), **{key: _unwrapped(value) for key, value in kwargs.items()}))
    except OnHost:
        pass
    except InvalidArgument as error:
        if error.reason != "BAD_DTYPE":
            raise
    return on_host(function, args, kwargs)


def _unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    return value._values() if isinstance(value, DuckArray) else value


def _wrapped(value: Any) -> Any:
    return (
        tuple(map(_wrapped, value))
        if isinstance(value, tuple)
        else DuckArray(value)
        if hasattr(value, "_expression")
        else value
    )


def _is_foreign(value: Any) -> bool:
    return hasattr(value, "__array_ufunc__") and not isinstance(value, np.ndarray) and not hasattr(value, "_expression")


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise OnHost


def _full_like(a: Any, fill_value: Any, dtype: DTypeLike | None = None, **options: Any) -> Any:
    if options or np.ndim(fill_value):
        raise OnHost
    return a._attached.tensor(np.full((), fill_value, dtype or a.dtype)).broadcast_to(a.shape)


def _pad(array: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    return array.pad(pad_width, **options) if mode == "constant" else _refuse()


_MOVES: dict[Callable[..., Any], Callable[..., Any]] = {
    **{each: each for each in (np.transpose, np.reshape, np.moveaxis, np.squeeze)},
    np.broadcast_to: lambda array, shape: array.broadcast_to(shape),
    np.expand_dims: lambda a, axis: a.expand_dims(axis),
    np.flip: lambda m, axis=None: m.flip(axis),
    np.pad: _pad,
    np.full_like: _full_like,
    np.zeros_like: lambda a, *args, **options: _full_like(a, 0, *args, **options),
    np.ones_like: lambda a, *args, **options: _full_like(a, 1, *args, **options),
}
