"""Graphs' nodes to and from their messages."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from clsched import ops
from clsched.errors import Error, InvalidArgument, brief
from clsched.graph.graph import Graph, Node, node_label
from clsched.ops.elementwise import Number
from clsched.tensor import DTYPE_NAMES, MAX_BYTES, Array, DType, Shape, TensorInfo
from clsched.view import View
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import decode_dtype, decode_info, decode_quantization, encode_quantization, short

_MAX_TEXT = 1024  # of an index or an einops pattern

# The messages of these have the same fields as the operators.
_PLAIN: dict[str, Any] = {
    op.name: op
    for op in (
        *(ops.Slice, ops.StridedSlice, ops.Permute, ops.Reshape, ops.Flip, ops.Squeeze, ops.ExpandDims, ops.Broadcast),
        *(ops.Tile, ops.ChannelShuffle, ops.SpaceToDepth, ops.DepthToSpace, ops.Concatenate, ops.Downsample),
        ops.Bincount,
    )
}


def encode_op(op: ops.Operator, source: TensorInfo, node: pb.Node) -> None:
    match op:
        case ops.Restride():
            (view, shape, quantization), message = op.selection, node.restride
            message.sizes.extend(view.shape)
            message.strides.extend(view.strides)
            message.offset = 0 if 0 in shape else view.offset
            message.shape.extend(shape)
            if quantization:
                encode_quantization(quantization, message.quantization)
        case ops.Pad():
            node.pad.SetInParent()
            for widths, values in op.sides(source):
                node.pad.axes.add(before=widths[0], after=widths[1], before_value=values[0], after_value=values[1])
        case ops.Take():
            node.take.indices.extend(op.indices.tolist())
            node.take.axis = op.axis
            node.take.indices_shape.CopyFrom(pb.Reshape(shape=op.shape))
        case ops.Patches():
            node.patches.CopyFrom(pb.Patches(origins=op.origins.ravel().tolist(), shape=op.shape, count=op.count))
            if op.fill:
                node.patches.fill.CopyFrom(_encode_number(op.fill))
        case ops.Resample():
            node.resample.CopyFrom(_encode_resample(op))
        case ops.Resize():
            node.resize.CopyFrom(pb.Resize(shape=op.shape, order=op.order, dtype=_name_of(op.dtype)))
        case ops.AsType() | ops.Dequantize() | ops.ViewAs():
            getattr(node, op.name).dtype = DTYPE_NAMES[op.dtype]
        case ops.Rescale():
            scales, offsets = op.pairs.T.tolist()
            node.rescale.CopyFrom(pb.Rescale(scales=scales, offsets=offsets, dtype=DTYPE_NAMES[op.dtype]))
            node.rescale.shape.CopyFrom(pb.Reshape(shape=op.shape))
        case ops.Quantize():
            node.quantize.dtype = DTYPE_NAMES[op.dtype]
            encode_quantization(op.quantization, node.quantize.quantization)
        case ops.Elementwise():
            node.elementwise.function = op.function
            node.elementwise.arguments.extend(map(_encode_number, op.numbers))
        case ops.Quantile():
            node.quantile.CopyFrom(pb.Quantile(q=op.q, q_dtype=op.q_dtype, reduce=_encode_reduce(op)))
            node.quantile.q_shape.CopyFrom(pb.Reshape(shape=op.q_shape))
        case ops.Reducer():
            getattr(node, op.name).CopyFrom(_encode_reduce(op))
        case ops.Index():
            node.index.CopyFrom(pb.Index(items=list(map(_encode_index_item, op.items))))
        case ops.Rearrange():
            node.rearrange.CopyFrom(pb.Rearrange(pattern=op.pattern, sizes=dict(op.sizes)))
        case _ if op.name in _PLAIN:
            message = getattr(node, op.name)
            message.CopyFrom(
                type(message)(**{field.name: getattr(op, field.name) for field in fields(_PLAIN[op.name])})
            )
        case ops.Histogram():
            low, high = op.range
            node.histogram.CopyFrom(pb.Histogram(bins=op.bins, low=low, high=high, range_dtype=op.range_dtype))
        case _:
            raise InvalidArgument(f"a server cannot run the operator {op.name}")


def _encode_index_item(item: Any) -> pb.IndexItem:
    if isinstance(item, slice):
        bounds = {name: getattr(item, name) for name in ("start", "stop", "step") if getattr(item, name) is not None}
        return pb.IndexItem(range={name: max(-MAX_BYTES, min(int(n), MAX_BYTES)) for name, n in bounds.items()})
    if item is None or item is ...:
        return pb.IndexItem(new_axis=True) if item is None else pb.IndexItem(ellipsis=True)
    return pb.IndexItem(position=item)


def _encode_resample(op: ops.Resample) -> pb.Resample:
    message = pb.Resample(shape=op.shape, order=op.order, edge=not op.fill, fill=_encode_number(op.fill))
    message.rows, message.stacked, message.dtype = op.matrix_shape[-2], len(op.matrix_shape) > 2, _name_of(op.dtype)
    message.matrices.extend(op.matrices.ravel().tolist())
    message.which.extend(op.which.tolist() if op.variadic else ())
    return message


def _name_of(dtype: DType | None) -> str:
    return "" if dtype is None else DTYPE_NAMES[dtype]


def _encode_reduce(op: ops.Reducer) -> pb.Reduce:
    axes = None if op.axis is None else pb.Axes(axes=op.axis)
    return pb.Reduce(axes=axes, keepdims=op.keepdims, skip_nan=op.skip_nan, ddof=getattr(op, "ddof", 0))


def _encode_number(number: Number | None) -> pb.Argument:
    if number is None:
        return pb.Argument()
    dtype, exact = number
    if isinstance(exact, str):
        return pb.Argument(real=float.fromhex(exact), dtype=dtype)
    if -1 << 63 <= exact < 1 << 64:
        return (
            pb.Argument(integer=exact, dtype=dtype)
            if exact < 1 << 63
            else pb.Argument(large_integer=exact, dtype=dtype)
        )
    # One just under the least int64 must not be rounded to that.
    return pb.Argument(huge_integer=min(float(exact), math.nextafter(-(2.0**63), -math.inf)) if exact < 0 else exact)


def decode_nodes(serialized: Iterable[bytes], inputs: int) -> list[Node]:
    nodes = []
    for number, node in enumerate(map(pb.Node.FromString, serialized)):
        try:
            nodes.append(Node(_decode_op(node), tuple(node.operands[:]) or (inputs + number - 1,), node.name))
        except Error as error:
            raise error.within(node_label(number, node.name)) from None
    return nodes


def decode_definition(serialized: bytes) -> Graph:
    """It has no names of nodes, which errors would show to all of its readers."""
    message = pb.Definition.FromString(serialized)
    inputs = tuple(map(decode_info, message.inputs))
    nodes = decode_nodes([node.SerializeToString() for node in message.nodes], len(inputs))
    return Graph(inputs, tuple(node._replace(name="") for node in nodes), (len(inputs) + len(nodes) - 1,))


def output_values(job: pb.Job) -> tuple[int, ...]:
    last = len(job.inputs) + len(job.nodes) - 1
    return tuple([output.value if output.HasField("value") else last for output in job.outputs[:]]) or (last,)


def _decode_op(node: pb.Node) -> ops.Operator:
    if (kind := node.WhichOneof("op")) is None:
        raise InvalidArgument("it has no operator, or one that this server does not know")
    message = getattr(node, kind)
    if kind not in _PLAIN:
        return _DECODERS[kind](message)
    arguments = {}
    for field in fields(_PLAIN[kind]):
        value = getattr(message, field.name)
        if not message.DESCRIPTOR.fields_by_name[field.name].has_presence or message.HasField(field.name):
            arguments[field.name] = value if isinstance(value, int | str) else short(f"{kind}: {field.name}", value)
    return _PLAIN[kind](**arguments)  # type: ignore[no-any-return]


def _restride(message: pb.Restride) -> ops.Operator:
    view = View(short("restride: sizes", message.sizes), short("restride: strides", message.strides), message.offset)
    return ops.Restride(ops.Selection(view, short("restride: shape", message.shape), decode_quantization(message)))


def _index(message: pb.Index) -> ops.Operator:
    if not message.items:
        return ops.Index.parse(_text("index", message.text))
    if message.text:
        raise InvalidArgument("index: give the text or the items, not both")
    return ops.Index(tuple(map(_index_item, short("index", message.items))))


def _index_item(item: pb.IndexItem) -> Any:
    match item.WhichOneof("item"):
        case "position":
            return item.position
        case "range":
            bounds = {field.name: value for field, value in item.range.ListFields()}
            return slice(*map(bounds.get, ("start", "stop", "step")))
        case "new_axis":
            return None
        case "ellipsis":
            return ...
    raise InvalidArgument("index: an item is empty")


def _rearrange(message: pb.Rearrange) -> ops.Operator:
    sizes = short("rearrange: sizes", sorted(message.sizes.items()))
    return ops.Rearrange(_text("rearrange", message.pattern), tuple((_text("rearrange", k), n) for k, n in sizes))


def _pad(message: pb.Pad) -> ops.Operator:
    axes = short("pad", message.axes)
    return ops.Pad([(a.before, a.after) for a in axes], [(a.before_value or 0, a.after_value or 0) for a in axes])


def _take(message: pb.Take) -> ops.Operator:
    shape = short("take: indices_shape", message.indices_shape.shape) if message.HasField("indices_shape") else None
    return ops.Take(_array("take", "indices", message.indices, np.int64, shape), message.axis)


def _patches(message: pb.Patches) -> ops.Operator:
    shape = short("patches: shape", message.shape)
    count = message.count if message.HasField("count") else len(message.origins) // max(len(shape), 1)
    origins = _array("patches", "origins", message.origins, np.int64, (count, len(shape)))
    return ops.Patches(origins, shape, _number(message.fill) if message.fill.WhichOneof("number") else None)


def _resample(message: pb.Resample) -> ops.Operator:
    shape = short("resample: shape", message.shape)
    sides = message.rows, len(shape) + 1
    stack = [len(message.matrices) // max(math.prod(sides), 1)] if message.stacked else []
    matrices = _array("resample", "numbers", message.matrices, np.float64, (*stack, *sides))
    fill = _number(message.fill) if message.fill.WhichOneof("number") else 0
    options: dict[str, Any] = _order_and_dtype(message) | {"mode": "edge" if message.edge else "constant", "fill": fill}
    if message.which:
        return ops.Sample(message.which[:], matrices, shape, **options)
    return ops.Resample(matrices, shape, **options)


def _order_and_dtype(message: pb.Resample | pb.Resize) -> dict[str, Any]:
    dtype = decode_dtype(message.dtype) if message.dtype else None
    return {"order": message.order if message.HasField("order") else 1, "dtype": dtype}


def _rescale(message: pb.Rescale) -> ops.Operator:
    shape = short("rescale: shape", message.shape.shape) if message.HasField("shape") else None
    terms = [
        _array("rescale", what, values, np.float64, shape)
        if shape is not None or len(values) > 1
        else (*values, usual)[0]
        for what, values, usual in (("scales", message.scales, 1), ("offsets", message.offsets, 0))
    ]
    return ops.Rescale(*terms, dtype=decode_dtype(message.dtype or "float32"))


def _quantize(message: pb.Quantize) -> ops.Operator:
    if (quantization := decode_quantization(message)) is None:
        raise InvalidArgument("quantize: it needs a quantization")
    return ops.Quantize(quantization, decode_dtype(message.dtype))


def _reduce(kind: type[ops.Reducer], message: pb.Reduce, *first: Any) -> ops.Operator:
    axes = short(f"{kind.name}: axes", message.axes.axes) if message.HasField("axes") else None
    own: dict[str, Any] = {"ddof": message.ddof} if issubclass(kind, ops.Var) else {}
    return kind(*first, axes, keepdims=message.keepdims, skip_nan=message.skip_nan, **own)  # type: ignore[misc,arg-type]


def _quantile(message: pb.Quantile) -> ops.Operator:
    shape = short("quantile: q_shape", message.q_shape.shape) if message.HasField("q_shape") else None
    q = _array("quantile", "values of q", message.q, np.float64, () if shape is None and len(message.q) == 1 else shape)
    if message.q_dtype not in ("", "int64", "float64") or (message.q_dtype == "int64" and not np.isin(q, (0, 1)).all()):
        raise InvalidArgument(f"quantile: {brief(message.q_dtype)} is not a dtype for q")
    return _reduce(
        ops.Quantile, message.reduce, q.astype(message.q_dtype) if message.q_dtype else q if q.shape else float(q)
    )


def _number(message: pb.Argument) -> Any:
    if (kind := message.WhichOneof("number")) is None:
        return ...
    number = getattr(message, kind)
    try:
        number = int(number) if kind == "huge_integer" else number
        with np.errstate(over="ignore"):
            return decode_dtype(message.dtype).type(number) if message.dtype else number
    except (OverflowError, ValueError, TypeError):
        raise InvalidArgument(f"{number} is no {brief(message.dtype or 'integer')}", "BAD_NUMBER") from None


def _histogram(message: pb.Histogram) -> ops.Operator:
    ends: Any = message.low, message.high
    if message.range_dtype:
        ends = ops.Histogram.typed_ends(ends, decode_dtype(message.range_dtype))
    return ops.Histogram(message.bins, ends)


def _array(operator: str, what: str, values: Sequence[float], dtype: type, shape: Shape | None) -> Array:
    """With no shape it is a list."""
    array: Array = np.array(values[:], dtype)
    if shape is not None and math.prod(TensorInfo(shape, dtype).shape) != len(array):
        raise InvalidArgument(f"{operator}: {len(array)} {what} do not fill shape {brief(shape)}")
    return array if shape is None else array.reshape(shape)


def _text(what: str, text: str) -> str:
    if len(text) > _MAX_TEXT:
        raise InvalidArgument(f"{what}: a text of {len(text)} characters is over the limit of {_MAX_TEXT}")
    return text


_DECODERS: dict[str, Callable[[Any], ops.Operator]] = {
    "restride": _restride,
    "index": _index,
    "rearrange": _rearrange,
    "pad": _pad,
    "take": _take,
    "patches": _patches,
    "resample": _resample,
    "resize": lambda message: ops.Resize(short("resize: shape", message.shape), **_order_and_dtype(message)),
    "astype": lambda message: ops.AsType(decode_dtype(message.dtype)),
    "view": lambda message: ops.ViewAs(decode_dtype(message.dtype)),
    "dequantize": lambda message: ops.Dequantize(decode_dtype(message.dtype or "float32")),
    "rescale": _rescale,
    "quantize": _quantize,
    "elementwise": lambda message: ops.Elementwise(
        message.function, *map(_number, short("arguments", message.arguments))
    ),
    **{kind.name: partial(_reduce, kind) for kind in (ops.Min, ops.Max, ops.Sum, ops.Mean, ops.Var, ops.Std)},
    **{kind.name: partial(_reduce, kind) for kind in (ops.ArgMin, ops.ArgMax, ops.AnyOf, ops.AllOf, ops.Median)},
    "quantile": _quantile,
    "histogram": _histogram,
}
