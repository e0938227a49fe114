"""The readers, against the library that wrote each file."""

import gzip
import json
import os
import shutil
import struct
import sys
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import imagecodecs
import mrcfile
import natsort
import nibabel
import nibabel.testing
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clsched.boxes import index_of, pieces, slices
from clsched.errors import Error, InvalidArgument, NotFound, PermissionDenied
from clsched.formats import open_file
from clsched.formats.numbering import in_natural_order
from clsched.labels import Axis, warnings_in
from clsched.limits import GIB, MIB
from tests.support.arrays import noise
from tests.support.files import (
    GREY,
    SAVERS,
    VOLUME,
    ome_text,
    read_one,
    save_hdf5,
    save_linked,
    save_pages,
    save_shards,
)

PLANE = VOLUME[0]


def assert_equal(result, expected):
    np.testing.assert_array_equal(result, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def random_boxes(shape, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        ends = [sorted(random.integers(0, size, 2).tolist()) for size in shape]
        yield tuple(range(low, high + 1, int(random.choice([1, 1, 2, 5]))) for low, high in ends)


def warned(reader):
    return "; ".join(warnings_in(reader.attrs))


def names(reader):
    return [axis and axis.name for axis in reader.axes]


@pytest.mark.parametrize("name", SAVERS)
def test_any_box_can_be_read_from_several_threads(tmp_path, name):
    array = noise((11, 37, 21), "int16")
    SAVERS[name](tmp_path / name, array)
    reader = open_file(tmp_path / name, tmp_path).one()
    assert_equal(reader.read(), array)
    assert reader.read((range(0), range(3), range(2))).shape == (0, 3, 2)

    def check(box):
        expected = array[slices(box)]
        out = np.zeros((2, *expected.shape), array.dtype, "F")
        reader.read(box, out[1])
        assert_equal(out, np.stack([0 * expected, expected]))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, random_boxes(array.shape, 8)))
    with pytest.raises(InvalidArgument, match="cannot be read"):
        reader.read((range(12), range(1), range(1)))


@pytest.mark.parametrize("name", ["plain.npy", "my scan.NII.GZ"])
def test_scattered_boxes_of_a_large_file(tmp_path, name):
    array = noise((9, 700, 900), "int16")
    SAVERS[name](tmp_path / name, array)
    reader = open_file(tmp_path / name).one()
    for box in (*random_boxes(array.shape, 5), (range(9), range(700), range(3, 4))):
        assert_equal(reader.read(box), array[slices(box)])


@given(st.data(), st.tuples(*[st.integers(1, 9)] * 3), st.integers(1, 600), st.permutations(range(3)))
def test_pieces_cover_a_box_once_and_share_no_chunk(tmp_path_factory, data, chunk, nbytes, order):
    if not (path := tmp_path_factory.getbasetemp() / "pieces.npy").exists():
        np.save(path, VOLUME)
    reader = open_file(path).one()
    reader.chunk, reader.order = chunk, tuple(order)
    box = tuple(range(n)[data.draw(st.integers(0, n)) :: data.draw(st.integers(1, 11))] for n in VOLUME.shape)
    covered, owners = np.zeros([len(span) for span in box], int), {}
    for piece in pieces(box, chunk, nbytes // reader.chunk_bytes, order):
        covered[place := index_of(piece, box)] += 1
        assert_equal(VOLUME[slices(piece)], VOLUME[slices(box)][place])
        assert 2 * covered[place].size <= max(nbytes, 2 * np.prod(chunk))
        for position in np.stack(np.meshgrid(*piece), -1).reshape(-1, 3):
            assert owners.setdefault(tuple(position // chunk), piece) == piece
    assert (covered == 1).all()


@pytest.mark.parametrize("name", ["strips.tif", "sharded.zarr", "gzip.HDF5"])
def test_a_small_box_reads_little_of_the_file(tmp_path, name):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    array = noise((40, 56, 80), "int16")
    SAVERS[name](tmp_path / name, array)
    reader = open_file(tmp_path / name).one()
    reader.read((range(1),) * 3)  # This imports whatever is needed.
    before = bytes_read()
    assert_equal(reader.read((range(33, 34), range(50, 52), range(7, 9))), array[33:34, 50:52, 7:9])
    assert bytes_read() - before < array.nbytes / 4


@pytest.mark.parametrize("name", SAVERS)
def test_a_reader_holds_no_descriptor_and_notices_a_change(tmp_path, name):
    SAVERS[name](tmp_path / name, VOLUME)
    reader = open_file(tmp_path / name).one().pinned()
    reader.read()
    reader.disk.check()
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(tmp_path)]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    (stamp := tmp_path / "stamp").touch()
    first = stamp.stat().st_ctime_ns
    while stamp.stat().st_ctime_ns < first + 20e6:  # The kernel's clock moves in ticks.
        stamp.touch()
    for path in files:
        before = path.stat()
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for call in (reader.disk.check, reader.read):
        with pytest.raises(InvalidArgument, match="has changed"):
            call()
    for path in files:
        path.unlink()
    for call in (reader.disk.check, reader.read):
        with pytest.raises(Error, match=r"No such file|has changed"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("share", [0, 0.03, 0.6])
def test_a_truncated_file_is_an_error(tmp_path, name, share):
    SAVERS[name](tmp_path / name, noise((11, 37, 21), "int16"))
    if name == "folder.zarr.zip":
        largest = tmp_path / name
    else:
        files = [
            path for path in tmp_path.rglob("*") if path.is_file() and not path.name.endswith((".json", ".zarray"))
        ]
        largest = max(files, key=lambda path: path.stat().st_size)
    os.truncate(largest, int(share * largest.stat().st_size))
    with pytest.raises(InvalidArgument, match=r"truncated|cannot read"):
        read_one(tmp_path / name)


@pytest.mark.parametrize("name", ["stored.npz", "my scan.NII.GZ"])
def test_a_checksum_is_verified(tmp_path, name):
    SAVERS[name](path := tmp_path / name, noise((11, 37, 210), "int16"))
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(InvalidArgument, match="CRC"):
        read_one(path)


@pytest.mark.parametrize("name", ["a.safetensors", "a.nii.gz", "a.tif", "a.h5", "a.npz"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 999\n")
    with pytest.raises(InvalidArgument, match="git lfs pull"):
        open_file(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.safetensors", "<!DOCTYPE html><title>Sign in</title>", "a web page"),
        ("a.nii.gz", "/annex/objects/MD5E-s9--0.nii.gz", "git annex get"),
        ("a.pt", "PK", "a pickle"),
        ("model/pytorch_model.bin", "PK", "a pickle"),
        ("a.zarr/c/0/0", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_what_stands_in_the_place_of_data_is_named(tmp_path, name, text, cause):
    zarr.save_array(tmp_path / "a.zarr", PLANE)
    (tmp_path / "model").mkdir()
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidArgument, match=cause):
        read_one(tmp_path / name.partition("/")[0])


@pytest.mark.parametrize(
    ("saved", "name", "kind"),
    [
        ("stored.npz", "a.npy", "zip"),
        ("plain.npy", "a.npz", "npy"),
        ("stack.TIFF", "a.png", "tif"),
        ("my scan.NII.GZ", "a.nii", "gz"),
        ("contiguous.h5", "a.safetensors", "h5"),
    ],
)
def test_a_wrong_extension_or_an_empty_file_is_named(tmp_path, saved, name, kind):
    SAVERS[saved](tmp_path / saved, VOLUME)
    with pytest.raises(InvalidArgument, match=rf"starts as a \.{kind} file"):
        open_file(path := (tmp_path / saved).rename(tmp_path / name))
    os.truncate(path, 0)
    with pytest.raises(InvalidArgument, match="the file is empty"):
        open_file(path)


def test_a_container_with_nothing_in_it_says_so(tmp_path):
    np.savez(tmp_path / "a.npz")
    with pytest.raises(InvalidArgument, match="holds no tensors"):
        read_one(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["stack.TIFF", "big.ome.btf", "contiguous.h5"])
def test_tiff_and_hdf5_are_known_under_any_name(tmp_path, name):
    SAVERS[name](tmp_path / name, VOLUME)
    assert_equal(read_one((tmp_path / name).rename(tmp_path / "scan.001")), VOLUME)


@pytest.mark.parametrize(
    ("name", "module"),
    [("scan.nii", "nibabel"), ("stack.TIFF", "tifffile"), ("group", "zarr"), ("lzf.nxs", "h5py")],
)
def test_a_missing_library_is_named_with_its_side(tmp_path, monkeypatch, name, module):
    SAVERS[name](tmp_path / name, VOLUME)
    monkeypatch.setitem(sys.modules, module, None)
    for root, side in ((None, "this machine"), (tmp_path, "the server")):
        with pytest.raises(InvalidArgument, match=rf"{side} lacks {module}.*clsched\[formats\]"):
            open_file(tmp_path / name, root)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_scalars_and_empty_arrays(tmp_path, shape):
    array = noise(shape, "int32")
    np.savez(tmp_path / "a.npz", array)
    zarr.create_array(tmp_path / "a.zarr", data=array, chunks=tuple(max(n, 1) for n in shape))
    save_hdf5(tmp_path / "a.h5", array)
    for name in ("a.npz", "a.zarr", "a.h5"):
        assert_equal(read_one(tmp_path / name), array)


# Members


def test_an_unsupported_member_is_named_and_spoils_nothing(tmp_path):
    np.savez(tmp_path / "a.npz", good=PLANE, odd=np.array([{}]))
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("good", data=PLANE)
    group.create_array("odd", shape=(2,), dtype=str)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["good"], file["odd"] = PLANE, "text"
    entries = {
        "good": {"dtype": "I16", "shape": PLANE.shape, "data_offsets": [0, 60]},
        "odd": {"dtype": "F4", "shape": [4], "data_offsets": [60, 62]},
    }
    header = json.dumps(entries).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + PLANE.tobytes() + bytes(2))
    for name in ("a.npz", "a.zarr", "a.h5", "a.safetensors"):
        contents = open_file(tmp_path / name)
        assert (list(contents.all()), list(contents.refused)) == (["good"], ["odd"])
        assert_equal(contents.one().read(), PLANE)
        with pytest.raises(InvalidArgument, match="'odd' of"):
            contents.one("odd")


@pytest.mark.parametrize("order", "CF")
def test_what_was_appended_to_a_npy_is_warned_of(tmp_path, order):
    for count in (1, 2):
        with (tmp_path / "a.npy").open("ab") as file:
            np.save(file, np.asarray(VOLUME, order=order))
        reader = open_file(tmp_path / "a.npy").one()
        assert_equal(reader.read(), VOLUME)
        assert ("after its first array" in warned(reader)) == (count == 2)


def test_a_checkpoint_by_its_index_or_its_folder(tmp_path):
    weights = {"a": noise((3, 4), "bfloat16"), "b": PLANE, "c": VOLUME}
    save_shards(folder := tmp_path / "model", weights)
    index = folder / "model.safetensors.index.json"
    for path in (folder, index):
        found = {key: reader.read().tobytes() for key, reader in open_file(path).all().items()}
        assert found == {key: array.tobytes() for key, array in weights.items()}
    (folder / "model-00001-of-00003.safetensors").rename(tmp_path / "away")
    assert_equal(read_one(folder, "b"), PLANE)
    with pytest.raises(NotFound, match="00001-of-00003"):
        open_file(folder).all()
    index.unlink()
    with pytest.raises(InvalidArgument, match="only 2 of the shards"):
        open_file(folder)
    (tmp_path / "away").rename(folder / "model-00001-of-00003.safetensors")
    assert list(open_file(folder).all()) == list(weights)
    os.link(folder / "model-00001-of-00003.safetensors", folder / "copy.safetensors")
    with pytest.raises(InvalidArgument, match="two of its files hold 'a'"):
        open_file(folder)


def test_no_tensor_of_a_checkpoint_is_dropped_or_repeated(tmp_path):
    save_shards(folder := tmp_path / "model", {"a": PLANE})
    safetensors.numpy.save_file({"a": PLANE, "b": VOLUME}, shard := folder / "model-00001-of-00001.safetensors")
    (cause,) = open_file(folder).left_out()
    assert cause.startswith("'b' of")
    assert "the index does not list it" in cause
    header = json.dumps({key: {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]} for key in "ab"}).encode()
    shard.write_bytes(struct.pack("<Q", len(header)) + header + bytes(2))
    with pytest.raises(InvalidArgument, match="the same bytes to two tensors"):
        open_file(shard)


# NIfTI and MRC


@pytest.mark.parametrize(
    "path", sorted(Path(str(nibabel.testing.data_path)).glob("*.nii*")), ids=lambda path: path.name
)
def test_nibabels_own_samples(path):
    assert_equal(read_one(path), np.asarray(nibabel.load(path).dataobj))


def test_nifti_scaling_and_labels(tmp_path):
    affine = np.array([[0, 0.7, 0, 5], [-2, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]], np.float32)
    image = nibabel.Nifti1Image(VOLUME[..., None], affine)
    image.header.set_slope_inter(0.5, 10)
    image.header.set_xyzt_units("mm", "msec")
    image.to_filename(tmp_path / "scaled.nii")
    reader = open_file(tmp_path / "scaled.nii").one()
    assert_equal(reader.read(), 0.5 * VOLUME[..., None] + 10)
    space = [Axis(name, spacing, 0, "millimeter") for name, spacing in zip("xyz", (2, 0.7, 3), strict=True)]
    assert reader.axes == (*space, Axis("t", 1, 0, "millisecond"))
    assert reader.attrs == {"affine": affine.tolist()}


@pytest.mark.parametrize("channels", ["RGB", "RGBA"])
def test_nifti_colours_are_the_last_axis(tmp_path, channels):
    colours = noise((4, 5, 6, len(channels)), "uint8")
    voxels = colours.view([(name, "u1") for name in channels])[..., 0]
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / "colour.nii")
    reader = open_file(tmp_path / "colour.nii").one()
    assert_equal(reader.read(), colours)
    assert names(reader) == list("xyzc")


def test_half_of_a_pair_is_named(tmp_path):
    SAVERS["analyze.img"](tmp_path / "a.img", VOLUME)
    (tmp_path / "a.img").unlink()
    with pytest.raises(NotFound, match=r"a\.img"):
        open_file(tmp_path / "a.hdr")


def test_mrc_labels(tmp_path):
    with mrcfile.new(tmp_path / "a.mrc", VOLUME) as file:
        file.voxel_size, file.header.origin = (1.5, 2, 4), (10, 20, 30)
    with mrcfile.new(tmp_path / "a.mrcs", VOLUME) as file:
        file.set_image_stack()
    expected = Axis("z", 4, 30, "angstrom"), Axis("y", 2, 20, "angstrom"), Axis("x", 1.5, 10, "angstrom")
    assert open_file(tmp_path / "a.mrc").one().axes == expected
    assert open_file(tmp_path / "a.mrcs").one().axes == (None, Axis("y"), Axis("x"))


@pytest.mark.parametrize(("flags", "dtype"), [(0, "uint8"), (1, "int8")])
def test_imod_says_whether_its_bytes_have_a_sign(tmp_path, flags, dtype):
    array = noise((2, 6, 5), dtype)
    mrcfile.write(path := tmp_path / "a.rec", array.view("int8"))
    with path.open("r+b") as file:
        file.seek(152)
        file.write(b"IMOD" + struct.pack("<i", flags))
    assert_equal(read_one(path), array)


# TIFF and pictures


def test_the_labels_of_ome_and_imagej_files(tmp_path):
    array = noise((2, 3, 5, 6, 7))
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2, "TimeIncrement": 30}
    tifffile.imwrite(tmp_path / "a.ome.tif", array, metadata={"axes": "TZCYX", **sizes}, **GREY)
    metadata = {"axes": "TZCYX", "spacing": 2, "unit": "um", "finterval": 30}
    tifffile.imwrite(tmp_path / "a.tif", array, imagej=True, resolution=(4, 2), metadata=metadata)
    z, y, x = (Axis(name, spacing, 0, "micrometer") for name, spacing in zip("zyx", (2, 0.5, 0.25), strict=True))
    for name in ("a.ome.tif", "a.tif"):
        reader = open_file(tmp_path / name).one()
        assert reader.axes == (Axis("t", 30, 0, "second"), z, Axis("c"), y, x)
        assert_equal(reader.read(), array)


def test_imagejs_origin_is_kept(tmp_path):
    stored = (VOLUME.astype("i4") + 32768).astype("u2")
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "mm", "xorigin": 4, "zorigin": -1, "cf": 0, "c0": -32768, "c1": 1}
    tifffile.imwrite(tmp_path / "ct.tif", stored, imagej=True, resolution=(2, 2), metadata=metadata)
    reader = open_file(tmp_path / "ct.tif").one()
    assert_equal(reader.read(), VOLUME)
    assert [axis.origin for axis in reader.axes] == [3, 0, -2]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("jpeg.tif", (2, 40, 50, 3), "uint8", {"compression": "jpeg", "tile": (16, 16)}),
        ("jpeg strips.tif", (40, 50, 3), "uint8", {"compression": "jpeg", "rowsperstrip": 16}),
        ("bits.tif", (2, 9, 13), "bool", {"rowsperstrip": 4}),
        ("floats.tif", (2, 1, 9, 13, 1), "float32", {"compression": "zlib", "predictor": True}),
        ("line.tif", (13,), "uint8", {"compression": "zlib"}),
        ("rgb.ome.tif", (2, 9, 13, 3), "uint8", {"photometric": "rgb"}),
        ("planar.ome.tif", (2, 3, 9, 13), "uint8", {"photometric": "rgb", "planarconfig": "separate"}),
        ("modulo.ome.tif", (2, 5, 6, 9, 13), "uint8", {"metadata": {"axes": "ZTHYX"}}),
        ("colour imagej.tif", (2, 9, 13, 3), "uint8", {"imagej": True}),
        ("packed imagej.tif", (2, 5, 9, 13), "uint16", {"imagej": True, "compression": "zlib"}),
    ],
)
def test_kinds_of_tiff(tmp_path, name, shape, dtype, options):
    tifffile.imwrite(tmp_path / name, noise(shape, dtype), **options)
    assert_equal(read_one(tmp_path / name), tifffile.imread(tmp_path / name))


@pytest.mark.filterwarnings("ignore:.*zero-size array")
@pytest.mark.parametrize("shape", [(0, 4), (3, 0, 4), (0,)])
def test_an_empty_tiff(tmp_path, shape):
    tifffile.imwrite(tmp_path / "a.tif", array := np.zeros(shape, "u2"))
    assert_equal(read_one(tmp_path / "a.tif"), array)
    assert_equal(open_file(tmp_path / "a.tif").one().read(), array)


PICTURE_CODECS = "png", "jpeg", "jpeg2000", "webp", "jpegxl", "jpegxr", "lerc"


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 16}])
@pytest.mark.parametrize("codec", PICTURE_CODECS)
def test_strips_and_tiles_that_are_pictures(tmp_path, codec, layout):
    colours = noise((2, 41, 50, 3), "uint8")
    cases = [(colours, {"photometric": "rgb"})]
    if codec != "jpeg":
        cases += [(np.insert(colours, 3, 255, -1), {"photometric": "rgb"})]
    if codec != "webp":
        cases += [(noise((41, 50), "uint16") >> 4, {}), (colours[0].T, {"photometric": "rgb", "planarconfig": 2})]
    further = {
        "jpeg": [{"lossless": True}],
        "jpeg2000": [{"codecformat": "jp2"}, {"codecformat": "j2k"}],
        "lerc": [{"compression": "zstd"}, {"compression": "deflate"}],
    }
    cases += [(colours[..., 0], {"compressionargs": each}) for each in further.get(codec, [])]
    for array, options in cases:
        tifffile.imwrite(path := tmp_path / "a.tif", array, compression=codec, **layout, **options)
        assert_equal(read_one(path), tifffile.imread(path))


@pytest.mark.parametrize("mode", ["L", "RGB", "YCbCr", "CMYK"])
def test_jpeg_strips_that_share_their_tables(tmp_path, mode):
    image = Image.fromarray(noise((41, 50, 3), "uint8")).convert(mode)
    image.save(path := tmp_path / "a.tif", compression="jpeg", strip_size=2400)
    assert_equal(read_one(path), tifffile.imread(path))


def test_pictures_at_the_edge_may_be_whole_or_cut(tmp_path):
    array, path = noise((32, 32), "uint8"), tmp_path / "a.tif"
    for layout, parts in (
        ({"rowsperstrip": 16}, [array[:16, :20], array[16:, :20]]),
        ({"tile": (16, 16)}, [array[:16, :16], array[:16, 16:20], array[16:21, :16], array[16:21, 16:20]]),
    ):
        pictures = (imagecodecs.png_encode(part.copy()) for part in parts)
        tifffile.imwrite(path, pictures, shape=(21, 20), dtype="u1", compression="png", **layout)
        assert_equal(read_one(path), array[:21, :20])


@pytest.mark.parametrize("codec", PICTURE_CODECS)
def test_a_tile_that_holds_a_huge_picture_is_not_decoded(tmp_path, codec):
    encode = getattr(imagecodecs, f"{codec.replace('2000', '2k')}_encode")
    tiles = [encode(np.zeros((1500, 1500, 3), "u1"))]
    if codec == "lerc":
        tiles += [pack(tiles[0] + bytes(8 * MIB)) for pack in (zlib.compress, imagecodecs.zstd_encode)]
    for tile in tiles:
        path = tmp_path / "a.tif"
        tifffile.imwrite(path, iter([tile]), shape=(16, 16, 3), dtype="u1", tile=(16, 16), compression=codec)
        reader = open_file(path).one()
        tracemalloc.start()
        try:
            with pytest.raises(InvalidArgument, match=r"far larger|inflates"):
                reader.read()
            assert tracemalloc.get_traced_memory()[1] < 4 * MIB
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
def test_each_series_has_a_key_and_keeps_its_axes(tmp_path, name):
    images = {"ZCYX": noise((5, 2, 6, 8)), "CZYX": noise((5, 2, 6, 8), seed=1), "TYX": noise((7, 6, 8))}
    with tifffile.TiffWriter(tmp_path / name) as writer:
        for axes, image in images.items():
            writer.write(image, metadata={"axes": axes}, **GREY)
    readers = open_file(tmp_path / name).all()
    assert list(readers) == ["0", "1", "2"]
    for reader, (axes, image) in zip(readers.values(), images.items(), strict=True):
        assert names(reader) == list(axes.lower())
        assert_equal(reader.read(), image)


def test_pages_are_never_dropped_and_extras_are_not_the_image(tmp_path):
    for metadata in ({}, None):
        with tifffile.TiffWriter(tmp_path / "batches.tif") as writer:
            for batch in (VOLUME[:6], VOLUME[6:]):
                writer.write(batch, metadata=metadata, **GREY)
            writer.write(PLANE[:2], subfiletype=1, metadata=metadata)
            writer.write(PLANE > 0, subfiletype=4, photometric="mask", metadata=metadata)
        assert_equal(read_one(tmp_path / "batches.tif"), VOLUME)
        assert "its mask is left out" in warned(open_file(tmp_path / "batches.tif").one())
    save_pages(tmp_path / "mixed.tif", [PLANE, PLANE[:2]])
    with pytest.raises(InvalidArgument, match="give one of the keys"):
        read_one(tmp_path / "mixed.tif")
    assert_equal(read_one(tmp_path / "mixed.tif", "1"), PLANE[:2])


@pytest.mark.parametrize("metadata", [{}, None])
def test_an_image_in_a_subifd_has_a_key(tmp_path, metadata):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(VOLUME, subifds=2, metadata=metadata, **GREY)
        writer.write(VOLUME[::-1], metadata=metadata, **GREY)
        writer.write(VOLUME[:, ::2, ::2], subfiletype=1, metadata=metadata, **GREY)
    assert list(open_file(path).all()) == ["0", "1"]
    assert_equal(read_one(path, "0"), VOLUME)
    assert_equal(read_one(path, "1"), VOLUME[::-1])
    with tifffile.TiffWriter(path) as writer:  # Cameras put the thumbnail first.
        writer.write(PLANE[::2, ::2], subifds=1, subfiletype=1, metadata=metadata)
        writer.write(PLANE, metadata=metadata)
    assert_equal(read_one(path), PLANE)


def test_a_subifd_that_is_lost_or_smaller_is_not_the_image(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(PLANE, subifds=1, metadata=None)
        writer.write(PLANE[::2, ::2], metadata=None)
    assert_equal(read_one(path), PLANE)
    with tifffile.TiffFile(path) as file:
        (offset,) = file.pages.first.subifds
    os.truncate(path, offset + 20)
    assert_equal(read_one(path), PLANE)


def test_a_file_whose_pixels_are_all_there_is_read(tmp_path):
    stack = noise((6, 40, 48))
    for options in ({}, {"imagej": True}):
        tifffile.imwrite(path := tmp_path / "stack.tif", stack, **options)
        for compression in (None, "tiff_lzw"):  # Pillow may carry the stack's description over.
            with Image.open(path) as image:
                image.save(tmp_path / "first.tif", compression=compression, description=image.tag_v2[270])
                image.crop((0, 0, 9, 8)).save(tmp_path / "crop.tif", description=image.tag_v2[270])
            assert_equal(read_one(tmp_path / "first.tif"), stack[0])
            assert_equal(read_one(tmp_path / "crop.tif"), stack[0, :8, :9])
        os.truncate(path, path.stat().st_size - 300)
        assert_equal(read_one(path), stack)
    tifffile.imwrite(path, stack[0], metadata=None, extratags=[(65000, "I", 1, 5, True)])
    path.write_bytes(path.read_bytes().replace(struct.pack("<HH", 65000, 4), struct.pack("<HH", 65000, 0)))
    assert_equal(read_one(path), stack[0])


def test_pages_that_the_ome_text_does_not_describe_are_warned_of(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        writer.write(VOLUME, photometric="minisblack")
        writer.write(PLANE)
        writer.write(PLANE[::2], metadata={"Name": "thumbnail"})
    tifffile.imwrite(path, PLANE[::2], append="force", metadata=None, subfiletype=1)
    assert not warned(open_file(path).one("0"))
    tifffile.imwrite(path, PLANE, append="force", metadata=None)
    reader = open_file(path).one("0")
    assert "does not describe" in warned(reader)
    assert_equal(reader.read(), VOLUME)


def test_missing_or_repeated_planes_are_errors(tmp_path):
    save_linked(folder := tmp_path / "set", VOLUME)
    (folder / "z3.ome.tif").rename(folder / "renamed.ome.tif")
    assert_equal(read_one(folder / "renamed.ome.tif"), VOLUME)
    for path in (folder / "z0.ome.tif", folder / "z4.ome.tif"):
        with pytest.raises(NotFound, match=r"z3\.ome\.tif"):
            read_one(path)
    for files, cause in ((["a.tif"], "1 of its 2 planes are missing"), (["a.tif"] * 2, "one page for several")):
        tifffile.imwrite(tmp_path / "a.tif", PLANE, description=ome_text((2, 6, 5), files), metadata=None)
        with pytest.raises(InvalidArgument, match=cause):
            read_one(tmp_path / "a.tif")
    tiles = iter([noise((16, 16)), None])
    tifffile.imwrite(tmp_path / "sparse.tif", tiles, shape=(16, 32), dtype="u2", tile=(16, 16))
    with pytest.raises(InvalidArgument, match="lacks some of the strips or tiles"):
        read_one(tmp_path / "sparse.tif")


def test_a_long_loop_of_pages_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "loop.tif", noise((120, 2, 2)), metadata=None, **GREY)
    with tifffile.TiffFile(path) as file:
        last_pointer, first = file.pages.next_page_offset, file.pages.first.offset
    with path.open("r+b") as file:
        file.seek(last_pointer)
        file.write(struct.pack("<I", first))
    with pytest.raises(InvalidArgument, match="loop"):
        open_file(path)


def test_a_folder_stacks_alike_files_and_names_unlike_ones(tmp_path):
    times = noise((2, 5, 2, 6, 8))
    for number, image in enumerate(times):
        tifffile.imwrite(tmp_path / f"t{number}.ome.tif", image, metadata={"axes": "ZCYX"}, **GREY)
    reader = open_file(tmp_path).one()
    assert names(reader) == [None, *"zcyx"]
    assert_equal(reader.read(), times)
    tifffile.imwrite(tmp_path / "overview.tif", PLANE)
    assert list(open_file(tmp_path).all()) == ["overview.tif", "t*.ome.tif"]
    assert_equal(read_one(tmp_path, "t*.ome.tif"), times)
    tifffile.imwrite(tmp_path / "t2.ome.tif", PLANE)
    assert list(open_file(tmp_path).all()) == ["overview.tif", "t0.ome.tif", "t1.ome.tif", "t2.ome.tif"]


def test_a_folders_masks_and_thumbnails_are_not_among_its_slices(tmp_path):
    for name, plane in zip(("s09", "s10", "s09_mask", "s10_mask", "Thumbnail"), VOLUME, strict=False):
        tifffile.imwrite(tmp_path / f"{name}.tif", plane)
    Image.fromarray(noise((6, 5))).save(tmp_path / "s11.png")
    contents = open_file(tmp_path)
    assert (list(contents.all()), list(contents.refused)) == (["s*.tif", "s*_mask.tif", "Thumbnail.tif"], ["s11.png"])
    assert_equal(contents.one("s*.tif").read(), VOLUME[:2])
    assert_equal(contents.one("s*_mask.tif").read(), VOLUME[2:4])
    assert contents.one() is contents.one("s*.tif")
    assert "s09_mask.tif" in warned(contents.one())


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        ("s1 s2 s4", "missing: 's2.tif' is followed by 's4.tif'"),
        ("a_-20 a_-10 a_10", "missing: 'a_-10.tif'"),
        ("s01 s1 s2", "the same number"),
        ("c0_z0 c0_z1 c1_z0 c1_z1", "count along several"),
        ("t_0 t_m5 t_p5", "several kinds"),
        ("z-10 z-20 z-30", "read as a hyphen"),
        ("z-0.5 z-1.5", "read as a hyphen"),
        ("z-5 z-10 z-20", "read as a hyphen"),
        ("s-1 s-2 s-3 s-5", "missing: 's-3.tif'"),
        ("z-20 z-10 z0", None),
        ("slice-1 slice-2 slice-3", None),
        ("s1 s2_masked s3_UNMASKED", "several kinds"),
        ("blue green red", None),
        ("s0_17ms s1_30ms s2_95ms", None),
        ("z_0.5 z_1 z_3", None),
    ],
)
def test_odd_names_of_slices_are_warned_of(tmp_path, stems, cause):
    for stem, plane in zip(stems.split(), VOLUME, strict=False):
        tifffile.imwrite(tmp_path / f"{stem}.tif", plane)
    reader = open_file(tmp_path).one()
    assert_equal(reader.read(), VOLUME[: len(stems.split())])
    assert cause in warned(reader) if cause else not reader.attrs


def test_each_plane_of_a_linked_set_appears_once(tmp_path):
    save_linked(folder := tmp_path / "set", volume := VOLUME[:3])
    shutil.copy(folder / "z1.ome.tif", folder / "z1 copy.ome.tif")
    assert_equal(read_one(folder), volume)
    assert "'z1 copy.ome.tif' is left out" in warned(open_file(folder).one())
    (folder / "z1 copy.ome.tif").unlink()
    files = [f"z{z}.ome.tif" for z in range(3)]
    for described, own in ((lambda z: 3, lambda z: 0), (lambda z: z + 1, lambda z: z)):  # One text, or a growing one.
        for z, name in enumerate(files):
            text = ome_text((described(z), 6, 5), files[: described(z)], own(z))
            tifffile.imwrite(folder / name, volume[z], description=text, metadata=None)
        for path in (folder, folder / files[2]):
            assert_equal(read_one(path), volume)
    tifffile.imwrite(folder / files[1], PLANE, description=ome_text((3, 6, 5), files, "other"), metadata=None)
    with pytest.raises(InvalidArgument, match=r"z1\.ome\.tif' is not the file that was meant"):
        read_one(folder / files[2])


@pytest.mark.parametrize("options", [{"metadata": {"Name": "Thumbnail"}}, {"subfiletype": 1}])
def test_an_ome_tiffs_levels_and_thumbnail_are_not_the_image(tmp_path, options):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(VOLUME, subifds=1, **GREY)
        writer.write(VOLUME[:, ::2, ::2], subfiletype=1, **GREY)
        writer.write(PLANE[:2], **options)
    assert_equal(read_one(tmp_path / "a.ome.tif"), VOLUME)


def test_no_plane_gets_the_palette_of_another(tmp_path):
    (folder := tmp_path / "planes").mkdir()
    pictures = [Image.fromarray(noise((8, 9, 3), "uint8", seed=n)).quantize(8) for n in range(2)]
    pictures[0].save(tmp_path / "a.tif", save_all=True, append_images=pictures[1:])
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    for path in (tmp_path / "a.tif", folder):
        reader = open_file(path).one()
        assert_equal(reader.read(), np.stack(pictures))
        assert "palette" not in reader.attrs
        assert "palettes that differ" in warned(reader)


@pytest.mark.parametrize(
    "stems",
    [
        "s2 S9 s10 s100",
        "slice-1 slice-2 slice-10",
        "d_0.0 d_0.25 d_0.5 d_1 d_1.125",
        "d0.05 d0.10 d0.15",
        "tilt_-20 tilt_-10 tilt_0 tilt_10",
        "z-1.5 z-0.25 z0 z+0.75",
        "-2 -1 0 1",
        "z_\u221210 z_\u22122 z_3",
        "run1.9 run1.10 run1.11 run2.1",
        "2024-01-09 2024-01-10 2024-02-01",
        "a_1_-2 a_1_3 a_2_-5",
        "d_1.5e-05 d_0.001",
        "d_1e-3 d_1e-2 d_1",
        "d_.25 d_.5 d_1",
        "d_0,25 d_0,5 d_1,0",
        "d_0p25 d_0p5 d_1p0",
        "t1p9 t1p10 t2p1",
        "s--10 s--5 s-0 s-5",
        "z_\u201310 z_\u20135 z_0",
    ],
)
def test_the_order_of_slices(stems):
    paths = [Path(f"{stem}.tif") for stem in stems.split()]
    assert in_natural_order(paths[::-1]) == paths


@pytest.mark.parametrize("algorithm", ["DEFAULT", "REAL", "SIGNED", "FLOAT"])
def test_natsort_cannot_order_all_slices(algorithm):
    """It judges each name alone, so it cannot tell a hyphen from a sign, or a pair of counters from a decimal."""
    schemes = "slice-1 slice-2 slice-10", "tilt_-20 tilt_-10 tilt_0", "d_0.25 d_0.5 d_1", "run1.9 run1.10 run2.1"
    folders = [[Path(f"{stem}.tif") for stem in stems.split()] for stems in schemes]
    assert [in_natural_order(paths[::-1]) for paths in folders] == folders
    key = natsort.natsort_keygen(lambda path: path.stem, natsort.ns[algorithm])
    assert [sorted(paths, key=key) for paths in folders] != folders


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16"])
def test_pictures_and_folders_of_them(tmp_path, mode):
    image = (
        Image.fromarray(noise((8, 9))) if mode == "I;16" else Image.fromarray(noise((8, 9, 3), "uint8")).convert(mode)
    )
    for number in range(2):
        image.save(tmp_path / f"{number}.PNG")
    reader = open_file(tmp_path).one()
    assert_equal(reader.read(), np.stack([np.asarray(image)] * 2))
    if mode == "P":
        np.testing.assert_array_equal(np.array(reader.attrs["palette"])[reader.read()[0]], image.convert("RGB"))


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_an_animation_keeps_every_frame(tmp_path, name):
    frames = noise((3, 6, 5, 3), "uint8")
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / name, save_all=True, append_images=others)
    assert_equal(read_one(tmp_path / name), frames)
    assert [axis.name for axis in open_file(tmp_path / name).one().axes] == list("tyxc")


# Zarr and HDF5


@pytest.mark.parametrize("version", [2, 3])
def test_the_levels_of_an_ome_zarr(tmp_path, version):
    def level(path, factor):
        steps = [{"type": "scale", "scale": [1, factor, factor]}, {"type": "translation", "translation": [0, 5, 7]}]
        return {"path": path, "coordinateTransformations": steps}

    axes = [{"name": "c"}, *[{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]]
    overall = [{"type": "scale", "scale": [1, 0.5, 0.5]}]
    ome = {
        "multiscales": [
            {"axes": axes, "datasets": [level("s0", 1), level("s1", 2)], "coordinateTransformations": overall}
        ]
    }
    ome["omero"] = {"channels": [{"label": "nuclei"}]}
    (tmp_path := tmp_path / "0").mkdir()
    group = zarr.create_group(tmp_path, zarr_format=version, attributes=ome if version == 2 else {"ome": ome})
    group.create_array("s0", data=VOLUME, attributes={"stain": "DAPI"})
    group.create_array("s1", data=VOLUME[:, ::2, ::2])
    contents = open_file(tmp_path)
    assert_equal(contents.one().read(), VOLUME)
    assert contents.one().attrs == {"stain": "DAPI", "channels": ["nuclei"]}
    assert open_file(tmp_path / "s1").one().axes == contents.one("s1").axes
    zarr.open_group(tmp_path.parent, mode="a", zarr_format=version)  # As bioformats2raw lays out one image.
    assert_equal(read_one(tmp_path.parent), VOLUME)
    assert contents.one("s1").axes == (Axis("c"), Axis("y", 1, 2.5, "micrometer"), Axis("x", 1, 3.5, "micrometer"))


def test_an_absent_chunk_is_the_fill_value_but_a_dead_link_is_missing_data(tmp_path):
    array = zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype="u1", fill_value=7, dimension_names=["x"])
    array[:2] = 1
    assert (read_one(tmp_path).tolist(), names(open_file(tmp_path).one())) == ([1, 1, 7, 7], ["x"])
    (tmp_path / "c/1").symlink_to("not fetched")
    with pytest.raises(NotFound, match="c/1"):
        read_one(tmp_path)


def test_an_hdf5_chunk_that_was_never_written_is_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("some", (4,), "u1", chunks=(2,), compression=4, fillvalue=7)[:2] = 1
        file.create_dataset("none", (4,), "u1", chunks=(2,), compression=4, fillvalue=7)
    assert [read_one(tmp_path / "a.h5", key).tolist() for key in ("some", "none")] == [[1, 1, 7, 7], [7] * 4]


def test_hdf5_data_that_was_never_written_is_warned_of(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("cut short", (4,), "u1", chunks=(2,))[:2] = 1
        file.create_dataset("sparse", (4,), "u1", chunks=(2,), fillvalue=0)[:2] = 1
        file.create_dataset("whole", data=np.zeros(4, "u1"), chunks=(3,))
        layout = h5py.VirtualLayout((6,), "u1")
        layout[:4] = h5py.VirtualSource(file["cut short"])
        file.create_virtual_dataset("virtual", layout)
    said = {key: warned(reader) for key, reader in open_file(tmp_path / "a.h5").all().items()}
    assert said["sparse"] == said["whole"] == ""
    assert "1 of its 2 chunks were never written" in said["cut short"]
    assert "no source covers 2 of its 6 values" in said["virtual"]
    assert said["cut short"] in said["virtual"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_store_that_xarray_wrote(tmp_path):
    coords = {"y": ("y", 1 + 2.0 * np.arange(6), {"units": "mm"}), "x": np.arange(5) ** 2}
    xarray.Dataset({"a": (("y", "x"), PLANE), "b": ("x", PLANE[0])}, coords).to_zarr(path := tmp_path / "a.zarr")
    assert open_file(path).one("a").axes == (Axis("y", 2, 1, "millimeter"), Axis("x"))
    shutil.rmtree(path / "b")
    with pytest.raises(InvalidArgument, match=r"'b' of .* is missing"):
        open_file(path).all()


def test_a_zarr_that_would_unpickle_is_refused(tmp_path):
    zarr.create_array(tmp_path, data=PLANE, zarr_format=2, compressors=None)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    for field, value in (("filters", [{"id": "pickle"}]), ("compressor", {"id": "pickle"})):
        (tmp_path / ".zarray").write_text(json.dumps(metadata | {field: value}))
        with pytest.raises(InvalidArgument, match="'pickle', which is not supported"):
            open_file(tmp_path)


def test_what_has_several_names_is_listed_once(tmp_path):
    save_hdf5(tmp_path / "other.h5", PLANE)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/data"] = VOLUME
        file["a soft link"], file["group/circle"] = h5py.SoftLink("group/data"), file["group"]
        file["far"] = h5py.ExternalLink("other.h5", "data")
        file["moved"] = h5py.ExternalLink(str(tmp_path / "beamline/other.h5"), "/")
    contents = open_file(tmp_path / "a.h5")
    assert sorted(contents.all()) == ["far", "group/data"]
    for key, array in (("a soft link", VOLUME), ("/group/circle/circle/data", VOLUME), ("moved/data", PLANE)):
        assert_equal(contents.one(key).read(), array)
    zarr.save_group(tmp_path / "a.zarr", data=PLANE)
    (tmp_path / "a.zarr/circle").symlink_to(".")
    assert list(open_file(tmp_path / "a.zarr").all()) == ["data"]


def test_nexus_names_its_signal_and_axes(tmp_path):
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file["entry/detector/frames"], file["entry/title"] = VOLUME, "a scan"
        file["entry/data/counts"] = h5py.SoftLink("/entry/detector/frames")
        file["entry/data/angle"], file["entry/data/energy"] = np.arange(11) * -0.5 + 3, np.arange(5) ** 2
        file["entry/data/angle"].attrs["units"] = "degree"
        file["entry/data"].attrs.update(NX_class="NXdata", signal=np.bytes_("counts"), axes=["angle", ".", "energy"])
        file["entry/detector/frames"].attrs.update(gain=np.float32(2), bad=np.nan)
    reader = open_file(tmp_path / "a.nxs").one()
    assert_equal(reader.read(), VOLUME)
    assert (reader.axes, reader.attrs) == ((Axis("angle", -0.5, 3, "degree"), None, Axis("energy")), {"gain": 2})


def test_an_older_nexus_file_marks_the_signal_itself(tmp_path):
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file["entry/data/counts"], file["entry/data/y"] = PLANE, np.arange(6) * 2.0
        file["entry/data"].attrs["NX_class"] = "NXdata"
        file["entry/data/counts"].attrs.update(signal=1, axes="y:x")
    assert open_file(tmp_path / "a.nxs").one().axes == (Axis("y", 2), Axis("x"))


def test_hdf5_scales_and_voxel_sizes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"], file["depth"] = VOLUME, np.arange(11) * 2.0 + 1
        file["data"].attrs["element_size_um"] = [0.5, 0.25]
        file["depth"].make_scale()
        file["data"].dims[0].attach_scale(file["depth"])
        file["data"].dims[2].label = "width"
    expected = Axis("depth", 2, 1), Axis("y", 0.5, 0, "micrometer"), Axis("width", 0.25, 0, "micrometer")
    assert open_file(tmp_path / "a.h5").one("data").axes == expected


def test_an_hdf5_name_in_another_encoding_spoils_nothing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["size in \u00b5m".encode("latin-1")], file["volume"] = PLANE, VOLUME
    contents = open_file(tmp_path / "a.h5")
    assert (list(contents.all()), list(contents.refused)) == (["volume"], [r"size in \xb5m"])
    assert_equal(contents.one().read(), VOLUME)


@pytest.mark.parametrize(("stored", "virtual"), [("u4", "i4"), ("i2", "u1"), ("f8", "i1"), ("u2", "f4")])
def test_a_virtual_data_set_converts_as_the_library_does(tmp_path, stored, virtual):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["source"] = np.array([-1, 7, 300, -300]).astype(stored)
        layout = h5py.VirtualLayout((4,), virtual)
        layout[:] = h5py.VirtualSource(file["source"])
        expected = file.create_virtual_dataset("data", layout)[:]
    assert_equal(read_one(tmp_path / "a.h5", "data"), expected)


@pytest.mark.parametrize("frames", [(2, 2), (5, 3), (1, 4), (1, 1), (0, 1)])
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("name", ["data", "frames"])
def test_an_unlimited_virtual_data_set_is_as_long_as_its_sources(tmp_path, frames, interleaved, name):
    end, shape = h5py.h5s.UNLIMITED, (4, 3) if interleaved else (2, 2, 3)
    layout = h5py.VirtualLayout(shape, "i2", maxshape=(None, *shape[1:]))
    for number, count in enumerate(frames):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset(name, data=np.arange(count * 3).reshape(count, 3) + 100 * number, maxshape=(None, 3))
        place = np.s_[number:end:2] if interleaved else np.s_[:end, number]
        layout[place] = h5py.VirtualSource(f"{number}.h5", name, (2, 3), maxshape=(None, 3))[:end]
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=-1)
    with h5py.File(path) as file:
        expected = file["data"][:]
    assert_equal(read_one(path), expected)


def test_an_unlimited_virtual_data_set_refuses_a_source_that_is_too_narrow(tmp_path):
    end, layout = h5py.h5s.UNLIMITED, h5py.VirtualLayout((2, 4), "i8", maxshape=(None, 4))
    layout[:end] = h5py.VirtualSource(".", "source", (2, 4), maxshape=(None, 4))[:end]
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        file.create_dataset("source", data=np.arange(4).reshape(4, 1), maxshape=(None, 1))
        file.create_virtual_dataset("data", layout)
    with pytest.raises(Error, match="smaller than it should be"):
        read_one(path, "data")


def test_a_missing_source_or_link_is_an_error(tmp_path):
    SAVERS["virtual.h5"](path := tmp_path / "v.h5", VOLUME)
    (tmp_path / "v 2.h5").unlink()
    with pytest.raises(NotFound, match=r"v 2\.h5"):
        read_one(path)
    with h5py.File(path, "w") as file:
        layout = h5py.VirtualLayout((2,), "u1")
        layout[:] = h5py.VirtualSource(".", "circle", (2,))
        file.create_virtual_dataset("circle", layout)
        file["good"], file["gone"], file["self"] = PLANE, h5py.ExternalLink("gone.h5", "/"), h5py.SoftLink("self")
    for key, cause in (("circle", "loop"), ("self", "loop"), ("gone", r"gone\.h5"), (None, "give one of the keys")):
        with pytest.raises(Error, match=cause):
            read_one(path, key)
    assert_equal(read_one(path, "good"), PLANE)


# Bad input


def pointers(inside, outside):
    """Makes files that point at data outside their folder, and yields the path of each."""
    for name in ("contiguous.h5", "plain.npy", "one.SafeTensors", "volume.zarr", "analyze.img"):
        SAVERS[name](outside / name, VOLUME)
    tifffile.imwrite(outside / "plane.tif", PLANE)
    (outside / "a.companion.ome").write_text(ome_text((1, 6, 5), ["plane.tif"]))
    (inside / "door").symlink_to(outside)
    for far in (outside, Path("..") / outside.name, Path("door")):
        with h5py.File(inside / "link.h5", "w") as file:
            file["data"] = h5py.ExternalLink(str(far / "contiguous.h5"), "data")
        with h5py.File(inside / "virtual.h5", "w") as file:
            layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
            layout[:] = h5py.VirtualSource(str(far / "contiguous.h5"), "data", VOLUME.shape)
            file.create_virtual_dataset("data", layout)
        with h5py.File(inside / "raw.h5", "w") as file:
            file.create_dataset("data", (8,), "u1", external=[(str(far / "plain.npy"), 0, 8)])
        (inside / "m.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"x": str(far / "one.SafeTensors")}})
        )
        tifffile.imwrite(inside / "a.tif", PLANE, description=ome_text((1, 6, 5), [far / "plane.tif"]), metadata=None)
        pointer = f'<OME><BinaryOnly MetadataFile="{far}/a.companion.ome"/></OME>'
        tifffile.imwrite(inside / "b.tif", PLANE, description=pointer, metadata=None)
        yield from ("link.h5", "virtual.h5", "raw.h5", "m.safetensors.index.json", "a.tif", "b.tif")
    for name, member in (("chunk.zarr", "c/0/0/0"), ("chunks.zarr", "c"), ("metadata.zarr", "zarr.json")):
        zarr.save_array(inside / name, VOLUME)
        (inside / name / member).rename(inside / f"{name} old")
        (inside / name / member).symlink_to(outside / "volume.zarr" / member)
    zarr.create_group(inside / "group.zarr")
    (inside / "group.zarr/data").symlink_to(outside / "volume.zarr")
    (inside / "slices").mkdir()
    (inside / "slices/0.tif").symlink_to(outside / "plane.tif")
    (inside / "pair.hdr").write_bytes((outside / "analyze.hdr").read_bytes())
    (inside / "pair.img").symlink_to(outside / "analyze.img")
    yield from ("chunk.zarr", "chunks.zarr", "metadata.zarr", "group.zarr", "slices", "pair.hdr")


def test_nothing_that_a_file_points_at_leads_outside_the_root(tmp_path):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir()
    for name in pointers(inside, outside):
        assert read_one(inside / name).any(), "the commands follow it"
        with pytest.raises(PermissionDenied, match="leaves the data root") as refused:
            open_file(inside / name, inside).one().read()
        assert str(inside) not in str(refused.value)


def bombs(folder):
    """Makes small files that claim or inflate to far more than they should, and yields the name of each."""
    zeros = bytes(96 * MIB)
    deflated = zlib.compress(zeros)
    for name, codec in {"zlib": numcodecs.Zlib(), "zstd": numcodecs.Zstd(), "blosc": numcodecs.Blosc("zstd")}.items():
        zarr.create_array(folder / name, shape=(MIB,), chunks=(MIB,), dtype="u1", zarr_format=2, compressors=codec)
        (folder / name / "0").write_bytes(codec.encode(zeros))
        yield name
    zarr.create_array(folder / "shard", shape=(MIB,), chunks=(MIB,), shards=(MIB,), dtype="u1")
    chunk = numcodecs.Zstd().encode(zeros)
    (folder / "shard/c").mkdir()
    (folder / "shard/c/0").write_bytes(chunk + bytes(numcodecs.CRC32C().encode(struct.pack("<QQ", 0, len(chunk)))))
    zarr.create_array(folder / "wide", shape=(4,), chunks=(4 * GIB,), dtype="u1")
    zarr.create_array(folder / "index", shape=(4,), chunks=(1,), shards=(GIB,), dtype="u1")
    with h5py.File(folder / "chunk.h5", "w") as file:
        file.create_dataset("x", (MIB,), "u1", chunks=(MIB,), compression=4).id.write_direct_chunk((0,), deflated)
    tifffile.imwrite(folder / "strip.tif", iter([deflated]), shape=(6, 5), dtype="u1", compression="zlib")
    tifffile.imwrite(folder / "planes.tif", PLANE, description=ome_text((10**12, 6, 5), ["planes.tif"]), metadata=None)
    entities = '<!DOCTYPE OME [<!ENTITY a "aaaa">]><OME>&a;</OME>'
    tifffile.imwrite(folder / "entities.tif", PLANE, description=entities, metadata=None)
    with zipfile.ZipFile(folder / "header.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", len(zeros)) + zeros)
    with zipfile.ZipFile(folder / "metadata.zarr.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zarr.json", zeros)
    (folder / "zeros.nii.gz").write_bytes(gzip.compress(zeros, 1))
    (folder / "header.safetensors").write_bytes(struct.pack("<Q", 1 << 40))
    yield from ("shard", "wide", "index", "chunk.h5", "strip.tif", "planes.tif", "entities.tif", "header.npz")
    yield from ("metadata.zarr.zip", "zeros.nii.gz", "header.safetensors")


def test_bombs_are_refused_in_bounded_memory(tmp_path):
    for name in list(bombs(tmp_path)):
        tracemalloc.start()
        try:
            with pytest.raises(InvalidArgument, match=name):
                read_one(tmp_path / name)
            assert tracemalloc.get_traced_memory()[1] < 16 * MIB, name
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("options", [{"shuffle": True}, {"fletcher32": True, "shuffle": True}, {}])
@pytest.mark.parametrize("dtype", ["<u2", ">f8", "?"])
def test_an_hdf5_chunk_is_inflated_once_and_checked(tmp_path, options, dtype, monkeypatch):
    array = noise((9, 11), np.dtype(dtype).newbyteorder("="))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("a", data=array.astype(dtype), chunks=(4, 5), compression="gzip", **options)
        start = data.id.get_chunk_info(0).byte_offset
    for name in ("read_direct", "__getitem__"):
        monkeypatch.delattr(h5py.Dataset, name)
    np.testing.assert_array_equal(open_file(path).one().read((range(1, 9, 3), range(2, 11))), array[1::3, 2:])
    path.write_bytes((stored := path.read_bytes())[: start + 4] + bytes([stored[start + 4] ^ 1]) + stored[start + 5 :])
    with pytest.raises(InvalidArgument):
        open_file(path).one().read()


def test_hdf5_as_detectors_and_matlab_write_it(tmp_path):
    import hdf5plugin

    waves = (VOLUME * (1 + 2j)).astype("c8")
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("frames", data=VOLUME, **hdf5plugin.Bitshuffle())
        for name, options in (("waves", {}), ("packed", {"compression": "gzip"})):
            file.create_dataset(name, data=waves.view([("real", "f4"), ("imag", "f4")]), **options)
    for key, expected in (("frames", VOLUME), ("waves", waves), ("packed", waves)):
        np.testing.assert_array_equal(open_file(tmp_path / "a.mat").one(key).read(), expected, strict=True)


@pytest.mark.parametrize(
    ("stored", "virtual"), [((6, 4, 5), (2, 3, 4, 5)), ((2, 3, 20), (6, 1, 20)), ((6, 20), (8, 15))]
)
def test_a_virtual_data_set_may_have_another_shape_than_its_source(tmp_path, stored, virtual):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["frames"] = array = noise(stored, "u2")
        (layout := h5py.VirtualLayout(virtual, "u2"))[...] = h5py.VirtualSource(file["frames"])
        file.create_virtual_dataset("grid", layout)
    box = tuple(range(size > 2, size, 2) for size in virtual)
    np.testing.assert_array_equal(
        open_file(tmp_path / "a.h5").one("grid").read(box), array.reshape(virtual)[slices(box)]
    )


def test_hdf5_is_read_through_a_link_and_while_it_is_being_written(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "latest.h5").symlink_to("raw/master.h5")
    with h5py.File(tmp_path / "raw/master.h5", "w") as master:
        master["data"] = h5py.ExternalLink("live.h5", "data")
    with h5py.File(tmp_path / "raw/live.h5", "w", libver="latest") as live:
        growing = live.create_dataset("data", (0, 6), "u2", maxshape=(None, 6), chunks=(1, 6))
        live.swmr_mode = True
        growing.resize(4, 0)
        growing[...] = array = noise((4, 6), "u2")
        growing.flush()
        np.testing.assert_array_equal(open_file(tmp_path / "latest.h5", tmp_path).one().read(), array)


def test_a_zarr_chunk_may_have_several_gzip_members(tmp_path):
    plane = noise((5, 6))
    zarr.create_array(path := tmp_path / "a.zarr", data=plane, chunks=plane.shape, compressors=zarr.codecs.GzipCodec())
    (path / "c/0/0").write_bytes(gzip.compress(plane[:2].tobytes()) + gzip.compress(plane[2:].tobytes()))
    np.testing.assert_array_equal(open_file(path).one().read(), plane)


@pytest.mark.parametrize(
    ("name", "start", "kind"), [("a.czi", b"ZISRAWFILE", "Zeiss CZI"), ("a.h5", b"CDF\x01", "classic netCDF")]
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, start, kind):
    (tmp_path / name).write_bytes(start + bytes(300))
    with pytest.raises(InvalidArgument, match=kind):
        open_file(tmp_path / name)
