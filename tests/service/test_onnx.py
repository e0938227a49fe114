"""ONNX's node tests, for the operators and dtypes that we have."""

import functools
import warnings
from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import get_attribute_value, tensor_dtype_to_np_dtype

from clsched.tensor import DTYPES
from clsched_client import InvalidArgument, Quantization, concatenate
from tests.support.arrays import assert_same


@cache
def onnx_cases():
    node_tests = pytest.importorskip("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in node_tests.collect_testcases(None) if len(case.model.graph.node) == 1]


def onnx_slice(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[n], ends[n], 1 if steps is None else steps[n])
    return x[tuple(index)]


def onnx_pad(x, pads, value=0, axes=None, mode=None):
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    crop = [slice(max(0, -before), min(0, after) or None) for before, after in widths]  # ONNX's negative widths
    return x.pad(widths.clip(0), value)[tuple(crop)]


def onnx_split(x, split=None, axis=0, num_outputs=None):
    step = -(-x.shape[axis] // num_outputs)
    return x.split(range(step, x.shape[axis], step) if split is None else np.cumsum(split)[:-1], axis)


ONNX = {
    "Slice": onnx_slice,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(
        [n if n or allowzero else x.shape[a] for a, n in enumerate(shape)]
    ),
    "Concat": lambda *xs, axis: concatenate(xs, axis),
    "Split": onnx_split,
    "Tile": lambda x, reps: x.tile(reps),
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Pad": onnx_pad,
    "SpaceToDepth": lambda x, blocksize, mode=b"DCR": x.space_to_depth(blocksize, mode=mode.decode()),
    "DepthToSpace": lambda x, blocksize, mode=b"DCR": x.depth_to_space(blocksize, mode=mode.decode()),
}


@pytest.mark.slow
def test_onnx_node_tests(blocking):
    seen = set()
    for case in onnx_cases():
        (node,) = case.model.graph.node
        attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type not in ONNX or (node.op_type == "Pad" and attributes.get("mode", b"constant") != b"constant"):
            continue
        for inputs, outputs in case.data_sets:
            if node.op_type == "Split":
                attributes["num_outputs"] = len(outputs)
            data = len(inputs) if node.op_type == "Concat" else 1
            results = ONNX[node.op_type](*map(blocking.tensor, inputs[:data]), *inputs[data:], **attributes)
            for result, expected in zip(
                blocking.read(results if isinstance(results, list) else [results]), outputs, strict=True
            ):
                assert_same(result, expected)
            seen.add(node.op_type)
    assert seen == set(ONNX)


def cases_of(op_type):
    """Each case's name, inputs, attributes and one output."""
    for case in onnx_cases():
        (node,) = case.model.graph.node
        for inputs, outputs in case.data_sets if node.op_type == op_type else ():
            *inputs, output = (
                numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in (*inputs, *outputs)
            )
            attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
            if all(x.dtype in DTYPES.values() for x in (*inputs, output)) and "block_size" not in attributes:
                yield case.name, inputs, attributes, output


def quantization(scale, zero_point=None, axis=1, output_dtype=None):
    zero = np.zeros(scale.size, int) if zero_point is None else zero_point.astype(int).ravel()
    if scale.size == 1:
        return Quantization(scale.item(), zero.item())
    return Quantization(scale.tolist(), zero.tolist(), axis)


def test_quantize_linear(blocking):
    cases = list(cases_of("QuantizeLinear"))
    for _, (x, *terms), attributes, expected in cases:
        dtype = terms[1].dtype if terms[1:] else tensor_dtype_to_np_dtype(attributes.get("output_dtype", 2))
        assert_same(blocking.tensor(x).quantize(quantization(*terms, **attributes), dtype).read(), expected)
    assert len(cases) >= 6


def test_dequantize_linear(blocking):
    cases = list(cases_of("DequantizeLinear"))
    for _, (x, *terms), attributes, expected in cases:
        stored = blocking.tensor(x, quantization=quantization(*terms, **attributes))
        assert_same(stored.dequantize(terms[0].dtype).read(), expected)
    assert len(cases) >= 8


@pytest.mark.parametrize("method", ["min", "max", "sum", "mean"])
def test_reductions(blocking, method):
    cases = list(cases_of(f"Reduce{method.title()}"))
    for name, (x, *axes), attributes, expected in cases:
        axis = tuple(axes[0]) if axes and axes[0].size else () if attributes.get("noop_with_empty_axes") else None
        reduce, keepdims = getattr(blocking.tensor(x), method), bool(attributes.get("keepdims", 1))
        if method in ("min", "max") and not x.size and expected.size:  # As in NumPy, there is no least of nothing.
            with pytest.raises(InvalidArgument):
                reduce(axis, keepdims=keepdims)
        else:
            result = reduce(axis, keepdims=keepdims).read()
            np.testing.assert_allclose(result, expected, 1e-6, 1e-6, err_msg=name, strict=True)
    assert len(cases) >= 8


def folded(function):
    return lambda *xs: functools.reduce(function, xs)


ELEMENTWISE = {
    **{
        name: getattr(np, name.lower())
        for name in ("Add", "Abs", "Sqrt", "Exp", "Log", "Sign", "Floor", "Ceil", "Round")
    },
    **{
        name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Reciprocal", "Where")
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    **{name: getattr(np, name.lower()) for name in ("Less", "Greater", "Equal", "IsNaN")},
    **{name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": getattr(np, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sum": folded(np.add),
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Min": folded(np.minimum),
    "Max": folded(np.maximum),
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "Pow": lambda a, b: (a**b).astype(a.dtype),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else a % b,
    "BitShift": lambda a, b, direction: a << b if direction == b"LEFT" else a >> b,
    "IsInf": lambda x, detect_positive=1, detect_negative=1: (
        np.isinf(x) & np.where(x > 0, *map(bool, (detect_positive, detect_negative)))
    ),
    "ArgMax": lambda x, **attributes: position("argmax", x, **attributes),
    "ArgMin": lambda x, **attributes: position("argmin", x, **attributes),
}


def position(method, x, axis=0, keepdims=1, select_last_index=0):
    found = getattr(x.flip(axis) if select_last_index else x, method)(axis, keepdims=keepdims)
    return x.shape[axis] - 1 - found if select_last_index else found


# Each dtype of each operation is a kernel to build, so the default run takes some of the operations.
@pytest.mark.parametrize(
    "op_type",
    [
        name if name in ("Sub", "Where", "ArgMax") else pytest.param(name, marks=pytest.mark.slow)
        for name in ELEMENTWISE
    ],
)
def test_elementwise_operations(blocking, op_type):
    cases = list(cases_of(op_type))
    for name, inputs, attributes, expected in cases:
        result = ELEMENTWISE[op_type](*map(blocking.tensor, inputs), **attributes).read()
        np.testing.assert_allclose(result, expected, 1e-6 * (expected.dtype.kind == "f"), err_msg=name, strict=True)
    assert cases


@pytest.mark.slow
def test_clip(blocking):
    cases = [case for case in onnx_cases() if case.model.graph.node[0].op_type == "Clip"]
    for case in cases:
        for inputs, (expected,) in case.data_sets:
            given = iter(inputs)
            x, *bounds = (next(given) if name else None for name in case.model.graph.node[0].input)
            assert_same(blocking.tensor(x).clip(*bounds).read(), expected)
    assert len(cases) >= 10
