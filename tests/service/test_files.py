"""Files as people save them, read by the server and by the commands."""

import asyncio
import json
import os
import threading

import ml_dtypes
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import zarr
from PIL import Image

from clsched.cli import main
from clsched.device import CommandQueue, ConfiguredOperator, selftest
from clsched.errors import Internal
from clsched.formats import Reader, open_file
from clsched.formats.writers import write
from clsched.graph.expression import Expression
from clsched.images import Labelled
from clsched.labels import Axis
from clsched.limits import MIB
from clsched.queue.device_job import DeviceJob
from clsched.queue.policy import Lane
from clsched.store import files
from clsched.view import coalesce
from clsched_client import InvalidArgument, NotFound, PermissionDenied, ResourceExhausted, Tensor, TensorInfo
from clsched_client._transport.leaves import File
from tests.support.arrays import assert_same, noise
from tests.support.files import GREY, SAVERS, VOLUME, read_one, save_hdf5, save_npy, save_shards
from tests.support.servers import eventually


def unlabelled(array):
    return Labelled(array, (None,) * array.ndim, {})


@pytest.mark.parametrize("name", SAVERS)
async def test_the_server_loads(client, data_root, name):
    SAVERS[name](data_root / name, VOLUME)
    assert list((await client.inspect(name)).values()) == [TensorInfo(VOLUME.shape, VOLUME.dtype)]
    assert_same(await (await client.load(name)).read(), VOLUME)


async def test_plain_files_load_through_staging_memory_as_on_a_gpu(start, tmp_path, monkeypatch):
    server = await start(data_root=tmp_path)
    monkeypatch.setattr(server.worker.device, "kind", "accelerator")
    arrays = {"large": noise((90, 600, 500), "u2"), "small": noise((3, 5)), "empty": noise((0, 4))}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    client = await server.client()
    with server.held(Lane.UPLOAD):
        abandoned = asyncio.create_task(client.load_all("model.safetensors"))
        await eventually(lambda: server.worker.policy.lanes[Lane.UPLOAD].backlog)
        abandoned.cancel()
        await eventually(lambda: all(job.error for job in server.engine.jobs))
        assert len(server.worker.staging["normal"].free) < 16  # The device has yet to read some.
    await server.empty()
    tensors = await client.load_all("model.safetensors")
    for key, array in arrays.items():
        assert_same(await tensors[key].read(), array)
    await client.delete(tensors)
    await server.empty()


@pytest.mark.parametrize("failing", ["a plain file's upload", "a decoded file's upload", "a kernel"])
async def test_a_failed_step_is_not_hidden_by_later_ones_that_succeed(start, tmp_path, monkeypatch, failing):
    """A failure is reported only when the device has been probed, and here the later steps end before that."""
    server, array = await start(data_root=tmp_path), noise((3, 1024, 3072), "u1")
    client, worker, probed, calls = await server.client(), server.worker, threading.Event(), []
    np.save(tmp_path / "a.npy", array)
    zarr.create_array(tmp_path / "a.zarr", data=array, chunks=array.shape)
    tensor = await client.put(array)
    owner, name = (ConfiguredOperator, "enqueue") if failing == "a kernel" else (CommandQueue, "write")
    enqueue = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or (enqueue(*given) if calls[1:] else 1 / 0))
    monkeypatch.setattr(selftest, "responds", lambda device: probed.wait(60))
    monkeypatch.setattr(worker.device, "kind", "accelerator")
    monkeypatch.setattr(worker.device, "window_cost", MIB)
    path = "a.npy" if "plain" in failing else "a.zarr"
    job = asyncio.ensure_future(client.keep(tensor.T) if failing == "a kernel" else client.load(path))
    await eventually(lambda: calls[1:] and sum(lane.steps for lane in worker.policy.lanes) == 1)
    probed.set()
    with pytest.raises(Internal):
        await job
    await tensor.delete()
    await server.empty()


async def test_large_files_load_piece_by_piece(client, data_root):
    array = noise((70, 600, 500))
    zarr.create_array(data_root / "bricks.zarr", data=array, chunks=(64, 64, 64), compressors=None)
    zarr.create_array(data_root / "one chunk.zarr", data=array, chunks=array.shape)
    save_hdf5(data_root / "columns.h5", array, chunks=(70, 600, 100))
    np.savez(data_root / "stream.npz", array)
    for name in ("bricks.zarr", "one chunk.zarr", "columns.h5", "stream.npz"):
        assert_same(await (await client.load(name)).read(), array)
    colours = noise((200, 150, 100, 3), "uint8")
    voxels = colours.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(data_root / "colours.nii")
    assert_same(await (await client.load("colours.nii")).read(), colours)


async def test_a_header_is_parsed_once_until_its_file_changes(start, tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(files, "open_file", lambda *given, raw: parsed.append(given) or open_file(*given, raw=raw))
    weights = {f"w{n}": noise((3,), seed=n) for n in range(30)}
    save_shards(tmp_path / "model", weights)
    client = await (await start(data_root=tmp_path)).client()
    tensors = await asyncio.gather(*(client.load("model", key=key) for key in weights))
    assert_same(np.stack(await client.read(tensors)), np.stack(list(weights.values())))
    assert len(parsed) == 1
    safetensors.numpy.save_file({"w0": VOLUME}, tmp_path / "model/model-00001-of-00030.safetensors")
    assert_same(await (await client.load("model", key="w0")).read(), VOLUME)
    store = zarr.create_array(tmp_path / "a.zarr", data=VOLUME)
    for array in (VOLUME, VOLUME[::-1]):
        store[...] = array
        assert_same(await (await client.load("a.zarr")).read(), array)


async def test_decoding_leaves_the_loop_free_and_can_be_cancelled(start, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", VOLUME)
    began, go_on, read = threading.Event(), threading.Event(), Reader.read
    monkeypatch.setattr(Reader, "read", lambda *arguments: began.set() or (go_on.wait(60) and read(*arguments)))
    server = await start(data_root=tmp_path)
    client = await server.client()
    loading = asyncio.create_task(client.load("a.npy"))
    await eventually(began.is_set)
    assert_same(await client.tensor(VOLUME).T.read(), VOLUME.T)
    loading.cancel()
    go_on.set()
    await asyncio.wait([loading])
    await server.empty()


@pytest.mark.parametrize("order", "CF")
async def test_a_job_reads_only_the_box_that_it_needs(start, tmp_path, order):
    array = np.asarray(noise((40, 512, 512)), order=order)
    np.save(tmp_path / "a.npy", array)
    server = await start(data_root=tmp_path, memory=8 * MIB)
    client = await server.client()
    file = Tensor(client, Expression(TensorInfo(array.shape, array.dtype), source=File("a.npy", None)))
    for index in (np.s_[3], np.s_[4], np.s_[::-8, 5:100, 7]):
        before = server.worker.bytes_uploaded
        assert_same(await file[index].T.read(), array[index].T)
        assert server.worker.bytes_uploaded - before == array[index].nbytes


async def test_a_large_big_endian_file_loads_slab_by_slab(client, data_root):
    array = np.random.default_rng(0).random((1500, 1000, 2), np.float32).view(np.complex64)
    save_npy(data_root / "large.npy", array.astype(">c8"))
    assert_same(await (await client.load("large.npy")).read(), array)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


async def test_files_that_hold_no_tensor(client, data_root):
    np.save(data_root / "objects.npy", np.array([Bomb()]))
    np.save(data_root / "records.npy", np.zeros(2, "i4,f4"))
    np.save(data_root / "brain floats.npy", np.zeros(2, ml_dtypes.bfloat16))
    (data_root / "cut.npy").write_bytes((data_root / "records.npy").read_bytes()[:20])
    (data_root / "text.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    (data_root / "notes.txt").touch()
    os.mkfifo(data_root / "pipe.npy")
    causes = {
        "objects.npy": "an object array",
        "records.npy": "a structured array",
        "brain floats.npy": "how NumPy saves bfloat16",
        "cut.npy": "truncated",
        "pipe.npy": "not a regular file",
    }
    for name, cause in (causes | {"text.safetensors": "Git LFS", "notes.txt": "cannot tell the format"}).items():
        with pytest.raises(InvalidArgument, match=cause):
            await client.load(name)
    with pytest.raises(NotFound, match=r"no file 'absent\.npy'"):
        await client.load("absent.npy")


async def test_keys(client, data_root):
    weights = {"a": noise((3, 4), "bfloat16"), "b": noise((2,), "bool")}
    safetensors.numpy.save_file(weights, data_root / "model.safetensors")
    for key, array in weights.items():
        assert_same(await (await client.load("model.safetensors", key=key)).read(), array)
    with pytest.raises(InvalidArgument, match="holds 2 tensors"):
        await client.load("model.safetensors")
    with pytest.raises(NotFound, match="no key 'c'"):
        await client.load("model.safetensors", key="c")


async def test_a_path_cannot_leave_the_data_root(client, data_root, tmp_path, start):
    np.save(secret := tmp_path / "secret.npy", VOLUME)
    np.save(data_root / "inside.npy", VOLUME)
    for link, target in (("out.npy", secret), ("folder", tmp_path), ("in.npy", data_root / "inside.npy")):
        (data_root / link).symlink_to(target)
    for path in (
        os.path.relpath(secret, data_root),
        secret,
        "out.npy",
        "folder/secret.npy",
        "folder/absent.npy",
        "../absent.npy",
    ):
        for call in (client.load, client.inspect):
            with pytest.raises(PermissionDenied, match="leaves the data root"):
                await call(path)
    assert (await client.load("in.npy")).shape == VOLUME.shape
    with pytest.raises(PermissionDenied, match="--data-root"):
        await (await (await start()).client()).load("inside.npy")


async def test_a_file_too_big_for_the_device_is_refused_from_its_header(start, tmp_path):
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (1 << 33,))
    server = await start(data_root=tmp_path, memory=1 << 30)
    with pytest.raises(ResourceExhausted, match=r"8 GiB .* over the limit of 1 GiB"):
        await (await server.client()).load("sparse.npy")
    assert server.worker.bytes_uploaded == 0


def test_a_command_refuses_a_result_that_has_nowhere_to_go_but_can_cut_from_it(tmp_path, address):
    store = zarr.create_array(tmp_path / "huge.zarr", shape=(1 << 14,) * 3, chunks=(16,) * 3, dtype="int16")
    store[:11, :6, :5] = VOLUME

    def code(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), "--server", address])
        return stopped.value.code

    for command in (["put"], ["demo"], ["run", "-o", tmp_path / "out.npy"]):
        assert "8 TiB" in code(*command, tmp_path / "huge.zarr")
    assert code("run", tmp_path / "huge.zarr", "-o", tmp_path / "out.npy", "--index", "9::-2, None, 3, 1:5") == 0
    assert_same(np.load(tmp_path / "out.npy"), VOLUME[9::-2, None, 3, 1:5])


def test_run_writes_each_format(tmp_path, address):
    array = np.asfortranarray(noise((1000, 32), "float32"))
    np.save(source := tmp_path / "in.npy", array)

    def run(output, *options):
        with pytest.raises(SystemExit) as stopped:
            main(["run", str(source), "-o", str(tmp_path / output), "--server", address, *options])
        return stopped.value.code

    assert run("a.safetensors") == 0
    assert_same(safetensors.numpy.load_file(tmp_path / "a.safetensors")["tensor"], array)
    assert run("b.NPY", "--reshape", "8,-1", "--permute", "1,0", "--index", "::2, ::-1") == 0
    assert_same(np.load(tmp_path / "b.NPY"), array[::2, ::-1].T.reshape(8, -1))
    assert run("c.npy", "--index", "5", "--rearrange", "(a b) -> b a, a=4") == 0
    assert_same(np.load(tmp_path / "c.npy"), array[5].reshape(4, 8).T)
    assert run("d.png", "--index", "None, :20") == 0
    assert Image.open(tmp_path / "d.png").size == (32, 20)
    for output, options, cause in (
        ("e.png", ["--index", "0"], "one plane"),
        ("e.txt", [], "the output is a"),
        ("no/e.npy", [], "does not exist"),
        ("e.npy", ["--permute", "x"], "not a list of integers"),
        ("e.npy", ["--index", "1000"], "out of range"),
    ):
        assert cause in run(output, *options)
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("name", ["out.npy", "out.npz", "out.safetensors", "out.zarr", "out.ome.tif"])
@pytest.mark.parametrize("failing", ["posix_fallocate", "fsync"])
def test_an_output_appears_whole_or_not_at_all(tmp_path, monkeypatch, name, failing):
    for array in (VOLUME[1], VOLUME):
        write(path := tmp_path / name, {"x": unlabelled(array)}, print)

    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, failing, full)
    with pytest.raises(ResourceExhausted, match="No space"):
        write(path, {"x": unlabelled(VOLUME[0])}, print)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(read_one(path), VOLUME)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.zarr", "a.ome.tif"])
@pytest.mark.parametrize("dtype", ["bool", "uint16", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5, 150), (9, 11, 3), (4, 30, 7)])
def test_an_output_is_written_in_pieces(tmp_path, monkeypatch, name, dtype, shape):
    monkeypatch.setattr("clsched.formats.writers.output._WRITTEN_BYTES", 128)
    monkeypatch.setattr("clsched.formats.writers.zarr._CHUNK_BYTES", 256)
    array = noise(shape, dtype)
    if name.endswith(".tif") and len(shape) < 3:
        pytest.skip("OME-TIFF cannot hold it")
    axes = tuple(map(Axis, "yxc")) if shape == (9, 11, 3) else (None,) * len(shape)
    write(tmp_path / name, {"x": Labelled(array, axes, {})}, print)
    assert_same(read_one(tmp_path / name), array)


def test_what_an_output_cannot_hold(tmp_path):
    (tmp_path / "papers.zarr").mkdir()
    (tmp_path / "papers.zarr/thesis.tex").touch()
    for name, arrays, cause in (
        ("a.npy", [np.zeros(2, ml_dtypes.bfloat16)], "safetensors"),
        ("a.npy", [VOLUME, VOLUME], "holds one tensor"),
        ("a.ome.tif", [VOLUME.astype("i8")], "cannot hold int64"),
        ("a.ome.tif", [VOLUME[0, 0]], "2 to 5 axes"),
        ("a.ome.zarr", [VOLUME[0, 0]], "2 to 5 axes"),
        ("papers.zarr", [VOLUME], "is not a Zarr store"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            write(tmp_path / name, {str(n): unlabelled(array) for n, array in enumerate(arrays)}, print)


def test_several_tensors_go_in_one_file(tmp_path):
    arrays = {"file": VOLUME.T, "layer/0.bias": np.array(1.5, "f4"), "phase": np.array([1 + 2j], "c8")}
    for name, load in (("a.npz", np.load), ("a.safetensors", safetensors.numpy.load_file)):
        write(tmp_path / name, {key: unlabelled(array) for key, array in arrays.items()}, print)
        loaded = dict(load(tmp_path / name))
        assert loaded.keys() == arrays.keys()
        for key, array in arrays.items():
            np.testing.assert_array_equal(loaded[key], array, strict=True)


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.tif"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 3, 4), (Axis("z", 2, 1, "micrometer"), Axis("y", -0.5, 9, "micrometer"), Axis("x"))),
        ((4, 1, 5, 6), (Axis("x", 3), None, Axis("angle", 5, 0, "degree"), Axis("t", 2, 0, "second"))),
        ((5, 6, 3), (Axis("y"), Axis("x"), Axis("c"))),
        ((3, 4, 3), (None,) * 3),
    ],
)
def test_labels_come_back_as_they_were_written(tmp_path, name, shape, axes):
    tensor = Labelled(noise(shape), axes, {"note": "<\u00e9> & more"})
    write(tmp_path / name, {"x": tensor}, print)
    reader = open_file(tmp_path / name).one()
    assert (reader.axes, reader.attrs) == tensor[1:]
    assert_same(reader.read(), tensor.values)


def test_every_voxel_of_an_ome_tiff_keeps_its_position(clsched, tmp_path):
    """Channels 0, 1 and 2 hold each voxel's own z, y and x."""
    spacings = {"z": 2.0, "y": 0.5, "x": 0.25}
    positions = (np.indices((8, 12, 16)).T * list(spacings.values())).T.astype("f4")
    metadata = {"axes": "CZYX"} | {f"PhysicalSize{name.upper()}": size for name, size in spacings.items()}
    tifffile.imwrite(source := tmp_path / "in.ome.tif", positions, metadata=metadata, **GREY)
    steps = "--index", ":, 2:, ::-1, 4:12", "--downsample", "1,2,3,2"
    assert not clsched("run", source, "-o", tmp_path / "a.zarr", *steps, "--permute", "0,3,1,2")
    assert "c, x, z, y" in clsched("run", source, "-o", tmp_path / "b.ome.zarr", *steps, "--permute", "3,1,2,0")
    for name in ("a.zarr", "b.ome.zarr"):
        ome = json.loads((tmp_path / name / "zarr.json").read_text())["attributes"]["ome"]
        (image,) = ome["multiscales"]
        assert (ome["version"], [axis["name"] for axis in image["axes"]]) == ("0.5", list("cxzy"))
        scale, translation = image["datasets"][0]["coordinateTransformations"]
        data = zarr.open_array(tmp_path / name / "0")[...]
        for number, grid in enumerate(np.indices(data.shape[1:]), 1):
            claimed = translation["translation"][number] + scale["scale"][number] * grid
            np.testing.assert_allclose(data["zyx".index("cxzy"[number])], claimed, atol=1e-5)
    assert not clsched("run", source, "-o", tmp_path / "c.ome.tif", *steps)
    with tifffile.TiffFile(tmp_path / "c.ome.tif") as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (file.series[0].axes, [pixels[f"PhysicalSize{letter}"] for letter in "ZYX"]) == ("CZYX", [4, 1.5, 0.5])


def test_a_picture_keeps_its_colours_or_the_command_says_not(clsched, tmp_path):
    colours = Image.fromarray(noise((8, 9, 3), "uint8"))
    colours.quantize(8).save(tmp_path / "palette.tif")
    colours.convert("CMYK").save(tmp_path / "inks.tif")
    tifffile.imwrite(tmp_path / "white.tif", noise((8, 9), "uint8"), photometric="miniswhite")
    for name in ("palette.tif", "inks.tif", "white.tif"):
        assert not clsched("run", tmp_path / name, "-o", tmp_path / "out.png", "--index", "2:")
        with Image.open(tmp_path / "out.png") as result, Image.open(tmp_path / name) as source:
            np.testing.assert_array_equal(result.convert("RGB"), np.asarray(source.convert("RGB"))[2:])
        assert "as stored" in clsched("run", tmp_path / name, "-o", tmp_path / "out.npy")
    assert "indices" in clsched("run", tmp_path / "palette.tif", "-o", tmp_path / "out.png", "--downsample", "2")


def test_what_a_picture_hides_stays_hidden_or_the_command_says_not(clsched, tmp_path):
    Image.fromarray(noise((8, 9, 3), "uint8")).quantize(8).save(tmp_path / "palette.png", transparency=2)
    assert not clsched("run", tmp_path / "palette.png", "-o", tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as result, Image.open(tmp_path / "palette.png") as source:
        np.testing.assert_array_equal(result, source.convert("RGBA"))
    Image.fromarray(noise((8, 9), "uint8")).save(tmp_path / "grey.png", transparency=7)
    tifffile.imwrite(tmp_path / "map.tif", VOLUME[0], extratags=[(42113, "s", 0, "7", True)])
    for name in ("grey.png", "map.tif"):
        for steps in ((), ("--downsample", "2")):
            assert "7 stands for no data" in clsched("run", tmp_path / name, "-o", tmp_path / "out.npy", *steps)


def test_a_files_warnings_reach_the_user_by_every_way(clsched, blocking, data_root, tmp_path):
    (folder := data_root / "gap").mkdir()
    for number in (0, 1, 3):
        tifffile.imwrite(folder / f"{number}.tif", VOLUME[number])
    assert "seem to be missing" in clsched("run", folder, "-o", tmp_path / "out.npy")
    assert "seem to be missing" in clsched("put", folder)
    for call in (blocking.load, blocking.load_all, blocking.inspect):
        with pytest.warns(UserWarning, match="'gap': some slices seem to be missing"):
            call("gap")
    np.savez(tmp_path / "a.npz", data=VOLUME, text="a")
    assert "left out 'text'" in clsched("run", tmp_path / "a.npz", "-o", tmp_path / "out.npy")


def test_an_affine_follows_its_voxels(clsched, tmp_path):
    affine = np.array([[0, 0.5, 0, 5], [-2, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]])
    world = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices((8, 6, 4)), 0, -1))
    nibabel.Nifti1Image(world, affine).to_filename(source := tmp_path / "in.nii")
    steps = "--index", "2:, ::-1", "--downsample", "2,3,1,1", "--permute", "2,0,1,3"
    assert not clsched("run", source, "-o", tmp_path / "out.zarr", *steps)
    reader = open_file(tmp_path / "out.zarr").one()
    indices = np.moveaxis(np.indices(reader.info.shape[:3]), 0, -1)
    np.testing.assert_allclose(nibabel.affines.apply_affine(np.array(reader.attrs["affine"]), indices), reader.read())
    assert not clsched("run", source, "-o", tmp_path / "out.zarr", "--index", "3")
    assert not open_file(tmp_path / "out.zarr").one().attrs


@pytest.mark.slow
def test_a_slice_that_fits_is_never_refused(clsched, spawn, tmp_path):
    server, array = spawn("--memory", "16MiB").address, noise((40, 512, 512))
    for order in "CF":
        np.save(tmp_path / "in.npy", np.asarray(array, order=order))
        assert not clsched("run", tmp_path / "in.npy", "-o", tmp_path / "out.npy", "--index", "24::-1", server=server)
        assert_same(np.load(tmp_path / "out.npy"), array[24::-1])


def test_put_names_what_it_leaves_out_and_is_never_half_done(clsched, blocking, tmp_path):
    def resident():
        return sorted(tensor.name for tensor in blocking.tensors())

    np.savez(tmp_path / "a.npz", first=VOLUME, text=np.array("a"), last=VOLUME[0])
    assert "left out 'text'" in clsched("put", tmp_path / "a.npz")
    assert resident() == ["a/first", "a/last"]
    assert_same(blocking.get("a/last").read(), VOLUME[0])
    blocking.get("a/first").delete()
    assert "already named 'a/last'" in clsched("put", tmp_path / "a.npz")
    zarr.save_group(tmp_path / "a.zarr", first=VOLUME, last=VOLUME)
    (tmp_path / "a.zarr/last/c/0/0/0").write_bytes(b"damaged")
    assert "'last' of" in clsched("put", tmp_path / "a.zarr", "--replace")
    assert resident() == ["a/last"]


def test_labels_pass_through_put_and_get(clsched, tmp_path):
    tensor = Labelled(VOLUME, (Axis("z", 2, 1, "micrometer"), Axis("y"), Axis("x", 0.5)), {"stain": "DAPI"})
    write(tmp_path / "in.zarr", {"x": tensor}, print)
    assert not clsched("put", tmp_path / "in.zarr")
    assert not clsched("get", "in", "-o", tmp_path / "out.ome.tif", "--index", "2::2")
    reader = open_file(tmp_path / "out.ome.tif").one()
    assert (reader.axes, reader.attrs) == ((Axis("z", 4, 5, "micrometer"), *tensor.axes[1:]), tensor.attrs)
    assert_same(reader.read(), VOLUME[2::2])


async def test_chunks_across_the_last_axis_take_few_uploads(start, tmp_path, monkeypatch):
    monkeypatch.setattr("clsched.endpoints.file.PIECE_BYTES", MIB // 4)
    monkeypatch.setattr("clsched.store.loading.PIECE_BYTES", MIB // 4)
    array = noise((200, 300, 16))
    save_hdf5(tmp_path / "a.h5", array, chunks=(200, 300, 1))
    server, uploads, upload = await start(data_root=tmp_path), [], DeviceJob.upload_views
    monkeypatch.setattr(server.worker.device, "kind", "accelerator")
    monkeypatch.setattr(
        DeviceJob, "upload_views", lambda *given: uploads.extend(view for *_, view in given[2]) or upload(*given)
    )
    assert_same(await (await (await server.client()).load("a.h5")).read(), array)
    assert [len(coalesce(view)[0].shape) for view in uploads] == [1] * 8
