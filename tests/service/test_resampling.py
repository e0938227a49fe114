"""Resampling as clients use it: plans, labels, any size, errors and the commands."""

from unittest import mock

import nibabel
import numpy as np
import pytest
import zarr
from scipy import ndimage

from clsched import InputLayer, OutputLayer, PatchesLayer, ResampleLayer, ResizeLayer, SampleLayer, Stream
from clsched.device import Device
from clsched.formats.zarr_chunks import Inventory
from clsched.limits import MIB
from clsched_client import Axis, InvalidArgument, Quantization, sample
from tests.support.arrays import assert_same, noise
from tests.support.resampling import assert_near, resampled, turned

DESKEW = np.array([[1, 0, 0, 0], [-1.7, 1, 0, 0], [0, 0, 1, 0]])


def test_it_is_scipys_affine_transform(blocking):
    array = noise((9, 11, 13), "u2")
    matrix = turned(np.random.default_rng(0), array.shape, (10, 8, 12))
    for mode, own in (("grid-constant", "constant"), ("nearest", "edge")):
        expected = ndimage.affine_transform(array, matrix, 0, (10, 8, 12), "f8", 1, mode, 500)
        assert_near(blocking.tensor(array).resample(matrix, (10, 8, 12), mode=own, fill=500).read(), expected, "u2")


def test_integers_round_half_to_even_and_saturate(blocking):
    tensor = blocking.tensor(np.array([0, 1, 2, 1000, -1000], "i2"))
    assert tensor.resample([[1, 0.5]], [5], dtype="i1").read().tolist() == [0, 2, 127, 0, -128]


@pytest.mark.parametrize("shape", [(5, 2, 20, 3), (12, 2, 4, 3), (7, 2, 9, 3), (1, 1, 1, 3)])
def test_resize_keeps_the_extent(blocking, shape):
    array = np.random.default_rng(0).random((7, 2, 9, 3))
    expected = ndimage.zoom(array, np.divide(shape, array.shape), order=1, mode="nearest", grid_mode=True)
    assert_near(blocking.tensor(array).resize(shape).read(), expected, "f8")


def test_resize_is_pytorchs_interpolate(blocking):
    torch = pytest.importorskip("torch")
    array = np.random.default_rng(0).random((1, 2, 7, 10, 9), "f4")
    for order, options in ((1, {"mode": "trilinear", "align_corners": False}), (0, {"mode": "nearest-exact"})):
        expected = torch.nn.functional.interpolate(torch.from_numpy(array), (11, 3, 20), **options).numpy()
        np.testing.assert_allclose(blocking.tensor(array).resize(expected.shape, order=order).read(), expected, 0, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", 255), ("bool", True), ("u8", 2**64 - 1), ("c16", 1 - 2j), ("f2", np.nan)]
)
def test_patches_reach_outside(blocking, dtype, fill):
    array, origins = noise((3, 4, 5, 2), dtype), np.array([[0, -1, 3, 0], [-2, 1, -6, 1], [1, 1, 1, -1]])
    padded = np.pad(array, 9, constant_values=np.array(fill, dtype))
    expected = np.stack([padded[tuple(map(slice, at, at + np.array([2, 6, 3, 2])))] for at in origins + 9])
    assert_same(blocking.tensor(array).patches(origins, (2, 6, 3, 2), fill=fill).read(), expected)
    assert_same(blocking.tensor(array).patches([[0, 2**32, 0, 0]], [1] * 4, fill).read(), np.full([1] * 5, fill, dtype))


def test_complex_values_are_interpolated(blocking):
    result = blocking.tensor(np.array([1 + 2j, 3 - 4j], "c8")).resample([[0.5, 0]], [4], fill=1j).read()
    assert_same(result, np.array([1 + 2j, 2 - 1j, 3 - 4j, 1.5 - 1.5j], "c8"))


def test_empty_tensors_and_batches(blocking):
    empty, full = blocking.tensor(np.zeros((0, 3), "f4")), blocking.tensor(np.ones((2, 3), "f4"))
    for which in ([0, 1], [1, 0]):
        result = sample([[empty, full][n] for n in which], [0, 1], [np.eye(2, 3) + 0.0] * 2, (1, 2), fill=4).read()
        assert result[:, 0, 0].tolist() == [[4, 1][n] for n in which]
    assert sample([full], [], np.zeros((0, 2, 3)), (1, 2)).read().shape == (0, 1, 2)
    assert full.resample([[0.5], [1]], ()).read() == 1


@pytest.mark.parametrize(("count", "batch"), [(3, 4), (40, 4), (20, 24)])
async def test_a_training_run_plans_once(start, count, batch):
    server, rng = await start(), np.random.default_rng(0)
    client, shape = await server.client(), (6, 5, 7)
    arrays = [noise((2, *rng.integers(5, 14, 3)), "u1", seed) for seed in range(count)]
    tensors = [await client.put(array) for array in arrays]
    mixed = [each[1] if number % 2 else await each[1].keep() for number, each in enumerate(tensors)]
    with mock.patch.object(Device, "configure_values", autospec=True, side_effect=Device.configure_values) as planning:
        for _ in range(8):
            which = rng.integers(count, size=batch)
            matrices = [turned(rng, arrays[n].shape[1:], shape) for n in which]
            images = sample([each[0] for each in tensors], which, matrices, shape, dtype="f4") * rng.random()
            labels = sample(mixed, which, matrices, shape, order=0)
            plain = sample([each[0] for each in tensors], which, matrices, shape, dtype="f4")
            results = await client.read([plain, labels, images])
            for channel, (result, dtype) in enumerate(zip(results, ("f4", "u1"), strict=False)):
                pairs = zip(which, matrices, strict=True)
                expected = [resampled(arrays[n][channel], each, shape, 1 - channel) for n, each in pairs]
                assert_near(result, np.stack(expected), dtype)
    assert sum(len(call.args) > 3 for call in planning.call_args_list) == 1  # A job gives a form, unlike a prebuild.


def test_labels_are_true_or_absent(blocking):
    z, y, x = Axis("z", 2, 10, "micrometer"), Axis("y", 0.5, 1), Axis("x", 0.5)
    tensor = blocking.tensor(np.zeros((3, 4, 6, 8), "f4"), axes=["c", z, y, x])
    assert tensor.resize((3, 8, 6, 2)).axes == (Axis("c"), Axis("z", 1, 9.5, "micrometer"), y, Axis("x", 2, 0.75))
    swapped = [[0, 2, 1], [-1, np.cos(np.pi / 2), 7]]
    assert tensor.resample(swapped, (8, 3)).axes == (Axis("c"), z, Axis("x", -0.5, 3.5), Axis("y", 1, 1.5))
    assert tensor.resample(DESKEW, (4, 9, 8)).axes == (Axis("c"), None, None, x)
    assert tensor.patches([[0, -1, 0, 1], [0, -1, 2, 1]], (3, 2, 2, 2), 0).axes[2:4] == (
        Axis("z", 2, 8, "micrometer"),
        None,
    )
    assert sample([tensor, tensor[:, :, 1:]], [0, 1], [np.eye(3, 4)] * 2, (2, 2, 2)).axes == (
        None,
        Axis("c"),
        z,
        None,
        x,
    )


def test_a_stream_has_layers_for_it(blocking):
    array, stream = noise((6, 8), "u1"), Stream() << InputLayer((6, 8), "u1", name="in")
    stream.branch("in") << ResampleLayer([[0, 1, 0], [1, 0, 0]], (8, 6)) << OutputLayer()
    stream.branch("in") << PatchesLayer([[-1, 0]], (2, 8), fill=0) << OutputLayer()
    half = stream.branch("in") << ResizeLayer((3, 4), order=0)
    stream << SampleLayer([stream.branch("in"), half], [1], [np.eye(2, 3)], (3, 4)) << OutputLayer()
    results = blocking.run(stream.finalize(), [array])
    for result, expected in zip(results, [array.T, [[[0] * 8, array[0]]], [array[1::2, 1::2]]], strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: t.resample(np.eye(3), (2, 2, 2)), "rows of 4 numbers"),
        (lambda t: t.resample(np.eye(4), (2, 2, 2)), "1 to 3 rows"),
        (lambda t: t.resample([[1, 0], [1]], [2]), "real numbers"),
        (lambda t: t.resample([[np.nan, 0]], [2]), "NaN"),
        (lambda t: t.resample([[1, np.inf]], [2]), "infinity"),
        (lambda t: t[0].resample(np.eye(3, 4), (2, 2, 2)), "as many axes"),
        (lambda t: t.resample([[1, 0]], [-2]), "-2"),
        (lambda t: t.resample([[1, 0]], [2], order=3), "order must be"),
        (lambda t: t.resample([[1, 0]], [2], mode="wrap"), "mode must be"),
        (lambda t: t.resample([[1, 0]], [2], fill=-1), "not a value of uint8"),
        (lambda t: t.patches([[0, 0, 0]], (1, 1, 1), np.nan), "not a value of uint8"),
        (lambda t: (t > 0).resample([[1, 0]], [2]), "order=0"),
        (lambda t: t.quantize(Quantization(2), "u1").resize((1, 2, 3)), "quantized"),
        (lambda t: t[:0].resize((1, 2, 3)), "no edge"),
        (lambda t: t.resize((2, 2)), "each axis"),
        (lambda t: t[None].resize((5, 5, 5, 5)), "over 3 axes"),
        (lambda t: sample([t, t], [2], [np.eye(3, 4)], (2, 2, 2)), "no tensor 2"),
        (lambda t: sample([t] * 40, [-1], [np.eye(3, 4)], (2, 2, 2)), "no tensor -1"),
        (lambda t: sample([t], [0, 0], [np.eye(3, 4)], (2, 2, 2)), "for each matrix"),
        (lambda t: sample([t] * 40 + [t.astype("f4")], [0], [np.eye(3, 4)], (2, 2, 2)), "one dtype"),
        (lambda t: sample([t, t[0]], [0], [np.eye(2, 3)], (2, 2)), "rank"),
        (lambda t: sample([t, t[1:]], [0, 1], [np.eye(2, 3)] * 2, (2, 2)), "only along the last 2"),
    ],
)
def test_bad_input_is_named_before_anything_is_sent(blocking, call, words):
    with pytest.raises(InvalidArgument, match=words):
        call(blocking.tensor(np.zeros((2, 3, 4), "u1")))


async def test_an_axis_may_be_longer_than_a_position_has_bits_for(client):
    tensor = client.tensor(np.arange(4, dtype="u1")).broadcast_to((2**31, 4)).T
    result = await tensor.patches([[1, 2**31 - 2]], (2, 3), fill=9).read()
    assert result.tolist() == [[[1, 1, 9], [2, 2, 9]]]


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "step"), [(32, 1), (160, 1), (64, 2)])
async def test_an_oblique_plane_decodes_only_the_chunks_near_it(start, tmp_path, memory, step):
    array = noise((384, 384, 384), "u2")
    zarr.create_array(tmp_path / "a.zarr", data=array, chunks=(32, 32, 32), compressors=None)
    client = await (await start(memory=memory * MIB, data_root=tmp_path)).client()
    matrix = np.array([[0.45, 0.5, 10.3], [0.9, -0.3, 70.2], [-0.2, 0.9, 60.6]])
    tensor, sparse = await client.open("a.zarr"), np.s_[::step, ::step, ::step]
    tensor = (tensor if step == 1 else tensor[sparse] // 1).resample(matrix / step, (400, 400))
    positions = np.tensordot(matrix, [*np.indices((400, 400)), np.ones((400, 400))], 1).reshape(3, -1).T
    near = len(np.unique(positions[((positions >= 0) & (positions < 384)).all(1)] // 32, axis=0))
    with mock.patch.object(Inventory, "check", autospec=True) as decoded:
        assert_near(await tensor.read(), resampled(array[sparse], matrix / step, (400, 400)), "u2")
    assert near <= decoded.call_count < 2 * near < 12**3 / 3


async def test_a_deskewed_stack_larger_than_the_device_is_projected(start, tmp_path):
    np.save(tmp_path / "a.npy", array := noise((200, 128, 512), "u2"))
    client = await (await start(memory=16 * MIB, data_root=tmp_path)).client()
    deskewed = (await client.open("a.npy")).resample(DESKEW, (200, 466, 512))
    expected = resampled(array[..., ::50], DESKEW, (200, 466, 11))
    for axis in (0, 1):
        assert_near((await deskewed.max(axis).read())[:, ::50], expected.max(axis), "u2")


@pytest.mark.parametrize("option", [("--spacing", "1"), ("--spacing", "0.7,1.1,3"), ("--resize", "20,7,9")])
def test_the_commands_keep_each_voxel_in_its_place(clsched, tmp_path, option):
    affine = np.array([[0, -2, 0, 30], [1.5, 0, 0, -7], [0, 0, 2.5, 4], [0, 0, 0, 1]])
    weights = np.array([1, 10, 100, 0])

    def world(shape, affine):
        return np.tensordot(weights @ affine, [*np.indices(shape), np.ones(shape)], 1)

    nibabel.save(nibabel.Nifti1Image(world((12, 10, 8), affine), affine), tmp_path / "a.nii")
    assert not clsched("run", tmp_path / "a.nii", *option, "-o", tmp_path / "b.zarr")
    result = dict(zarr.open_group(tmp_path / "b.zarr").arrays()).popitem()[1]
    moved, inner = np.array(result.attrs["affine"]), np.s_[1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(result[inner], world(result.shape, moved)[inner], 0, 1e-4)
    if option[0] == "--spacing":
        np.testing.assert_allclose(
            np.linalg.norm(moved[:3, :3], axis=0), np.resize(option[1].split(","), 3).astype(float)
        )


def test_the_commands_name_what_is_wrong_with_a_spacing(clsched, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 4)))
    assert "use --resize" in clsched("run", tmp_path / "a.npy", "--spacing", "1", "-o", tmp_path / "b.npy")
    assert "linear or nearest" in clsched("run", tmp_path / "a.npy", "--resize", "2,2:cubic", "-o", tmp_path / "b.npy")


async def test_only_what_is_sampled_of_a_formula_is_computed(start):
    server, array = await start(), noise((100, 100, 100), "u1")
    volume = await (await server.client()).put(array)
    pool = server.worker.pool
    with mock.patch.object(pool, "allocate", side_effect=pool.allocate) as allocated:
        assert_same(
            await sample([volume // 2] * 3, [1], [np.eye(3, 4)], (9, 9, 9)).read(), array[None, :9, :9, :9] // 2
        )
    assert max(call.args[0] for call in allocated.call_args_list) < array.nbytes / 10
