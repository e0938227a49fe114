"""Every pixel that the page draws, against NumPy, at several zooms and on screens of two densities."""

import asyncio
import itertools
import warnings
from functools import partial

import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from playwright.async_api import expect
from scipy import ndimage

from tests.support.arrays import assert_same, noise
from tests.support.viewer import FACE, grey

pytestmark = [pytest.mark.browser, pytest.mark.parametrize("density", [1, 2])]

ZOOMS = 0.3, 0.9, 1, 1.45, 4


def pooled(image, factor, reduce):
    """Along the first two axes. A ragged edge uses what is there."""
    widths = [(0, -size % factor) for size in image.shape[:2]] + [(0, 0)] * (image.ndim - 2)
    padded = np.pad(image.astype(float), widths, constant_values=np.nan)
    with warnings.catch_warnings(action="ignore"):
        return reduce(padded.reshape(len(padded) // factor, factor, -1, factor, *image.shape[2:]), (1, 3))


async def assert_shows(viewer, expected_at, plane=FACE, slack=0.51):
    """`expected_at` gives all of the picture for a factor, in which neighbours differ.

    Each value in sight must have its pixels, in order, and the picture must be within two factors of the screen.
    """
    picture, screen = await viewer.picture(plane), (await viewer.pixels(plane)).shape[:2]
    rows, columns = (np.r_[True, np.diff(picture, axis=a).any((1 - a, 2))] for a in range(2))
    drawn = picture[np.ix_(rows, columns)].astype(float)
    for factor in 1, 2, 4, 8, 16:
        expected = np.atleast_3d(expected_at(factor))
        spare = np.subtract(expected.shape[:2], drawn.shape[:2])
        is_cut = np.equal(picture.shape[:2], screen)
        is_fine = factor == 1 or len(picture) <= 2 * len(drawn)
        if spare.min() >= 0 and not (spare * ~is_cut).any() and is_fine:
            for top, left in itertools.product(*({n // 2, -(-n // 2)} for n in spare)):
                part = expected[top : top + len(drawn), left : left + drawn.shape[1]]
                if np.abs(drawn[..., : max(part.shape[2], 3)] - part).max() <= slack:
                    return
    pytest.fail(f"the picture of {drawn.shape[:2]} values on {picture.shape[:2]} pixels is none that NumPy gives")


async def test_a_projection_loses_no_bright_voxel(client, viewer):
    volume, places = (
        np.zeros((512, 512, 512), "u1"),
        np.random.default_rng(0).permuted(np.tile(np.arange(100), (3, 1)), axis=1),
    )
    volume[tuple(5 * places + 8)] = 255
    await client.put(volume, name="spots")
    for zoom in 0.55, 0.9, 1:
        await viewer.open("spots", projection=1, zoom=zoom, window0="0_255")
        for plane in range(3):
            assert ndimage.label((await viewer.pixels(plane))[..., 0] == 255)[1] == 100


async def test_a_projection_has_every_maximum_up_to_a_ragged_edge(client, page, viewer):
    volume = (noise((3, 801, 1025)) / 65535) ** 24 * 1000
    volume[1, ::3] = np.nan
    await client.put(volume.astype("f4"), name="scan")
    for zoom in ZOOMS:
        await viewer.open("scan", projection=1, zoom=zoom, window0="0_1000")
        await assert_shows(viewer, lambda factor: grey(pooled(np.nanmax(volume, 0), factor, np.nanmax)))
    await page.click("#auto")
    assert await viewer.window() == pytest.approx(np.nanquantile(np.nanmax(volume, 0), [0.001, 0.999]), abs=10)


async def test_a_photograph_has_its_own_colours(client, viewer, data_root):
    photo = noise((700, 1100, 3), "u1") // 4 + np.array([120, 60, 160], "u1")
    PIL.Image.fromarray(photo).save(data_root / "photo.png", compress_level=0)
    await client.open("photo.png", name="photo")
    for zoom in ZOOMS:
        await viewer.open("photo", zoom=zoom)
        await assert_shows(viewer, lambda factor: pooled(photo, factor, np.nanmean))


@pytest.mark.parametrize("kind", ["planar.tif", "planar.ome.tif", "white.tif", "CMYK.tif", "P.png", "LA.png"])
async def test_so_has_one_that_is_stored_in_another_way(client, viewer, data_root, kind, density):
    photo, path = noise((60, 80, 3), "u1") // 4 + np.array([120, 60, 160], "u1"), data_root / f"{density} {kind}"
    if kind.startswith("planar"):
        named = {"Channel": {"Name": ["camera"]}} if "ome" in kind else {}
        tifffile.imwrite(path, photo.transpose(2, 0, 1), photometric="rgb", planarconfig=2, metadata=named)
    elif kind == "white.tif":
        tifffile.imwrite(path, 255 - (photo := noise((60, 80), "u1")), photometric="miniswhite")
    else:
        inks = PIL.Image.frombytes("CMYK", (80, 60), noise((60, 80, 4), "u1").tobytes())
        (picture := inks.convert("RGB").convert(path.stem[2:]) if kind != "CMYK.tif" else inks).save(path)
        photo = np.asarray(picture.convert("RGB"))
    await client.open(path.name, name="photo")
    await viewer.open("photo")
    await assert_shows(viewer, lambda _: photo, slack=1)


async def test_a_mean_of_sparse_counts_is_not_rounded_away(client, viewer):
    counts = (noise((1500, 2100)) % 4 == 0).astype("u2")
    await client.put(counts, name="counts")
    await viewer.open("counts", zoom=0.3, window0="0_1")
    await assert_shows(viewer, lambda factor: grey(pooled(counts, factor, np.nanmean), 0, 1))


async def test_clear_pixels_add_no_colour(client, viewer):
    photo = noise((700, 1100, 4), "u1")
    photo[..., 3] = np.where(noise((700, 1100), seed=1) % 4, 255, 0)
    photo[::2, ::2, 3] = 255
    await client.put(photo, name="photo")

    def expected_at(factor):
        colours = pooled(np.where(photo[..., 3:], photo[..., :3], np.nan), factor, np.nanmean)
        return np.dstack([np.nan_to_num(colours), pooled(photo[..., 3], factor, np.nanmean)])

    for zoom in 0.3, 0.7, 4:
        await viewer.open("photo", zoom=zoom)
        await assert_shows(viewer, expected_at, slack=3)  # A canvas keeps colours multiplied by their opacity.


@pytest.mark.parametrize("kind", ["ome.tif", "ome.zarr"])
async def test_channels_have_their_files_colours(client, viewer, data_root, kind, density):
    image, path = noise((2, 300, 400)) % 1000, data_root / f"colours {density}.{kind}"
    if kind == "ome.tif":
        channels = {"Name": ["DAPI", "actin"], "Color": [0x0000FFFF, 0xFF8000FF - (1 << 32)]}
        tifffile.imwrite(path, image, metadata={"axes": "CYX", "Channel": channels})
    else:
        channels = [{"label": "DAPI", "color": "0000ff"}, {"label": "actin", "color": "FF8000"}]
        levels = [{"axes": [{"name": name} for name in "cyx"], "datasets": [{"path": "0"}]}]
        ome = {"multiscales": levels, "omero": {"channels": channels}}
        zarr.create_group(path, attributes={"ome": ome}).create_array("0", data=image)
    await client.open(path.name, name="cells")
    for zoom in 1, 4:
        await viewer.open("cells", zoom=zoom, window0="0_1000", window1="0_1000")
        await assert_shows(viewer, lambda _: np.dstack([grey(image[1]), grey(image[1]) * 128 / 255, grey(image[0])]))


async def test_each_of_many_channels_has_its_own_window(client, viewer):
    image = (noise((40, 60, 80)) % 1000) * np.arange(1, 41, dtype="f4")[:, None, None] ** 2
    await client.put(image, name="bands", axes="cyx")
    await viewer.open("bands")
    for channel in 0, 39, 17:
        await viewer.slide("c", channel)
        limits = np.sort(image[channel], None)[[4, -5]]
        await assert_shows(viewer, lambda _, own=image[channel], limits=limits: grey(own, *limits))


@pytest.mark.parametrize("axes", ["tyx", None])
async def test_the_window_follows_an_acquisition_until_the_user_sets_one(client, page, viewer, axes):
    frames = (noise((40, 100, 120)) % 1000 + 1000) * 1.3 ** np.arange(40, dtype="f4")[:, None, None]
    movie = await client.put(frames[:20], name="movie", axes=axes)
    await viewer.open("movie")
    await expect(page.locator("#follow")).not_to_be_checked()
    for count, button in (21, "#fit"), (30, "#zoom-in"), (31, "#zoom-in"):
        await page.click(button)
        movie = await movie.append(frames[len(movie) : count])
        await expect(page.locator("#sliders output").first).to_have_text(f"{count - 1} / {count - 1}")
        limits = np.sort(frames[count - 1], None)[[12, -13]]
        await assert_shows(viewer, lambda _, own=frames[count - 1], limits=limits: grey(own, *limits))
    await expect(page.locator("#follow")).to_be_checked()
    await viewer.set_window(0, 5e7)
    await movie.append(frames[31:])
    await expect(page.locator("#sliders output").first).to_have_text("39 / 39")
    await assert_shows(viewer, lambda _: grey(frames[39], 0, 5e7))


async def test_full_has_the_true_range_and_the_histogram_ignores_an_outlier(client, page, viewer):
    volume = (noise((64, 200, 200)) % 1000).astype("f4")
    volume[1, 2, 3:7] = -250, 1e6, np.nan, np.inf
    volume[32, 100, 100] = 9e5
    await client.put(volume, name="scan")
    await viewer.open("scan")
    await page.click("#full")
    await expect(page.locator("#high")).to_have_value("1000000")
    assert await viewer.window() == [-250, 1e6]
    await page.locator("#histogram").drag_to(
        page.locator("#histogram"), source_position={"x": 276, "y": 40}, target_position={"x": 140, "y": 40}
    )
    low, high = await viewer.window()
    assert 400 < high < 800
    for button in "#fit", "#zoom-in", "#zoom-in":
        await page.click(button)
        await assert_shows(viewer, lambda _: grey(volume[32], low, high))


async def test_a_mean_passes_over_nans(client, viewer):
    image = np.where(noise((1500, 2100), seed=1) % 10, noise((1500, 2100)) % 1000, np.nan).astype("f4")
    image[:64, :64] = np.nan
    await client.put(image, name="holes")
    for zoom in ZOOMS:
        await viewer.open("holes", zoom=zoom, window0="0_1000")
        await assert_shows(viewer, lambda factor: np.nan_to_num(grey(pooled(image, factor, np.nanmean))))


async def test_labels_lie_over_the_picture_and_are_never_averaged(client, page, viewer):
    image, labels = noise((2, 1200, 1600)) % 1000, (noise((1200, 1600), seed=1) % 4) * np.uint32(70_000)
    await client.put(image, name="cells", axes="cyx")
    await client.put(labels, name="cells/labels")
    await client.put(labels[1:], name="misfit")
    await viewer.open("cells", composite=0, window0="0_1000", zoom=8)
    await expect(page.locator("#overlay option")).to_have_text(["None", "cells/labels"])
    await page.select_option("#overlay", "cells/labels")
    await page.fill("#opacity", "1")
    await expect(page.locator("#readout")).to_have_text(
        f"[0, 600, 800] = {image[0, 600, 800]} label {labels[600, 800]}"
    )
    colours = np.zeros((4, 3))
    for number in 1, 2, 3:
        row, column = np.argwhere(labels[590:610, 790:810] == number * 70_000)[0] + [590.5, 790.5]
        await viewer.open("cells", overlay="cells/labels", opacity=1, zoom=64, centre=f"_{row}_{column}")
        await expect(page.locator("#readout")).to_contain_text("label")
        colours[number] = (pixels := await viewer.pixels())[len(pixels) // 2, pixels.shape[1] // 2, :3]
    assert min(np.abs(a - b).max() for a, b in itertools.combinations(colours, 2)) > 30

    def expected_at(opacity, factor):
        own, under = labels[::factor, ::factor] // 70_000, grey(pooled(image[0], factor, np.nanmean))[..., None]
        return under + (own > 0)[..., None] * opacity * (colours[own] - under)

    for zoom, opacity in (0.3, 1), (1, 0.4), (4, 0.5):
        await viewer.open("cells", composite=0, window0="0_1000", zoom=zoom, overlay="cells/labels", opacity=opacity)
        await expect(page.locator("#readout")).to_contain_text("label")
        await assert_shows(viewer, partial(expected_at, opacity), slack=2.5)


async def test_the_page_and_zarr_follow_a_corrected_and_deskewed_acquisition(client, page, viewer):
    frames, flat = noise((12, 40, 60)) % 1000 + 100, np.full((40, 60), 1200, "f4")
    darks = [(noise((40, 60), seed=seed) % 100).astype("f4") for seed in (1, 2)]
    raw, dark = await client.put(frames[:1], name="raw"), await client.put(darks[0], name="dark")
    skew = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0, 1, 0]])
    await ((raw - dark) / (flat - dark)).resample(skew, (1, 40, 50)).keep("deskewed", lazy=True)
    await viewer.open("deskewed", window0="0_1")
    await expect(page.locator("#summary")).to_contain_text("derived from raw, dark")

    def read():
        return zarr.open_group(viewer.site.url("zarr", "deskewed"), mode="r")["data"][...]

    for count, own in (4, darks[0]), (12, darks[0]), (12, darks[1]):
        raw = await raw.append(frames[len(raw) : count])
        await dark.write(own)
        expected = ndimage.affine_transform((frames[:count] - own) / (flat - own), skew, 0, (count, 40, 50), order=1)
        await viewer.shows(FACE, grey(expected[-1], 0, 1))
        np.testing.assert_allclose(over_http := await asyncio.to_thread(read), expected, atol=1e-6)
        assert_same(over_http, await (await client.get("deskewed")).read())
