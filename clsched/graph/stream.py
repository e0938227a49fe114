"""The graph front end after Arm Compute Library's: layers appended to a stream with `<<`, in NumPy's axis order."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from clsched import ops
from clsched.errors import Error, InvalidArgument, brief
from clsched.graph import compound
from clsched.graph.expression import Expression, apply, flatten
from clsched.graph.graph import Graph, node_label
from clsched.tensor import Quantization, TensorInfo


class Layer:
    """A step that a stream can take."""

    def __init__(self, *, name: str | None = None) -> None:
        self.name = "" if name is None else str(name)

    def set_name(self, name: str) -> Self:
        """Names the layer, for errors and for `Stream.branch`."""
        self.name = name
        return self

    def _follow(self, stream: "Stream") -> Expression:
        """The value that the stream is at after this layer."""
        raise NotImplementedError


class Stream:
    """Builds a graph, one layer at a time. Each layer is validated as it is appended.

    `device` is a hint for the client: the index, kind or name of the device to run on.
    """

    def __init__(self, device: int | str | None = None) -> None:
        self._device = device
        self._tail: Expression | None = None
        # A stream and its branches share these.
        self._inputs: list[Expression] = []
        self._outputs: list[Expression] = []
        self._layers: list[Layer] = []
        self._named: dict[str, Expression] = {}

    def __lshift__(self, layer: Layer) -> Self:
        if not isinstance(layer, Layer):
            raise InvalidArgument(f"a stream takes layers, not {brief(layer)}")
        try:
            if layer.name in self._named:
                raise InvalidArgument("another layer has this name")
            self._tail = layer._follow(self)
        except Error as error:
            raise error.within(node_label(len(self._layers), layer.name)) from None
        self._layers.append(layer)
        if layer.name:
            self._named[layer.name] = self._tail
        return self

    def branch(self, name: str | None = None) -> "Stream":
        """A stream of the same graph that goes on from the named layer, or from where this one is now."""
        if name is not None and name not in self._named:
            raise InvalidArgument(f"no layer is named {brief(name)}", "DANGLING_REFERENCE")
        return self._at(self._tail if name is None else self._named[name])

    def split(self, sections: int | Sequence[int], axis: int = 0) -> list["Stream"]:
        """One branch for each part that NumPy's split would give."""
        return [self._at(part) for part in compound.split(self._value(), sections, axis, even=True)]

    def unstack(self, axis: int = 0) -> list["Stream"]:
        """One branch for each position along an axis."""
        return [self._at(part) for part in compound.unstack(self._value(), axis)]

    def finalize(self) -> Graph:
        """The graph, with its inputs and outputs in the order of their layers. With no OutputLayer, the tail is one."""
        outputs = self._outputs or [self._value()]
        return flatten([*self._inputs, *outputs]).graph(outputs, self._device)

    def _at(self, value: Expression | None) -> "Stream":
        branch = copy.copy(self)
        branch._tail = value
        return branch

    def _value(self) -> Expression:
        if self._tail is None:
            raise InvalidArgument("the stream needs an InputLayer first")
        return self._tail


class InputLayer(Layer):
    """Adds an input to the graph and moves the stream to it. Takes a TensorInfo, or a shape and a dtype."""

    def __init__(
        self,
        shape: TensorInfo | Sequence[int],
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._info = shape if isinstance(shape, TensorInfo) else TensorInfo(shape, dtype, quantization)

    def _follow(self, stream: Stream) -> Expression:
        stream._inputs.append(Expression(self._info, name=self.name))
        return stream._inputs[-1]


class OutputLayer(Layer):
    """Makes the stream's value an output of the graph."""

    def _follow(self, stream: Stream) -> Expression:
        stream._outputs.append(stream._value())
        return stream._outputs[-1]


def _values(stream: Stream, branches: Sequence[Stream]) -> list[Expression]:
    if not all(isinstance(branch, Stream) and branch._inputs is stream._inputs for branch in branches):
        raise InvalidArgument("it can join only branches of the stream that it is appended to", "DANGLING_REFERENCE")
    return [branch._value() for branch in branches]


class _JoinLayer(Layer):
    def __init__(self, *branches: Stream, axis: int = 0, name: str | None = None) -> None:
        super().__init__(name=name)
        self._branches, self._axis = branches, axis


class ConcatLayer(_JoinLayer):
    """Moves the stream to the concatenation of some of its branches."""

    def _follow(self, stream: Stream) -> Expression:
        return apply(ops.Concatenate(self._axis), _values(stream, self._branches), self.name)


class StackLayer(_JoinLayer):
    """Moves the stream to some of its branches, stacked along a new axis."""

    def _follow(self, stream: Stream) -> Expression:
        return compound.stack(_values(stream, self._branches), self._axis, self.name)


class OperatorLayer(Layer):
    """Applies any operator to the stream's value, and to those of some branches if it takes several tensors."""

    def __init__(self, op: ops.Operator, *branches: Stream, name: str | None = None) -> None:
        super().__init__(name=name)
        self._op, self._branches = op, branches

    def _follow(self, stream: Stream) -> Expression:
        return apply(self._op, _values(stream, [stream, *self._branches]), self.name)


class ElementwiseLayer(Layer):
    """Takes the arguments of Elementwise. `...` is the stream's value, and a branch is its own.

    If no argument is `...` and one is missing, the stream's value comes first, as in `ElementwiseLayer("add", 1)`.
    """

    def __init__(self, function: str | np.ufunc, *arguments: Any, name: str | None = None) -> None:
        super().__init__(name=name)
        if len(arguments) < len(ops.Elementwise(function).numbers) and not any(each is ... for each in arguments):
            arguments = ..., *arguments
        self._op = ops.Elementwise(function, *[... if isinstance(each, Stream) else each for each in arguments])
        self._tensors = [each for each in arguments if each is ... or isinstance(each, Stream)]

    def _follow(self, stream: Stream) -> Expression:
        return apply(self._op, _values(stream, [stream if each is ... else each for each in self._tensors]), self.name)


class BincountLayer(OperatorLayer):
    """Counts the stream's labels, or sums a branch's weights for each."""

    def __init__(self, length: int, weights: Stream | None = None, *, name: str | None = None) -> None:
        super().__init__(ops.Bincount(length), *([] if weights is None else [weights]), name=name)


class SampleLayer(Layer):
    """Moves the stream to a Sample of some of its branches. The other arguments are that operator's."""

    def __init__(self, branches: Sequence[Stream], *args: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name)
        self._branches, self._op = branches, ops.Sample(*args, **options)

    def _follow(self, stream: Stream) -> Expression:
        return apply(self._op, _values(stream, self._branches), self.name)


def _layer(operator: Callable[..., ops.Operator]) -> Callable[..., Layer]:
    def layer(*args: Any, name: str | None = None, **kwargs: Any) -> Layer:
        return OperatorLayer(operator(*args, **kwargs), name=name)

    layer.__doc__ = f"Takes the arguments of {operator.__name__}, and `name`.\n\n{operator.__doc__}"
    return layer


SliceLayer = _layer(ops.Slice)
StridedSliceLayer = _layer(ops.StridedSlice)
PermuteLayer = _layer(ops.Permute)
ReshapeLayer = _layer(ops.Reshape)
FlipLayer = _layer(ops.Flip)
TileLayer = _layer(ops.Tile)
PadLayer = _layer(ops.Pad)
TakeLayer = _layer(ops.Take)
ChannelShuffleLayer = _layer(ops.ChannelShuffle)
SpaceToDepthLayer = _layer(ops.SpaceToDepth)
DepthToSpaceLayer = _layer(ops.DepthToSpace)
PatchesLayer = _layer(ops.Patches)
ResampleLayer = _layer(ops.Resample)
ResizeLayer = _layer(ops.Resize)
AsTypeLayer = _layer(ops.AsType)
RescaleLayer = _layer(ops.Rescale)
QuantizeLayer = _layer(ops.Quantize)
DequantizeLayer = _layer(ops.Dequantize)
ViewAsLayer = _layer(ops.ViewAs)
MinLayer = _layer(ops.Min)
MaxLayer = _layer(ops.Max)
SumLayer = _layer(ops.Sum)
MeanLayer = _layer(ops.Mean)
VarLayer = _layer(ops.Var)
StdLayer = _layer(ops.Std)
ArgMinLayer = _layer(ops.ArgMin)
ArgMaxLayer = _layer(ops.ArgMax)
AnyOfLayer = _layer(ops.AnyOf)
AllOfLayer = _layer(ops.AllOf)
MedianLayer = _layer(ops.Median)
QuantileLayer = _layer(ops.Quantile)
DownsampleLayer = _layer(ops.Downsample)
HistogramLayer = _layer(ops.Histogram)

if not TYPE_CHECKING:  # Type checkers export every name that this module defines.
    __all__ = ["Stream", *(name for name in dir() if name[0] != "_" and name[1:].endswith("Layer"))]
