"""Tensor metadata to and from messages."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.labels import Axis, Labels, attrs_json, parsed_attrs
from clsched.tensor import DTYPE_NAMES, DTYPES, MAX_RANK, DType, Quantization, TensorInfo
from clsched.wire import clsched_pb2 as pb

T = TypeVar("T")

_MAX_LIST = 4 * MAX_RANK  # a folded view may have more axes than its result


def short(what: str, values: Sequence[T]) -> tuple[T, ...]:
    """A list with an entry for each axis. A far longer one is refused before any arithmetic is done on it."""
    if len(values) > _MAX_LIST:
        raise InvalidArgument(f"{what} has {len(values)} entries, and the limit is rank={MAX_RANK}", "LIMIT_RANK")
    return tuple(values[:])


def encode_info(info: TensorInfo, message: pb.TensorInfo) -> None:
    message.shape.extend(info.shape)
    message.dtype = DTYPE_NAMES[info.dtype]
    if info.quantization:
        encode_quantization(info.quantization, message.quantization)


def decode_dtype(name: str) -> DType:
    if (dtype := DTYPES.get(name)) is None:
        raise InvalidArgument(f"unknown dtype {brief(name)}; use one of {', '.join(DTYPES)}", "BAD_DTYPE")
    return dtype


def decode_info(message: pb.TensorInfo) -> TensorInfo:
    dtype = decode_dtype(message.dtype)
    return TensorInfo(short("a shape", message.shape), dtype, decode_quantization(message))


def encode_quantization(quantization: Quantization, message: pb.Quantization) -> None:
    message.scales.extend(np.ravel(quantization.scale).tolist())
    message.zero_points.extend(np.ravel(quantization.zero_point).tolist())
    if quantization.axis is not None:
        message.axis = quantization.axis


def decode_quantization(holder: pb.TensorInfo | pb.Restride | pb.Quantize) -> Quantization | None:
    if not holder.HasField("quantization"):
        return None
    message = holder.quantization
    axis = message.axis if message.HasField("axis") else None
    return Quantization(list(message.scales), list(message.zero_points) or 0, axis)


def encode_labels(labels: Labels, message: pb.Labels) -> None:
    for axis in labels.axes:
        added = message.axes.add()
        if axis:
            added.name, added.spacing, added.origin, added.unit = axis.name, axis.spacing, axis.origin, axis.unit or ""
            added.unplaced = not axis.placed
    if labels.attrs:
        message.attrs = labels.attrs


def decode_labels(message: pb.Labels) -> Labels:
    """For labels that a server has checked."""
    return Labels(tuple(map(_decode_axis, short("a list of axes", message.axes))), message.attrs)


def _decode_axis(axis: pb.Axis) -> Axis | None:
    if not axis.ByteSize():
        return None
    spacing = axis.spacing if axis.HasField("spacing") else 1
    return Axis(axis.name, spacing, axis.origin, axis.unit or None, placed=not axis.unplaced)


def decode_new_labels(message: pb.Labels) -> Labels:
    """For labels that a client gives. Whether the axes fit is for their tensor to tell."""
    axes, attrs = decode_labels(message)
    return Labels(axes, attrs and attrs_json(parsed_attrs(attrs)))
