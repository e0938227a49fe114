"""Zarr and OME-Zarr over HTTP, as other projects' readers see them. Those block, so they run on threads."""

import json
from asyncio import to_thread
from urllib.parse import quote

import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from ome_zarr_models.v05.image import Image

from clsched_client import Axis, Quantization
from tests.support.arrays import ALL_DTYPES, noise
from tests.support.browsing import AWKWARD_NAMES, serving


@pytest.fixture
async def site(client):
    async with serving(client) as site:
        yield site


def stored(url):
    return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "http", "base_url": url}}).result()


READERS = {
    "zarr-python": lambda url: zarr.open_group(url, mode="r")["data"][...],
    "TensorStore": lambda url: stored(f"{url}/data/").read().result(),
    "xarray": lambda url: xarray.open_zarr(url, chunks=None)["data"].values,
}


async def assert_all_read(url, expected):
    for read in READERS.values():
        np.testing.assert_array_equal(await to_thread(read, url), expected, strict=True)


async def pyramid(url):
    """The validated OME metadata, and every level."""

    def read():
        group = zarr.open_group(url, mode="r")
        Image.from_zarr(group)
        ome = group.attrs["ome"]
        return ome, [group[dataset["path"]][...] for dataset in ome["multiscales"][0]["datasets"]]

    return await to_thread(read)


def downsampled(array, factors, method="mean"):
    return tensorstore.downsample(tensorstore.array(array), factors, method).read().result()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (1_100_001,), (37, 301, 259), (3, 2, 1, 5, 4, 2, 7)], ids=str)
async def test_every_reader_gets_every_shape(client, site, shape):
    await client.put(array := noise(shape), name="t")
    await assert_all_read(site.url("zarr", "t"), array)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
async def test_every_reader_gets_every_dtype(client, site, dtype):
    await client.put(array := noise((5, 7), dtype), name="t")
    with np.errstate(invalid="ignore"):
        expected = array.astype("f4") if dtype.startswith(("bfloat", "float8")) else array
    await assert_all_read(site.url("zarr", "t"), expected)


@pytest.mark.parametrize("name", AWKWARD_NAMES)
async def test_every_reader_gets_every_name(client, site, name):
    await client.put(array := noise((5, 7)), name=name)
    await assert_all_read(site.url("zarr", name), array)
    ome, levels = await pyramid(site.url("ome", name))
    assert ome["multiscales"][0]["name"] == name
    np.testing.assert_array_equal(levels[0], array)


async def test_a_names_slashes_need_no_escape(client, site):
    await client.put(array := noise((5, 7)), name=AWKWARD_NAMES[0])
    await assert_all_read(f"{site.root}zarr/{quote(AWKWARD_NAMES[0])}.zarr", array)


async def test_labels_and_quantization_come_along(client, site):
    array, quantization = noise((2, 3, 4), "int8"), Quantization([0.5, 2], 1, axis=0)
    axes = [Axis("dim_1", 2, 10, "micrometer"), None, "x"]
    await client.put(array, name="t", axes=axes, attrs={"stain": "DAPI"}, quantization=quantization)
    read = await to_thread(lambda: xarray.open_zarr(site.url("zarr", "t"))["data"].load())
    assert (read.dims, read.attrs["stain"]) == (("dim_1", "dim_1_1", "x"), "DAPI")
    assert Axis(**read.attrs["clsched_axes"][0]) == axes[0]
    assert Quantization(**read.attrs["clsched_quantization"]) == quantization
    np.testing.assert_array_equal(read, array)
    _, levels = await pyramid(site.url("ome", "t"))
    np.testing.assert_array_equal(levels[0], (array - np.float32(1)) * np.float32([0.5, 2])[:, None, None], strict=True)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("float32", -999.0),
        ("float32", [-999.0]),
        ("float32", "AAAAAAA4j8A="),
        ("float64", "-999"),
        ("int16", -999),
        ("int16", [-999]),
        ("complex64", [-999, 0]),
    ],
    ids=str,
)
async def test_xarray_masks_a_fill_value_from_netcdf(client, site, dtype, fill):
    await client.put(np.array([1, -999], dtype), name="t", attrs={"_FillValue": fill})
    np.testing.assert_array_equal(await to_thread(READERS["xarray"], site.url("zarr", "t")), [1, np.nan])


async def test_xarray_unpacks_values_from_netcdf(client, site):
    await client.put(np.array([2, 9], "i2"), name="t", attrs={"scale_factor": [0.5], "add_offset": [10.0]})
    np.testing.assert_array_equal(await to_thread(READERS["xarray"], site.url("zarr", "t")), [11, 14.5], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int16", "complex64", "bool"])
async def test_a_fill_value_that_is_no_number_keeps_no_reader_out(client, site, dtype):
    for fill in (None, "none", {"a": 1}, [1, 2, 3]):
        await client.put(array := np.ones(2, dtype), name="t", attrs={"_FillValue": fill}, replace=True)
        await assert_all_read(site.url("zarr", "t"), array)
        metadata = json.loads((await site.get("zarr/t.zarr/data/zarr.json")).body)
        assert metadata["attributes"] == {"clsched_fill_value": fill}


@pytest.mark.parametrize(("route", "method"), [("ome", "mean"), ("ome-stride", "stride")])
@pytest.mark.parametrize(
    ("shape", "dtype", "count"),
    [((67, 261, 131), "uint16", 3), ((1031, 517), "int8", 5), ((2, 2, 3, 9, 271), "uint32", 3), ((1, 1), "uint8", 2)],
    ids=str,
)
async def test_every_level_is_tensorstores(client, site, route, method, shape, dtype, count):
    await client.put(array := noise(shape, dtype), name="t")
    _, levels = await pyramid(site.url(route, "t"))
    assert len(levels) == count
    for number, level in enumerate(levels):
        expected = downsampled(array, [1] * (len(shape) - 3) + [2**number] * min(3, len(shape)), method)
        np.testing.assert_array_equal(level, expected, strict=True)
    np.testing.assert_array_equal(await to_thread(READERS["zarr-python"], site.url("zarr", "t")), array)
    last = await to_thread(lambda: stored(f"{site.url(route, 't')}/{count - 1}/").read().result())
    np.testing.assert_array_equal(last, levels[-1])


@pytest.mark.parametrize(
    ("dtype", "served"),
    [("bool", "u1"), ("int64", "f4"), ("uint64", "u8"), ("float16", "f4"), ("bfloat16", "f4"), ("float64", "f4")],
)
async def test_levels_have_dtypes_that_neuroglancer_reads(client, site, dtype, served):
    await client.put(array := (noise((9, 11), "uint8") % 5).astype(dtype), name="t")
    _, levels = await pyramid(site.url("ome", "t"))
    np.testing.assert_array_equal(levels[0], array.astype(served), strict=True)
    np.testing.assert_array_equal(levels[1], downsampled(levels[0], [2, 2]), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
async def test_float_levels_are_tensorstores_but_for_rounding(client, site, dtype):
    await client.put(np.random.default_rng(0).random((5, 9, 261), dtype), name="t")
    _, levels = await pyramid(site.url("ome", "t"))
    for number, level in enumerate(levels):
        np.testing.assert_allclose(level, downsampled(levels[0], [2**number] * 3), rtol=1e-6, strict=True)


async def test_wide_labels_stay_distinct(client, site):
    await client.put(array := 2**60 + np.arange(12).reshape(3, 4), name="t")
    _, levels = await pyramid(site.url("ome-stride", "t"))
    np.testing.assert_array_equal(levels[1], array[::2, ::2].astype("u8"), strict=True)


async def test_complex_parts_are_channels(client, site):
    await client.put(array := np.arange(12).reshape(3, 4) * (1 - 2j), name="t")
    ome, levels = await pyramid(site.url("ome", "t"))
    assert [channel["label"] for channel in ome["omero"]["channels"]] == ["real", "imaginary"]
    np.testing.assert_array_equal(levels[0], [array.real, array.imag])


@pytest.mark.parametrize(
    ("shape", "axes", "expected", "order"),
    [
        ((4, 5), None, "y:space x:space", (0, 1)),
        ((3, 5, 4), None, "z:space y:space x:space", (0, 1, 2)),
        ((5, 40, 3), None, "c:channel y:space x:space", (2, 0, 1)),
        ((2, 3, 4, 5), None, "t:time z:space y:space x:space", (0, 1, 2, 3)),
        ((2, 3, 4, 5, 6), None, "t:time c:channel z:space y:space x:space", (0, 1, 2, 3, 4)),
        ((2, 3, 4, 5), "xyzt", "t:time x:space y:space z:space", (3, 0, 1, 2)),
        ((2, 3, 4), ["x", None, None], "x:space z:space y:space", (0, 1, 2)),
        ((2, 3, 4), [Axis("frame", unit="ms"), "row", "column"], "frame:time row:space column:space", (0, 1, 2)),
        ((2, 3, 4, 5), [*"ZYX", Axis("w", unit="nm")], "w:time Z:space Y:space X:space", (3, 0, 1, 2)),
        ((4, 5), "tc", "t:space c:space", (0, 1)),
        ((2, 3, 4, 5), [Axis(n, unit="nm") for n in "abde"], "a:time b:space d:space e:space", (0, 1, 2, 3)),
    ],
)
async def test_axes_get_kinds_and_omes_order(client, site, shape, axes, expected, order):
    await client.put(array := noise(shape), name="t", axes=axes)
    ome, levels = await pyramid(site.url("ome", "t"))
    assert " ".join(f"{axis['name']}:{axis['type']}" for axis in ome["multiscales"][0]["axes"]) == expected
    np.testing.assert_array_equal(levels[0], array.transpose(order))


@pytest.mark.parametrize(("route", "spacing"), [("ome", 0.5), ("ome-stride", 0.5), ("ome", -0.5)])
async def test_levels_lie_on_each_other(client, site, route, spacing):
    """Each value is its own position, so every level must hold the positions that its metadata gives."""
    ramp = np.tile(-20 + spacing * np.arange(512, dtype="f4"), (8, 1))
    await client.put(ramp, name="t", axes=[Axis("y", 2, 0, "furlong"), Axis("x", spacing, -20, "um")])
    ome, levels = await pyramid(site.url(route, "t"))
    (multiscale,) = ome["multiscales"]
    assert [axis.get("unit") for axis in multiscale["axes"]] == [None, "micrometer"]
    for dataset, level in zip(multiscale["datasets"], levels, strict=True):
        scale, shift = dataset["coordinateTransformations"]
        assert min(scale["scale"]) > 0
        np.testing.assert_array_equal(level[0], shift["translation"][1] + scale["scale"][1] * np.arange(level.shape[1]))


@pytest.mark.parametrize("depth", [2, 41], ids=["whole", "sampled"])
async def test_contrast_limits_pass_over_outliers(client, site, depth):
    array = np.random.default_rng(0).random((2, depth, 200, 200), "f4")
    array[1] = 1000 + 100 * array[1]
    array[:, :, 0, :3] = np.nan, np.inf, 1e30
    await client.put(array, name="t", axes="czyx", attrs={"channels": ["DAPI", "GFP"]})
    channels = json.loads((await site.get("ome/t.zarr/zarr.json")).body)["attributes"]["ome"]["omero"]["channels"]
    assert [channel["label"] for channel in channels] == ["DAPI", "GFP"]
    windows = [[channel["window"][end] for end in ("start", "end")] for channel in channels]
    np.testing.assert_allclose(windows, [[0, 1], [1000, 1100]], rtol=0.001, atol=0.005)


@pytest.mark.parametrize("name", ["c", "Ch"])
async def test_reversed_channels_keep_their_names(client, site, name):
    array = np.broadcast_to(np.array([10, 200], "u1")[:, None, None], (2, 4, 4))
    tensor = await client.put(array, axes=[name, "y", "x"])
    await tensor[::-1].keep("t", attrs={"channels": ["GFP", "DAPI"]})
    group = await to_thread(zarr.open_group, site.url("ome", "t"), mode="r")
    assert [channel["label"] for channel in group.attrs["ome"]["omero"]["channels"]] == ["GFP", "DAPI"]
    assert await to_thread(lambda: group["1"][:, 0, 0].tolist()) == [200, 10]


async def test_contrast_limits_find_a_small_object_that_the_sample_misses(client, site):
    array = np.zeros((2, 40, 200, 200), "i2")
    array[0, 0, 0, 0], array[1, 0, 0, :2] = 900, (-50, 70)
    await client.put(array, name="t", axes="czyx")
    channels = json.loads((await site.get("ome/t.zarr/zarr.json")).body)["attributes"]["ome"]["omero"]["channels"]
    assert [[channel["window"][end] for end in ("start", "end")] for channel in channels] == [[0, 900], [-50, 70]]


@pytest.mark.parametrize("value", [0, 7, -7, np.nan])
async def test_a_constant_has_a_window_too(client, site, value):
    await client.put(np.full((4, 4), value, "f4"), name="t")
    ome, _ = await pyramid(site.url("ome", "t"))
    window = ome["omero"]["channels"][0]["window"]
    assert window["min"] <= window["start"] < window["end"] <= window["max"]


async def test_chunks_are_compressed_where_that_pays(client, site):
    await client.put(np.stack([noise((512, 512)), noise((512, 512)) % 4]), name="t", axes="tyx")
    sizes = [len((await site.get(f"ome/t.zarr/0/c/{time}/0/0")).body) / (2 * 512 * 512) for time in (0, 1)]
    assert sizes[0] < 1.001
    assert sizes[1] < 0.5


async def test_a_reader_with_a_cache_sees_changes(client, site):
    await client.put(noise((5, 7)), name="t")
    spec = {"driver": "zarr3", "kvstore": f"{site.url('zarr', 't')}/data/", "recheck_cached_data": True}
    array = await tensorstore.open(spec, context=tensorstore.Context({"cache_pool": {"total_bytes_limit": 1 << 24}}))
    np.testing.assert_array_equal(await array.read(), noise((5, 7)))
    await client.put(noise((5, 7), seed=1), name="t", replace=True)
    np.testing.assert_array_equal(await array.read(), noise((5, 7), seed=1))


@pytest.mark.parametrize(("route", "path"), [("zarr", "data"), ("ome", "0")])
async def test_a_reader_outlasts_growth(client, site, route, path):
    array = noise((70, 30, 40))
    tensor = await client.put(array[:3], name="t")
    early = await to_thread(zarr.open_array, f"{site.url(route, 't')}/{path}", mode="r")
    await tensor.append(array[3:])
    late = await to_thread(zarr.open_array, f"{site.url(route, 't')}/{path}", mode="r")
    np.testing.assert_array_equal(await to_thread(lambda: early[...]), array[:3])
    np.testing.assert_array_equal(await to_thread(lambda: late[...]), array)
    np.testing.assert_array_equal((await pyramid(site.url("ome", "t")))[1][1], downsampled(array, [2, 2, 2]))


@pytest.mark.parametrize("fate", ["deleted", "shrunk"])
async def test_what_has_gone_never_reads_as_zeros(client, site, fate):
    tensor = await client.put(noise((40, 8, 8)), name="t")
    url = f"{site.url('ome', 't')}/0/"
    by_zarr, by_tensorstore = await to_thread(zarr.open_array, url, mode="r"), await to_thread(stored, url)
    await (tensor.delete() if fate == "deleted" else client.put(noise((2, 8, 8)), name="t", replace=True))
    for read in (lambda: by_zarr[39], lambda: by_tensorstore[39].read().result()):
        with pytest.raises(Exception, match="409"):
            await to_thread(read)


OLD = noise((4, 8, 16), "i4")
REPLACEMENTS = {
    "dtype": (OLD.view("f4"), {}),
    "shape": (OLD.reshape(4, 16, 8), {}),
    "fewer rows": (OLD[:2], {}),
    "axes": (OLD[::-1], {"axes": [Axis("z", -1), "y", "x"]}),
    "scale": (OLD // 2, {"attrs": {"scale_factor": 2}}),
}


@pytest.mark.parametrize(("route", "path"), [("zarr", "data"), ("ome", "0")])
@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("change", REPLACEMENTS)
async def test_a_reader_never_decodes_another_layout_by_its_own(client, site, route, path, deleted, change):
    old, url, (array, labels) = await client.put(OLD, name="t"), f"{site.url(route, 't')}/{path}/", REPLACEMENTS[change]
    by_zarr, by_tensorstore = await to_thread(zarr.open_array, url, mode="r"), await to_thread(stored, url)
    if deleted:
        await old.delete()
    await client.put(array, name="t", replace=True, **labels)
    expected = OLD if (change, route) == ("axes", "ome") else array
    for read in (lambda: zarr.open_array(url, mode="r")[...], lambda: stored(url).read().result()):
        assert (await to_thread(read)).tobytes() == expected.tobytes()
    for read in (lambda: by_zarr[...], lambda: by_tensorstore.read().result()):
        with pytest.raises(Exception, match="409"):
            await to_thread(read)


@pytest.mark.parametrize("shape", [(64,), (1, 8, 8)])
async def test_nor_does_it_after_many_layouts_or_through_another_process(client, site, shape):
    readers = []
    for number in range(10):
        array = noise(shape, ("i4", "u4")[number % 2], number)
        await client.put(array, name="t", replace=True)
        readers.append(await to_thread(zarr.open_array, f"{site.url('zarr', 't')}/data", mode="r"))
    async with serving(client) as other:
        for number, reader in enumerate(readers):
            store = zarr.storage.FsspecStore.from_url(f"{other.url('zarr', 't')}/data", read_only=True)
            moved = zarr.Array.from_dict(zarr.storage.StorePath(store), reader.metadata.to_dict())
            if number == 9:
                np.testing.assert_array_equal(await to_thread(moved.__getitem__, ...), array, strict=True)
            else:
                with pytest.raises(Exception, match=r"409|reshape|Refusing to decode"):
                    await to_thread(moved.__getitem__, ...)


async def test_planes_stay_in_their_places_while_a_flipped_axis_grows(client, site):
    planes = np.arange(20, 0, -2).reshape(-1, 1, 1) * np.ones((8, 8), "i4")
    tensor, viewers = await client.put(planes[:2], name="t", axes=[Axis("z", -2, 20), "y", "x"]), []
    for row in range(2, 5):
        viewers.append(await to_thread(zarr.open_group, site.url("ome", "t"), mode="r", use_consolidated=row % 2 == 0))
        tensor = await tensor.append(planes[row : row + 1])
    for rows, group in enumerate(viewers, 2):
        level = group.attrs["ome"]["multiscales"][0]["datasets"][0]
        scale, shift = level["coordinateTransformations"]
        places = shift["translation"][0] + scale["scale"][0] * np.arange(rows)
        np.testing.assert_array_equal(await to_thread(lambda g, p: g[p][:, 0, 0], group, level["path"]), places)
