"""Lazy tensors: everything that the asynchronous and the synchronous ones have in common."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched import ops
from clsched.errors import InvalidArgument, brief
from clsched.graph import compound
from clsched.graph.expression import Expression, apply, flatten
from clsched.graph.grain import STREAMED, Access, Grain
from clsched.graph.planner import plan
from clsched.graph.resampling import VOLUMES
from clsched.graph.tiling import Memory, Tiling
from clsched.labels import describe_axes
from clsched.limits import format_size
from clsched.ops.resampling import Mode, check_alike
from clsched.tensor import integer, integers, normal_axis
from clsched.wire import clsched_pb2 as pb
from clsched_client._interop.numpy import ArrayFunction
from clsched_client._lazy.base import Axes, AxisLike
from clsched_client._lazy.computing import Computing
from clsched_client._lazy.indexing import indexed
from clsched_client._transport.leaves import Handle

Sizes = int | Sequence[int]

_ALL = ops.Index((...,))


class Lazy(Computing):
    """Operators check their arguments at once and run nothing. The arguments are NumPy's unless stated."""

    __slots__ = ()
    __array_function__ = ArrayFunction()

    def __getitem__(self, index: Any) -> Self:
        """NumPy's indexing, with at most one host array of integers or bools."""
        return self._with(indexed(self._expression, index))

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

    def permute(self, axes: Sequence[AxisLike]) -> Self:
        return self._apply(ops.Permute(self._numbered(axes)))

    def swapaxes(self, axis1: AxisLike, axis2: AxisLike) -> Self:
        axes, (a, b) = list(range(self.ndim)), (normal_axis(self._numbered(each), self.ndim) for each in (axis1, axis2))
        axes[a], axes[b] = b, a
        return self.permute(axes)

    def transpose(self, *axes: Axes | None) -> Self:
        given: Any = axes[0] if len(axes) == 1 and not isinstance(axes[0], str) else axes or None
        return self.permute(range(self.ndim)[::-1] if given is None else given)

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *shape: Sizes, order: str | None = "C", copy: bool | None = None) -> Self:
        sizes = integers("reshape: shape", shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]
        if order == "F":
            return self.T.reshape(sizes[::-1]).T
        if order not in ("C", "A", None):
            raise InvalidArgument(f"reshape: the order must be 'C' or 'F', not {brief(order)}")
        return self._apply(ops.Reshape(sizes))

    def ravel(self, order: str = "C") -> Self:
        return self.reshape(-1, order=order)

    def flip(self, axis: Axes | None = None) -> Self:
        return self._apply(ops.Flip(range(self.ndim) if axis is None else integers("flip: axis", self._numbered(axis))))

    def squeeze(self, axis: Axes | None = None) -> Self:
        ones = [a for a, size in enumerate(self.shape) if size == 1]
        return self._apply(ops.Squeeze(ones if axis is None else integers("squeeze: axis", self._numbered(axis))))

    def expand_dims(self, axis: Sizes) -> Self:
        return self._apply(ops.ExpandDims(integers("expand_dims: axis", axis)))

    def broadcast_to(self, shape: Sizes) -> Self:
        return self._apply(ops.Broadcast(integers("broadcast_to: shape", shape)))

    def tile(self, reps: Sizes) -> Self:
        return self._apply(ops.Tile(integers("tile: reps", reps)))

    def pad(self, widths: ArrayLike, constant_values: Any = 0) -> Self:
        return self._apply(ops.Pad(widths, constant_values))

    def take(self, indices: ArrayLike, axis: AxisLike | None = None, out: None = None, mode: str = "raise") -> Self:
        """The indices are a host array. `out` is there for `np.take`, and must be None."""
        source, along = (self.reshape(-1), 0) if axis is None else (self, self._numbered(axis))
        if out is not None or mode not in ("raise", "wrap", "clip"):
            raise InvalidArgument("take: the mode must be 'raise', 'wrap' or 'clip', and out is an argument of read")
        op = ops.Take(indices, along)
        if mode != "raise" and (size := source.shape[normal_axis(along, source.ndim)]):
            inside = op.indices % size if mode == "wrap" else op.indices.clip(0, size - 1)
            op = ops.Take(inside.reshape(op.shape), along)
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

    def channel_shuffle(self, groups: int, axis: AxisLike = 1) -> Self:
        return self._apply(ops.ChannelShuffle(groups, self._numbered(axis)))

    def split(self, indices_or_sections: Sizes, axis: AxisLike = 0) -> list[Self]:
        return [
            self._with(part)
            for part in compound.split(self._expression, indices_or_sections, self._numbered(axis), even=True)
        ]

    def array_split(self, indices_or_sections: Sizes, axis: AxisLike = 0) -> list[Self]:
        return [
            self._with(part)
            for part in compound.split(self._expression, indices_or_sections, self._numbered(axis), even=False)
        ]

    def unstack(self, axis: AxisLike = 0) -> list[Self]:
        return [self._with(part) for part in compound.unstack(self._expression, self._numbered(axis))]

    def patches(self, origins: ArrayLike, shape: Sequence[int], fill: Any = None) -> Self:
        """The stack of the boxes of that shape that start at each row of `origins`, a host array of n x rank.

        With a `fill`, a box may reach outside the tensor.
        """
        if fill is None:
            return self._apply(ops.Patches(origins, shape))
        return self._with(compound.resampled(partial(ops.Patches, origins, shape), [self._expression], fill))

    def resample(
        self,
        matrix: ArrayLike,
        shape: Sequence[int],
        *,
        order: int = 1,
        mode: Mode = "constant",
        fill: Any = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """The result at index i is this tensor at `matrix @ (*i, 1)` along its last axes, one for each row.

        Its other axes are carried along in front. A stack of matrices gives a result for each, along a new first axis.
        """
        make = partial(ops.Resample, matrix, shape, order=order, mode=mode, dtype=dtype)
        return self._with(compound.resampled(lambda own: make(fill=own), [self._expression], fill))

    def resize(self, shape: Sequence[int], *, order: int = 1, dtype: DTypeLike | None = None) -> Self:
        """The same extent in another number of samples. `shape` has a size for each axis; three may change."""
        return self._with(
            compound.resampled(lambda _: ops.Resize(shape, order=order, dtype=dtype), [self._expression], 0)
        )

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
        if any(each.made_from is not None for each in handles.values()):
            text += "\nthe server adds the steps of the derived tensors"
        print(text)
        return text

    def item(self) -> Any:
        """Reads the one value, as a Python number. Only the synchronous client can."""
        return np.asarray(self.reshape(()) if self.shape else self).item()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a tensor of rank 0")
        return self.shape[0]

    def __bool__(self) -> bool:
        """The one value is read."""
        if self.size != 1:
            raise InvalidArgument(f"the truth of {self._expression.info} is ambiguous; use any(), all() or `is None`")
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return isinstance(equal := self == value, Lazy) and bool(equal.any())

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

    def _number(self) -> Any:
        if self.shape:
            raise TypeError(f"only a tensor of rank 0 is a number, and this is {self._expression.info}")
        return np.asarray(self)[()]


L = TypeVar("L", bound=Lazy)


def concatenate(tensors: Sequence[L], axis: AxisLike | None = 0) -> L:
    """NumPy's concatenate, without dtype promotion."""
    tensors = _joinable("concatenate", tensors)
    operands = [(tensor.reshape(-1) if axis is None else tensor)._expression for tensor in tensors]
    return tensors[0]._with(apply(ops.Concatenate(0 if axis is None else tensors[0]._numbered(axis)), operands))


def stack(tensors: Sequence[L], axis: int = 0) -> L:
    """NumPy's stack, without dtype promotion."""
    tensors = _joinable("stack", tensors)
    return tensors[0]._with(compound.stack([tensor._expression for tensor in tensors], axis))


def sample(
    tensors: Sequence[L],
    which: ArrayLike,
    matrices: ArrayLike,
    shape: Sequence[int],
    *,
    order: int = 1,
    mode: Mode = "constant",
    fill: Any = 0,
    dtype: DTypeLike | None = None,
) -> L:
    """The stack of `tensors[which[n]].resample(matrices[n], shape, ...)`. The tensors may differ in size."""
    tensors, options = _joinable("sample", tensors), {"order": order, "mode": mode, "dtype": dtype}
    volumes, given = [tensor._expression for tensor in tensors], ops.Sample(which, matrices, shape)
    try:
        given.check_picks(len(volumes))
        for volume in volumes:
            check_alike(volume.info, volumes[0].info)
    except InvalidArgument as error:
        raise error.within("sample") from None
    picks, has_views = given.which, any(each.op for each in volumes)
    # Every batch should have the same graph. So a job names either all of the tensors, or one for each matrix.
    if len(volumes) > max(len(picks), VOLUMES) or not len(picks):
        volumes, picks = [_named_again(volumes[n]) for n in picks.tolist() or [0]], np.arange(len(picks))
    volumes = [apply(_ALL, [each]) if has_views and not each.op else each for each in volumes]
    tensors[0]._check_one_server("sample", volumes)
    make = partial(ops.Sample, picks, given.matrices, shape, **options)
    return tensors[0]._with(compound.resampled(lambda own: make(fill=own), volumes, fill))


def _named_again(value: Expression) -> Expression:
    """An equal value that is an input of its own, if that moves no more data."""
    if isinstance(value.op, ops.Restride) and not value.operands[0].op:
        return replace(value, operands=(_named_again(value.operands[0]),))
    return replace(value) if isinstance(value.source, Handle) else value


def _joinable(what: str, tensors: Sequence[L]) -> list[L]:
    tensors = list(tensors) if isinstance(tensors, Iterable) else []
    if not tensors or not all(isinstance(each, Lazy) and each._session is tensors[0]._session for each in tensors):
        cure = "wrap an array with client.tensor, and another client's tensor with client.attach"
        raise InvalidArgument(f"{what} takes one or more tensors of one client; {cure}")
    return tensors


def _detached(kind: type[L], info: Any, ref: bytes, device: int, address: str, axes: Any = None, attrs: str = "") -> L:
    """Stored pickles name this function and the class `Tensor`, so neither may move."""
    handle = Handle(None, pb.TensorRef.FromString(ref), device, address, attrs)
    return kind(None, Expression(info, source=handle, labels=axes))
