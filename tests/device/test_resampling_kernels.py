"""The resampling kernel of both families, run in-process and compared with SciPy."""

import numpy as np
import pytest

from clsched.graph.expression import flatten
from clsched.graph.planner import plan
from clsched.tensor import DTYPES, TensorInfo
from tests.support import oracles
from tests.support.arrays import assert_same, noise
from tests.support.computing import evaluate, lazy
from tests.support.resampling import (
    assert_near,
    check_huge,
    check_projection,
    check_resample,
    check_sample,
    resampled,
    sheared,
    turned,
    values,
)


@pytest.mark.parametrize(
    ("dtype", "rows", "options"),
    [
        ("u2", 3, {}),
        ("f4", 3, {"mode": "edge"}),
        ("f4", 2, {"fill": -2.5}),
        ("i1", 3, {"order": 0, "fill": -3}),
        ("f8", 1, {"order": 0, "mode": "edge"}),
        ("f2", 2, {"result": "u1", "fill": 255}),
        ("u1", 2, {"result": "f4", "order": 0, "fill": np.nan}),
        ("i8", 1, {"fill": 7}),
        ("bfloat16", 3, {}),
    ],
)
@pytest.mark.parametrize("draw", [turned, sheared])
async def test_random_matrices_and_views(device, draw, dtype, rows, options):
    for seed in range(25):
        side = 40 if seed % 5 == 0 else 9
        await check_resample(device, np.random.default_rng(seed), dtype, rows, side, draw=draw, **options)


async def test_a_shear_is_spoilt_only_by_what_has_weight_and_has_the_same_bits_in_a_crop(device):
    array = -np.ones((40, 80), "f4")
    array[4, 5], array[6, 8], array[8, 9], array[10, 20:22] = -0.0, np.nan, np.inf, (3e38, -3e38)
    tensor = lazy(array)[0].resample([[1, 0, 0], [0.5, 1, -2]], (44, 120), fill=3)
    whole, crop = await evaluate(device, tensor), await evaluate(device, tensor[4:12, 2:22])
    assert crop.tobytes() == whole[4:12, 2:22].tobytes()
    assert np.argwhere(~np.isfinite(crop)).tolist() == [[2, 5], [4, 5]]


@pytest.mark.parametrize("volumes", [2, 16, 35])
async def test_samples_of_several_volumes(device, volumes):
    for seed in range(3):
        await check_sample(device, np.random.default_rng(seed), volumes, 14)


@pytest.mark.parametrize(("dtype", "method"), [("u2", "max"), ("i2", "mean"), ("f4", "sum"), ("f4", "std")])
async def test_projections(device, dtype, method):
    for seed, shape in enumerate([(9, 20, 33), (300, 19, 21), (1, 5, 1)]):
        await check_projection(device, np.random.default_rng(seed), dtype, method, shape)


@pytest.mark.parametrize("mode", ["constant", "edge"])
async def test_a_huge_matrix_stays_outside(device, mode):
    await check_huge(device, np.random.default_rng(0), mode)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bool"])
async def test_whole_numbers_give_exact_copies(device, dtype):
    array = noise((5, 6, 7), dtype)
    result = await evaluate(device, lazy(array)[0].resample([[0, -1, 5], [1, 0, 0]], (7, 6)))
    assert_same(result, np.ascontiguousarray(np.rot90(array, -1, (1, 2))))


async def test_positions_are_right_far_along_an_axis(device):
    ramp, step = np.arange(10**6, dtype="f8"), 0.7390851332151607
    for order, slack in ((1, 1e-3), (0, 0.501)):
        result = await evaluate(device, lazy(ramp)[0].resample([[step, 0.3]], (1_350_000,), order=order))
        np.testing.assert_allclose(result, np.arange(1_350_000) * step + 0.3, 0, slack)


async def test_what_has_no_weight_spoils_nothing_and_a_flat_region_stays_flat(device):
    array = np.array([[0.1, 0.1, np.inf, 1], [np.nan] * 4], "f4")
    result = await evaluate(device, lazy(array)[0].resample([[0, 0], [0.3, 0]], (11,), fill=np.nan))
    assert result.tolist() == [array[0, 0]] * 4 + [np.inf] * 6 + [1]


@pytest.mark.parametrize(
    "then",
    [
        lambda s: s - s.mean(0),
        lambda s: s[1:] - s[:-1],
        lambda s: s[2] + s[3].T,
        lambda s: s[1, :, :1] + s[2:4],
        lambda s: s.take([3, 1, 1], 1),
        lambda s: s.ravel()[5:-7],
        lambda s: s[:2].max(),
        lambda s: s[1:3].T.sum((0, 2)),
        lambda s: np.where(s > 50, s, 0),
    ],
)
async def test_whatever_follows_it(device, then):
    rng = np.random.default_rng(1)
    matrix, array = turned(rng, (7, 9, 8), (6, 8, 8)), values(rng, (7, 9, 8), "f4")
    stack = lazy(array)[0].resample(matrix, (6, 8, 8))
    np.testing.assert_allclose(await evaluate(device, then(stack)), then(await evaluate(device, stack)), 1e-5, 1e-4)


async def test_formulas_and_resamplings_before_it(device):
    rng = np.random.default_rng(2)
    matrix, array = turned(rng, (9, 9), (9, 9)), values(rng, (9, 9), "f4")
    result = await evaluate(device, (lazy(array)[0] * 2).resample(matrix, (9, 9)).resample(matrix, (9, 9)))
    assert_near(result, resampled(resampled(array * 2, matrix, (9, 9)), matrix, (9, 9)), "f4")


def test_views_formulas_and_a_projection_cost_no_pass_of_their_own():
    (stack,) = lazy(TensorInfo((500, 256, 1024), "u2"))
    deskewed = stack[::-1, 8:].resample([[1, 0, 0, 0], [-0.7, 1, 0, 0], [0, 0, 1, 0]], (500, 600, 1024))
    for tensor in (
        deskewed,
        np.log(deskewed / 7 + stack[0, 0]).T,
        deskewed[40],
        (deskewed - 100).max(0),
        deskewed.mean(1),
    ):
        planned = plan(flatten([tensor._expression]).graph([tensor._expression]))
        assert (len(planned.moves), planned.workspace_bytes) == (1, 0)


async def test_ties_go_to_the_later_element(device):
    for old, new in ((2, 3), (10, 15), (14, 21), (8, 4), (1000, 300)):
        result = await evaluate(device, lazy(np.arange(old))[0].resize([new], order=0))
        oracles.assert_equal(result, (2 * np.arange(new) + 1) * old // (2 * new))
