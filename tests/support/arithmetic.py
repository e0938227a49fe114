"""Every elementwise function on a device, against NumPy.

A kernel takes a while to build, so one formula computes many functions, and a row number picks among their bits.
Run as a module, it checks every pair of dtypes on the first device, or one share of the pairs: `SHARE SHARES`.
"""

import asyncio
import itertools
import sys

import ml_dtypes
import numpy as np

from clsched import InvalidArgument, TensorInfo
from clsched.device import open_devices
from clsched.formula import UFUNCS
from tests.support import oracles
from tests.support.arrays import noise
from tests.support.computing import evaluate, lazy
from tests.support.oracles import REAL, is_float

UNARY, BINARY = ([getattr(np, name) for name in sorted(UFUNCS) if getattr(np, name).nin == n] for n in (1, 2))

# OpenCL's bounds, in units of the last place. Any other function is exact.
_ULPS = dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10"], 3) | {"log1p": 2, "cbrt": 2, "arctan2": 6}
_ULPS |= dict.fromkeys(["sin", "cos", "sinh", "cosh", "arcsin", "arccos", "arcsinh", "arccosh", "hypot"], 4)
_ULPS |= dict.fromkeys(["tan", "tanh", "arctan", "arctanh"], 5) | dict.fromkeys(["power", "float_power"], 16)
_ULPS |= dict.fromkeys(["deg2rad", "rad2deg", "radians", "degrees"], 2) | dict.fromkeys(["logaddexp", "logaddexp2"], 8)
_EITHER_ZERO = "minimum", "maximum", "fmin", "fmax", "sign"


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if not is_float(dtype):
        ends = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 100, 2**24 + 1, 2**53 + 1]
        numbers = [ends.min, ends.min + 1, ends.max - 1, ends.max, ends.max // 2 + 1, *small, *(-n for n in small)]
        return np.unique(np.array([n for n in numbers if ends.min <= n <= ends.max], dtype))
    ends = ml_dtypes.finfo(dtype)
    numbers = [
        0,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        7,
        100,
        255.5,
        1e10,
        np.inf,
        ends.max,
        ends.tiny,
        ends.smallest_subnormal,
    ]
    with np.errstate(all="ignore"):
        return np.array([np.nan, *(sign * float(n) for n in numbers for sign in (1, -1))]).astype(dtype)


def operands(*dtypes, seed=0):
    """Every combination of edge values, then any bits, and then ordinary numbers."""
    grids = [grid.ravel() for grid in np.meshgrid(*map(edges, dtypes))]
    rng = np.random.default_rng(seed)
    return [
        np.concatenate([grid, noise((700,), dtype, seed + n), oracles.cast(rng.normal(0, 9, 700), dtype)])
        for n, (grid, dtype) in enumerate(zip(grids, dtypes, strict=True))
    ]


async def all_at_once(device, arrays, functions):
    """Each function's result. It takes a tensor for each array."""
    row, *tensors = lazy(np.arange(len(functions), dtype="u1")[:, None], *arrays)
    results, joined = [function(*tensors) for function in functions], 0
    for number, result in enumerate(results):
        joined = np.where(row == number, result.view(f"u{result.dtype.itemsize}").astype("u8"), joined)
    rows = await evaluate(device, joined)
    return [row.astype(f"u{each.dtype.itemsize}").view(each.dtype) for row, each in zip(rows, results, strict=True)]


def expected_of(function, arrays):
    """With it comes a mask of the elements that NumPy defines."""
    name, defined = function.__name__, np.ones(len(arrays[0]), bool)
    *loop, dtype = function.resolve_dtypes((*(each.dtype for each in arrays), None))
    if name == "power" and not is_float(dtype):
        defined = arrays[1] >= 0
        arrays = [arrays[0], np.where(defined, arrays[1], arrays[1].dtype.type(0))]
    elif name == "reciprocal" and not is_float(dtype):
        defined = arrays[0] != 0
    elif name in ("signbit", "copysign"):  # A conversion need not keep a NaN's sign, and may itself give a NaN.
        defined = ~np.isnan(arrays[-1].astype(loop[-1]))
    elif name in ("fmin", "fmax") and is_float(dtype):  # The C library treats a signalling NaN in its own way.
        arrays = [np.where(np.isnan(each), np.array(np.nan).astype(dtype), each.astype(dtype)) for each in arrays]
    if name not in _ULPS or not is_float(dtype):
        return function(*arrays), defined
    wide = np.longdouble if dtype == np.float64 else np.float64
    exact = function(*(each.astype(own).astype(wide) for each, own in zip(arrays, loop, strict=True)))
    if name.endswith("power"):  # The C library's long double gets -inf ** -(2**63) wrong.
        exact = np.where(np.isinf(arrays[0]), function(*arrays).astype(wide), exact)
    return exact.astype(np.float64 if dtype == np.float64 else np.float32).astype(dtype), defined


@np.errstate(all="ignore")
def check_result(function, arrays, result):
    name, (expected, defined) = function.__name__, expected_of(function, arrays)
    assert result.dtype == expected.dtype, name
    bits = [each.view(f"u{each.itemsize}") for each in (result, expected)]
    right = bits[0] == bits[1]
    if is_float(result.dtype):
        right |= (np.isnan(result) & np.isnan(expected)) | ((result == expected) & (name in _EITHER_ZERO))
        sizes = [abs(each).view(bits[0].dtype) for each in (result, expected)]
        apart = np.where(
            np.signbit(result) == np.signbit(expected), np.maximum(*bits) - np.minimum(*bits), np.maximum(*sizes)
        )
        if name in _ULPS:
            right |= np.isfinite(expected) & (apart <= (_ULPS[name] if result.itemsize >= 4 else 1))
        if name.startswith("logaddexp"):  # Its last addition may cancel.
            right |= abs(result.astype("f8") - expected.astype("f8")) < 4 * ml_dtypes.finfo(result.dtype).eps
    wrong = np.flatnonzero(defined & ~right)[:4]
    assert not len(wrong), (name, [each[wrong] for each in arrays], result[wrong], expected[wrong])


def is_defined(function, dtypes):
    """It also checks that we refuse what NumPy does."""
    try:
        function.resolve_dtypes((*dtypes, None))
    except TypeError:
        try:
            function(*lazy(*(TensorInfo((1,), dtype) for dtype in dtypes)))
        except InvalidArgument:
            return False
        raise AssertionError(f"{function.__name__} takes {dtypes}") from None
    return True


async def check_functions(device, *dtypes, share=slice(None)):
    functions = [each for each in (UNARY if len(dtypes) == 1 else BINARY)[share] if is_defined(each, dtypes)]
    with np.errstate(all="ignore"):
        arrays = operands(*dtypes)
    failures = []
    for function, result in zip(functions, await all_at_once(device, arrays, functions), strict=True):
        try:
            check_result(function, arrays, result)
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n".join(failures)


async def main(share=0, shares=1):
    device = (await open_devices())[0]
    cases = [*((dtype,) for dtype in REAL), *itertools.product(REAL, repeat=2)][share::shares]
    failed = 0
    for dtypes in cases:
        try:
            await check_functions(device, *dtypes)
        except AssertionError as failure:
            failed += 1
            print(*dtypes, failure, flush=True)
    print(f"{device.name}: {failed} of {len(cases)} cases failed")
    return failed


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*map(int, sys.argv[1:]))))
