"""Random steps of a graph, each on a tensor and on the array that it should equal."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from clsched.tensor import DTYPES
from clsched_client import concatenate, stack
from tests.support import oracles
from tests.support.resampling import resampled, turned

_FORMULAS = [lambda a, b, n: a * n - b, lambda a, b, n: np.where(a > b, a // n, b)]


@st.composite
def regroupings(draw, shape):
    """Another shape of the same size."""
    if 0 in shape:
        return draw(st.permutations(shape))
    sizes, left = [], int(np.prod(shape, dtype=int))
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    return draw(st.permutations([*sizes, draw(st.sampled_from([left, -1]))]))


def compute(draw, tensor, array):
    """One random operator that computes. It ends in the dtype that it began with, so that any two values can join."""
    axis, dtype = draw(st.integers(-array.ndim, array.ndim - 1)), array.dtype
    other = DTYPES[draw(st.sampled_from(["int8", "uint16", "int32", "float16", "bfloat16", "float32", "float64"]))]
    kinds = ["astype", "rescale", "reduce", "downsample", "histogram", "patches", "view", "formula", "formula", "rank"]
    match draw(st.sampled_from([*kinds, "resample"])):
        case "resample" if draw(st.booleans()):
            sizes = array.shape[-2:]
            shape, options = sizes[::-1], {"order": 0, "mode": draw(st.sampled_from(["constant", "edge"])), "fill": 5}
            matrix = turned(np.random.default_rng(draw(st.integers(0, 9))), sizes, shape)
            numbers = resampled(np.arange(array.size).reshape(array.shape), matrix, shape, **options | {"fill": -1})
            tensor, array = (
                tensor.resample(matrix, shape, **options),
                np.append(array, dtype.type(5))[numbers.astype(int)],
            )
        case "resample":
            origins = [[draw(st.integers(-2, 2)) for _ in array.shape] for _ in range(2)]
            padded = np.pad(array, 2, constant_values=3)
            boxes = [padded[tuple(map(slice, at, at + array.shape))] for at in np.add(origins, 2)]
            tensor, array = tensor.patches(origins, array.shape, fill=3), np.stack(boxes)
        case "formula":
            formula, number = draw(st.sampled_from(_FORMULAS)), draw(st.integers(1, 9))
            last = (*[slice(None)] * (axis % array.ndim), slice(-1, None))
            partner = draw(st.sampled_from([np.flip, lambda x: x[last], lambda x: x.max(axis, keepdims=True)]))
            with np.errstate(all="ignore"):
                tensor, array = (formula(each, partner(each), number) for each in (tensor, array))
        case "rank" if draw(st.booleans()):
            tensor, array = (each.argmax(axis, keepdims=True) for each in (tensor, array))
        case "rank":
            tensor, array = tensor.median(axis, keepdims=True), np.median(array, axis, keepdims=True)
        case "astype":
            tensor, array = tensor.astype(other), oracles.cast(array, other)
        case "rescale":
            scale = np.linspace(-1, 2, array.shape[axis]).reshape(-1, *[1] * (array.ndim - 1 - axis % array.ndim))
            tensor, array = tensor.rescale(scale, 3, dtype=other), oracles.rescale(array, scale, 3, other)
        case "reduce":
            method, keepdims = draw(st.sampled_from(["min", "max", "sum"])), array.ndim == 1 or draw(st.booleans())
            tensor, array = (getattr(each, method)(axis, keepdims=keepdims) for each in (tensor, array))
        case "downsample":
            factors = [draw(st.integers(1, 4)) for _ in array.shape]
            method = draw(st.sampled_from(["mean", "min", "max", "mode", "stride"]))
            tensor, array = tensor.downsample(factors, method), oracles.downsample(array.copy(), factors, method)
        case "histogram":
            tensor, array = tensor.histogram(5, (-100, 200)), np.histogram(array, 5, (-100, 200))[0]
        case "patches":
            shape = [draw(st.integers(1, size)) for size in array.shape]
            origins = [[draw(st.integers(0, n - s)) for n, s in zip(array.shape, shape, strict=True)] for _ in range(3)]
            boxes = [array[tuple(map(slice, origin, np.add(origin, shape)))] for origin in origins]
            tensor, array = tensor.patches(origins, shape), np.stack(boxes)
        case "view":
            tensor, array = tensor.view("uint8"), array.copy().view("uint8")
    return tensor.astype(dtype), oracles.cast(array, dtype)


def grow(draw, tensor, array, values):
    """One random operator, on a tensor and on its array."""
    axis = draw(st.integers(-array.ndim, array.ndim - 1))
    size = array.shape[axis]
    match draw(
        st.sampled_from(
            ["index", "permute", "reshape", "join", "stack", "pad", "tile", "flip", "take", "split", "broadcast"]
        )
    ):
        case "index":
            index = draw(hnp.basic_indices(array.shape, min_dims=1, max_dims=5, allow_newaxis=True))
            return tensor[index], array[index]
        case "permute":
            axes = draw(st.permutations(range(array.ndim)))
            return tensor.permute(axes), array.transpose(axes)
        case "reshape":
            shape = draw(regroupings(array.shape))
            return tensor.reshape(shape), array.reshape(shape)
        case "join":
            fitting = [
                v
                for v in values
                if v[1].ndim == array.ndim
                and np.delete(v[1].shape, axis).tolist() == np.delete(array.shape, axis).tolist()
            ]
            tensors, arrays = zip(*draw(st.lists(st.sampled_from(fitting), min_size=1, max_size=3)), strict=True)
            return concatenate([tensor, *tensors], axis), np.concatenate([array, *arrays], axis)
        case "stack":
            return stack([tensor, tensor.flip()], axis), np.stack([array, np.flip(array)], axis)
        case "pad":
            widths, constants = (
                draw(hnp.arrays(int, (array.ndim, 2), elements=st.integers(0, top))) for top in (2, 99)
            )
            return tensor.pad(widths, constants), np.pad(array, widths, constant_values=constants)
        case "tile":
            reps = draw(st.lists(st.integers(1, 3), max_size=3))
            return tensor.tile(reps), np.tile(array, reps)
        case "flip":
            return tensor.flip(axis), np.flip(array, axis)
        case "take" if size:
            indices = draw(
                hnp.arrays(int, hnp.array_shapes(max_dims=2, max_side=4), elements=st.integers(-size, size - 1))
            )
            return tensor.take(indices, axis), array.take(indices, axis)
        case "split":
            return tensor.array_split(3, axis)[1], np.array_split(array, 3, axis)[1]
    return tensor.expand_dims(0).broadcast_to((2, *array.shape)), np.broadcast_to(array, (2, *array.shape))
