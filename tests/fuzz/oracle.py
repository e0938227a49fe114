"""What a job's message means, in NumPy, einops and TensorStore alone."""

import itertools
import math
import posixpath
import re
import warnings
from collections.abc import Sequence

import einops
import numpy as np

from clsched.tensor import DTYPES
from clsched.wire import clsched_pb2 as pb
from tests.fuzz.fixtures import FILES, RESIDENT, TENSORS
from tests.support import oracles
from tests.support.resampling import resampled

_MAX_ELEMENTS = 1 << 20
_REDUCTIONS = "min", "max", "sum", "mean", "var", "std"


class Unknown(Exception):
    """An input is some other tensor, a value on the way is too large for NumPy, or more than one result is right."""


@np.errstate(all="ignore")
def check(job: pb.Job, results: Sequence[pb.OutputResult], streamed: bytes = b"") -> list[str]:
    """Raises if a result is wrong. Gives the job's kinds of input and operator, or none if NumPy cannot tell."""
    numbers = [output.value if output.HasField("value") else -1 for output in job.outputs or [pb.Output()]]
    assert len(results) == len(numbers), "the job has another number of outputs"
    try:
        values = [_input(each, streamed) for each in job.inputs]
        quantizations = [_info(each).quantization for each in job.inputs]
        for count, node in enumerate(job.nodes, 1):
            op, first = getattr(node, kind := node.WhichOneof("op")), (node.operands or [-1])[0]
            if kind == "dequantize":
                values.append(_dequantize(values[first], quantizations[first], op.dtype))
            elif count == len(job.nodes) and kind in _REDUCTIONS and numbers == [-1]:
                _check_reduced(kind, op, values[first], results[0])
                break
            else:
                values.append(_apply(kind, op, [values[n] for n in node.operands or [-1]]))
            quantizations.append(op.quantization if kind == "quantize" else None)
        else:
            for result, number in zip(results, numbers, strict=True):
                _check_equal(result, values[number])
    except Unknown:
        return []
    return [each.WhichOneof("source") for each in job.inputs] + [node.WhichOneof("op") for node in job.nodes]


def _check_equal(result: pb.OutputResult, expected: np.ndarray) -> None:
    """A Pipeline's result has no info, and one that was kept has no data."""
    if result.HasField("info"):
        assert (tuple(result.info.shape), DTYPES[result.info.dtype]) == (expected.shape, expected.dtype), "wrong info"
    assert result.data == (b"" if result.HasField("kept") else expected.tobytes()), f"wrong data, not {expected}"


def _check_reduced(kind: str, op: pb.Reduce, x: np.ndarray, result: pb.OutputResult) -> None:
    """A float sum is right within a tolerance."""
    if not result.HasField("info") or result.HasField("kept") or not x.size:
        raise Unknown
    if (op.skip_nan and oracles.is_float(x.dtype)) or (
        kind in ("var", "std") and (x.itemsize > 4 or x.dtype.kind not in "iu")
    ):
        raise Unknown
    if oracles.is_float(x.dtype) and not (abs(x.astype("f8")) < 1e30).all():  # It may overflow in one order only.
        raise Unknown
    found = np.frombuffer(result.data, DTYPES[result.info.dtype]).reshape(tuple(result.info.shape))
    if kind in ("var", "std"):
        with warnings.catch_warnings(action="ignore"):
            expected = getattr(np, kind)(x, _axes(op), ddof=op.ddof, keepdims=op.keepdims)
        np.testing.assert_allclose(found, expected, 1e-9, strict=True)
    else:
        oracles.assert_reduced(found, x, kind, _axes(op), op.keepdims)


def _axes(op: pb.Reduce) -> tuple[int, ...] | None:
    return tuple(op.axes.axes) if op.HasField("axes") else None


def _info(given: pb.Input) -> pb.TensorInfo:
    return (
        given.streamed
        if given.HasField("streamed")
        else (given.zeros if given.HasField("zeros") else given.inline).info
    )


def _input(given: pb.Input, streamed: bytes) -> np.ndarray:
    kind, info = given.WhichOneof("source"), _info(given)
    if kind in ("inline", "streamed", "zeros"):
        _bound(info.shape)
        shape, dtype = tuple(info.shape), DTYPES[info.dtype]
        if kind == "zeros":
            return np.zeros(shape, dtype)
        array = np.frombuffer(given.inline.data or streamed * (0 not in shape), dtype).reshape(shape)
        if dtype == np.bool_ and (array.view("u1") > 1).any():  # NumPy does not define what such a byte means.
            raise Unknown
        return array
    if kind in ("file", "opened"):
        path = posixpath.normpath(getattr(given, kind).path)
        assert path in FILES, "a file was read that is not under the data root"
        return FILES[path]
    if given.resident.name == RESIDENT and not given.resident.id:
        return TENSORS[RESIDENT]
    raise Unknown


def _terms(quantization: pb.Quantization, rank: int) -> tuple[np.ndarray, np.ndarray]:
    shape = [-1 if quantization.HasField("axis") and axis == quantization.axis % rank else 1 for axis in range(rank)]
    scales, zero_points = np.array(quantization.scales, "f4"), np.array(quantization.zero_points or [0], "f4")
    return scales.reshape(shape), zero_points.reshape(shape)


def _dequantize(x: np.ndarray, quantization: pb.Quantization | None, dtype: str) -> np.ndarray:
    """This oracle does not follow a quantization through other operators."""
    if not quantization or x.dtype.kind not in "iu" or x.itemsize > 2 or dtype not in ("", "float32"):
        raise Unknown
    scales, zero_points = _terms(quantization, x.ndim)
    return np.asarray((x.astype("f4") - zero_points) * scales)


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
            return x[(*map(_item, op.items),)] if op.items else index(x, op.text)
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
        case "patches" if not op.HasField("fill"):
            count = op.count if op.HasField("count") else len(op.origins) // max(x.ndim, 1)
            _bound([count, *op.shape])
            origins = np.array(op.origins, int).reshape(count, x.ndim)
            boxes = [x[tuple(map(slice, origin, origin + op.shape))] for origin in origins]
            return np.array(boxes, x.dtype).reshape(count, *op.shape)
        case "view":
            return x.copy().view(DTYPES[op.dtype])
    result = np.asarray(_compute(kind, op, *operands))
    if (result != result).any():  # A NaN may have any payload.
        raise Unknown
    return result


def _compute(kind: str, op: object, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    whole = not oracles.is_float(x.dtype)
    match kind:
        case "astype":
            return oracles.cast(x, DTYPES[op.dtype])
        case "rescale":
            terms = (np.array(values or [usual], float) for values, usual in ((op.scales, 1), (op.offsets, 0)))
            shaped = (t.reshape(tuple(op.shape.shape)) if op.HasField("shape") else t.squeeze() for t in terms)
            return oracles.rescale(x, *shaped, DTYPES[op.dtype or "float32"])
        case "quantize" if x.dtype == np.float32 and op.dtype in ("int8", "uint8", "int16", "uint16"):
            scales, zero_points = _terms(op.quantization, x.ndim)
            return oracles.cast(np.rint(x / scales) + zero_points, DTYPES[op.dtype])
        case "min" | "max" | "sum" | "any" | "all" if whole:
            return getattr(np, kind)(x, _axes(op), keepdims=op.keepdims)
        case "argmin" | "argmax" if whole and len(op.axes.axes) == 1:
            return getattr(np, kind)(x, op.axes.axes[0], keepdims=op.keepdims)
        case "median" if x.dtype == np.uint8 and x.size:
            return np.median(x, _axes(op), keepdims=op.keepdims)
        case "quantile" if x.dtype == np.uint8 and x.size and len(op.q) == 1 and not (op.q_dtype or op.q_shape.shape):
            return np.quantile(x, op.q[0], _axes(op.reduce), keepdims=op.reduce.keepdims)
        case "bincount" if x.dtype == np.uint8 and not others:
            _bound([op.length])
            return np.bincount(x.ravel(), minlength=op.length)[: op.length]
        case "elementwise" if (
            whole and not others and op.function in ("subtract", "floor_divide", "less", "right_shift")
        ):
            if len(op.arguments) == 2 and all(
                not a.dtype and a.WhichOneof("number") in (None, "integer") for a in op.arguments
            ):
                return getattr(np, op.function)(*(a.integer if a.HasField("integer") else x for a in op.arguments))
        case "resample" if x.dtype == np.uint8 and x.size and not (op.stacked or op.dtype or op.HasField("fill")):
            _bound([*op.shape, *x.shape])
            matrix, order = np.reshape(op.matrices, (op.rows, -1)), op.order if op.HasField("order") else 1
            if not (matrix * 4 % 1).any() and abs(matrix).max() < 1000:  # Then float32 works exactly too.
                mode = "edge" if op.edge else "constant"
                return np.rint(resampled(x, matrix, tuple(op.shape), order, mode)).astype(x.dtype)
        case "resize" if op.HasField("order") and not op.order and not op.dtype:
            _bound(op.shape)
            return x[
                np.ix_(
                    *((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(x.shape, op.shape, strict=True))
                )
            ]
        case "downsample" if whole and x.size:
            return oracles.downsample(x.copy(), np.minimum(op.factors, x.shape).tolist(), op.method or "mean")
        case "histogram" if whole and x.dtype != bool and not op.range_dtype:
            return np.histogram(x, op.bins, (op.low, op.high))[0]
    raise Unknown


def index(x: np.ndarray, text: str) -> np.ndarray:
    """The server reads more spellings than Python does."""
    if not re.fullmatch(r"([-0-9:,. ]|None)*", text):
        raise Unknown
    try:
        return np.asarray(eval(f"x[{text.strip() or '()'}]", {"x": x}))
    except SyntaxError:
        raise Unknown from None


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
