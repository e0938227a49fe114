"""A tensor's arithmetic, conversions and statistics."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched import ops
from clsched.errors import InvalidArgument, brief
from clsched.formula import UFUNCS
from clsched.graph.expression import Expression, apply, flatten
from clsched.ops.downsampling import DownsampleMethod
from clsched.tensor import BOOL, Quantization
from clsched_client._interop.numpy import OnHost, on_device, on_host, serves_host_function
from clsched_client._lazy.base import Axes, AxisLike, Described
from clsched_client._transport.leaves import Handle

C = TypeVar("C", bound="Computing")


def _unary(function: str) -> Callable[[C], C]:
    return lambda tensor: tensor._elementwise(function, tensor)


def _binary(function: str) -> Callable[[C, Any], C]:
    return lambda tensor, other: tensor._elementwise(function, tensor, other) if _is_operand(other) else NotImplemented


def _reflected(function: str) -> Callable[[C, Any], C]:
    return lambda tensor, other: tensor._elementwise(function, other, tensor) if _is_operand(other) else NotImplemented


def _is_operand(value: Any) -> bool:
    """An array of another library, such as xarray's, has its own idea of arithmetic, and gets its turn."""
    if isinstance(value, Described | numbers.Number | np.generic | np.ndarray | list | tuple | range):
        return not isinstance(value, str | bytes)
    is_array = hasattr(value, "__dlpack__") or hasattr(value, "__array__")
    return is_array and (not hasattr(value, "__array_ufunc__") or hasattr(value, "__cuda_array_interface__"))


class Computing(Described):
    __slots__ = ()
    __hash__ = object.__hash__

    __neg__, __pos__, __abs__, __invert__ = _unary("negative"), _unary("positive"), _unary("absolute"), _unary("invert")
    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __rpow__ = _reflected("power")

    def __pow__(self, other: Any) -> Self:
        if self.dtype == BOOL and type(other) is int and other == 2:  # NumPy's operator gives it the dtype of a square.
            return self._elementwise("square", self)
        return self._elementwise("power", self, other) if _is_operand(other) else NotImplemented

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return (self // other, self % other) if _is_operand(other) else NotImplemented

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return np.divmod(other, self) if _is_operand(other) else NotImplemented  # type: ignore[call-overload]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        names = ("floor_divide", "remainder") if ufunc is np.divmod else (ufunc.__name__,)
        is_known = method == "__call__" and names[0] in UFUNCS and getattr(np, ufunc.__name__) is ufunc
        if not is_known or serves_host_function():
            if method == "at" or any(isinstance(each, Described) for each in options.get("out", ())):
                raise InvalidArgument(f"{ufunc.__name__}: NumPy cannot write to a tensor; use write")
            return on_host(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)
        if not all(map(_is_operand, inputs)):
            return NotImplemented
        dtype = options.pop("dtype", None)
        if options := {key: value for key, value in options.items() if (key, value is True) != ("where", True)}:
            cure = "use `.read(out=...)` or np.where, and for `array += tensor` np.asarray(tensor)"
            raise InvalidArgument(f"{ufunc.__name__}: a lazy result takes no {'= or '.join(options)}=; {cure}")
        results = tuple(self._elementwise(name, *self._in_loop(ufunc, inputs, dtype)) for name in names)
        return results if len(results) > 1 else results[0]

    def clip(self, min: Any = None, max: Any = None) -> Self:
        if min is not None and max is not None:
            return self._elementwise("clip", self, min, max)
        function, bound = ("maximum", min) if max is None else ("minimum", max)
        if type(bound) is int and self.dtype.kind in "iu":  # A bound that no value can pass need not fit the dtype.
            limits = np.iinfo(self.dtype)
            return self.clip(limits.min if min is None else min, limits.max if max is None else max)
        return self._elementwise(*(("positive", self) if bound is None else (function, self, bound)))

    def round(self, decimals: int = 0) -> Self:
        return self._elementwise("round", self, decimals)

    def astype(self, dtype: DTypeLike) -> Self:
        """Where NumPy's is undefined, a float saturates to the integer's range, and NaN gives 0."""
        return self._apply(ops.AsType(dtype))

    def view(self, dtype: DTypeLike) -> Self:
        """The same bytes as another dtype, with no quantization."""
        return self._apply(ops.ViewAs(dtype))

    def rescale(self, scale: ArrayLike, offset: ArrayLike = 0, *, dtype: DTypeLike = "float32") -> Self:
        """x * scale + offset. Both are numbers, or arrays that broadcast along one axis. An integer saturates."""
        return self._apply(ops.Rescale(scale, offset, dtype=dtype))

    def quantize(self, quantization: Quantization, dtype: DTypeLike) -> Self:
        """ONNX's QuantizeLinear."""
        return self._apply(ops.Quantize(quantization, dtype))

    def dequantize(self, dtype: DTypeLike = "float32") -> Self:
        """ONNX's DequantizeLinear."""
        return self._apply(ops.Dequantize(dtype))

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.Min(self._numbered(axis), keepdims=keepdims))

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.Max(self._numbered(axis), keepdims=keepdims))

    def sum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Self:
        if dtype is not None:
            return self._in_dtype(np.sum, axis, dtype, keepdims=keepdims)
        return self._apply(ops.Sum(self._numbered(axis), keepdims=keepdims))

    def mean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Self:
        if dtype is not None:
            return self._in_dtype(np.mean, axis, dtype, keepdims=keepdims)
        return self._apply(ops.Mean(self._numbered(axis), keepdims=keepdims))

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.AnyOf(self._numbered(axis), keepdims=keepdims))

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.AllOf(self._numbered(axis), keepdims=keepdims))

    def median(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.Median(self._numbered(axis), keepdims=keepdims))

    def var(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Self:
        if dtype is not None:
            return self._in_dtype(np.var, axis, dtype, ddof=ddof, keepdims=keepdims)
        return self._apply(ops.Var(self._numbered(axis), ddof=ddof, keepdims=keepdims))

    def std(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Self:
        if dtype is not None:
            return self._in_dtype(np.std, axis, dtype, ddof=ddof, keepdims=keepdims)
        return self._apply(ops.Std(self._numbered(axis), ddof=ddof, keepdims=keepdims))

    def argmin(self, axis: AxisLike | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.ArgMin(self._numbered(axis), keepdims=keepdims))

    def argmax(self, axis: AxisLike | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.ArgMax(self._numbered(axis), keepdims=keepdims))

    def quantile(self, q: ArrayLike, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        """`np.quantile` by its default method, exactly."""
        return self._apply(ops.Quantile(q, self._numbered(axis), keepdims=keepdims))

    def downsample(self, factors: int | Sequence[int], method: DownsampleMethod = "mean") -> Self:
        """TensorStore's. There is a factor for each axis, or one number for all."""
        given: Any = [factors] * self.ndim if isinstance(factors, int) or getattr(factors, "ndim", 1) == 0 else factors
        return self._apply(ops.Downsample(given, method))

    def histogram(self, bins: int, range: Sequence[float]) -> Self:
        """The counts of `np.histogram`, as int64."""
        return self._apply(ops.Histogram(bins, range))

    def bincount(self, length: int, weights: Any = None) -> Self:
        """How often each label from 0 to `length` - 1 occurs, or the sum of its weights. Other labels are ignored."""
        operands = [self._operand("bincount", each) for each in (self, weights) if each is not None]
        return self._combined(ops.Bincount(length), operands)

    def _in_dtype(self, function: Callable[..., Any], axis: Axes | None, dtype: DTypeLike, **options: Any) -> Self:
        try:
            return on_device(function, (self, self._numbered(axis), dtype), options)  # type: ignore[no-any-return]
        except OnHost:
            allowed = "float32, float64, or for a sum of integers an integer"
            message = f"{function.__name__} of {self.dtype}: dtype must be {allowed}, not {brief(dtype)}"
            raise InvalidArgument(message, "BAD_DTYPE") from None

    def _elementwise(self, function: str, *given: Any) -> Self:
        """At least one of the arguments is a tensor."""
        arguments, operands = [], []
        for each in given:
            is_number = isinstance(each, numbers.Number | np.generic) or (type(each) is np.ndarray and not each.shape)
            arguments.append(each if is_number else ...)
            operands += [] if is_number else [self._operand(function, each)]
        return self._combined(ops.Elementwise(function, *arguments), operands)

    def _combined(self, op: ops.Operator, operands: list[Expression]) -> Self:
        self._check_one_server(op.name, operands)
        return self._with(apply(op, operands))

    def _check_one_server(self, what: str, operands: list[Expression]) -> None:
        """Bringing the operands together would be a download that nobody asked for."""
        if len(operands) > 1 and self._session and not self._session._dispatcher.servers.only:
            leaves = (flatten([each]).leaves for each in operands)
            homes = {
                frozenset(leaf.source.address for leaf in own if isinstance(leaf.source, Handle)) for own in leaves
            }
            if len(homes - {frozenset()}) > 1:
                servers = " and ".join(sorted(frozenset().union(*homes)))
                raise InvalidArgument(
                    f"{what}: the operands are on different servers, {servers}; read one of them first"
                )

    def _operand(self, what: str, value: Any) -> Expression:
        """An array is copied, since NumPy's result would not follow later changes to it either."""
        if not isinstance(value, Described):
            value = self._attached.tensor(
                value.copy("K") if type(value) is np.ndarray and value.flags.writeable else value
            )
        if value._session is not self._session:
            cure = "a job runs on one server, so use client.attach for a tensor that is there, or else read it"
            raise InvalidArgument(f"{what}: the operands are of different clients, or on different servers; {cure}")
        return value._expression  # type: ignore[no-any-return]

    def _in_loop(self, ufunc: np.ufunc, inputs: Sequence[Any], dtype: DTypeLike | None) -> Sequence[Any]:
        """The inputs in the dtypes that a ufunc's argument `dtype` asks for."""
        if dtype is None:
            return inputs
        inputs = [
            each if type(each) in (int, float) or isinstance(each, Computing) else np.asarray(each) for each in inputs
        ]
        kinds = [type(each) if type(each) in (int, float) else each.dtype for each in inputs]
        try:
            loop = ufunc.resolve_dtypes(
                (*kinds, *[None] * ufunc.nout), signature=(*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)
            )
        except TypeError as error:
            raise InvalidArgument(f"{ufunc.__name__}: {error}", "BAD_DTYPE") from None
        return [
            each if type(each) in (int, float) else each.astype(own) for each, own in zip(inputs, loop, strict=False)
        ]
