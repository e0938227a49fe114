"""Converting and reducing as clients do it: over the wire, fused, through NumPy's functions, and with bad input."""

import asyncio

import dask.array
import numpy as np
import pytest

import clsched
from clsched import InputLayer, OutputLayer, Stream
from clsched.tensor import DTYPES
from clsched_client import InvalidArgument, Quantization, ResourceExhausted, acl
from tests.support import oracles
from tests.support.arrays import assert_same, noise
from tests.support.servers import eventually

VOLUME = noise((6, 50, 70), "uint16")
SCALES = np.array([0.0171, 0.0175, 0.0174]).reshape(3, 1, 1)


async def launches(client, tensor):
    before = (await client.devices())[0].launches
    result = await tensor.read()
    return result, (await client.devices())[0].launches - before


async def test_views_fuse_with_a_conversion_and_with_a_reduction(client):
    volume = await client.put(VOLUME)
    view, array = volume[1:, ::-1, 3:60:2].transpose(2, 0, 1), VOLUME[1:, ::-1, 3:60:2].transpose(2, 0, 1)
    windowed = oracles.rescale(array, 0.01, -3, DTYPES["uint8"])
    for tensor, expected in (
        (view.rescale(0.01, -3, dtype="uint8"), windowed),
        (view.rescale(0.01, -3, dtype="uint8").T[::2], windowed.T[::2]),
        (view.max(1), array.max(1)),
        (view.sum((0, 1), keepdims=True), array.sum((0, 1), keepdims=True)),
    ):
        result, count = await launches(client, tensor)
        assert_same(result, expected)
        assert count == 1


async def test_1024_patches_normalised_to_nchw_are_one_launch(client):
    array = noise((64, 20, 20, 3), "uint8")
    images = await client.put(array)
    for seed in range(2):
        origins = np.random.default_rng(seed).integers(0, (64, 13, 13, 1), (1024, 4))
        batch = images.patches(origins, (1, 8, 8, 3))[:, 0].transpose(0, 3, 1, 2).rescale(SCALES, -2, dtype="bfloat16")
        crops = np.stack([array[n, y : y + 8, x : x + 8] for n, y, x, _ in origins]).transpose(0, 3, 1, 2)
        result, count = await launches(client, batch)
        assert_same(result, oracles.rescale(crops, SCALES, -2, DTYPES["bfloat16"]))
        assert count == 1


@pytest.mark.parametrize("dtype", DTYPES)
async def test_any_dtype_is_viewed_and_cut_into_patches(client, dtype):
    array = noise((5, 32), dtype)
    tensor = await client.put(array)
    assert_same(await tensor.view("uint8").read(), array.view("uint8"))
    assert_same(await tensor.view("uint8").view(dtype).T.read(), array.T)
    assert_same(await tensor.patches([[3, 1], [0, 29]], (2, 3)).read(), np.stack([array[3:, 1:4], array[:2, 29:]]))


async def test_the_layers_of_a_stream(client):
    terms = Quantization(0.5, 3)
    stream = Stream() << InputLayer(VOLUME.shape, "uint16") << clsched.DownsampleLayer((1, 2, 2)) << clsched.MaxLayer(0)
    stream << clsched.RescaleLayer(1 / 1024) << clsched.QuantizeLayer(terms, "uint8") << clsched.DequantizeLayer()
    stream << clsched.HistogramLayer(8, (0, 64)) << OutputLayer()
    (counts,) = await client.run(stream.finalize(), [VOLUME])
    values = np.rint(oracles.downsample(VOLUME, (1, 2, 2), "mean").max(0) / 512) / 2
    assert_same(counts, np.histogram(values, 8, (0, 64))[0])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.view("complex64").sum(), "complex64"),
        (lambda t: t.view("complex64").astype("float32"), "complex64"),
        (lambda t: t.quantize(Quantization(1.0), "int8").mean(), "dequantize"),
        (lambda t: t.dequantize(), "quantiz"),
        (lambda t: t.max(2), "axis 2"),
        (lambda t: t.sum((0, -2)), "axis|axes"),
        (lambda t: t[:0].min(), "no elements|empty|nothing"),
        (lambda t: t.downsample((2, 0)), "factor"),
        (lambda t: t.downsample((2, 2, 2)), "factor"),
        (lambda t: t.downsample(2, "median"), "median"),
        (lambda t: t.rescale(np.ones(5)), "broadcast"),
        (lambda t: t.rescale(np.ones((4, 6))), "one axis"),
        (lambda t: t.patches([[0, 0], [3, 0]], (2, 2)), "patch 1"),
        (lambda t: t.patches([[-1, 0]], (2, 2)), "patch 0"),
        (lambda t: t.histogram(10**9, (0, 1)), "bins"),
        (lambda t: t.histogram(4, (1, 0)), "range"),
        (lambda t: t[:, :3].view("float64"), "float64"),
    ],
)
def test_bad_input_is_refused_where_it_is_written(blocking, call, cause):
    with pytest.raises((InvalidArgument, ResourceExhausted), match=cause):
        call(blocking.tensor(np.zeros((4, 6), "f4")))


async def test_float64_is_refused_on_a_device_without_it(start):
    server = await start()
    program = server.worker.device.program
    program.target = program.target._replace(float64=False)
    tensor = await (await server.client()).put(VOLUME)
    before = program.launches
    for refused in (tensor.astype("float64"), tensor.mean(), tensor.rescale(2, dtype="int32")):
        with pytest.raises(clsched.Error, match="float64") as raised:
            await refused.read()
        assert raised.value.reason == "NO_FLOAT64"
    assert program.launches == before
    assert_same(await tensor.view("float32").view("uint16").max(0).read(), VOLUME.max(0))


async def test_a_long_reduction_is_overtaken_and_cancelled(start):
    server = await start()
    client, program = await server.client(), server.worker.device.program
    tensor = await client.put(VOLUME)
    before = program.launches
    endless = asyncio.ensure_future(tensor.broadcast_to((2_000_000, *VOLUME.shape)).sum(0).read(priority="low"))
    await eventually(lambda: program.launches > before)
    assert_same(await tensor.max(0).read(priority="high"), VOLUME.max(0))
    assert not endless.done()
    endless.cancel()
    await eventually(lambda: not server.worker.accounts)


def downloaded(client, call):
    before = client.devices()[0].bytes_downloaded
    return call(), client.devices()[0].bytes_downloaded - before


@pytest.mark.parametrize(
    "call",
    [
        lambda t: np.max(t, axis=0),
        lambda t: np.min(t, (0, 2), keepdims=True),
        np.sum,
        lambda t: np.sum(t, 1, dtype="uint8"),
        lambda t: np.mean(t, axis=-1),
        lambda t: np.any(t, 0),
        lambda t: np.count_nonzero(t, 1),
        lambda t: np.swapaxes(t[0], 0, 1),
        lambda t: np.concatenate([t[0], t[1, :3]]),
        lambda t: np.stack([t[0], t[1]], axis=-1),
        lambda t: np.histogram(t, 16, (0, 60000))[0],
    ],
)
def test_numpy_functions_download_only_their_result(blocking, call):
    tensor = blocking.put(VOLUME)
    result, nbytes = downloaded(blocking, lambda: call(tensor))
    expected = call(VOLUME)
    assert type(result) is type(expected)
    np.testing.assert_allclose(result, expected, 1e-12, strict=True)
    assert nbytes <= np.asarray(expected).size * 8 and nbytes < VOLUME.nbytes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize(
    "call",
    [
        lambda t: np.max(t, axis=0),
        lambda t: np.max(t, initial=5),
        lambda t: np.max(t[:0], axis=1),
        lambda t: np.sum(t, 0),
        lambda t: np.sum(t, 1, np.complex128),
        lambda t: np.sum(t, where=np.arange(7) < 3),
        lambda t: np.sum(t, 0, out=np.zeros(7, np.complex128)),
        lambda t: np.mean(t, axis=1, keepdims=True),
        lambda t: np.mean(t[:0]),
        lambda t: np.all(t, 1),
        lambda t: np.sum(t, 0, keepdims=np._NoValue),
        lambda t: np.concatenate([t, np.ones((1, 7), "f8")]),
        lambda t: np.concatenate([t, t], axis=None),
        lambda t: np.argmax(t, 0),
        lambda t: np.std(t, dtype="f8"),
        lambda t: np.max(t, 0, None, True),
    ],
)
def test_numpy_functions_give_numpys_values_for_any_dtype_or_argument(blocking, call, dtype):
    array = np.random.default_rng(0).integers(0, 9, (5, 7)).astype(DTYPES[dtype])
    result, expected = call(blocking.tensor(array)), call(array)
    assert type(result) is type(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.asarray(result).astype("c16"), np.asarray(expected).astype("c16"), 1e-6)


def test_a_single_value_acts_as_a_number(blocking):
    t = blocking.tensor(np.zeros((3, 4), "f4"))
    assert not t.sum() and t.min() == t.max() and t.rescale(1, 2).min() != t.max()
    assert (float(t.rescale(1, 2.5).max()), int(t.rescale(1, 2).sum())) == (2.5, 24)
    with pytest.raises(TypeError, match="rank 0"):
        float(t)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "ends", [(np.uint8(3), 256), (np.float32(0), 0.7), (-1, np.uint8(200)), (np.float16(0.1), np.float32(0.9))]
)
def test_a_histogram_takes_numpys_and_pythons_numbers_together(blocking, dtype, ends):
    array = np.concatenate([np.arange(256), np.arange(100) / 100]).astype(dtype)
    t = blocking.tensor(array)
    plain = [int(end) if isinstance(end, np.integer) else end for end in ends]  # NumPy overflows on these itself.
    assert_same(t.histogram(7, ends).read(), np.histogram(array, 7, plain)[0])
    assert_same(t.histogram(7, (t.min(), t.max())).read(), np.histogram(array, 7)[0])


def test_a_rescale_keeps_its_roundings_when_it_is_widened(blocking):
    array = np.arange(1000, dtype="u2")
    result = blocking.tensor(array).rescale(0.1, 0.3).astype("f8").read()
    assert_same(result, (array * np.float32(0.1) + np.float32(0.3)).astype("f8"))


def test_dask_still_takes_a_tensor_as_an_array(blocking):
    chunked = dask.array.from_array(blocking.put(VOLUME), chunks=(3, 50, 35))
    assert_same(chunked.max(axis=0).compute(), VOLUME.max(0))


def test_acl_counts_dimensions_from_the_innermost(blocking):
    array = noise((2, 3, 4), "int16")
    t, terms = blocking.tensor(array), Quantization([100.0, 200.0, 300.0, 400.0], [0] * 4, 0)
    stored = np.rint(array.astype("f4") / np.float32(terms.scale)).clip(-128, 127).astype("i1")
    for tensor, expected in (
        (acl.cast(t, "uint8"), array.clip(0, 255).astype("u1")),
        (acl.cast(t, "uint8", "wrap"), array.astype("u1")),
        (acl.quantize(t, terms, "int8"), stored),
        (acl.dequantize(acl.quantize(t, terms, "int8")), stored * np.float32(terms.scale)),
        (acl.reduce(t, 0, "max"), array.max(2, keepdims=True)),
        (acl.reduce(t, 2, "sum", keep_dims=False), array.sum(0)),
        (acl.concatenate([t, t[..., :1]], 0), np.concatenate([array, array[..., :1]], 2)),
        (acl.concatenate([t, t], 3), np.stack([array, array])),
        (acl.pad(t, [(1, 2)], 7), np.pad(array, [(0, 0), (0, 0), (1, 2)], constant_values=7)),
        (acl.gather(t, [3, 0]), array[..., [3, 0]]),
        (acl.reverse(t, [0, 1]), array[:, ::-1, ::-1]),
        (acl.tile(t, [2, 1]), np.tile(array, (1, 2))),
        (acl.split(t, [1, 3])[1], array[..., 1:]),
    ):
        assert_same(tensor.read(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: acl.gather(t, [4]), "gather: .*dimension 0"),
        (lambda t: acl.concatenate([t, t[:1]], 0), r"concatenate: .*(dimension 2|\(4, 3, 1\))"),
        (lambda t: acl.split(t, 2, 1), "split: .*dimension 1"),
        (lambda t: acl.split(t, [1, [1]]), "split: .*integers"),
        (lambda t: acl.concatenate([t[0], t], 0), r"concatenate: .*\(4, 3, 2\).*only on dimension 0"),
        (lambda t: acl.reshape(t, [5, 2]), r"reshape: .*\(5, 2\)"),
        (lambda t: acl.reduce(t[:0], 2, "min"), "reduce: .*dimension 2"),
    ],
)
def test_acl_errors_quote_its_order(blocking, call, message):
    with pytest.raises(clsched.Error, match=message):
        call(blocking.tensor(np.zeros((2, 3, 4))))
