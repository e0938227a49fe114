"""What the converting and reducing operators mean, in NumPy, ml_dtypes and TensorStore alone."""

import math
import warnings

import ml_dtypes
import numpy as np
import tensorstore

from clsched.tensor import DTYPES
from tests.support.arrays import noise

REAL = [dtype for dtype in DTYPES.values() if dtype.kind != "c"]
REDUCIBLE = [dtype for dtype in REAL if not dtype.name.endswith(("fnu", "fnuz"))]


def is_float(dtype):
    return dtype.kind not in "biu"


def patterns(dtype):
    """Every bit pattern of a narrow dtype. For a wide one: noise, and values at and beside every rounding's edge."""
    if dtype.kind == "b":
        return np.array([False, True] * 20)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        if is_float(dtype):
            halves = np.concatenate([np.arange(0, 1 << 16, 3).astype("u2").view("f2"), np.arange(-600, 600) / 2])
            brains = (np.arange(0, 1 << 17, 5, "u4") << 15).view("f4")
            ties = (np.arange(0, 1 << 20, 37, "u4") << 12).view("f4")
            edges = np.concatenate([halves, brains, ties, 2.0 ** np.arange(-160, 130), -(2.0 ** np.arange(66))]).astype(
                dtype
            )
            edges = [edges, np.nextafter(edges, dtype.type(np.inf)), np.nextafter(edges, dtype.type(-np.inf))]
        else:
            steps = [
                (1 << top) + (k << top - bits) + d
                for top in range(24, 64)
                for bits in (1, 8, 24)
                for k in (0, 1, 3)
                for d in (-1, 0, 1)
            ]
            edges = [
                np.array([sign * n % 2**64 for n in [*steps, *range(600)] for sign in (1, -1)], "u8").astype(dtype)
            ]
    return np.concatenate([*edges, noise((5000,), dtype)])


def sample(shape, dtype, seed=0):
    """Random values whose sums mean something: any integers, and finite floats of both signs."""
    if not is_float(dtype):
        return noise(shape, dtype, seed)
    return (np.random.default_rng(seed).standard_normal(shape) + 0.3).astype(dtype)


def cast(x, dtype):
    with np.errstate(all="ignore"):
        if dtype.kind not in "iu" or not is_float(x.dtype):
            return x.astype(dtype)
        wide, limits = np.trunc(np.nan_to_num(x.astype("f8"), posinf=np.inf, neginf=-np.inf)), np.iinfo(dtype)
        inside = np.where((wide >= limits.min) & (wide < float(limits.max + 1)), wide, 0).astype(dtype)
        return np.where(
            wide >= float(limits.max + 1),
            dtype.type(limits.max),
            np.where(wide < limits.min, dtype.type(limits.min), inside),
        )


def precision(*dtypes):
    return np.float64 if any(d == np.float64 or (d.kind in "iu" and d.itemsize >= 4) for d in dtypes) else np.float32


def saturated(x, dtype):
    if dtype.kind in "iu":
        x = np.rint(x)
    elif is_float(dtype) and dtype.itemsize == 1:
        x = np.clip(x, float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max))
    return cast(np.asarray(x), dtype)


def rescale(x, scale, offset, dtype):
    working = precision(x.dtype, dtype)
    with np.errstate(all="ignore"):
        return saturated(x.astype(working) * np.asarray(scale, working) + np.asarray(offset, working), dtype)


def downsample(x, factors, method):
    if is_float(x.dtype) and x.itemsize == 1 and method in ("min", "max"):  # Some versions begin those with a NaN.
        return downsample(x.astype("f4"), factors, method).astype(x.dtype)
    return tensorstore.downsample(tensorstore.array(x), list(factors), method).read().result()


def assert_equal(result, expected):
    """Bit for bit, but any NaN stands for any other."""
    expected = np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    bits = [np.ascontiguousarray(x).reshape(-1).view(f"u{x.itemsize}") for x in (result, expected)]
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero((bits[0] != bits[1]) & ~((result != result) & (expected != expected)).reshape(-1))
    assert not len(wrong), (len(wrong), wrong[:5], result.reshape(-1)[wrong[:5]], expected.reshape(-1)[wrong[:5]])


def assert_reduced(result, x, method, axis=None, keepdims=False):
    """Exact for integers and extremes. A float sum is within 1e-6 of the sum of magnitudes, and then rounded."""
    with np.errstate(all="ignore"):
        expected = np.asarray(getattr(np, method)(x, axis, keepdims=keepdims))
        if method in ("min", "max") or expected.dtype.kind in "iu":
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_array_equal(
                result.astype("f8") if is_float(x.dtype) else result,
                expected.astype("f8") if is_float(x.dtype) else expected,
            )
            return
        exact, magnitude = (
            getattr(np, method)(v, axis, keepdims=keepdims) for v in (x.astype("f8"), np.abs(x.astype("f8")))
        )
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_near(result, exact, magnitude * (1e-12 if result.dtype == np.float64 else 1e-6))


def assert_near(result, exact, slack):
    with np.errstate(all="ignore"):
        low, high = (np.asarray(bound).astype(result.dtype).astype("f8") for bound in (exact - slack, exact + slack))
        value = result.astype("f8")
        right = (
            ((low <= value) & (value <= high)) | (np.isnan(value) & (np.isnan(low) | np.isnan(high))) | (value == exact)
        )
    assert right.all(), (value[~right][:5], np.asarray(exact)[~right][:5])


def assert_downsampled(result, x, factors, method):
    if method != "mean" or not is_float(x.dtype):
        expected = downsample(x, factors, method)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_array_equal(*(v.astype("f8") if is_float(x.dtype) else v for v in (result, expected)))
    else:
        wide = x.astype("f8")
        assert (result.shape, result.dtype) == (
            tuple(math.ceil(n / f) for n, f in zip(x.shape, factors, strict=True)),
            x.dtype,
        )
        assert_near(result, downsample(wide, factors, method), 1e-6 * downsample(np.abs(wide), factors, method))


def assert_statistic(result, x, name, axes, *first):
    """`name` is that of NumPy's function. Variances and means of floats are compared with those in float64."""
    function, method = getattr(np, name), name.removeprefix("nan")
    if name in ("min", "max", "sum", "mean"):
        return assert_reduced(result, x, name, axes)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        if method.startswith("arg"):
            blocks = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*np.delete(x.shape, axes), -1)
            blocks = blocks.astype("f8") if is_float(x.dtype) else blocks
            empty = np.isnan(blocks).all(-1) & (name != method)
            expected = np.where(empty, -1, function(np.where(empty[..., None], blocks.dtype.type(0), blocks), -1))
        elif method in ("var", "std", "mean", "sum") and is_float(x.dtype):
            exact, scale = (function(each, axes) for each in (x.astype("f8"), abs(x.astype("f8"))))
            assert (result.shape, result.dtype) == (np.shape(exact), x.dtype)
            return assert_near(result, exact, np.maximum(abs(exact), scale) * (1e-12 if x.dtype == "f8" else 1e-6))
        elif method in ("quantile", "median") and not axes:
            expected = function(x[..., None], *first, -1)
        else:
            expected = np.asarray(function(x, *first, axes))
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, 1e-11 if method in ("var", "std") else 0)
    return None
