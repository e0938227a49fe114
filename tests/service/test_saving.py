"""Files that the server writes."""

import asyncio
import json
import shutil
import signal
import threading
from unittest import mock

import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tensorstore
import zarr
from ome_zarr_models.v05.image import Image

from clsched.formats import open_file
from clsched.formats.disk import Disk
from clsched.formats.raw import Raw
from clsched.formats.writers import publishing
from clsched.formats.writers import zarr as zarr_writer
from clsched.limits import MIB
from clsched.store.outputs import FileOutput
from clsched_client import (
    AlreadyExists,
    Axis,
    Cancelled,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    connect,
)
from tests.support import oracles
from tests.support.arrays import assert_same, noise
from tests.support.servers import eventually

ARRAY = noise((5, 70, 60), "u2")


@pytest.fixture
def root(tmp_path):
    (path := tmp_path / "root").mkdir()
    return path


@pytest.fixture
async def saver(start, root):
    return await (await start(data_root=root, writable=True, memory=16 * MIB)).client()


def listed(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".clsched-saved")


def levels_of(path):
    group = zarr.open_group(path, mode="r")
    Image.from_zarr(group)
    (image,) = group.attrs["ome"]["multiscales"]
    return [(group[level["path"]], level["coordinateTransformations"]) for level in image["datasets"]]


@pytest.mark.parametrize(
    "name", ["a.npy", "a.npz", "a.safetensors", "a.zarr", "a.ome.zarr", "a.tif", "a.nii", "a.nii.gz"]
)
@pytest.mark.parametrize("shape", [(5, 70, 60), (130, 150, 110)])
async def test_every_format_holds_the_values_whole_or_in_tiles(saver, root, name, shape):
    tensor = await saver.put(array := noise(shape, "u2"))
    await (tensor.T // 3).save(f"new/folder/{name}")
    assert_same(
        np.ascontiguousarray(open_file(root / "new/folder" / name).one().read()), np.ascontiguousarray(array.T // 3)
    )
    assert listed(root / "new/folder") == [name]


async def test_a_dict_is_one_file(saver, root):
    arrays = {"a": ARRAY, "b/c": noise((3,), "f8"), "empty": np.zeros((0, 2), "u1"), "one": np.float32(3)}
    for name, load in (("d.safetensors", safetensors.numpy.load_file), ("d.npz", np.load)):
        await saver.save({key: saver.tensor(array) for key, array in arrays.items()}, name)
        np.testing.assert_equal(dict(load(root / name)), arrays)


@pytest.mark.slow
@pytest.mark.parametrize("held", [0, 256 * MIB])
async def test_a_volume_of_ten_times_the_device_is_corrected_turned_and_saved_as_a_pyramid(start, root, held):
    np.save(root / "scan.npy", scan := noise((330, 250, 260), "u2") >> 4)
    client = await (await start(data_root=root, writable=True, memory=4 * MIB)).client()
    dark, expected = noise((250, 260), "u1"), np.ascontiguousarray((scan + noise((250, 260), "u1")).transpose(1, 0, 2))
    tensor = (await client.open("scan.npy") + await client.put(dark)).transpose(1, 0, 2)
    with (
        mock.patch.object(zarr_writer, "_HELD_BYTES", held),
        mock.patch.object(Raw, "fill", autospec=True, side_effect=Raw.fill) as reads,
    ):
        await tensor.save("out.ome.zarr")
    assert sum(call.args[2].nbytes for call in reads.call_args_list) < 1.2 * scan.nbytes
    levels = levels_of(root / "out.ome.zarr")
    assert [level.shape for level, _ in levels] == [(250, 330, 260), (125, 165, 130), (63, 83, 65)]
    for number, (level, _) in enumerate(levels):
        spec = {"driver": "zarr3", "kvstore": f"file://{root}/out.ome.zarr/{number}"}
        assert level.shards
        assert_same(level[...], tensorstore.open(spec).result().read().result())
        assert_same(level[...], oracles.downsample(expected, [1 << number] * 3, "mean"))


async def test_a_store_of_tiny_chunks_has_only_a_few_files_under_way(saver, root, monkeypatch):
    array, begin, counts = noise((60, 70), "u1") | 1, zarr_writer.ZarrOutput._begin, []

    def counted(self, key, box, values, files, **options):
        counts.append(files)
        begin(self, key, box, values, files, **options)

    monkeypatch.setattr(zarr_writer.ZarrOutput, "_begin", counted)
    await saver.tensor(array).save("tiny.zarr", chunks=(2, 2))
    assert_same(zarr.open_array(root / "tiny.zarr")[...], array)
    assert (sum(counts), max(counts)) == (30 * 35, 32)


async def test_a_spacing_that_a_shear_has_dropped_is_not_made_up_silently(saver):
    stack = saver.tensor(ARRAY, axes=[Axis(name, 2, unit="micrometer") for name in "zyx"])
    with pytest.warns(UserWarning, match="spacing of z and y is not known|so these are") as notes:
        await stack.resample([[1, 0, 0, 0], [-0.7, 1, 0, 0], [0, 0, 1, 0]], ARRAY.shape).save("sheared.ome.zarr")
    assert len(notes) == 2


async def test_thick_slices_are_not_halved_first_and_channels_have_names_and_windows(saver, root):
    axes = [Axis("z", 2, 10, "micrometer"), Axis("y", 500, unit="nanometer"), Axis("x", 0.5, unit="micrometer"), "c"]
    array = (noise((6, 40, 36, 2), "u1") % 100 + np.array([0, 1000])).astype("u2")
    tensor = await saver.put(array, axes=axes, attrs={"channels": ["nuclei", "actin"]})
    with pytest.warns(UserWarning, match="c, z, y, x"):
        await (tensor + 1).save("a.ome.zarr", levels=4, method="max", chunks=(1, 2, 16, 16))
    levels = levels_of(root / "a.ome.zarr")
    assert [level.shape[1:] for level, _ in levels] == [(6, 40, 36), (6, 20, 18), (6, 10, 9), (3, 5, 5)]
    assert (levels[0][0].chunks, levels[3][1][0]["scale"], levels[3][1][1]["translation"][1]) == (
        (1, 2, 16, 16),
        [1, 4, 4000, 4],
        11,
    )
    assert_same(levels[3][0][...], oracles.downsample(np.moveaxis(array + 1, 3, 0).copy(), (1, 2, 8, 8), "max"))
    channels = json.loads((root / "a.ome.zarr/zarr.json").read_text())["attributes"]["ome"]["omero"]["channels"]
    assert [(each["label"], each["window"]["min"], each["window"]["max"]) for each in channels] == [
        ("nuclei", 1, 100),
        ("actin", 1001, 1100),
    ]


async def test_labels_are_never_averaged(saver, root, clsched):
    labels = await saver.put(noise((200, 300), "u1") % 2 * 6 + 2, attrs={"image-label": {}})
    await labels[::-1].save("a.ome.zarr")
    assert [np.unique(level[...]).tolist() for level, _ in levels_of(root / "a.ome.zarr")] == [[2, 8]] * 3
    for option in (("--downsample", "2"), ("--resize", "33,77")):
        clsched("run", root / "a.ome.zarr", *option, "-o", root / "b.npy")
        assert np.unique(np.load(root / "b.npy")).tolist() == [2, 8]


@pytest.mark.parametrize("name", ["b.nii", "b.nii.gz"])
async def test_nifti_keeps_each_voxel_in_its_place(saver, root, name):
    affine, weights = np.array([[0, -2, 0.5, 30], [1.5, 0, 0, -7], [0, 0, 2.5, 4], [0, 0, 0, 1]]), [1, 10, 100, 0]

    def world(shape, affine):
        return np.tensordot(weights @ affine, [*np.indices(shape), np.ones(shape)], 1)

    nibabel.save(nibabel.Nifti1Image(world((12, 10, 8), affine), affine), root / "a.nii")
    await (await saver.load("a.nii"))[1:, ::-2].transpose(2, 0, 1).downsample((2, 1, 1)).save(name)
    image = nibabel.load(root / name)
    np.testing.assert_allclose(image.get_fdata(), world((4, 11, 5), image.affine), 0, 1e-3)
    source = await saver.load("a.nii", name="source")
    for lazy in False, True:
        kept = await (source[:, ::-2] + 0).keep("kept", lazy=lazy, replace=True)
        await kept[1:].save(name, replace=True)
        image = nibabel.load(root / name)
        np.testing.assert_allclose(image.get_fdata(), world((11, 5, 8), image.affine), 0, 1e-3)
    axes = [Axis("z", 3, 5, "millimeter"), Axis("y", 200, unit="micrometer"), Axis("x", -1, unit="millimeter")]
    with pytest.warns(UserWarning, match="no affine"):
        await saver.tensor(ARRAY, axes=axes).save(name, replace=True)
    image = nibabel.load(root / name)
    assert image.header.get_xyzt_units()[0] == "mm"
    np.testing.assert_allclose(image.affine @ [1, 2, 3, 1], [-3, 0.4, 8, 1], 0, 1e-6)


async def test_nifti_has_the_affine_of_any_operand_and_of_any_frame_in_its_own_unit(saver, root):
    affine = [[0, 0, -2, 30], [0, -2, 0.5, -7], [3, 0, 0, 4], [0, 0, 0, 1]]
    axes = [Axis(name, 2, unit="centimeter") for name in "zyx"]
    series = await saver.put(np.stack([ARRAY] * 2), axes=[None, *axes], attrs={"affine": affine})
    scan = await saver.put(ARRAY, axes=axes, attrs={"affine": affine})
    tilted = await saver.put(ARRAY, axes=[axes[0], Axis("y", placed=False), axes[2]], attrs={"affine": affine})
    for tensor in series[1], series.mean(0), series.astype("f4"), await saver.put(ARRAY) * scan, tilted + 1:
        await tensor.save("a.nii", replace=True)
        np.testing.assert_allclose(nibabel.load(root / "a.nii").affine[:3], np.multiply(affine[:3], 10))


async def test_an_affine_comes_only_from_operands_whose_voxels_have_a_place_in_the_result(saver):
    def affine(spacing, origin):
        return [[spacing, 0, 0, origin], [0, spacing, 0, 0], [0, 0, spacing, 0], [0, 0, 0, 1]]

    async def put(side, spacing, origin=None):
        attrs = {} if origin is None else {"affine": affine(spacing, origin)}
        return await saver.put(noise((side,) * 3, "u1"), axes=[Axis(name, spacing) for name in "xyz"], attrs=attrs)

    moving, fixed, bare, elsewhere = await put(8, 2, 100), await put(6, 1, -5), await put(6, 1), await put(6, 1, 9)
    turned = moving.resample([[0.8, 0.6, 0, 0], [-0.6, 0.8, 0.1, 3], [0.1, 0, 1, 0]], fixed.shape)
    for tensor, expected in (
        (turned - fixed, affine(1, -5)),
        ((moving.mean() * fixed)[2:], affine(1, -3)),
        (bare * fixed + await put(6, 1, -5.00001), affine(1, -5)),
        (moving.max() * bare, None),
        (elsewhere[:1] * bare, None),
        (fixed - elsewhere, None),
    ):
        assert (await tensor.keep()).attrs.get("affine") == expected
    weights = await saver.put(np.ones(4, "f4"), attrs={"__metadata__": {"format": "pt"}})
    assert (await (weights * np.ones((2, 4), "f4")).keep()).attrs == weights.attrs


async def test_labels_stay_labels_when_they_are_cast_or_padded(saver, root):
    labels = await saver.put(noise((200, 300), "u1") % 2 * 6, axes="yx", attrs={"image-label": {}})
    await labels.astype("u2").pad(1).save("a.ome.zarr")
    assert np.unique(levels_of(root / "a.ome.zarr")[1][0][...]).tolist() == [0, 6]


@pytest.mark.parametrize("other", ["notes.csv", "raw/scan.tif", "mask.zarr"])
async def test_a_store_with_anything_else_in_it_is_not_replaced(saver, root, other):
    await (tensor := saver.tensor(ARRAY)).save("a.zarr")
    if other.endswith(".zarr"):
        zarr.create_array(root / "a.zarr" / other, data=ARRAY)
    else:
        (root / "a.zarr" / other).parent.mkdir(exist_ok=True)
        (root / "a.zarr" / other).write_text("mine")
    with pytest.raises(InvalidArgument, match="be lost"):
        await tensor.save("a.zarr", replace=True)
    assert (root / "a.zarr" / other).exists()


async def test_only_a_file_of_the_same_kind_is_replaced_and_only_if_asked(saver, root):
    tensor = await saver.put(noise((140, 150), "u1"))
    for name in ("a.npy", "a.ome.zarr"):
        await tensor.save(name)
        with pytest.raises(AlreadyExists, match="replace=True"):
            await tensor.T.save(name)
        await (await saver.open(name)).T.save(name, replace=True)  # It is its own input.
        np.testing.assert_array_equal(open_file(root / name).one().read(), (await tensor.read()).T)
    for name in ("b.zarr", "b.npy"):
        (root / name).mkdir()
        (root / name / "thesis.txt").write_text("mine")
        with pytest.raises(InvalidArgument, match=r"not a Zarr store|is a folder"):
            await tensor.save(name, replace=True)
    zarr.open_group(root / "a.ome.zarr").create_array("labels/cells", data=ARRAY)
    with pytest.raises(InvalidArgument, match="3 arrays"):
        await tensor.save("a.ome.zarr", replace=True)


async def test_a_save_is_not_failed_by_one_that_ends_while_it_reads_the_ledger(saver, root, monkeypatch):
    await (tensor := saver.tensor(ARRAY)).save("a.npy")
    regular = Disk.regular

    def beside_a_save(disk, descriptor, path):
        status = regular(disk, descriptor, path)
        with path.open("a") as ledger:
            ledger.write('\n"other.npy"')
        return status

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "regular", beside_a_save)
        await tensor.save("b.npy")
    assert (root / ".clsched-saved").read_text().split() == ['"a.npy"', '"other.npy"', '"b.npy"']
    assert_same(np.load(root / "b.npy"), ARRAY)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.npy", "a.ome.zarr"])
@pytest.mark.parametrize("renames", ["with flags", "as on NFS"])
async def test_of_saves_to_one_name_at_once_all_succeed_or_only_one_that_may_not_replace(
    saver, root, monkeypatch, name, renames
):
    if renames == "as on NFS":
        monkeypatch.setattr(publishing, "_renamed", lambda *_: False)
    tensor = await saver.put(ARRAY[0], axes="yx")

    def saves(path, **options):
        levels = [{"levels": n} if "zarr" in name else {} for n in (4, 1, 2, 3)]
        return asyncio.gather(*(tensor.save(path, **options, **each) for each in levels), return_exceptions=True)

    for n in range(10):
        for _ in range(2):
            assert [each for each in await saves(f"{n}/{name}", replace=True) if isinstance(each, Exception)] == []
        errors = [type(each) for each in await saves(f"{n}/new-{name}") if isinstance(each, Exception)]
        assert errors == [AlreadyExists] * 3
        for path in name, f"new-{name}":
            assert_same(open_file(root / str(n) / path).one().read(), ARRAY[0])


async def test_what_cannot_be_saved_is_refused_before_any_work(start, saver, root, tmp_path):
    (root / "out").symlink_to(tmp_path)
    (root / "link.npy").symlink_to(tmp_path / "outside.npy")
    tensor = await saver.put(ARRAY)
    before = (await saver.devices())[0].launches
    for path in ("../a.npy", "out/a.npy", "link.npy", tmp_path / "a.npy", "s3://bucket/a.zarr"):
        with pytest.raises(PermissionDenied, match="data root"):
            await tensor.T.save(path, replace=True)
    for call, words in (
        (tensor.T.save("a.txt"), "the output is a"),
        (tensor.T.save("a.png"), "one plane"),
        (tensor.astype("bfloat16").save("a.zarr"), "bfloat16"),
        ((tensor > 0).save("a.nii"), "NIfTI cannot hold bool"),
        (tensor.T.save("a.npy", chunks=(1, 1, 1)), "no chunks"),
        (tensor.T.save("a.zarr", chunks=(1, 0, 1)), "1 or more"),
        (tensor.T.save("a.zarr", levels=2), "only an .ome.zarr"),
        (tensor.T.save("a.ome.zarr", levels=1, method="median"), "method must be"),
        (tensor.T.save(".clsched-x/a.npy"), "server's own"),
        (saver.save({"a": tensor, "b": tensor}, "a.npy"), "one tensor"),
    ):
        with pytest.raises(InvalidArgument, match=words):
            await call
    with pytest.raises(PermissionDenied, match="--writable"):
        await (await (await start(data_root=root)).client()).tensor(ARRAY).save("a.npy")
    assert (await saver.devices())[0].launches == before
    assert (listed(root), listed(tmp_path)) == (["link.npy", "out"], ["root"])


async def test_a_tenant_saves_in_its_own_folder_and_within_its_quota(start, root, tmp_path):
    (tmp_path / "tokens").write_text(f"lab {'a' * 16} disk_bytes={int(2.5 * ARRAY.nbytes)}\n")
    client = await (await start(data_root=root, writable=True, token_file=tmp_path / "tokens")).client(token="a" * 16)
    tensor = client.tensor(ARRAY)
    for name in ("a.npy", "b.npy", "b.npy"):
        await tensor.save(name, replace=True)
    with pytest.raises(ResourceExhausted, match="tenant_disk_bytes"):
        await tensor.save("c.npy")
    with pytest.raises(PermissionDenied, match="publish=true"):
        await tensor.save("shared/c.npy")
    (root / "lab/a.npy").unlink()
    await tensor.save("c.npy")
    assert listed(root / "lab") == ["b.npy", "c.npy"]


async def test_a_result_larger_than_the_disk_is_refused(saver, root):
    with pytest.raises(ResourceExhausted, match="free"):
        await saver.tensor(np.uint8(1)).broadcast_to([2 * shutil.disk_usage(root).total]).save("a.npy")
    await eventually(lambda: listed(root) == [])


@pytest.mark.parametrize("step", ["complete", "publish"])
async def test_a_save_that_could_be_cancelled_has_replaced_nothing(saver, root, monkeypatch, step):
    await (tensor := await saver.put(ARRAY)).save("a.npy")
    reached, release, take = threading.Event(), threading.Event(), getattr(FileOutput, step)
    monkeypatch.setattr(FileOutput, step, lambda file: reached.set() or (release.wait() and take(file)))
    saving = asyncio.create_task(tensor.T.save("a.npy", replace=True))
    try:
        await eventually(reached.is_set)
        cancelling = asyncio.create_task(saver.cancel((await saver.jobs())[0].id))
        if step == "publish":
            await asyncio.wait([cancelling])
        while (await saver.jobs())[0].state != "ending":
            pass
    finally:
        release.set()
    outcomes = [type(each) for each in await asyncio.gather(saving, cancelling, return_exceptions=True)]
    assert outcomes == ([Cancelled, type(None)] if step == "complete" else [type(None), NotFound])
    assert_same(np.load(root / "a.npy"), ARRAY if step == "complete" else ARRAY.T)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancelled", "killed"])
async def test_an_interrupted_save_leaves_the_old_file_whole(spawn, root, how):
    server = spawn("--data-root", root, "--writable", "--memory", "16MiB")
    async with connect(server.address) as client:
        await (tensor := await client.put(ARRAY)).save("a.ome.zarr")
        begun, endless = asyncio.Event(), tensor[0].broadcast_to((2**24, 70, 60))
        saving = asyncio.create_task(
            endless.save("a.ome.zarr", levels=2, replace=True, progress=lambda *_: begun.set())
        )
        await begun.wait()
        saving.cancel() if how == "cancelled" else server.process.send_signal(signal.SIGKILL)
        assert isinstance((await asyncio.gather(saving, return_exceptions=True))[0], BaseException)
    assert_same(open_file(root / "a.ome.zarr").one().read(), ARRAY)
    if how == "killed":  # The next save there clears up.
        async with connect(spawn("--data-root", root, "--writable").address) as client:
            await client.tensor(ARRAY).save("a.ome.zarr", replace=True)
    await eventually(lambda: listed(root) == ["a.ome.zarr"])
