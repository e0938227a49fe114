"""Arithmetic and statistics as clients use them."""

import asyncio
import math
import operator
import threading
import warnings

import numpy as np
import pytest
import xarray

import clsched
from clsched import ElementwiseLayer, InputLayer, Stream
from clsched.device import program
from clsched.engine.prebuilding import prebuild
from clsched.formula import UFUNCS
from clsched_client import Axis, InvalidArgument, Quantization, acl, concatenate, connect, sync
from clsched_client._interop import numpy as numpy_functions
from clsched_client.xarray import to_xarray
from tests.support.arithmetic import BINARY, UNARY, is_defined
from tests.support.arrays import assert_same, noise
from tests.support.computing import lazy
from tests.support.oracles import REAL
from tests.support.servers import eventually

SCAN = noise((5, 12, 40), "uint16") >> 4
DARK, FLAT = (np.random.default_rng(0).uniform(low, low + 50, (12, 40)).astype("f4") for low in (0, 3000))
AXES = Axis("z", 2.0), Axis("y"), Axis("x", 0.5)


def counted(client, call, what="launches"):
    before = getattr(client.devices()[0], what)
    return call(), getattr(client.devices()[0], what) - before


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, dark, flat: (x - dark) / (flat - dark),
        lambda x, dark, flat: ((x - dark) / (flat - dark)).transpose(1, 0, 2)[3:, ::-1],
        lambda x, dark, flat: ((x - dark) / (flat - dark)).max(0),
        lambda x, dark, flat: ((x - dark) / (flat - dark))[:, [7, 0, 7]],
        lambda x, dark, flat: ((x > 200) & (x < flat)).sum((1, 2)),
        lambda x, dark, flat: abs(x[1:].astype("int16") - x[:-1]),
    ],
)
def test_a_formula_with_its_views_and_a_reduction_is_one_launch(blocking, formula):
    tensor = formula(*map(blocking.put, (SCAN, DARK, FLAT)))
    result, launches = counted(blocking, tensor.read)
    assert_same(result, formula(SCAN, DARK, FLAT))
    assert launches == 1


def test_every_dtype_of_a_result_is_numpys():
    for dtype in REAL:
        (tensor,), array = lazy(clsched.TensorInfo((0,), dtype)), np.empty(0, dtype)
        for function in (each for each in UNARY if is_defined(each, (dtype,))):
            assert function(tensor).dtype == function(array).dtype
        for other in [*(np.ones((), each)[()] for each in REAL), True, 3, 2.5]:
            for function in BINARY:
                try:
                    expected = function(other, array).dtype
                except TypeError:
                    with pytest.raises(InvalidArgument, match="does not define"):
                        function(other, tensor)
                else:
                    assert function(other, tensor).dtype == expected, (function, dtype, other)
    assert len(UNARY) + len(BINARY) == len(UFUNCS)


def test_operators_take_numbers_and_arrays_on_either_side(blocking):
    array = np.array([-128, -7, 0, 1, 5, 127], "i1")
    tensor, other = blocking.put(array), np.array([-128, 0, -1, 9, 2, 100], "i1")
    names = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne".split()  # noqa: SIM905
    calls = [lambda t, name=name: getattr(operator, name)(t, 3) for name in names]
    calls += [lambda t, name=name: getattr(operator, name)(other, t) for name in names]
    calls += [operator.neg, operator.pos, abs, operator.invert, lambda t: t**3, lambda t: 2 ** abs(t // 20)]
    calls += [lambda t: t < 1000, lambda t: -(2**70) >= t, lambda t: t.clip(-1000, 3), lambda t: np.clip(t, None, 2)]  # noqa: SIM300
    with np.errstate(all="ignore"):
        expected = [call(array) for call in calls]
    tensors = [call(tensor) for call in calls]
    assert [each.dtype for each in tensors] == [each.dtype for each in expected]
    row, joined = np.arange(len(calls))[:, None], 0.0
    for number, each in enumerate(tensors):  # So they share a few kernels.
        joined = np.where(blocking.tensor(row) == number, each, joined)
    np.testing.assert_array_equal(joined.read(), np.array(expected, float))


@pytest.mark.parametrize(
    "call",
    [
        lambda t: np.round(t, 2) + t.round(-1) + np.round(t),
        lambda t: np.nan_to_num(t / 0, nan=5, neginf=-1),
        lambda t: np.where(t > 0, t, 0) + np.clip(t, DARK[0], 30) + t**2 + abs(t) ** 0.5,
        lambda t: np.multiply(t, 3, dtype="f8"),
    ],
)
def test_numpys_elementwise_functions_are_lazy_and_exact(blocking, call):
    array = np.append(np.random.default_rng(0).normal(0, 40, 39), 0).astype("f4")
    tensor = call(blocking.tensor(array))
    assert isinstance(tensor, sync.Tensor)
    with np.errstate(all="ignore"):
        assert_same(tensor.read(), call(array))


@pytest.mark.parametrize(
    ("name", "dtype"), [("sum", "u1"), ("sum", "f8"), ("mean", "f4"), ("var", "f4"), ("std", "f8")]
)
def test_a_statistic_takes_a_dtype(blocking, name, dtype):
    tensor = blocking.put(array := noise((5, 300), "u2"), axes="yx")
    result, expected = getattr(tensor, name)("x", dtype=dtype).read(), getattr(array, name)(1, dtype=dtype)
    np.testing.assert_allclose(result, expected, rtol=1e-5, strict=True)
    with pytest.raises(InvalidArgument, match="dtype must be float32"):
        getattr(tensor, name)(dtype="complex64")


def test_an_augmented_assignment_changes_no_tensor_and_an_array_is_taken_as_it_is(blocking):
    original = tensor = blocking.put(SCAN)
    offsets = np.ones(40, "u2")
    tensor += offsets
    offsets[:] = 7
    assert_same(tensor.read(), SCAN + 1)
    assert_same(original.read(), SCAN)
    assert {original: 1, tensor: 2}[original] == 1 and (original == None) is False  # noqa: E711


async def test_a_new_shape_offset_or_number_builds_nothing(start):
    """On a GPU, each operand's kind of access is compiled in too."""
    server = await start(device="cpu")
    client, built = await server.client(), server.worker.device.program
    for turn, (shape, number) in enumerate(
        [((5, 7, 9), 3), ((64, 300, 333), 250), ((2, 3, 4100), 0), ((900, 2, 2), 77)]
    ):
        array, dark = noise(shape, "u1"), noise(shape[1:], "u1")
        tensor, at = await client.put(array), turn % 2
        for call in (lambda t: (t[at:] - dark) * number, lambda t: ((t[at:] - dark) * number).max(turn % 3)):  # noqa: B023
            assert_same(await call(tensor).read(), call(array))
        if not turn:
            first = built.builds
    assert built.builds == first


async def test_a_new_number_or_plane_takes_the_same_plan(start):
    server = await start()
    client = await server.client()
    scan, dark = await client.put(SCAN), await client.put(DARK)
    sizes = []
    for z, threshold in enumerate([0.5, 900.0, -3.0, 0.0]):
        assert_same(await (scan - dark > threshold)[z].read(), threshold < SCAN[z] - DARK)
        sizes.append(len(server.engine.planner.plans._cache))
    assert len(set(sizes)) == 1


async def test_a_build_holds_up_no_other_client_and_no_memory(start, monkeypatch):
    server, entered, release = await start(), threading.Event(), threading.Event()
    slow, other = await server.client(), await server.client()
    large, small = await slow.put(noise((1500, 1000), "u1")), await other.put(SCAN)
    build = program.Program._build

    def held(self, source, sources):
        if sources == 2:
            entered.set()
            release.wait()
        return build(self, source, sources)

    monkeypatch.setattr(program.Program, "_build", held)
    waiting = asyncio.ensure_future((large + large[::-1]).read())
    try:
        await eventually(entered.is_set)
        assert_same(await (small + 1).read(), SCAN + 1)
        assert_same(
            await concatenate([large[:2], large[:1]]).read(),
            np.vstack([await large[:2].read(), await large[:1].read()]),
        )
        await eventually(lambda: server.worker.policy.memory.reserved == 0)
        assert not waiting.done()
    finally:
        release.set()
    assert (await waiting).shape == (1500, 1000)


async def test_few_programs_stay_in_memory_and_the_others_are_built_again(start, monkeypatch):
    monkeypatch.setattr(program, "KEPT_PROGRAMS", 2)
    server = await start()
    tensor, built = await (await server.client()).put(SCAN), server.worker.device.program
    for call in [operator.neg, operator.invert, np.square, np.sign] * 2:
        assert_same(await call(tensor).read(), call(SCAN))
    await eventually(lambda: len(built._built) == 1 + 2)
    assert built.builds >= 8


def test_a_long_formula_is_cut_into_several_kernels(blocking):
    tensor, array = blocking.put(SCAN), SCAN
    for step in range(300):
        tensor, array = (each * 3 + step for each in (tensor, array))
    frames = blocking.put(SCAN.reshape(30, -1))
    assert_same(tensor.read(), array)
    result, launches = counted(blocking, sum(frames[n] for n in range(30)).read)
    assert_same(result, SCAN.reshape(30, -1).sum(0, dtype="u2"))
    assert 1 < launches <= 5


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t + np.ones((3, 1, 7)), r"add: shapes \(4, 6\) and \(3, 1, 7\) do not broadcast"),
        (lambda t: t + 300, "300 is outside the range of uint8"),
        (lambda t: np.where(t, t, -1), "-1 is outside the range of uint8"),
        (lambda t: t.astype("i4") ** -1, "negative power"),
        (lambda t: t * 10**400, "outside every dtype"),
        (lambda t: t.max("w"), "no axis is named 'w'"),
        (lambda t: t[:, [0, 6]], "index 6 is out of range"),
        (lambda t: t[t > 0], "on the host"),
        (lambda t: t * 1j, "not a real number"),
        (lambda t: t * np.ones(6, "c8"), "complex64"),
        (lambda t: t.quantize(Quantization(1.0), "i1") + 1, "dequantize"),
        (lambda t: np.add(t, 1, out=np.zeros((4, 6), "u1")), "no out="),
        (lambda t: np.add(t, 1, where=np.ones(6, bool)), "no where="),
        (lambda t: t + np.ma.masked_equal(range(6), 2), "mask"),
        (lambda t: (t > 0) - (t > 1), "does not define it for bool and bool"),
        (lambda t: t / 2 << 1, "does not define"),
        (lambda t: t.quantile(50), "from 0 to 1"),
        (lambda t: t[:0].argmax(), "empty"),
        (lambda t: (t / 2).bincount(4), "integers"),
        (lambda t: t.bincount(4, np.ones((2, 4, 6))), "broadcasts"),
        (lambda t: t.broadcast_to((9000, 4, 6)).downsample(9000, "mode"), "limit"),
        (bool, "ambiguous"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(blocking, call, cause):
    tensor, before = blocking.tensor(np.zeros((4, 6), "u1")), blocking.devices()[0].jobs
    with pytest.raises(clsched.Error, match=cause):
        call(tensor)
    assert blocking.devices()[0].jobs == before


async def test_operands_on_different_servers_are_refused(start):
    servers = await start(), await start()
    first, second = [await (await server.client()).put(SCAN, name=f"t{n}") for n, server in enumerate(servers)]
    with pytest.raises(InvalidArgument, match="different servers"):
        first + second
    async with connect([server.address for server in servers]) as both:
        with pytest.raises(InvalidArgument, match="different servers"):
            (await both.attach(first))[0] * 2 + await both.attach(second)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[[0, 2]],
        np.s_[:, [[1, -1], [0, 0]]],
        np.s_[1, :, [3, 4]],
        np.s_[:, 1, [3, 4]],
        np.s_[None, 2, ..., np.arange(40) % 3 == 0],
        np.s_[..., DARK > 20],
        np.s_[[], 1:],
        np.s_[..., [1], None, 5],
        (SCAN > 4000,),
    ],
    ids=range(9),
)
def test_an_index_may_hold_one_array(blocking, index):
    assert_same(blocking.tensor(SCAN)[index].read(), SCAN[index])


def test_assignment_and_the_other_views(blocking):
    tensor, array = blocking.put(SCAN), SCAN.copy()
    for each in (tensor, array):
        each[1, ::2] = 7
        each[2] += each[1]
    assert_same(tensor.swapaxes(0, -1).ravel().read(), array.swapaxes(0, -1).ravel())


def test_names_stand_for_axes_and_labels_survive_where_operands_agree(blocking):
    t = blocking.put(SCAN, axes=AXES)
    assert_same(t.max("z").read(), SCAN.max(0))
    assert_same(t.transpose("x", "y", "z").flip("y").take([1], "z").read(), SCAN.T[:, ::-1, [1]])
    assert np.sum(t, ("z", 1)).shape == t.std(["y", "z"]).shape == (40,)
    assert (DARK - t * 2).axes == (t - t.mean("y", keepdims=True)).axes == t.axes
    assert (t[1:] - t[:-1]).axes == (None, *AXES[1:])
    assert t.quantile([0.1, 0.9], "y").axes == (None, AXES[0], AXES[2])


def test_a_tensor_of_rank_0_is_a_number(blocking):
    tensor = blocking.put(np.arange(12) - 1)
    for scalar, number in ((tensor.max(), 10), (tensor.min().keep(), -1)):
        uses = (
            float,
            int,
            bool,
            complex,
            str,
            "{:05.1f}".format,
            "{}".format,
            range,
            round,
            math.sin,
            lambda n: bool(n < 5),
        )
        assert [use(scalar) for use in uses] == [use(number) for use in uses]
        assert scalar.item() == number
    assert tensor[1:2] is not None and not tensor[1:2] and 10 in tensor and 11 not in tensor


def test_a_loop_over_values_takes_few_jobs_and_sees_writes(blocking):
    array = noise((300, 3), "i2")
    tensor = blocking.put(array)
    for loop in (
        lambda t: sorted(t[:, 0]),
        lambda t: np.array(list(t)),
        lambda t: [[int(v) for v in row] for row in t],
    ):
        result, jobs = counted(blocking, lambda loop=loop: loop(tensor), "jobs")
        assert np.array_equal(result, loop(array)) and jobs <= 2
    for position, row in enumerate(tensor[:3]):
        assert np.asarray(row).tolist() == (array[0].tolist() if not position else [9] * 3)
        tensor[position + 1] = 9


async def test_the_asynchronous_client_has_every_call_and_reads_nothing_by_itself(client):
    tensor = await client.put(SCAN)
    assert_same(await np.percentile(tensor, 90, 0).read(), np.percentile(SCAN, 90, 0))
    assert_same(await (tensor == SCAN[0]).all(2).read(), (SCAN[0] == SCAN).all(2))
    for call in (lambda: bool(tensor.any()), lambda: float(tensor[0, 0, 0]), lambda: tensor.__setitem__(0, 1)):
        with pytest.raises(InvalidArgument, match="await"):
            call()


@pytest.mark.parametrize("name", ["nanmax", "nanmean", "nanstd", "nansum", "nanargmin", "nanmedian", "var", "argmax"])
def test_numpys_statistics_download_only_their_result(blocking, name):
    array = np.where(SCAN % 7 == 0, np.nan, SCAN).astype("f4")
    tensor, call = blocking.put(array), getattr(np, name)
    result, nbytes = counted(blocking, lambda: call(tensor, axis=2), "bytes_downloaded")
    np.testing.assert_allclose(result, call(array, axis=2), 1e-6, strict=True)
    assert nbytes < array.nbytes / 4


def test_any_other_function_warns_of_a_large_download(blocking, monkeypatch):
    monkeypatch.setattr(numpy_functions, "ANNOUNCED_BYTES", SCAN.nbytes - 1)
    tensor = blocking.put(SCAN)
    for call in (
        np.cumsum,
        np.add.reduce,
        lambda t: np.max(t, initial=9),
        lambda t: np.sort(to_xarray(t).data if t is tensor else t),
    ):
        with pytest.warns(UserWarning, match="downloads"):
            assert_same(np.asarray(call(tensor)), np.asarray(call(SCAN)))
    with warnings.catch_warnings(action="error"):
        assert_same(np.asarray(np.transpose(tensor)), SCAN.T)
        assert_same(np.cumsum(tensor[1:]), np.cumsum(SCAN[1:]))


@pytest.mark.parametrize(
    "call",
    [
        lambda a: ((a - a.mean("z")) / 3).std(("y", "x")),
        lambda a: a.where(a > 2000).mean("x"),
        lambda a: a.where(a > 2000, 0).clip(max=3000).sum("x") + a.count("x"),
        lambda a: a.coarsen(y=4, x=8).mean(),
        lambda a: a.coarsen(y=5, x=7, boundary="pad").max(),
        lambda a: np.sqrt(a).fillna(0).argmax("x"),
        lambda a: a.quantile([0.25, 0.5], ("y", "x")),
        lambda a: (a.transpose("x", ...) * xarray.DataArray(np.arange(5), dims="z")).isel(x=[3, 1], y=[0, 5, 5], z=2),
        lambda a: a.isel(x=xarray.DataArray([1, 30, -2], dims="p"), y=xarray.DataArray([0, 4, 4], dims="p")),
    ],
)
def test_xarray_computes_on_the_device(blocking, call):
    array = to_xarray(blocking.put(SCAN.astype("f4"), axes=AXES))
    result, nbytes = counted(blocking, lambda: call(array).as_numpy(), "bytes_downloaded")
    xarray.testing.assert_allclose(result, expected := call(array.as_numpy()), 1e-5)
    assert result.dtype == expected.dtype and nbytes <= 2 * result.nbytes


def test_xarray_decodes_on_the_device_and_loads_for_good(blocking):
    attrs = {"scale_factor": 0.5, "add_offset": 3.0, "_FillValue": int(SCAN[0, 0, 0])}
    tensor = blocking.put(SCAN, axes=AXES, attrs=attrs)
    array, expected = to_xarray(tensor), np.where(SCAN[0, 0, 0] == SCAN, np.nan, SCAN * 0.5 + 3)
    greatest, changed = array.max("x").load(), array.copy()
    changed[0, 0] = 1
    changed += 1
    assert changed[0, 0, 0] == 2
    np.testing.assert_array_equal(array.chunk(z=2).sum("y").compute(), np.nansum(expected, 1))
    tensor.delete()
    np.testing.assert_array_equal(greatest.values, np.nanmax(expected, 2))


async def test_the_layers_of_a_stream(client):
    scan = Stream() << InputLayer(SCAN.shape, "uint16")
    dark = scan.branch() << InputLayer(DARK.shape)
    labels = scan.branch() << ElementwiseLayer("right_shift", 10)
    scan << ElementwiseLayer("subtract", dark) << ElementwiseLayer(np.subtract, 1, ...)
    labels << clsched.BincountLayer(4, scan) << clsched.OutputLayer()
    scan << clsched.QuantileLayer(0.3, 0) << clsched.ArgMinLayer(1) << clsched.OutputLayer()
    sums, positions = await client.run(scan.finalize(), [SCAN, DARK])
    values = 1 - (SCAN - DARK)
    np.testing.assert_allclose(sums, np.bincount(SCAN.ravel() >> 10, values.ravel()), 1e-12)
    assert_same(positions, np.quantile(values, 0.3, 0).argmin(1))


def test_acls_elementwise_operations(blocking):
    a, b = noise((3, 8), "int16"), noise((8,), "int16", 1) >> 7 | 1
    t, wide = blocking.tensor(a), a.astype(int)
    for tensor, expected in (
        (acl.arithmetic(t, b, "mul"), (wide * b).clip(-32768, 32767).astype("i2")),
        (acl.arithmetic(t, a, "add", "wrap"), a + a),
        (acl.elementwise(t, b, "DIV"), a // b),
        (acl.elementwise_unary(t.astype("f4") ** 2, "RSQRT"), 1 / np.sqrt(a.astype("f4") ** 2)),
        (acl.comparison(t, b, "GreaterEqual"), np.where(a >= b, 255, 0).astype("u1")),
        (acl.select(blocking.tensor([0, 9, 0]), t, acl.bitwise(t, None, "not")), np.where([[0], [1], [0]], a, ~a)),
        (acl.reduce(t, 0, "ARG_IDX_MAX"), a.argmax(1, keepdims=True)),
    ):
        assert_same(tensor.read(), expected)


def test_positions_do_not_depend_on_where_their_tensor_lies_in_a_buffer(blocking):
    array = np.array([[3, 9, 4], [8, 1, 2], [0, 5, 7]], "u1")
    first, second, resident = blocking.tensor(array), blocking.tensor(array[::-1]), blocking.put(array)
    results = blocking.read([first.T, second.argmax(1), resident[1:].argmin(1), resident[2:].argmin(1)])
    assert [each.tolist() for each in results[1:]] == [[2, 0, 1], [1, 0], [0]]


@pytest.mark.slow
async def test_common_jobs_build_nothing_after_prebuilding(start):
    server = await start()
    (worker,) = server.core.engine.workers
    await prebuild(worker.device)
    built, array = worker.device.program.builds, noise((30, 128, 192))
    volume = await (await server.client()).put(array)
    assert_same(await volume.max(0).read(), array.max(0))
    assert_same(await volume.rescale(0.5, 1).read(), array * np.float32(0.5) + 1)
    assert_same(await volume.histogram(9, (5, 700)).read(), np.histogram(array, 9, (5, 700))[0])
    assert worker.device.program.builds == built > 0
