"""Labels and attrs on their way from a file, through steps, and into another file. They stay true, or go."""

import h5py
import numpy as np
import pytest
import tifffile
import xarray
import zarr

from clsched.errors import Error
from clsched.formats import open_file
from clsched.labels import Axis, warnings_in
from tests.support.arrays import assert_same, noise

ARRAY = noise((2, 6, 8), "int16")
PACKED = {"scale_factor": 0.1, "add_offset": 280, "_FillValue": -9999, "element_size_um": [2, 1, 1], "who": "me"}


@pytest.mark.parametrize(
    ("steps", "dropped"),
    [
        ("--dtype float32", ""),
        ("--dtype uint8", "_FillValue"),
        ("--index ::-1", "element_size_um"),
        ("--downsample 2", "element_size_um _FillValue"),
        ("--rescale 0.1,280", "scale_factor add_offset _FillValue"),
        ("--sum 0", "scale_factor add_offset _FillValue element_size_um"),
    ],
)
def test_steps_drop_the_attrs_that_they_make_false(clsched, blocking, tmp_path, steps, dropped):
    blocking.put(ARRAY, name="t", attrs=PACKED)
    clsched("get", "t", "-o", tmp_path / "out.zarr", *steps.split())
    assert set(PACKED) - set(open_file(tmp_path / "out.zarr", raw=True).one().attrs) == set(dropped.split())


@pytest.mark.parametrize("name", ["c", "C", "channel", "ch"])
def test_channel_names_go_when_the_channels_move(clsched, blocking, tmp_path, name):
    blocking.put(ARRAY, name="t", axes=[name, "y", "x"], attrs={"channels": ["DAPI", "GFP"]})
    for index, kept in ((":,::-1", True), ("::-1", False)):
        clsched("get", "t", "-o", tmp_path / "out.zarr", "--index", index)
        assert ("channels" in open_file(tmp_path / "out.zarr").one().attrs) == kept


def test_ome_zarr_tells_an_axis_by_its_type(tmp_path):
    axes = [{"name": "stain", "type": "channel"}, {"name": "y", "type": "space"}, {"name": "x", "type": "space"}]
    ome = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    zarr.create_group(tmp_path / "in.zarr", attributes={"ome": ome}).create_array("0", data=ARRAY)
    assert open_file(tmp_path / "in.zarr").one().axes == (Axis("c"), Axis("y"), Axis("x"))


def test_other_programs_get_abbreviated_units_and_capital_names(clsched, blocking, tmp_path):
    blocking.put(ARRAY, name="t", axes=[Axis("Z", 2, unit="mm"), Axis("Y", 0.5, unit="um"), "X"])
    for output in ("out.ome.tif", "o.ome.zarr"):
        assert clsched("get", "t", "-o", tmp_path / output) == ""
    pixels = tifffile.xml2dict(tifffile.tiffcomment(tmp_path / "out.ome.tif"))["OME"]["Image"]["Pixels"]
    assert [pixels[f"PhysicalSize{field}"] for field in ("Z", "ZUnit", "Y", "YUnit")] == [2, "mm", 0.5, "\u00b5m"]
    axes = zarr.open_group(tmp_path / "o.ome.zarr").attrs["ome"]["multiscales"][0]["axes"]
    assert [axis.get("unit") for axis in axes] == ["millimeter", "micrometer", None]


def test_a_tiff_that_other_programs_would_misread_is_noted(clsched, blocking, tmp_path):
    blocking.put(noise((2, 3, 5, 6)), name="t", axes="xyzt")
    assert "take the axes x, y, z, t for OME's" in clsched("get", "t", "-o", tmp_path / "out.ome.tif")
    assert clsched("get", "t", "-o", tmp_path / "out.ome.tif", "--permute", "3,2,1,0") == ""


def test_an_output_does_not_replace_a_store_of_several_arrays(clsched, tmp_path):
    group = zarr.create_group(store := tmp_path / "project.zarr")
    for key in ("raw", "masks"):
        group.create_array(key, data=ARRAY)
    assert "holds 2 arrays" in clsched("run", store, "--key", "raw", "--max", "0", "-o", store)
    assert_same(zarr.open_group(store)["masks"][...], ARRAY)


@pytest.mark.parametrize(("version", "damaged"), [(3, "zarr.json"), (3, "scans/zarr.json"), (2, ".zattrs")])
def test_nor_does_it_if_the_store_cannot_be_opened(clsched, blocking, tmp_path, version, damaged):
    group = zarr.create_group(store := tmp_path / "project.zarr", zarr_format=version)
    for key in ("scans/raw", "scans/masks"):
        group.create_array(key, data=ARRAY)
    (store / damaged).write_text("{,")
    blocking.put(ARRAY, name="t")
    assert "holds 2 arrays" in clsched("get", "t", "-o", store)
    assert_same(zarr.open_array(store / "scans/masks")[...], ARRAY)


@pytest.mark.parametrize("version", [2, 3])
def test_a_linked_array_keeps_a_store_from_being_replaced_and_an_empty_group_does_not(clsched, tmp_path, version):
    group = zarr.create_group(store := tmp_path / "project.zarr", zarr_format=version)
    group.create_array("raw", data=ARRAY)
    group.create_group("labels")
    zarr.create_array(other := tmp_path / "other.zarr", data=-ARRAY, zarr_format=version)
    (store / "masks").symlink_to(other)
    assert "holds 2 arrays" in clsched("run", other, "-o", store)
    (store / "masks").unlink()
    assert clsched("run", other, "-o", store) == ""
    assert_same(zarr.open_array(store)[...], -ARRAY)


def test_xarray_s_missing_value_and_float32_grid_come_from_zarr_2(tmp_path):
    data = xarray.Dataset({"v": ("x", np.r_[np.nan, np.ones(99)])}, {"x": (170 + 0.01 * np.arange(100)).astype("f4")})
    encoding = {"v": {"dtype": "i2", "_FillValue": -9999}}
    data.to_zarr(tmp_path / "in.zarr", zarr_format=2, consolidated=False, encoding=encoding)
    reader = open_file(tmp_path / "in.zarr", raw=True).one("v")
    assert reader.attrs["_FillValue"] == reader.read()[0] == -9999
    assert (reader.axes[0].origin, reader.axes[0].spacing) == pytest.approx((170, 0.01), 1e-4)


def test_empty_hdf5_attributes_cost_no_data(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["group/data"] = ARRAY
        for node in (file, file["group"], file["group/data"]):
            node.attrs.update(none=[], null=h5py.Empty("f4"), some=1)
    reader = open_file(tmp_path / "in.h5").one("group/data")
    assert_same(reader.read(), ARRAY)
    assert reader.attrs == {"none": [], "some": 1}


@pytest.mark.parametrize("call", ["load", "open"])
def test_given_attrs_do_not_hide_a_file_s_warnings(blocking, data_root, call):
    with h5py.File(data_root / f"unfinished-{call}.h5", "w") as file:
        file.create_dataset("data", (6, 8), "u2", chunks=(1, 8))[0] = 1
    with pytest.warns(UserWarning, match="never written"):
        tensor = getattr(blocking, call)(f"unfinished-{call}.h5", attrs={"subject": 7})
    assert (tensor.attrs["subject"], len(warnings_in(tensor.attrs))) == (7, 1)


def test_a_hidden_file_is_no_change_to_a_folder_but_a_new_slice_is(tmp_path):
    for number, plane in enumerate(ARRAY):
        tifffile.imwrite(tmp_path / f"z{number}.tif", plane)
    disk = open_file(tmp_path).disk
    (tmp_path / ".DS_Store").touch()
    disk.check()
    assert open_file(tmp_path).disk.version == disk.version
    tifffile.imwrite(tmp_path / "z2.tif", ARRAY[0])
    with pytest.raises(Error, match="has changed"):
        disk.check()


@pytest.mark.parametrize(
    "first",
    [
        [Axis("time"), Axis("channel")],
        [Axis("t"), Axis("lifetime", unit="nanosecond")],
        [Axis("time"), Axis("lifetime", unit="nanosecond")],
        [Axis("t"), Axis("T", unit="kelvin")],
        [Axis("wavelength", unit="nanometer"), Axis("z")],
    ],
)
def test_axes_come_back_from_ome_zarr_as_they_were(clsched, blocking, tmp_path, first):
    tensor = blocking.put(noise((2, 3, 5, 6)), name="t", axes=[*first, "y", "x"])
    assert clsched("get", "t", "-o", tmp_path / "out.ome.zarr") == ""
    assert open_file(tmp_path / "out.ome.zarr").one().axes == tensor.axes


def test_a_name_in_capitals_outranks_a_unit(clsched, blocking, tmp_path):
    blocking.put(noise((2, 3, 5, 6)), name="t", axes=[*"ZYX", Axis("wavelength", unit="nanometer")])
    clsched("get", "t", "-o", tmp_path / "out.ome.zarr")
    axes = zarr.open_group(tmp_path / "out.ome.zarr").attrs["ome"]["multiscales"][0]["axes"]
    assert {axis["name"]: axis.get("type") for axis in axes} == {"wavelength": None} | dict.fromkeys("ZYX", "space")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("fill", "attr"), [(-9999, -9999), (-np.inf, "-Infinity"), (np.nan, None)])
def test_xarray_finds_its_missing_floats_in_an_output(clsched, tmp_path, version, fill, attr):
    data = xarray.Dataset({"v": (("y", "x"), np.array([[np.nan, 1], [2, 3]], "f4"))})
    data.to_zarr(tmp_path / "in.zarr", zarr_format=version, consolidated=False, encoding={"v": {"_FillValue": fill}})
    assert open_file(tmp_path / "in.zarr", raw=True).one("v").attrs == ({"_FillValue": attr} if attr else {})
    clsched("run", tmp_path / "in.zarr", "--raw", "-o", tmp_path / "out.zarr")
    np.testing.assert_array_equal(xarray.open_zarr(tmp_path / "out.zarr", consolidated=False)["0"], data["v"])


def test_netcdf_s_infinite_fill_value_reaches_xarray(clsched, tmp_path):
    with h5py.File(tmp_path / "in.nc", "w") as file:
        file["v"] = np.array([[np.inf, 1], [2, 3]], "f4")
        file["v"].attrs.update({"_FillValue": np.array([np.inf], "f4"), "DIMENSION_LABELS": ["y", "x"]})
    clsched("run", tmp_path / "in.nc", "--raw", "-o", tmp_path / "out.zarr")
    values = xarray.open_zarr(tmp_path / "out.zarr", consolidated=False)["0"]
    np.testing.assert_array_equal(values, [[np.nan, 1], [2, 3]])


def test_an_output_replaces_a_damaged_store(clsched, blocking, tmp_path):
    (store := tmp_path / "out.zarr").mkdir()
    (store / "zarr.json").touch()
    blocking.put(ARRAY, name="t")
    assert clsched("get", "t", "-o", store) == ""
    assert_same(zarr.open_array(store)[...], ARRAY)
