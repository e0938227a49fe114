"""What a job's message means, in NumPy, einops and TensorStore alone."""

import itertools
import math

import einops
import numpy as np

from benchmarks.fuzz.requests import RESIDENT
from clsched.tensor import DTYPES
from clsched.wire import clsched_pb2 as pb
from tests import oracles

_MAX_ELEMENTS = 1 << 20


class Unknown(Exception):
    """An input is some other tensor, a value on the way is too large for NumPy, or more than one result is right."""


def evaluate(job: pb.Job, resident: np.ndarray) -> list[np.ndarray]:
    if any(not i.HasField("inline") and i.resident != pb.TensorRef(name=RESIDENT) for i in job.inputs):
        raise Unknown
    values = [
        np.frombuffer(i.inline.data, i.inline.info.dtype).reshape(tuple(i.inline.info.shape))
        if i.HasField("inline")
        else resident
        for i in job.inputs
    ]
    for node in job.nodes:
        kind = node.WhichOneof("op")
        values.append(_apply(kind, getattr(node, kind), [values[n] for n in node.operands or [-1]]))
    return [values[output.value if output.HasField("value") else -1] for output in job.outputs or [pb.Output()]]


def _bound(sizes: object) -> None:
    if math.prod(max(1, size) for size in sizes) > _MAX_ELEMENTS:
        raise Unknown


def _apply(kind: str, op: object, operands: list[np.ndarray]) -> np.ndarray:
    x = operands[0]
    match kind:
        case "restride":
            _bound(op.sizes)
            terms = (i.astype(object) * stride for i, stride in zip(np.indices(op.sizes), op.strides, strict=True))
            positions = np.array(sum(terms, op.offset)).astype(int) if 0 not in op.sizes else []
            return np.asarray(x.ravel()[positions]).reshape(tuple(op.shape))
        case "index":
            return x[(*map(_item, op.items),)] if op.items else eval(f"x[{op.text.strip('[] ') or '()'}]", {"x": x})
        case "slice":
            ends = (end if end >= 0 else max(0, size + end + 1) for end, size in zip(op.ends, x.shape, strict=False))
            return x[tuple(itertools.starmap(slice, itertools.zip_longest(op.starts, ends)))]
        case "strided_slice":
            return x[tuple(_strided_item(op, n) for n in range(len(op.starts)))]
        case "permute" | "flip" | "squeeze" | "expand_dims":
            return getattr(np, kind.replace("permute", "transpose"))(x, tuple(op.axes))
        case "reshape":
            return x.reshape(tuple(op.shape))
        case "broadcast":
            _bound(op.shape)
            return np.broadcast_to(x, tuple(op.shape))
        case "tile":
            _bound([*op.reps, *x.shape])
            return np.tile(x, tuple(op.reps))
        case "rearrange":
            return einops.rearrange(x, op.pattern, **op.sizes)
        case "channel_shuffle":
            axis = op.axis if op.HasField("axis") else 1
            _bound([op.groups, *x.shape])
            return x.take(np.arange(x.shape[axis]).reshape(op.groups, x.shape[axis] // op.groups).T.ravel(), axis)
        case "space_to_depth" | "depth_to_space":
            spatial, deep = ["c", "(h y)", "(w x)"], ["(c y x)" if op.mode == "CRD" else "(y x c)", "h", "w"]
            sides = [" ".join(["n", *np.roll(side, -(op.layout == "NHWC"))]) for side in (spatial, deep)]
            return einops.rearrange(
                x, " -> ".join(sides[:: 1 if kind[0] == "s" else -1]), y=op.block_size, x=op.block_size
            )
        case "concatenate":
            return np.concatenate(operands, op.axis)
        case "pad":
            _bound([*x.shape, *(1 + axis.before + axis.after for axis in op.axes)])
            values = [
                [np.frombuffer(v, x.dtype)[0] if v else 0 for v in (a.before_value, a.after_value)] for a in op.axes
            ]
            return np.pad(x, [(a.before, a.after) for a in op.axes], constant_values=values) if x.ndim else x
        case "take":
            shape = tuple(op.indices_shape.shape) if op.HasField("indices_shape") else -1
            return np.take(x, np.array(op.indices, int).reshape(shape), op.axis)
        case "patches":
            count = op.count if op.HasField("count") else len(op.origins) // max(x.ndim, 1)
            _bound([count, *op.shape])
            origins = np.array(op.origins, int).reshape(count, x.ndim)
            boxes = [x[tuple(map(slice, origin, origin + op.shape))] for origin in origins]
            return np.array(boxes, x.dtype).reshape(count, *op.shape)
        case "view":
            return x.copy().view(DTYPES[op.dtype])
    result = np.asarray(_compute(kind, op, x))
    if (result != result).any():  # A NaN may have any payload.
        raise Unknown
    return result


def _compute(kind: str, op: object, x: np.ndarray) -> np.ndarray:
    whole = not oracles.is_float(x.dtype)
    match kind:
        case "astype":
            return oracles.cast(x, DTYPES[op.dtype])
        case "rescale":
            terms = (np.array(values or [usual], float) for values, usual in ((op.scales, 1), (op.offsets, 0)))
            shaped = (t.reshape(tuple(op.shape.shape)) if op.HasField("shape") else t.squeeze() for t in terms)
            return oracles.rescale(x, *shaped, DTYPES[op.dtype or "float32"])
        case "min" | "max" | "sum" if whole:
            return getattr(np, kind)(x, tuple(op.axes.axes) if op.HasField("axes") else None, keepdims=op.keepdims)
        case "downsample" if whole and x.size:
            return oracles.downsample(x.copy(), np.minimum(op.factors, x.shape).tolist(), op.method or "mean")
        case "histogram" if whole and x.dtype != bool and not op.range_dtype:
            return np.histogram(x, op.bins, (op.low, op.high))[0]
    raise Unknown


def _item(item: pb.IndexItem) -> object:
    bounds = (getattr(item.range, name) if item.range.HasField(name) else None for name in ("start", "stop", "step"))
    return {"position": item.position, "range": slice(*bounds), "new_axis": None, "ellipsis": ...}[
        item.WhichOneof("item")
    ]


def _strided_item(op: pb.StridedSlice, n: int) -> object:
    for mask, item in ((op.ellipsis_mask, ...), (op.new_axis_mask, None), (op.shrink_axis_mask, op.starts[n])):
        if mask >> n & 1:
            return item
    return slice(
        None if op.begin_mask >> n & 1 else op.starts[n], None if op.end_mask >> n & 1 else op.ends[n], op.strides[n]
    )
