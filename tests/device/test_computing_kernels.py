"""The generated kernels, in both families, against NumPy, ml_dtypes and TensorStore."""

import itertools
import shutil
import subprocess
import sys
from operator import methodcaller

import numpy as np
import pytest

from clsched import ArgMax, ArgMin, Broadcast, Downsample, Histogram, Max, Mean, Median, Min, Quantile, Std, Sum, Var
from clsched.tensor import DTYPES
from tests.support import arithmetic, computing, oracles
from tests.support.arrays import assert_same, noise
from tests.support.computing import check_conversion, check_histogram, check_reduction, evaluate, lazy, run
from tests.support.oracles import REAL, REDUCIBLE, assert_equal, is_float


def sampled(cases, count, seed=0):
    """Each case builds kernels of its own, so the default run takes only so many."""
    cases = [each if isinstance(each, tuple) else (each,) for each in cases]
    quick = np.random.default_rng(seed).permutation(len(cases))[:count]
    return [pytest.param(*case, marks=[] if n in quick else pytest.mark.slow) for n, case in enumerate(cases)]


@pytest.mark.parametrize("source", sampled(REAL, 4), ids=str)
async def test_every_bit_pattern_converts_to_every_dtype(device, source):
    array, conversions = oracles.patterns(source), []
    for result in REAL:
        conversions.append((methodcaller("astype", result), oracles.cast(array, result)))
        for terms in ((1, 0), (-0.37, 100.5)):
            conversions.append((methodcaller("rescale", *terms, dtype=result), oracles.rescale(array, *terms, result)))
    calls, expected = zip(*conversions, strict=True)
    for pair in zip(await arithmetic.all_at_once(device, [array], calls), expected, strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize("dtype", sampled(REAL, 3, seed=1), ids=str)
async def test_every_function_of_one_dtype(device, dtype):
    await arithmetic.check_functions(device, dtype)
    await arithmetic.check_functions(device, dtype, dtype)


MIXED = [("uint64", "int64"), ("int8", "uint8"), ("uint16", "float32"), ("bool", "int32"), ("float16", "bfloat16")]


@pytest.mark.parametrize(("first", "second"), sampled([*MIXED, ("int64", "uint64"), ("uint32", "float16")], 2))
async def test_every_function_of_two_dtypes(device, first, second):
    await arithmetic.check_functions(device, DTYPES[first], DTYPES[second])


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        pytest.param("f4", lambda x, y: np.where(x < y, np.copysign(x, y), y), id="the sign's source"),
        pytest.param("f4", lambda x, y: np.where(x < y, np.copysign(x + y, y), x + y), id="the magnitude"),
        pytest.param("u2", np.power, id="an odd power"),
    ],
)
async def test_a_choice_between_a_copied_sign_and_its_operand(device, dtype, formula):
    """Each has a kernel to itself, since LLVM's fault shows only where a constant has one use."""
    x, y = np.random.default_rng(0).choice([-7, -3, -2, -1, 1, 2, 3, 7], (2, 256))
    x, y = x.astype(dtype), y.astype("f4")
    result = await computing.evaluate(device, formula(*computing.lazy(x, y)))
    np.testing.assert_allclose(result, formula(x, y), 1e-6)


@pytest.mark.parametrize("method", [None, "max", "sum", "argmin", "std"])
@pytest.mark.parametrize(
    "dtypes", [("u2", "f4", "f4"), pytest.param(("i1", "i4", "u1"), marks=pytest.mark.slow)], ids=str
)
async def test_random_layouts_of_several_operands(device, dtypes, method):
    rng = np.random.default_rng(0)
    for count in [40, 3000, 200_000] * (8 if device.program.target.family == "cpu" else 2):
        await computing.check_formula(device, rng, dtypes, count, method)


STATISTICS = [
    *itertools.product(["u1", "i4", "u8", "f4"], [ArgMax, ArgMin, Var], [False]),
    *itertools.product(["f2", "f8"], [ArgMin, Min, Sum, Mean, Std], [True]),
    *itertools.product(["u2", "i8", "f4"], [Quantile, Median], [False]),
    *itertools.product(["f8"], [Quantile, Median, ArgMax, Max], [True]),
]


@pytest.mark.parametrize(("dtype", "kind", "skip_nan"), sampled(STATISTICS, 8))
async def test_random_layouts_of_statistics(device, dtype, kind, skip_nan):
    rng = np.random.default_rng(1)
    for count in [40, 3000, 60_000] * 3:
        await computing.check_statistic(device, rng, dtype, kind, count, skip_nan)


@pytest.mark.parametrize(("dtype", "skip_nan"), sampled([("u2", False), ("f4", True), ("i8", False), ("f2", False)], 1))
async def test_quantiles_digit_by_digit(device, dtype, skip_nan):
    rng = np.random.default_rng(2)
    for _ in range(5):
        await computing.check_statistic(device, rng, dtype, Quantile, 200, skip_nan, short_block=0)


@pytest.mark.parametrize("dtype", sampled(["u1", "i2", "u8", "f4"], 2))
async def test_modes(device, dtype):
    rng = np.random.default_rng(3)
    for count in [40, 3000, 60_000] * 3:
        await computing.check_mode(device, rng, dtype, count)


async def test_modes_of_long_blocks_and_of_the_short_ones_at_their_edges(device):
    labels, factors = np.random.default_rng(0).integers(7, size=(43, 62), dtype="u1"), (20, 30)
    oracles.assert_downsampled(await run(device, labels, Downsample(factors, "mode")), labels, factors, "mode")


@pytest.mark.parametrize(("dtype", "weights"), sampled([("u1", None), ("i8", None), ("i2", "f4"), ("u4", "i1")], 2, 3))
async def test_bincounts(device, dtype, weights):
    rng = np.random.default_rng(4)
    for count in [40, 3000, 300_000] * 2:
        await computing.check_bincount(device, rng, dtype, count, weights)


@pytest.mark.parametrize(("dtype", "centre"), [("f4", 1e6), ("f8", 1e12)])
async def test_a_variance_is_accurate_far_from_zero_and_after_an_outlier(device, dtype, centre):
    array = (centre + np.random.default_rng(0).standard_normal((3000, 40))).astype(dtype)
    array[0, ::2] = 0
    for axis in (0, None):
        exact = (array.astype(np.longdouble) - centre).var(axis)
        np.testing.assert_allclose(await run(device, array, Var(axis)), exact, 1e-7 if dtype == "f4" else 1e-11)


@pytest.mark.parametrize("sizes", sampled([(pair,) for pair in itertools.product([1, 2, 4, 8], repeat=2)], 4), ids=str)
async def test_random_layouts_convert(device, sizes):
    rng = np.random.default_rng(sizes)
    source, result = (rng.choice([dtype for dtype in REAL if dtype.itemsize == size]) for size in sizes)
    for count in [300, 5000, 60_000] * 6:
        await check_conversion(device, rng, source, result, count)


@pytest.mark.parametrize("dtype", sampled(REDUCIBLE, 5), ids=str)
async def test_random_layouts_reduce(device, dtype):
    rng = np.random.default_rng(REAL.index(dtype))
    for count, method in itertools.product([40, 3000, 50_000, 700_000] * 2, ["min", "max", "sum", "mean"]):
        await check_reduction(device, rng, dtype, method, count)


@pytest.mark.parametrize("dtype", sampled(REAL, 5), ids=str)
async def test_random_layouts_count(device, dtype):
    rng = np.random.default_rng(REAL.index(dtype))
    for count in [40, 3000, 300_000] * 3:
        await check_histogram(device, rng, dtype, count)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "uint64", "float32", "float64"])
@pytest.mark.parametrize(
    ("bins", "ends"),
    [(256, (0, 65536)), (100, (0, 4096)), (3, (-1e30, 1e30)), (49, (1e6, 1e6 + 7)), (7, (5, 5)), (2, (7e19, 8e19))],
)
async def test_values_at_and_beside_the_edges_of_bins(device, dtype, bins, ends):
    dtype = DTYPES[dtype]
    edges = np.histogram_bin_edges(np.empty(0, dtype), bins, ends)
    beside = [np.nextafter(edges, way, dtype=edges.dtype) for way in (-np.inf, np.inf)] + [edges - 1, edges + 1, edges]
    array = np.concatenate([oracles.cast(np.concatenate(beside), dtype), oracles.patterns(dtype)])
    with np.errstate(invalid="ignore"):
        assert_equal(await run(device, array, Histogram(bins, ends)), np.histogram(array, bins, ends)[0])


@pytest.mark.parametrize("dtype", [dtype for dtype in REDUCIBLE if is_float(dtype)], ids=str)
async def test_nans_and_infinities(device, dtype):
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf, 1, -2, 0.5]).astype(dtype)
    array = np.array(list(itertools.product(specials, repeat=2)), dtype)
    for reducer in (Min, Max, Sum, Mean):
        oracles.assert_reduced(await run(device, array, reducer(1)), array, reducer.name, 1)
    numbers = array[~np.isnan(array.astype("f4")).all(axis=1)] if dtype.name == "float8_e4m3fn" else array
    for method in ("min", "max"):
        oracles.assert_downsampled(await run(device, numbers, Downsample((1, 2), method)), numbers, (1, 2), method)


async def test_a_long_float_sum_does_not_drift_and_is_the_same_on_every_run(device):
    array = np.full(20_000_000, 0.1, "f4")
    array[0] = 1e6
    results = [await run(device, array, Sum()) for _ in range(3)]
    oracles.assert_reduced(results[0], array, "sum")
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
async def test_integer_sums_and_means_of_extreme_values_are_exact(device, dtype):
    for value in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        row, shape = np.full(1000, value, dtype), (3000, 1000)
        for reducer in (Sum, Mean):
            result = await run(device, row, Broadcast(shape), reducer())
            oracles.assert_reduced(result, np.broadcast_to(row, shape), reducer.name)
        assert await run(device, row, Broadcast(shape), Downsample(shape)) == value


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("family", ["gpu", "cpu"])
@pytest.mark.parametrize("cases", ["computing", "resampling"])
def test_no_stray_access_or_race_under_oclgrind(family, cases, monkeypatch):
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")  # That cache warns of what other processes do to it.
    simulator = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable"]
    run = subprocess.run(
        [*simulator, sys.executable, "-m", f"tests.support.{cases}", family], capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("Oclgrind")


@pytest.mark.parametrize("shape", [(5, 1 << 17), (9, 70_001), (3, 66_004), (1, 100_003)])
async def test_long_rows_beside_an_operand_that_they_share(device, shape):
    x, dark = noise(shape, "u2"), noise(shape[1:], "u1").astype("f4") + 0.5
    (ours,), (shared,) = lazy(x), lazy(dark)
    assert_same(await evaluate(device, ours / shared), x / dark)


async def test_quotients_and_roots_are_exact_beside_any_other_values(device):
    """Neighbours share a quick way that extreme values cannot take, so those stand alone among ordinary ones too."""
    rng, count = np.random.default_rng(5), 1 << 20
    anything = rng.integers(1 << 32, size=(2, count), dtype="u4")
    ordinary = anything & 0x87FFFFFF | 0x3C000000
    specials = rng.choice(np.array([0, -0.0, np.inf, np.nan, 1e-45, 2**-60, 2**60, 2**-100, 3e38], "f4"), (2, count))
    alone = [np.where(rng.random((2, count)) < 0.05, each, ordinary) for each in (anything, specials.view("u4"))]
    a, b = np.concatenate([anything, ordinary, ordinary | 0x7FFFF0, *alone], axis=1).view("f4")
    calls = np.divide, lambda a, b: np.sqrt(a), lambda a, b: np.reciprocal(b)
    for call in calls:
        (result,) = await arithmetic.all_at_once(device, [a, b], [call])
        with np.errstate(all="ignore"):
            expected = call(a, b)
        numbers = ~np.isnan(expected)
        assert_equal(np.isnan(result), ~numbers)
        assert_equal(result[numbers].view("u4"), expected[numbers].view("u4"))
