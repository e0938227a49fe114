"""Operators and graphs to and from messages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from clsched import ops
from clsched.errors import Error, InvalidArgument, brief
from clsched.graph.graph import Node, node_label
from clsched.tensor import TensorInfo
from clsched.view import View
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import decode_quantization, encode_quantization, short

_MAX_TEXT = 1024  # of an index or an einops pattern

# The messages of these have the same fields as the operators.
_PLAIN: dict[str, Any] = {
    op.name: op
    for op in (
        *(ops.Slice, ops.StridedSlice, ops.Permute, ops.Reshape, ops.Flip, ops.Squeeze, ops.ExpandDims, ops.Broadcast),
        *(ops.Tile, ops.ChannelShuffle, ops.SpaceToDepth, ops.DepthToSpace, ops.Concatenate),
    )
}


def encode_op(op: ops.Operator, source: TensorInfo, node: pb.Node) -> None:
    """Takes the operators that expressions hold, in which every view has become a Restride."""
    if isinstance(op, ops.Restride):
        (view, shape, quantization), message = op.selection, node.restride
        message.sizes.extend(view.shape)
        message.strides.extend(view.strides)
        message.offset = 0 if 0 in shape else view.offset
        message.shape.extend(shape)
        if quantization:
            encode_quantization(quantization, message.quantization)
    elif isinstance(op, ops.Concatenate):
        node.concatenate.axis = op.axis
    elif isinstance(op, ops.Pad):
        node.pad.SetInParent()
        for widths, values in op.sides(source):
            node.pad.axes.add(before=widths[0], after=widths[1], before_value=values[0], after_value=values[1])
    elif isinstance(op, ops.Take):
        node.take.indices.extend(op.indices.tolist())
        node.take.axis = op.axis
        node.take.indices_shape.CopyFrom(pb.Reshape(shape=op.shape))
    else:
        raise InvalidArgument(f"a server cannot run the operator {op.name}")


def decode_nodes(serialized: Sequence[bytes], inputs: int) -> list[Node]:
    nodes = []
    for number, node in enumerate(map(pb.Node.FromString, serialized)):
        try:
            nodes.append(Node(_decode_op(node), tuple(node.operands) or (inputs + number - 1,), node.name))
        except Error as error:
            raise error.within(node_label(number, node.name)) from None
    return nodes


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
    indices = np.fromiter(message.indices, np.int64, len(message.indices))
    if message.HasField("indices_shape"):
        shape = TensorInfo(short("take: indices_shape", message.indices_shape.shape), np.int64).shape
        if math.prod(shape) != len(indices):
            raise InvalidArgument(f"take: {len(indices)} indices do not fill shape {brief(shape)}")
        indices = indices.reshape(shape)
    return ops.Take(indices, message.axis)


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
}
