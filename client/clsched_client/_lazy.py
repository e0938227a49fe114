"""Lazy tensors: everything that the asynchronous and the synchronous ones have in common."""

import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched import ops
from clsched.errors import InvalidArgument, brief
from clsched.graph import compound
from clsched.graph.expression import Expression, apply, flatten
from clsched.graph.grain import STREAMED, Access, Grain
from clsched.graph.planner import plan
from clsched.graph.tiling import Memory, Tiling
from clsched.labels import Attrs, Axis, describe_axes, parsed_attrs
from clsched.limits import format_size
from clsched.tensor import DType, Quantization, Shape, integer, integers, normal_axis
from clsched.wire import clsched_pb2 as pb
from clsched_client._interop.numpy import ArrayFunction
from clsched_client._transport.leaves import Handle

Axes = int | Sequence[int]

_VALUES = numbers.Number, np.generic, np.ndarray, list, tuple


def _from_info(name: str) -> Any:
    return property(attrgetter(f"_expression.info.{name}"))


class Lazy:
    """Operators check their arguments at once and run nothing. The arguments are NumPy's unless stated."""

    __slots__ = ("__weakref__", "_expression", "_session")
    __array_function__ = ArrayFunction()
    __hash__ = object.__hash__

    shape: Shape = _from_info("shape")
    dtype: DType = _from_info("dtype")
    ndim: int = _from_info("ndim")
    size: int = _from_info("size")
    nbytes: int = _from_info("nbytes")
    quantization: Quantization | None = _from_info("quantization")

    def __init__(self, session: Any, expression: Expression) -> None:
        self._session, self._expression = session, expression

    @property
    def axes(self) -> tuple[Axis | None, ...]:
        """A label for each axis, or None. Labels follow the operators."""
        return self._expression.axes

    @property
    def attrs(self) -> Attrs:
        """A copy of a resident tensor's attrs. An expression has none."""
        return parsed_attrs(self._handle.attrs if self._handle else "")

    @property
    def name(self) -> str | None:
        return (self._handle.ref.name or None) if self._handle else None

    @property
    def version(self) -> str | None:
        """A resident tensor's, as this client last saw it. It changes with every replace, write and append."""
        return f"{self._handle.ref.id}.{self._handle.revision}" if self._handle else None

    @property
    def generation(self) -> int:
        """How often its name has passed to a tensor of another dtype, shape, scale or axes. More rows do not count."""
        return self._handle.generation if self._handle else 0

    @property
    def server(self) -> str | None:
        """The address of the server that holds a resident tensor."""
        return self._handle.address if self._handle else None

    @property
    def device(self) -> int | None:
        """The number of the device that holds a resident tensor."""
        return self._handle.device if self._handle else None

    def __getitem__(self, index: Any) -> Self:
        """NumPy's basic indexing."""
        return self._apply(ops.Index(index))

    def slice(self, starts: Sequence[int], ends: Sequence[int]) -> Self:
        """Arm Compute Library's. Unlike in NumPy, a negative end is inclusive: -1 runs through the last element."""
        return self._apply(ops.Slice(starts, ends))

    def strided_slice(
        self,
        starts: Sequence[int],
        ends: Sequence[int],
        strides: Sequence[int],
        begin_mask: int = 0,
        end_mask: int = 0,
        shrink_axis_mask: int = 0,
        ellipsis_mask: int = 0,
        new_axis_mask: int = 0,
    ) -> Self:
        """`tf.strided_slice`."""
        masks = begin_mask, end_mask, shrink_axis_mask, ellipsis_mask, new_axis_mask
        return self._apply(ops.StridedSlice(starts, ends, strides, *masks))

    def permute(self, axes: Sequence[int]) -> Self:
        return self._apply(ops.Permute(axes))

    def transpose(self, *axes: Axes | None) -> Self:
        given: Any = axes[0] if len(axes) == 1 else axes or None
        return self.permute(range(self.ndim)[::-1] if given is None else given)

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *shape: Axes, order: str | None = "C", copy: bool | None = None) -> Self:
        sizes = integers("reshape: shape", shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]
        if order == "F":
            return self.T.reshape(sizes[::-1]).T
        if order not in ("C", "A", None):
            raise InvalidArgument(f"reshape: the order must be 'C' or 'F', not {brief(order)}")
        return self._apply(ops.Reshape(sizes))

    def flip(self, axis: Axes | None = None) -> Self:
        return self._apply(ops.Flip(range(self.ndim) if axis is None else integers("flip: axis", axis)))

    def squeeze(self, axis: Axes | None = None) -> Self:
        ones = [a for a, size in enumerate(self.shape) if size == 1]
        return self._apply(ops.Squeeze(ones if axis is None else integers("squeeze: axis", axis)))

    def expand_dims(self, axis: Axes) -> Self:
        return self._apply(ops.ExpandDims(integers("expand_dims: axis", axis)))

    def broadcast_to(self, shape: Axes) -> Self:
        return self._apply(ops.Broadcast(integers("broadcast_to: shape", shape)))

    def tile(self, reps: Axes) -> Self:
        return self._apply(ops.Tile(integers("tile: reps", reps)))

    def pad(self, widths: ArrayLike, constant_values: Any = 0) -> Self:
        return self._apply(ops.Pad(widths, constant_values))

    def take(self, indices: ArrayLike, axis: int | None = None, out: None = None, mode: str = "raise") -> Self:
        """The indices are a host array. `out` is there for `np.take`, and must be None."""
        source, axis = (self.reshape(-1), 0) if axis is None else (self, axis)
        if out is not None or mode not in ("raise", "wrap", "clip"):
            raise InvalidArgument("take: the mode must be 'raise', 'wrap' or 'clip', and out is an argument of read")
        op = ops.Take(indices, axis)
        if mode != "raise" and (size := source.shape[normal_axis(axis, source.ndim)]):
            inside = op.indices % size if mode == "wrap" else op.indices.clip(0, size - 1)
            op = ops.Take(inside.reshape(op.shape), axis)
        return source._apply(op)

    def rearrange(self, pattern: str, /, **sizes: int) -> Self:
        """einops' rearrange."""
        if not isinstance(pattern, str):
            raise InvalidArgument(f"rearrange: the pattern must be text, not {brief(pattern)}")
        return self._apply(ops.Rearrange(pattern, tuple((k, integer(f"rearrange: {k}", n)) for k, n in sizes.items())))

    def space_to_depth(self, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Self:
        """ONNX's SpaceToDepth. Mode CRD is PyTorch's pixel_unshuffle."""
        return self._apply(ops.SpaceToDepth(block_size, layout, mode))

    def depth_to_space(self, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Self:
        """ONNX's DepthToSpace. Mode CRD is PyTorch's pixel_shuffle."""
        return self._apply(ops.DepthToSpace(block_size, layout, mode))

    def channel_shuffle(self, groups: int, axis: int = 1) -> Self:
        return self._apply(ops.ChannelShuffle(groups, axis))

    def split(self, indices_or_sections: Axes, axis: int = 0) -> list[Self]:
        return [self._with(part) for part in compound.split(self._expression, indices_or_sections, axis, even=True)]

    def array_split(self, indices_or_sections: Axes, axis: int = 0) -> list[Self]:
        return [self._with(part) for part in compound.split(self._expression, indices_or_sections, axis, even=False)]

    def unstack(self, axis: int = 0) -> list[Self]:
        return [self._with(part) for part in compound.unstack(self._expression, axis)]

    def patches(self, origins: ArrayLike, shape: Sequence[int]) -> Self:
        """The stack of the boxes of that shape that start at each row of `origins`, a host array of n x rank."""
        return self._apply(ops.Patches(origins, shape))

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
        return self._apply(ops.Min(axis, keepdims=keepdims))

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.Max(axis, keepdims=keepdims))

    def sum(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.Sum(axis, keepdims=keepdims))

    def mean(self, axis: Axes | None = None, *, keepdims: bool = False) -> Self:
        return self._apply(ops.Mean(axis, keepdims=keepdims))

    def downsample(self, factors: Axes, method: Literal["mean", "min", "max", "stride"] = "mean") -> Self:
        """TensorStore's. There is a factor for each axis, or one number for all."""
        given: Any = [factors] * self.ndim if isinstance(factors, int) or getattr(factors, "ndim", 1) == 0 else factors
        return self._apply(ops.Downsample(given, method))

    def histogram(self, bins: int, range: Sequence[float]) -> Self:
        """The counts of `np.histogram`, as int64."""
        return self._apply(ops.Histogram(bins, range))

    def explain(self) -> str:
        """Prints and gives the launches, the bytes moved and the workspace, and how often tensors in files are read."""
        flat = flatten([self._expression])
        text = str(plan(flat.graph([self._expression] if self._expression.op else [])))
        handles = {n: leaf.source for n, leaf in enumerate(flat.leaves) if isinstance(leaf.source, Handle)}
        if stored := {n: (each.grain, each.server) for n, each in handles.items() if each.grain and each.server}:
            grains = {n: stored[n][0] if n in stored else Grain(Access.IN_PLACE) for n in range(len(flat.leaves))}
            capacity = min(server.device_memory for _, server in stored.values())
            graph, memory = flat.graph([self._expression]), Memory.of(capacity, capacity, capacity)
            tiling = Tiling(graph, grains, {0: STREAMED}, memory, lambda form: plan(form.graph()).workspace_bytes)
            times = tiling.read_bytes / max(sum(flat.leaves[n].info.nbytes for n in stored), 1)
            text += f"\nuncached, it reads {format_size(tiling.read_bytes)} of files: {times:.3g} times their tensors"
        print(text)
        return text

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a tensor of rank 0")
        return self.shape[0]

    def __bool__(self) -> bool:
        """A single value, such as `t.max()`, is read. Any other tensor is true, as other objects are."""
        return bool(np.asarray(self)) if self._is_value else True

    def __float__(self) -> float:
        return float(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __iter__(self) -> Iterator[Self]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: object) -> bool:
        """Reads the tensor. Without this, Python would compare the value with lazy rows, and always say no."""
        return value in np.asarray(self)

    def __eq__(self, other: object) -> Any:
        """Reads the tensor, to compare it with values. Other tensors equal only themselves, as lists need."""
        return np.asarray(self) == other if self._compares_with(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other if self._compares_with(other) else NotImplemented

    def __repr__(self) -> str:
        if handle := self._handle:
            named = f"{brief(self.name)} " if self.name else ""
            state = f"{named}on device {handle.device} of {handle.address}{'' if handle.server else ', not attached'}"
        else:
            state = "lazy" if self._expression.op else "borrowed"
        axes = f" ({describe_axes(self.axes)})" if self._expression.labels else ""
        return f"<Tensor {self._expression.info}{axes}{' quantized' * bool(self.quantization)} {state}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not (handle := self._handle) or not self.name:
            raise InvalidArgument("only a named, resident tensor can be pickled; use keep(name) first")
        info, axes, ref = self._expression.info, self._expression.labels, handle.ref.SerializeToString()
        return _detached, (type(self), info, ref, handle.device, handle.address, axes, handle.attrs)

    def __dlpack_device__(self) -> tuple[int, int]:
        """What is read arrives in host memory."""
        return 1, 0

    def __dask_tokenize__(self) -> object:
        """Another client may have written to it since any earlier look, so no two looks are known to be the same."""
        return os.urandom(16)

    @property
    def _handle(self) -> Handle | None:
        return source if isinstance(source := self._expression.source, Handle) else None

    @property
    def _attached(self) -> Any:
        if self._session is None:
            raise InvalidArgument("this tensor was unpickled; use client.attach, or to_dask on a Dask cluster")
        return self._session

    @property
    def _is_value(self) -> bool:
        return not self.shape and self._expression.op is not None

    def _value(self) -> Any:
        if self.shape:
            raise TypeError(f"only a tensor of rank 0 is a number, and this is {self._expression.info}")
        return np.asarray(self)[()]

    def _compares_with(self, other: object) -> bool:
        return self._is_value or other._is_value if isinstance(other, Lazy) else isinstance(other, _VALUES)

    def _apply(self, op: ops.Operator) -> Self:
        return type(self)(self._session, apply(op, (self._expression,)))

    def _with(self, expression: Expression) -> Self:
        return type(self)(self._session, expression)


L = TypeVar("L", bound=Lazy)


def concatenate(tensors: Sequence[L], axis: int | None = 0) -> L:
    """NumPy's concatenate, without dtype promotion."""
    tensors = _joinable("concatenate", tensors)
    operands = [(tensor.reshape(-1) if axis is None else tensor)._expression for tensor in tensors]
    return tensors[0]._with(apply(ops.Concatenate(0 if axis is None else axis), operands))


def stack(tensors: Sequence[L], axis: int = 0) -> L:
    """NumPy's stack, without dtype promotion."""
    tensors = _joinable("stack", tensors)
    return tensors[0]._with(compound.stack([tensor._expression for tensor in tensors], axis))


def _joinable(what: str, tensors: Sequence[L]) -> list[L]:
    tensors = list(tensors) if isinstance(tensors, Iterable) else []
    if not tensors or not all(isinstance(each, Lazy) and each._session is tensors[0]._session for each in tensors):
        raise InvalidArgument(f"{what} takes one or more tensors of one client; wrap an array with client.tensor")
    return tensors


def _detached(kind: type[L], info: Any, ref: bytes, device: int, address: str, axes: Any = None, attrs: str = "") -> L:
    """Stored pickles name this function and the class `Tensor`, so neither may move."""
    handle = Handle(None, pb.TensorRef.FromString(ref), device, address, attrs)
    return kind(None, Expression(info, source=handle, labels=axes))
