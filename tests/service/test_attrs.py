"""The attrs that an expression passes on to a new tensor, and to a file."""

import warnings

import nibabel
import numpy as np
import pytest
import zarr

from clsched_client import Axis, InvalidArgument, Quantization, ResourceExhausted, concatenate, sample, stack
from tests.support.arrays import assert_same, noise
from tests.support.servers import running

CUBE = noise((6, 6, 6), "u1").astype("i2")
XYZ = [Axis(name, 2, unit="millimeter") for name in "xyz"]
LABELS = {"image-label": {"colors": []}}
MARKS = {"nodata": -9999, "_FillValue": -9999}
PALETTE = {"photometric": "palette", "palette": [[0, 0, 0], [255, 0, 0]]}
SCALE = {"units": "m", "scale_factor": 0.1}


def affine(origin, step=2):
    return [[step, 0, 0, origin], [0, 2, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]]


@pytest.fixture
async def saver(start, tmp_path):
    return await (await start(data_root=tmp_path, writable=True)).client()


async def passed_on(client, tensor, **given):
    """A kept tensor, a derived one and a file must agree."""
    with warnings.catch_warnings(action="ignore"):
        await tensor.save("a.zarr", replace=True, **given)
    kept, derived = await tensor.keep(**given), await tensor.keep("derived", lazy=True, replace=True, **given)
    assert kept.attrs == derived.attrs == (await client.open("a.zarr", raw=True)).attrs
    return kept.attrs


async def test_what_describes_the_values_holds_for_as_long_as_they_are_copied_chosen_or_on_their_scale(saver):
    t = await saver.put(CUBE, axes="zyx", attrs=LABELS | MARKS | SCALE | {"kvp": 120})
    plain, copied = await saver.put(CUBE, axes="zyx"), LABELS | MARKS | SCALE
    for tensor, expected in (
        (t[1:, ::-1].pad(1).astype("i4"), copied),
        (t.resize((9, 6, 6), order=0).downsample(2, "mode"), copied),
        (np.where(t == 3, 0, t), copied),
        (stack([t, t.T]), copied),
        (t.astype("i4").astype("f4"), copied),
        (t.astype("f2"), LABELS | SCALE),
        (t.max(0), LABELS | SCALE),
        (np.maximum(t, t.T), LABELS | SCALE),
        (t.astype("u1"), LABELS | SCALE),
        ((plain > 9) * t, LABELS),
        (t.clip(1, 5), LABELS),
        (t.astype(bool), LABELS),
        (np.where(t > 0, plain / 2, t), {}),
        (t.mean(0), SCALE),
        (t.resize((9, 6, 6)), SCALE),
        (concatenate([plain, t]), LABELS),
        (np.where(t, plain, 0), {}),
        (plain * (t > 0), {}),
        (t.sum(0), {}),
        (t * 2, {}),
    ):
        assert await passed_on(saver, tensor) == expected


async def test_what_says_together_what_numbers_mean_holds_whole_or_not_at_all(saver):
    t = await saver.put(CUBE, attrs={"_Unsigned": "true", "scale_factor": 2})
    assert (await t[1:].keep()).attrs == t.attrs
    warm, cold = [await saver.put(CUBE, attrs=SCALE | {"add_offset": offset}) for offset in (280, 273)]
    red, blue = [await saver.put(CUBE, attrs={"palette": [each], "photometric": "palette"}) for each in (1, 2)]
    for tensor in t.astype("i4"), t.mean(0), t.max(0), concatenate([warm, cold]), concatenate([red, blue]):
        assert (await tensor.keep()).attrs == {}
    assert (await red.astype("u1").keep()).attrs == red.attrs
    assert (await red.astype(bool).keep()).attrs == {}
    for attrs, expected in ({"units": "K", "valid_max": 200}, {"units": "K"}), (SCALE, {}):
        quantized = await saver.put(CUBE.astype("u1"), quantization=Quantization(0.1), attrs=attrs)
        assert (await quantized.dequantize().keep()).attrs == expected


@pytest.mark.parametrize("odd", [[[None] * 4] * 4, [[1e308] * 4] * 4, [[10**400] * 4] * 4, "none", 5, {"a": 1}])
async def test_an_attr_that_makes_no_sense_fails_no_job(saver, odd):
    t = await saver.put(CUBE, axes=XYZ, attrs={"affine": odd})
    assert await passed_on(saver, t[::2]) == {}
    other = await saver.put(CUBE, axes=XYZ, attrs={"affine": affine(0)})
    assert await passed_on(saver, t + other) == {}
    with warnings.catch_warnings(action="ignore"):
        await t.save("a.nii")
    assert_same(await (await saver.open("a.nii")).read(), CUBE)


@pytest.mark.parametrize("odd", [300, -1, 2**63, 1e300, "red", None])
async def test_a_picture_is_saved_without_a_palette_that_has_no_colours(saver, odd):
    plane = noise((4, 5), "u1") % 2
    await (await saver.put(plane, attrs={"palette": [[odd, 0, 0], [9, 9, 9]]})).save("a.png")
    assert_same(await (await saver.open("a.png")).read(), plane)


async def test_a_zarr_holds_any_integer_of_an_attr(saver):
    for axes in None, "zyx":
        assert await passed_on(saver, await saver.put(CUBE, axes=axes, attrs={"id": 2**70})) == {"id": 2**70}


@pytest.mark.parametrize("lazy", [False, True])
async def test_labels_that_were_kept_on_the_way_are_not_averaged(saver, tmp_path, lazy):
    labels = await saver.put(noise((200, 300), "u1") % 2 * 100, axes="yx", attrs=LABELS)
    await (await labels[1:].keep("cropped", lazy=lazy)).save("a.ome.zarr")
    assert np.unique(zarr.open_group(tmp_path / "a.ome.zarr")["1"][...]).tolist() == [0, 100]


@pytest.mark.parametrize(
    ("source", "mark", "result", "stays"),
    [
        ("i8", 2**60 + 1, "f4", False),
        ("i8", 2**63 - 1, "f8", False),
        ("i8", 2**60, "f8", True),
        ("f4", 0, "bfloat16", True),
    ],
)
async def test_a_mark_passes_a_cast_only_if_that_leaves_it_exact(saver, source, mark, result, stays):
    tensor = await saver.put(np.array([mark, 5], source), attrs={"nodata": mark})
    assert ("nodata" in (await tensor.astype(result).keep()).attrs) == stays


async def test_a_save_says_when_it_has_computed_from_marks_or_packed_numbers(saver):
    t = await saver.put(CUBE, attrs={"nodata": -9999, "scale_factor": 0.1})
    with pytest.warns(UserWarning, match="'a.zarr': the") as caught:
        await (t + 1).save("a.zarr")
    assert ["-9999" in str(caught[0].message), "scale_factor" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize("channel", [Axis("c"), Axis("c", placed=False), "band", None])
async def test_channels_keep_their_names_only_if_all_who_name_them_agree(saver, channel):
    one, other, plain = [
        await saver.put(CUBE[:2], axes=[channel, "y", "x"], attrs=names and {"channels": names})
        for names in (["gfp", "rfp"], ["dapi", "cy5"], None)
    ]
    for tensor in one[:, ::-1].T, one - plain, one.max(1), concatenate([one[:, :3], one[:, 3:]], 1):
        assert (await tensor.keep()).attrs == one.attrs
    for tensor in concatenate([one[:1], other[1:]]), concatenate([one, other], 1), one - other, one[::-1], one[1]:
        assert (await tensor.keep()).attrs == {}


async def test_keeping_an_operand_on_the_way_does_not_change_the_affine(saver):
    here, there = [await saver.put(CUBE, axes=XYZ, attrs={"affine": affine(origin)}) for origin in (0, 40)]
    bare = await saver.put(CUBE, axes=XYZ)
    for operand, rest, expected in (
        (there[::-1], lambda t: t * (here > 0), None),
        (here.T, lambda t: t + here, None),
        (there[::-1], lambda t: t * 2, affine(50, -2)),
        (there[2:], lambda t: t - here[:1], affine(44)),
        (here * 1, lambda t: sample([t, bare], [1], [np.eye(3, 4)], CUBE.shape)[0], None),
        (there * 1, lambda t: sample([here, t], [1], [np.eye(3, 4)], CUBE.shape)[0], affine(40)),
    ):
        for tensor in operand, await operand.keep():
            assert (await passed_on(saver, rest(tensor))).get("affine") == expected


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("flips", [101, 4200])
async def test_the_affine_outlasts_any_number_of_views(saver, computed, flips):
    t = await saver.put(CUBE, axes=XYZ, attrs={"affine": affine(40)})
    t = t + 1 if computed else t
    for _ in range(flips):
        t = t[::-1]
    kept = await t[1:].keep()
    assert kept.attrs == {"affine": affine(48, -2) if flips % 2 else affine(42)}
    assert_same(await kept.read(), (CUBE + computed)[:: (-1) ** flips][1:])


async def test_a_derived_tensor_of_many_views_grows_or_is_refused(saver):
    views = [scan := await saver.put(CUBE, name="scan")]
    for _ in range(4200):
        views.append(views[-1][:, ::-1])
    await views[101].keep("flipped", lazy=True)
    await scan.append(CUBE)
    assert_same(await (await saver.get("flipped")).read(), np.concatenate([CUBE, CUBE])[:, ::-1])
    with pytest.raises(ResourceExhausted, match="graph_nodes"):
        await views[-1].keep("long", lazy=True)


@pytest.mark.parametrize("computed", [False, True])
async def test_axes_that_give_the_voxels_another_size_take_the_affines_place(saver, tmp_path, computed):
    t = await saver.put(CUBE, axes=XYZ, attrs={"affine": affine(40), "units": "HU"})
    t, finer = t.astype("f4") if computed else t, [Axis(name, 2000, unit="micrometer") for name in "xyz"]
    assert await passed_on(saver, t, axes=finer) == {"units": "HU"}
    assert await passed_on(saver, t, axes="ijk") == {"affine": affine(40), "units": "HU"}
    with pytest.warns(UserWarning, match="no affine"):
        await t.save("a.nii", axes=finer)
    header = nibabel.load(tmp_path / "a.nii").header
    assert (header.get_zooms(), header.get_xyzt_units()[0]) == ((2000,) * 3, "micron")
    assert (await saver.open("a.nii", axes=XYZ)).attrs == {}


async def test_a_file_can_be_stripped_of_its_labels(saver):
    t = await saver.put(CUBE, axes=XYZ, attrs={"patient": "Doe"})
    assert await passed_on(saver, t, axes=[None] * 3, attrs={}) == {}
    assert (await saver.open("a.zarr")).axes == (None,) * 3


async def test_a_nifti_whose_voxels_have_lost_their_place_says_so(saver):
    t = await saver.put(CUBE, axes=XYZ, attrs={"affine": affine(40)})
    with pytest.warns(UserWarning, match="'a.nii': it has neither an affine nor positions"):
        await t.resample([[0.8, 0.6, 0, 0], [-0.6, 0.8, 0.1, 3], [0.1, 0, 1, 0]], t.shape).save("a.nii")


@pytest.mark.parametrize(
    ("old", "same", "new", "cause"),
    [
        ({"affine": affine(0.1)}, {"affine": np.float32(affine(0.1))}, {"affine": affine(40)}, "affine"),
        ({"nodata": 2}, {"nodata": 2.0}, {"nodata": 1}, "scale"),
        ({"nodata": 1 - 2**31}, {"nodata": 1.0 - 2**31}, {"nodata": -(2**31)}, "scale"),
        ({"add_offset": 1.7e9}, {"add_offset": 1700000000}, {"add_offset": 1.7e9 + 60}, "scale"),
        (PALETTE, PALETTE, {}, "palette"),
        (SCALE, SCALE, {}, "scale"),
        (SCALE, SCALE, SCALE | {"add_offset": 273}, "scale"),
    ],
)
async def test_a_derived_tensor_never_gives_new_values_under_an_old_attr(start, tmp_path, old, same, new, cause):
    async with running(state_dir=tmp_path) as server:
        scan = await (await server.client()).put(CUBE, name="scan", axes=XYZ, attrs=old | {"kvp": 120})
        await scan[2:].keep("cropped", lazy=True)
        await scan[2:].keep("bare", lazy=True, attrs={"units": "own"})
    client = await (await start(state_dir=tmp_path)).client()
    cropped = await client.get("cropped")
    await client.put(CUBE + 1, name="scan", axes=XYZ, attrs=same | {"kvp": 80}, replace=True)
    assert_same(await cropped.read(), CUBE[2:] + 1)
    await client.put(CUBE + 2, name="scan", axes=XYZ, attrs=new, replace=True)
    with pytest.raises(InvalidArgument, match=f"'scan', which now has another {cause}") as caught:
        await cropped.read()
    assert caught.value.reason == "INPUT_CHANGED"
    assert_same(await (await client.get("bare")).read(), CUBE[2:] + 2)


async def test_a_derived_tensor_that_has_a_scale_without_its_mark_notices_another_scale(saver):
    scan = await saver.put(CUBE, name="scan", attrs=SCALE | MARKS)
    mean = await scan.mean(0).keep("mean", lazy=True)
    await saver.put(CUBE * 10, name="scan", attrs=SCALE | MARKS | {"scale_factor": 0.01}, replace=True)
    with pytest.raises(InvalidArgument, match="now has another scale"):
        await mean.read()
