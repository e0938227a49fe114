"""Operators to their messages."""

from clsched import ops
from clsched.errors import InvalidArgument
from clsched.tensor import DTYPE_NAMES, TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import encode_quantization


def encode_op(op: ops.Operator, source: TensorInfo, node: pb.Node) -> None:
    """Takes the operators that expressions hold, in which every view has become a Restride."""
    match op:
        case ops.Restride():
            (view, shape, quantization), message = op.selection, node.restride
            message.sizes.extend(view.shape)
            message.strides.extend(view.strides)
            message.offset = 0 if 0 in shape else view.offset
            message.shape.extend(shape)
            if quantization:
                encode_quantization(quantization, message.quantization)
        case ops.Concatenate():
            node.concatenate.axis = op.axis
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
        case ops.AsType() | ops.Dequantize() | ops.ViewAs():
            getattr(node, op.name).dtype = DTYPE_NAMES[op.dtype]
        case ops.Rescale():
            scales, offsets = op.pairs.T.tolist()
            node.rescale.CopyFrom(pb.Rescale(scales=scales, offsets=offsets, dtype=DTYPE_NAMES[op.dtype]))
            node.rescale.shape.CopyFrom(pb.Reshape(shape=op.shape))
        case ops.Quantize():
            node.quantize.dtype = DTYPE_NAMES[op.dtype]
            encode_quantization(op.quantization, node.quantize.quantization)
        case ops.Reducer():
            axes = None if op.axis is None else pb.Axes(axes=op.axis)
            getattr(node, op.name).CopyFrom(pb.Reduce(axes=axes, keepdims=op.keepdims))
        case ops.Downsample():
            node.downsample.CopyFrom(pb.Downsample(factors=op.factors, method=op.method))
        case ops.Histogram():
            low, high = op.range
            node.histogram.CopyFrom(pb.Histogram(bins=op.bins, low=low, high=high, range_dtype=op.range_dtype))
        case _:
            raise InvalidArgument(f"a server cannot run the operator {op.name}")
