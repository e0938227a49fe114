"""Files as people save them, read by the server and by the commands."""

import os

import ml_dtypes
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import zarr
from PIL import Image

from clsched.cli import main
from clsched.cli.readers import open_one
from clsched.cli.writers import write
from clsched_client import InvalidArgument, NotFound, PermissionDenied, ResourceExhausted, TensorInfo
from tests.arrays import assert_same, noise

VOLUME = noise((11, 6, 5), "int16")


def read_one(path, key):
    return open_one(path, key).read()


def save_npy(path, array, version=None):
    with path.open("wb") as file:
        np.lib.format.write_array(file, array, version)


def save_pages(path, array):
    with tifffile.TiffWriter(path) as writer:
        for page in array:
            writer.write(page)


def save_folder(path, array):
    path.mkdir()
    for number, page in enumerate(array):
        tifffile.imwrite(path / f"slice{number}.TIF", page)


def save_mixed(path, array):
    with tifffile.TiffWriter(path) as writer:
        for number, page in enumerate(array):
            writer.write(page, metadata=None, compression={3: "zlib", 4: "lzw"}.get(number))


def save_linked(path, array):
    """One OME file for each plane, each of which describes them all."""
    path.mkdir()
    links = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(len(array))
    )
    sizes = 'SizeZ="{}" SizeY="{}" SizeX="{}" SizeC="1" SizeT="1"'.format(*array.shape)
    for z, page in enumerate(array):
        text = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels DimensionOrder="XYZCT" '
            f'Type="int16" {sizes}><Channel SamplesPerPixel="1"/>{links}</Pixels></Image></OME>'
        )
        tifffile.imwrite(path / f"z{z}.ome.tif", page, description=text, metadata=None)


def save_nifti(path, array):
    nibabel.Nifti1Image(array, np.eye(4)).to_filename(lower := path.with_name(path.name.lower()))
    lower.rename(path)


NATIVE = {
    "plain.npy": save_npy,
    "fortran order.NPY": lambda path, a: save_npy(path, np.asfortranarray(a)),
    "big-endian é.npy": lambda path, a: save_npy(path, np.asfortranarray(a.astype(">i2"))),
    "two.npy": lambda path, a: save_npy(path, a, (2, 0)),
    "three.npy": lambda path, a: save_npy(path, a, (3, 0)),
    "one.SafeTensors": lambda path, a: safetensors.numpy.save_file({"x": a}, path, {"note": "metadata"}),
}
FOREIGN = {
    "scan.nii": save_nifti,
    "my scan.NII.GZ": save_nifti,
    "stack.TIFF": lambda path, a: tifffile.imwrite(path, a, photometric="minisblack"),
    "pages.tif": save_pages,
    "mixed.tif": save_mixed,
    "slices": save_folder,
    "linked": save_linked,
    "volume.zarr": lambda path, a: zarr.save_array(path, a),
    "group": lambda path, a: zarr.save_group(path, only=a),
}


@pytest.mark.parametrize("name", NATIVE)
async def test_the_server_loads(client, data_root, name):
    NATIVE[name](data_root / name, VOLUME)
    assert list((await client.inspect(name)).values()) == [TensorInfo(VOLUME.shape, VOLUME.dtype)]
    assert_same(await (await client.load(name)).read(), VOLUME)


async def test_a_large_big_endian_file_loads_slab_by_slab(client, data_root):
    array = np.random.default_rng(0).random((1500, 1000, 2), np.float32).view(np.complex64)
    save_npy(data_root / "large.npy", array.astype(">c8"))
    assert_same(await (await client.load("large.npy")).read(), array)


@pytest.mark.parametrize("name", NATIVE | FOREIGN)
def test_the_commands_read(tmp_path, name):
    (NATIVE | FOREIGN)[name](tmp_path / name, VOLUME)
    np.testing.assert_array_equal(read_one(tmp_path / name, None), VOLUME, strict=False)


def test_nifti_scaling_is_applied(tmp_path):
    image = nibabel.Nifti1Image(VOLUME, np.eye(4))
    image.header.set_slope_inter(0.5, 10)
    image.to_filename(tmp_path / "scaled.nii")
    np.testing.assert_array_equal(read_one(tmp_path / "scaled.nii", None), 0.5 * VOLUME + 10)


@pytest.mark.parametrize("name", [*NATIVE, "scan.nii", "my scan.NII.GZ", "stack.TIFF", "pages.tif"])
@pytest.mark.parametrize("share", [0, 0.03, 0.6])
def test_a_truncated_file_is_named(tmp_path, name, share):
    (NATIVE | FOREIGN)[name](path := tmp_path / name, VOLUME)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(InvalidArgument, match=r"truncated|cannot read"):
        read_one(path, None)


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
    for name, cause in (causes | {"text.safetensors": "not a safetensors header", "notes.txt": "neither"}).items():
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
    with pytest.raises(ResourceExhausted, match="8 GiB is over the limit of 1 GiB"):
        await (await server.client()).load("sparse.npy")
    assert server.worker.bytes_uploaded == 0


def test_a_command_refuses_a_store_too_big_for_the_device_but_can_cut_from_it(tmp_path, address):
    store = zarr.create_array(tmp_path / "huge.zarr", shape=(1 << 14,) * 3, chunks=(16,) * 3, dtype="int16")
    store[:11, :6, :5] = VOLUME

    def code(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), "--server", address])
        return stopped.value.code

    for command in (["put"], ["demo"], ["run", "-o", tmp_path / "out.npy"]):
        assert "8 TiB is over the limit" in code(*command, tmp_path / "huge.zarr")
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


def test_an_output_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    write(path := tmp_path / "out.npy", VOLUME)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InvalidArgument, match="No space"):
        write(path, VOLUME[0])
    with pytest.raises(InvalidArgument, match="safetensors"):
        write(path, np.zeros(2, ml_dtypes.bfloat16))
    assert list(tmp_path.iterdir()) == [path]
    assert_same(np.load(path), VOLUME)


def test_tiff_pages_are_never_dropped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "batches.tif") as writer:
        for batch in (VOLUME[:6], VOLUME[6:]):
            writer.write(batch, photometric="minisblack")
        writer.write(VOLUME[0, :2], subfiletype=1)
    np.testing.assert_array_equal(read_one(tmp_path / "batches.tif", None), VOLUME)
    save_pages(tmp_path / "mixed.tif", [VOLUME[0], VOLUME[0, :2]])
    with pytest.raises(InvalidArgument, match="all of one kind"):
        read_one(tmp_path / "mixed.tif", None)
