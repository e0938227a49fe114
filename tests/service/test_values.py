"""A tensor has the values and the positions that its format's own readers show, or it has no positions."""

import json
import struct
import warnings

import h5py
import imagecodecs
import ml_dtypes
import mrcfile
import nibabel
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import tifffile
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from clsched.formats import open_file
from clsched.labels import warnings_in
from clsched_client import Axis, InvalidArgument, Quantization, sync
from clsched_client.dask import to_dask
from clsched_client.xarray import to_xarray
from tests.support.arrays import assert_same, noise
from tests.support.files import GREY, read_one

COUNTS = np.array([[500, -99, 7], [-25, 100, 0]])
PACKINGS = {
    "scaled": ("i2", {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": np.int16(-99), "valid_min": -50}),
    "narrow": ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3), "missing_value": np.int16(7)}),
    "wide": ("i4", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}),
    "scale alone": ("u2", {"scale_factor": np.float32(0.1)}),
    "offset alone": ("i2", {"add_offset": np.float32(0.1)}),
    "masked": ("i2", {"_FillValue": np.int16(-99)}),
    "masked widely": ("i4", {"_FillValue": np.int32(-99)}),
    "several marks": ("f4", {"missing_value": np.float32([np.nan, 7, -99])}),
    "unsigned": ("i1", {"_Unsigned": "true"}),
    "unsigned and masked": ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-99), "scale_factor": 2.0}),
    "signed": ("u2", {"_Unsigned": "false"}),
    "bools": ("i1", {"dtype": "bool"}),
}


@pytest.fixture
def folder(data_root, request):
    (folder := data_root / request.node.name).mkdir()
    return folder


def by_xarray(stored, attrs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return xarray.decode_cf(xarray.Dataset({"v": (("y", "x"), stored, attrs)})).v.values


@pytest.mark.parametrize("name", PACKINGS)
def test_netcdf_s_conventions_are_followed_as_by_xarray(blocking, folder, name):
    dtype, attrs = PACKINGS[name]
    stored, path = COUNTS.astype(dtype), f"{folder.name}/sea.nc"
    with h5py.File(folder / "sea.nc", "w") as file:
        file["v"] = stored
        file["v"].attrs.update(
            {key: value if isinstance(value, str) else np.ravel(value) for key, value in attrs.items()}
        )
        file["v"].attrs["units"] = "K"
    expected = by_xarray(stored, attrs)
    for get in (blocking.load, blocking.open, lambda *given, **raw: blocking.load_all(*given, None, **raw)["v"]):
        shown, raw = get(path), get(path, raw=True)
        assert_array_equal(shown.read(), expected, strict=True)
        assert shown.attrs == {"units": "K"}
        assert_same(raw.read(), stored)
    assert (blocking.inspect(path)["v"].dtype, blocking.inspect(path, raw=True)["v"].dtype) == (expected.dtype, dtype)
    if name != "several marks":  # No attr can hold a NaN.
        assert set(raw.attrs) == {*attrs, "units"}
        assert_allclose(to_xarray(raw)[::-1], expected[::-1], rtol=1e-6)
        assert_allclose(to_xarray(raw.T[1]), expected[:, 1], rtol=1e-6)
        assert to_xarray(raw).attrs == {"units": "K"}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.5, "add_offset": 280, "_FillValue": -32767},
        {"dtype": "u2", "_FillValue": 0},
        {"dtype": "f4", "_FillValue": 1e20},
        {"_FillValue": -np.inf},
    ],
)
def test_xarray_s_zarr_is_decoded_with_its_coordinates(clsched, tmp_path, version, encoding):
    data = xarray.Dataset({"v": (("y", "x"), [[285, np.nan], [277, 290]])}, {"x": [10.5, 11]})
    encodings = {"v": encoding, "x": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    data.to_zarr(store := tmp_path / "in.zarr", zarr_format=version, consolidated=False, encoding=encodings)
    expected = xarray.open_zarr(store, consolidated=False).v.values
    assert clsched("run", store, "--key", "v", "-o", tmp_path / "out.npy") == ""
    assert_array_equal(np.load(tmp_path / "out.npy"), expected, strict=True)
    assert open_file(store, raw=True).one("v").axes[1] == Axis("x", 0.5, 10.5)
    assert "no place for _FillValue" in clsched("run", store, "--key", "v", "--raw", "-o", tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), zarr.open_array(store / "v")[...])


def test_an_image_s_fill_value_is_black_and_not_missing(tmp_path):
    ome = {"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": "scale0/image"}]}]}
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2, attributes=ome)
    group.create_array("scale0/image", data=COUNTS.astype("i2"), attributes={"_ARRAY_DIMENSIONS": ["a", "b"]})
    for path in ("a.zarr", "a.zarr/scale0/image"):
        reader = open_file(tmp_path / path).one()
        assert_same(reader.read(), COUNTS.astype("i2"))
        assert (reader.axes, reader.attrs) == ((Axis("y"), Axis("x")), {})


def test_a_scale_that_is_no_number_is_refused_unless_raw(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=COUNTS, attributes={"scale_factor": [1, 2]})
    with pytest.raises(InvalidArgument, match=r"scale_factor.* raw"):
        open_file(tmp_path / "a.zarr")
    assert_same(open_file(tmp_path / "a.zarr", raw=True).one().read(), COUNTS)


@pytest.mark.parametrize(
    ("calibration", "function", "dtype"),
    [
        ({"cf": 0, "c0": -32768, "c1": 1}, lambda x: x - 32768, "i2"),
        ({"cf": 0, "c0": -10.5, "c1": 0.25}, lambda x: x / 4 - 10.5, "f4"),
        ({"cf": 0, "c0": -30000, "c1": 1, "zeroclip": True}, lambda x: np.maximum(x - 30000, 0), "f4"),
        ({"cf": 1, "c0": 1, "c1": 2, "c2": 3}, lambda x: 1 + 2 * x + 3 * x * x, "f4"),
    ],
)
def test_imagej_s_calibration_is_applied(tmp_path, calibration, function, dtype):
    stored = noise((3, 6, 8))
    tifffile.imwrite(tmp_path / "stack.tif", stored, imagej=True, metadata={"axes": "ZYX"} | calibration)
    (tmp_path / "slices").mkdir()
    for number, plane in enumerate(stored):
        tifffile.imwrite(tmp_path / f"slices/{number}.tif", plane, imagej=True, metadata=calibration)
    for path in (tmp_path / "stack.tif", tmp_path / "slices"):
        assert_same(read_one(path), function(stored.astype(float)).astype(dtype))
        assert_same(open_file(path, raw=True).one().read(), stored)


def test_a_calibration_that_is_not_known_is_refused_unless_raw(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise((6, 8)), imagej=True, metadata={"cf": 7, "c0": 1, "c1": 2})
    with pytest.raises(InvalidArgument, match=r"calibration function 7.* raw"):
        open_file(path)
    assert_same(open_file(path, raw=True).one().read(), noise((6, 8)))


def test_a_raw_nifti_has_its_slope_as_attrs(blocking, folder):
    image = nibabel.Nifti1Image(stored := noise((4, 5, 6), "i2"), np.eye(4))
    image.header.set_slope_inter(0.5, -7)
    image.to_filename(folder / "a.nii")
    assert_same((raw := blocking.load(f"{folder.name}/a.nii", raw=True)).read(), stored)
    assert_array_equal(to_xarray(raw), nibabel.load(folder / "a.nii").get_fdata())


@pytest.mark.parametrize("colours", [2, 3, 4])
def test_a_png_keeps_all_16_bits(tmp_path, colours):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(picture := noise((6, 5, colours))))
    assert_same(read_one(tmp_path / "a.png"), picture)


@pytest.mark.parametrize(
    ("dtype", "text"),
    [("i2", "-9999.0"), ("u1", " 255"), ("f4", "-3.4028230607370965e+38"), ("f4", "nan"), ("u8", str((1 << 64) - 1))],
)
def test_a_geotiff_s_missing_tiles_have_its_nodata(tmp_path, dtype, text):
    options = {"shape": (16, 32), "dtype": dtype, "tile": (16, 16), "extratags": [(42113, "s", 0, text, True)]}
    tifffile.imwrite(tmp_path / "a.tif", iter([np.ones((16, 16), dtype), None]), metadata=None, **options)
    reader, nodata = open_file(tmp_path / "a.tif").one(), np.array(text if dtype == "u8" else float(text)).astype(dtype)
    assert_array_equal(reader.read()[0, 15:17], np.array([1, nodata], dtype))
    assert reader.attrs == ({} if text == "nan" else {"nodata": nodata.item()})


def test_imaris_s_padding_is_no_part_of_the_image(tmp_path):
    def letters(value):
        return np.frombuffer(str(value).encode(), "S1")

    image, key = noise((5, 20, 30)), "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0"
    with h5py.File(tmp_path / "a.ims", "w") as file:
        channel, about = file.create_group(key), file.create_group("DataSetInfo/Image")
        channel.create_dataset("Data", data=np.pad(image, [(0, 3), (0, 12), (0, 2)]), chunks=(8, 32, 32))
        for number, (name, size) in enumerate(zip("XYZ", image.shape[::-1], strict=True)):
            channel.attrs[f"ImageSize{name}"] = letters(size)
            about.attrs.update({f"ExtMin{number}": letters(1), f"ExtMax{number}": letters(1 + size / 2)})
    assert_same((reader := open_file(tmp_path / "a.ims").one()).read(), image)
    assert reader.axes == tuple(Axis(name, 0.5, 1.25, "micrometer") for name in "zyx")
    assert open_file(tmp_path / "a.ims", raw=True).one().info.shape == (8, 32, 32)


@pytest.mark.parametrize("order", "CF")
def test_nested_chunks_are_found_though_the_metadata_does_not_say_so(tmp_path, order):
    array, nested = noise((4, 6)), {"name": "v2", "separator": "/"}
    array[:2, :3] = 0
    store = tmp_path / "a.zarr"
    zarr.create_array(store, data=array, chunks=(2, 3), zarr_format=2, order=order, chunk_key_encoding=nested)
    metadata = json.loads((store / ".zarray").read_text())
    del metadata["dimension_separator"]
    (store / ".zarray").write_text(json.dumps(metadata))
    assert_same(open_file(store).one().pinned().read(), array)


def test_a_true_value_is_the_byte_1(blocking, folder):
    mask = noise((8, 8), "bool")
    Image.fromarray(mask).save(folder / "a.png")
    np.save(folder / "a.npy", (mask * np.uint8(7)).view(bool))
    picture = Image.open(folder / "a.png")
    loaded = [blocking.load(f"{folder.name}/a.{end}") for end in ("png", "npy")]
    for tensor in (blocking.put(picture), blocking.tensor(picture), *loaded):
        assert_same(tensor.read(), mask)
        assert tensor.sum().read() == mask.sum()


def test_scales_may_be_bfloat16(blocking):
    scales = np.array([0.5, 0.25], ml_dtypes.bfloat16)
    assert Quantization(scales, axis=0) == Quantization([0.5, 0.25], axis=0)
    assert Axis("z", scales[0]) == Axis("z", 0.5)
    assert_same(blocking.tensor(np.ones(2, "f4")).rescale(scales, scales[0]).read(), np.float32([1, 0.75]))


@pytest.mark.parametrize("depths", [[0.0, 2, 5, 20], [0, 1000, 2001, 3000], list("abcd"), None])
def test_no_position_is_invented(blocking, clsched, folder, depths):
    array = xarray.DataArray(noise((4, 3)), {"x": [0, 1, 2]} | ({"depth": depths} if depths else {}), ("depth", "x"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        array.to_dataset(name="v").to_zarr(folder / "a.zarr", consolidated=False)
    blocking.put(array, name="t")
    clsched("get", "t", "-o", folder / "b.zarr")
    clsched("get", "t", "-o", folder / "b.ome.tif")
    loaded = [blocking.load(f"{folder.name}/{path}", key) for path, key in (("a.zarr", "v"), ("b.zarr", None))]
    for tensor in (*loaded, blocking.load(f"{folder.name}/b.ome.tif"), blocking.get("t"), blocking.tensor(array)):
        part = to_xarray(tensor[1::2, 1:])
        assert (part.dims, list(part.coords), part.x.values.tolist()) == (("depth", "x"), ["x"], [1, 2])


def test_an_image_with_no_positions_comes_back_with_none(blocking, clsched, tmp_path):
    blocking.put(xarray.DataArray(noise((4, 3)), dims=("y", "x")), name="t")
    clsched("get", "t", "-o", tmp_path / "a.ome.zarr")
    assert [axis.placed for axis in open_file(tmp_path / "a.ome.zarr").one().axes] == [False, False]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_decimal_positions_are_exact(blocking, dtype):
    array = xarray.DataArray(noise((11,)), {"lat": (np.arange(-3, 8) / 10).astype(dtype)})
    assert to_xarray(blocking.put(array)[1:]).sel(lat=slice(0.1, 0.3)).lat.values.tolist() == [0.1, 0.2, 0.3]
    thirds = to_xarray(blocking.put(noise((4,)), axes=[Axis("x", 1 / 3)]))
    assert thirds.x.values.tolist() == [0, 1 / 3, 2 / 3, 1]


def test_a_data_array_keeps_its_labels(blocking):
    coords = {"z": ("z", [10.0, 7.5], {"units": "mm"}), "x": [0.0, 0.5, 1]}
    array = xarray.DataArray(COUNTS, coords, ("z", "x"), attrs={"units": "HU", "kvp": np.int16(120), "odd": object()})
    tensor = blocking.put(array)
    assert (tensor.axes, tensor.attrs) == (
        (Axis("z", -2.5, 10, "millimeter"), Axis("x", 0.5)),
        {"units": "HU", "kvp": 120},
    )
    assert blocking.put(array, axes="ab").axes == (Axis("a"), Axis("b"))


@pytest.mark.parametrize("written", [2, 3])
def test_a_short_variable_has_the_first_positions(tmp_path, written):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("time", data=[12.0, 18, 24, 30]).make_scale("time")
        file.create_dataset("rain", data=np.ones(written)).dims[0].attach_scale(file["time"])
    assert open_file(tmp_path / "a.nc").one("rain").axes == (Axis("time", 6, 12),)


@pytest.mark.parametrize(
    ("attrs", "axes"),
    [
        ({"axes": ["x", "y"], "x_indices": 1, "y_indices": [0]}, (Axis("y", 5, 10), Axis("x", 0.5))),
        ({"axes": "x", "x_indices": "1"}, (None, Axis("x", 0.5))),
        ({"axes": ["x", "y"], "x_indices": [0, 1]}, (None, Axis("y", 5, 10))),
    ],
)
def test_nexus_s_indices_say_which_axis_is_which(tmp_path, attrs, axes):
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file.attrs.update(attrs, NX_class="NXdata", signal="counts")
        file.update(counts=noise((4, 4)), x=0.5 * np.arange(4), y=10 + 5.0 * np.arange(4))
    assert open_file(tmp_path / "a.nxs").one().axes == axes


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (
            {"type": "sequence", "transformations": [{"scale": [2, 3]}, {"translation": [10, 0]}]},
            [Axis("y", 2, 10, "meter"), Axis("x", 3, 0, "meter")],
        ),
        ({"type": "affine", "affine": [[2, 0, 1], [1, 3, 0]]}, [Axis("y", 2, 1, "meter"), None]),
        ({"type": "scale", "path": "scales"}, [None, None]),
    ],
)
def test_ome_zarr_0_6_has_its_axes_in_coordinate_systems(tmp_path, step, expected):
    systems = [{"name": name, "axes": [{"name": n, "unit": name} for n in "yx"]} for name in ("inch", "meter")]
    level = {"path": "0", "coordinateTransformations": [step | {"output": {"name": "meter"}}]}
    ome = {"version": "0.6", "multiscales": [{"coordinateSystems": systems, "datasets": [level]}]}
    zarr.create_group(tmp_path / "a.zarr", attributes={"ome": ome}).create_array("0", data=COUNTS)
    assert [axis if axis.placed else None for axis in open_file(tmp_path / "a.zarr").one().axes] == expected


@pytest.mark.parametrize(
    ("positions", "axis"),
    [([5, 7.1, 8.9], (2, 5)), ([5, 3, 1], (-2, 5)), ([5, 5, 5], (2, 5)), ([5, 15, 25], (10, 5)), ([5, 7, 20], None)],
)
def test_an_ome_tiff_s_planes_lie_where_they_say(tmp_path, positions, axis):
    planes = {"PositionZ": positions, "PositionZUnit": ["µm"] * 3}
    metadata = {"axes": "ZYX", "PhysicalSizeZ": 2, "Plane": planes}
    tifffile.imwrite(tmp_path / "a.ome.tif", noise((3, 5, 6)), metadata=metadata, **GREY)
    z = open_file(tmp_path / "a.ome.tif").one().axes[0]
    assert ((z.spacing, z.origin) if z.placed else None) == axis


def test_a_skewed_cell_has_an_affine_with_its_lengths_and_angles(tmp_path):
    with mrcfile.new(tmp_path / "a.ccp4", noise((4, 6, 6), "i2")) as file:
        file.voxel_size, file.header.cellb, file.header.nystart = (1, 2, 3), (80, 100, 120), 5
    affine = np.array(open_file(tmp_path / "a.ccp4").one().attrs["affine"])
    c, b, a = edges = affine[:3, :3].T
    assert_allclose(np.linalg.norm(edges, axis=1), [3, 2, 1])
    assert_allclose(np.degrees(np.arccos([b @ c / 6, a @ c / 3, a @ b / 2])), [80, 100, 120])
    assert_allclose([a, affine[:3, 3]], [[1, 0, 0], 5 * b])


@pytest.mark.parametrize(("flags", "version", "origin"), [(4, 0, 30), (0, 0, -30), (0, 20140, 30), (20, 0, None)])
def test_imod_s_flags_are_heeded(tmp_path, flags, version, origin):
    with mrcfile.new(path := tmp_path / "a.mrc", noise((2, 4, 4), "i1")) as file:
        file.voxel_size, file.header.origin.z, file.header.nversion, file.header.nxstart = 2, 30, version, 9
    with path.open("r+b") as file:
        file.seek(152)
        file.write(struct.pack("<ii", 1146047817, flags))
    if origin is None:
        with pytest.raises(InvalidArgument, match="two values of 4 bits"):
            open_file(path)
    else:
        assert [axis.origin for axis in open_file(path).one().axes] == [origin, 0, 0]


def test_an_analyze_pair_that_spm_has_moved_has_no_affine(tmp_path):
    nibabel.save(nibabel.AnalyzeImage(noise((4, 5, 6), "i2"), np.eye(4)), tmp_path / "a.img")
    assert "affine" in open_file(tmp_path / "a.img").one().attrs
    (tmp_path / "a.mat").write_bytes(b"MATLAB")
    reader = open_file(tmp_path / "a.hdr").one()
    assert ("affine" in reader.attrs, any(axis.placed for axis in reader.axes)) == (False, False)
    assert "SPM" in warnings_in(reader.attrs)[0]


def test_a_flipped_axis_is_reversed_for_ome_zarr_with_its_affine(blocking, clsched, tmp_path):
    volume = noise((3, 4, 5))
    blocking.put(volume, name="t", axes=[Axis("z", -2, 10), "y", "x"], attrs={"affine": np.eye(4)})
    clsched("get", "t", "-o", tmp_path / "a.ome.zarr")
    assert_same((reader := open_file(tmp_path / "a.ome.zarr").one()).read(), volume[::-1])
    assert (reader.axes[0], reader.attrs["affine"][0]) == (Axis("z", 2, 6), [-1, 0, 0, 2])


@pytest.mark.parametrize("keys", [["only"], ["a", "b", "c"]])
def test_a_checkpoint_keeps_its_metadata_and_its_keys(blocking, clsched, folder, keys):
    metadata = {"format": "pt"} | {key: key * (40000 // len(key)) for key in keys}
    safetensors.numpy.save_file(dict.fromkeys(keys, COUNTS), source := folder / "model.safetensors", metadata)
    clsched("put", source)
    blocking.load_all(f"{folder.name}/model.safetensors", "loaded/")
    for command in (("get", "model"), ("get", "loaded"), *[("run", source)] * (len(keys) == 1)):
        assert clsched(*command, "-o", folder / "out.safetensors", "--dtype", "float32") == ""
        with safetensors.safe_open(folder / "out.safetensors", "np") as file:
            assert (file.metadata(), sorted(file.keys())) == (metadata, keys)


@pytest.mark.parametrize("chunked", [lambda t: to_xarray(t).chunk(2).data, lambda t: to_dask(t, 2)])
def test_dask_does_not_take_new_values_for_old_ones(blocking, clsched, address, chunked):
    tensor = blocking.zeros((4, 4), "i4", name="t")
    before = chunked(tensor).persist()
    with sync.connect(address) as other:
        other.get("t").write(7)
    assert_array_equal((chunked(tensor) - before).compute(), np.full((4, 4), 7))


@pytest.mark.parametrize(
    ("metadata", "axis"),
    [
        ({"axes": "TYX", "Plane": {"DeltaT": [0, 5, 60]}}, None),
        ({"axes": "TYX", "Plane": {"DeltaT": [1, 6, 11]}}, Axis("t", 5, 1, "second")),
        ({"axes": "ZYX", "PhysicalSizeZ": 2, "Plane": {"PositionZ": [10, 12, 30], "PositionZUnit": ["nm"] * 3}}, None),
    ],
)
def test_planes_lie_where_they_say_with_no_size_and_in_any_unit(tmp_path, metadata, axis):
    tifffile.imwrite(tmp_path / "a.ome.tif", noise((3, 5, 6)), metadata=metadata, **GREY)
    first = open_file(tmp_path / "a.ome.tif").one().axes[0]
    assert (first if first.placed else None) == axis


def test_a_geotiff_lies_on_its_map(tmp_path):
    tags = [(33550, "d", 3, (30, 20, 0), True), (33922, "d", 6, (0, 0, 0, 5000, 800, 0), True)]
    tifffile.imwrite(tmp_path / "a.tif", noise((5, 6)), extratags=tags, metadata=None)
    assert open_file(tmp_path / "a.tif").one().axes == (Axis("y", -20, 790), Axis("x", 30, 5015))


def test_a_data_array_does_not_land_elsewhere_than_it_says(blocking):
    def rows(*depths):
        return xarray.DataArray(np.ones((2, 2)), {"z": list(depths)}, ("z", "x"))

    tensor = blocking.put(rows(0, 10)).append(rows(20, 30))
    tensor[2:].write(rows(20, 30))
    for change in (lambda: tensor.append(rows(50, 70)), lambda: tensor[:2].write(rows(0, 10).T)):
        with pytest.raises(InvalidArgument, match="the data"):
            change()
    assert to_xarray(tensor).z.values.tolist() == [0, 10, 20, 30]


def test_a_checkpoint_s_metadata_outlasts_a_cast_and_a_choice(blocking, clsched, folder):
    metadata = {"format": "pt", "config": "x" * 400}
    safetensors.numpy.save_file({"a": COUNTS, "b": COUNTS}, source := folder / "m.safetensors", metadata)
    loaded = blocking.load_all(f"{folder.name}/m.safetensors", None)
    blocking.keep({key: tensor.astype("f2") for key, tensor in loaded.items()}, prefix="half/")
    for command in (("get", "half"), ("run", source, "--key", "b")):
        clsched(*command, "-o", folder / "out.safetensors")
        with safetensors.safe_open(folder / "out.safetensors", "np") as file:
            assert file.metadata() == metadata
