"""The page's address, gestures, fields and header, and what it shows when things change or fail."""

import asyncio
import io
import re
import signal

import nibabel
import numpy as np
import pytest
from playwright.async_api import expect

from clsched_client import Axis
from tests.support.arrays import assert_same, noise
from tests.support.browsing import web_process
from tests.support.servers import eventually
from tests.support.viewer import FACE, FRONT, Viewer, grey

pytestmark = pytest.mark.browser

VOLUME = 100 + noise((12, 14, 16)) % 900


async def spot(viewer, plane=FACE):
    """Where on the page the middle of the white pixels is."""
    corner = await viewer.canvas(plane).bounding_box()
    y, x = np.argwhere((await viewer.pixels(plane))[..., :3].min(2) == 255).mean(0) + 0.5
    return np.array([corner["x"] + x, corner["y"] + y])


@pytest.fixture
async def dotted(client, viewer):
    """The page with a volume that has one white voxel, under the crosshair."""
    volume = np.zeros((40, 50, 60), "u1")
    volume[9, 11, 47] = 1
    await client.put(volume, name="dot")
    await viewer.open("dot", at="9_11_47")
    return viewer


async def test_a_reload_and_a_copied_address_give_the_same_view(client, page, viewer):
    await client.put(VOLUME, name="scan & more")
    await client.put(VOLUME % 3, name="labels")
    await viewer.open("scan & more")
    await viewer.set_window(-0.5, 700)
    await viewer.slide("z", 2)
    await page.click("#zoom-in")
    await viewer.canvas(FRONT).dblclick()
    await page.keyboard.press("Shift+ArrowLeft")
    await page.check("#upward")
    await page.select_option("#overlay", "labels")
    await page.fill("#opacity", "0.2")
    await expect(page).to_have_url(re.compile("opacity=0.2"))
    await expect(page.locator("#readout")).to_contain_text("label")
    before, url = await viewer.pixels(FRONT), page.url
    await page.reload()
    await expect(page.locator("#readout")).to_contain_text("label")
    np.testing.assert_array_equal(await viewer.pixels(FRONT), before)
    assert (page.url, await viewer.window()) == (url, [-0.5, 700])

    await viewer.open("scan & more", at="x_1e99_-4", zoom="NaN", centre="_", window0="5_1", enlarged=7, opacity="a")
    await viewer.shows(FRONT, grey(VOLUME[:, 13], *await viewer.window()))


async def test_zoom_keeps_to_the_crosshair_and_to_the_pointer(page, dotted):
    before = [await spot(dotted, plane) for plane in range(3)]
    for button in "#zoom-in", "#zoom-in", "#zoom-out":
        await page.click(button)
        np.testing.assert_allclose([await spot(dotted, plane) for plane in range(3)], before, atol=1)
    await dotted.open("dot", at="9_40_5")
    await page.mouse.move(*(before := await spot(dotted)))
    for turn in -400, -400, 400, 400, 400:
        url = page.url
        await page.mouse.wheel(0, turn)
        await expect(page).not_to_have_url(url)
        np.testing.assert_allclose(await spot(dotted), before, atol=4)


async def test_the_keys_and_the_mouse_pan_and_the_header_follows(page, dotted):
    before = await spot(dotted)
    await page.mouse.move(*before)
    await expect(page.locator("#readout")).to_have_text("[9, 11, 47] = 1")
    await page.mouse.down()
    await page.mouse.move(*(before + np.array([-60, 50])), steps=3)
    await page.mouse.up()
    np.testing.assert_allclose(await spot(dotted) - before, [-60, 50], atol=1)
    await expect(page.locator("#readout")).to_have_text("[9, 11, 47] = 1")
    await page.keyboard.press("Shift+ArrowRight")
    np.testing.assert_allclose(await spot(dotted) - before, [-100, 50], atol=1)
    await expect(page.locator("#readout")).to_have_text(re.compile(r"\[9, 11, 5\d] = 0"))


async def test_two_fingers_zoom_a_narrow_page_and_the_value_is_whole(client, page, viewer):
    await page.set_viewport_size({"width": 500, "height": 900})
    axes = [Axis(name, 0.123456, 98765, "micrometer") for name in "zyx"]
    await client.put(VOLUME / 7, name="a rather long name for a tensor on a phone", axes=axes)
    await viewer.open("a rather long name for a tensor on a phone")
    await expect(page.locator("#readout")).to_contain_text("x 98765.987648 µm y 98765.864192 µm z 98765.740736 µm")
    await expect(page.locator("#readout")).to_contain_text(f"= {VOLUME[6, 7, 8] / 7}")
    assert await page.locator("#readout").evaluate("(it) => it.scrollWidth <= it.clientWidth")
    assert await page.evaluate("document.documentElement.scrollWidth") <= 500

    await viewer.canvas(FACE).scroll_into_view_if_needed()
    box, touches = await viewer.canvas(FACE).bounding_box(), await page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    for kind, reach in ("touchStart", 30), ("touchMove", 60), ("touchMove", 90):
        points = [{"x": x + sign * reach, "y": y, "id": n} for n, sign in enumerate((-1, 1))]
        await touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    await expect(page).to_have_url(re.compile(r"zoom=(3|2\.9999)"))


async def test_a_click_in_a_projection_goes_to_its_maximum(client, page, viewer):
    volume = np.zeros((30, 1500, 1500), "f4")
    volume[3], volume[21, 333, 1201] = np.nan, 5
    await client.put(volume, name="dot")
    await viewer.open("dot", projection=1, window0="0_5")
    await page.mouse.click(*await spot(viewer))
    await expect(page.locator("#sliders output")).to_have_text(["21 / 29", "333 / 1499", "1201 / 1499"])


async def test_the_windows_fields_refuse_in_words_and_never_freeze(client, page, viewer):
    await client.put(VOLUME[0], name="plane")
    await viewer.open("plane")
    await viewer.set_window(200, 800)
    await page.fill("#low", "900")
    await page.press("#low", "Enter")
    await expect(page.locator("#refusal")).to_contain_text("Low must be below High")
    assert await viewer.window() == [200, 800]

    await page.locator("#low").select_text()
    await page.keyboard.type("200")
    await page.fill("#level", "1000")
    await page.press("#level", "Tab")
    assert await viewer.window() == [700, 1300]
    await expect(page.locator("#refusal")).to_be_hidden()

    await page.get_by_role("slider", name="x", exact=True).press("Home")
    await expect(page.locator("#readout")).to_have_text(f"[7, 0] = {VOLUME[0, 7, 0]}")
    await expect(page.locator("#crosshair")).to_be_checked()


async def test_stepping_back_stops_following_before_the_first_append(client, page, viewer):
    movie = await client.put(VOLUME[:5], name="movie", axes="tyx")
    await viewer.open("movie", window0="0_1000")
    await viewer.slide("t", 2)
    await movie.append(VOLUME[5:])
    await expect(page.locator("#sliders output").first).to_have_text("2 / 11")
    await expect(page.locator("#follow")).not_to_be_checked()


async def test_an_unlabelled_acquisition_keeps_its_size_and_its_buttons(client, page, viewer):
    movie = await client.zeros((0, 14, 16), "u2", name="movie")
    await page.goto(viewer.site.root)
    await expect(page.locator("#notice")).to_contain_text("empty so far")
    await expect(page.locator("#links code").last).to_have_text(re.compile(r'npy/movie"$'))
    button = await page.locator("#links button").last.element_handle()
    for frames in VOLUME[:2], np.tile(VOLUME, (40, 1, 1)):
        await movie.append(frames)
        await viewer.set_window(0, 1000)
        await page.uncheck("#crosshair")
        assert (await viewer.shows(FACE, grey(frames[-1])))["width"] > 300
    assert await button.evaluate("(it) => it.isConnected")


async def test_the_curl_line_gives_the_picture_that_is_shown(client, page, viewer):
    await client.put(photos := noise((3, 20, 40, 3), "u1"), name="photos", axes="tyxc")
    await viewer.open("photos", at="2")
    url = (await page.locator("#links code").last.text_content()).split('"')[1]
    assert_same(np.load(io.BytesIO((await viewer.site.get(url)).body)), photos[2])


async def test_a_replacement_brings_its_own_channels_and_settings(client, page, viewer):
    await client.put(VOLUME[:2], name="cells", axes="cyx", attrs={"channels": ["old", "older"]})
    await viewer.open("cells", composite=0, window0="0_5", zoom=3)
    await expect(page.locator("#channel option")).to_have_text(["old", "older"])
    await client.put(VOLUME[2:4], name="cells", axes="cyx", attrs={"channels": ["new", "newer"]}, replace=True)
    await expect(page.locator("#channel option")).to_have_text(["new", "newer"])
    await expect(page.locator("#composite")).to_be_checked()
    assert await viewer.window() == [VOLUME[2].min(), VOLUME[2].max()]
    await expect(page).to_have_url(re.compile("#name=cells$"))


async def test_a_longer_replacement_is_no_acquisition(client, page, viewer):
    await client.put(VOLUME[:4], name="scan")
    await viewer.open("scan", window0="0_5", zoom=3)
    await page.click("#tensors a")
    assert await viewer.window() == [0, 5]
    await client.put(VOLUME, name="scan", replace=True)
    await expect(page.locator("#sliders output").first).to_have_text("6 / 11")
    await expect(page.locator("#follow")).not_to_be_checked()
    await expect(page).to_have_url(re.compile("#name=scan$"))


async def test_a_window_that_is_set_while_full_reads_stands(client, page, viewer):
    await client.put(VOLUME, name="scan")
    await viewer.open("scan")
    release = asyncio.Event()

    async def hold(route):
        await release.wait()
        await route.continue_()

    await page.route("**/api/extremes?*", hold)
    await page.click("#full")
    await viewer.set_window(3, 4)
    release.set()
    await expect(page.locator("#full")).to_be_enabled()
    assert await viewer.window() == [3, 4]


async def test_old_pixels_keep_their_own_title_while_a_plane_loads(client, page, viewer):
    await client.put(VOLUME, name="scan")
    await viewer.open("scan", window0="0_1000")
    await viewer.shows(FACE, grey(VOLUME[6]))
    release, title = asyncio.Event(), page.locator(".plane .title").first

    async def hold(route):
        await release.wait()
        await route.continue_()

    await page.route("**/api/plane?*", hold)
    await viewer.slide("z", 2)
    await expect(title).to_contain_text("z = 6 · loading")
    await expect(viewer.canvas(FACE)).to_have_css("opacity", "0.35")
    release.set()
    await expect(title).to_have_text(re.compile("z = 2$"))
    await viewer.shows(FACE, grey(VOLUME[2]))


async def test_a_web_process_that_hangs_is_not_live(address, client, page):
    movie = await client.put(VOLUME, name="movie")
    with web_process("web", "--server", address) as process:
        await page.goto(process.url)

        async def is_live():
            await movie.append(VOLUME[:1])
            return await page.locator("#live").is_visible()

        await eventually(is_live)
        process.send_signal(signal.SIGSTOP)
        await expect(page.locator("#problem")).to_have_text("The web server does not answer.")
        await expect(page.locator("#live")).to_be_hidden()
        process.send_signal(signal.SIGCONT)
        await expect(page.locator("#problem")).to_be_hidden()


async def test_view_opens_labels_and_reads_out_the_place_in_the_world(page, tmp_path):
    affine = np.array([[0, -2, 0, 90.25], [1.5, 0, 0.5, -126], [0, 0, 3, -72], [0, 0, 0, 1]])
    scan, labels = (VOLUME / 7).astype("f4"), (VOLUME % 5).astype("f4")
    for folder, array in ("scans", scan), ("masks", labels):
        (tmp_path / folder).mkdir()
        (image := nibabel.Nifti1Image(array, affine)).header.set_xyzt_units("mm")
        nibabel.save(image, tmp_path / folder / "head.nii.gz")
    with web_process("view", tmp_path / "scans/head.nii.gz", "--labels", tmp_path / "masks/head.nii.gz") as process:
        await page.goto(process.url)
        x, y, z = nibabel.affines.apply_affine(affine, [6, 7, 8])
        text = f"world x {x:g} mm y {y:g} mm z {z:g} mm [6, 7, 8] = {scan[6, 7, 8]!s} label {labels[6, 7, 8]:g}"
        await expect(page.locator("#readout")).to_have_text(text)
        assert np.ptp((await Viewer(page, None).picture())[..., :3], axis=2).any()


async def test_tensors_of_rank_0_and_1_show_their_values(client, page, viewer):
    await client.put(np.float32(0.1), name="number")
    await client.put(np.array(1 + 2.5j), name="complex")
    await client.put(series := np.arange(5000) ** 5, name="series")
    for name, text in ("number", "0.1"), ("complex", "1, 2.5"):
        await page.goto(f"{viewer.site.root}#name={name}")
        await expect(page.locator(".series pre")).to_have_text(text)
    await viewer.open("series")
    await viewer.slide("x", 4321)
    await expect(page.locator("#readout")).to_have_text(f"[4321] = {series[4321]}")
    await expect(page.locator(".series pre")).to_contain_text(f"[4399] = {series[4399]}")


async def test_the_list_is_in_natural_order_and_the_filter_keeps_its_focus(client, page, viewer):
    await page.goto(viewer.site.root)
    await page.locator("#empty code").click(click_count=3)
    assert "clsched put FILE" in await page.evaluate("getSelection().toString()")
    await page.click("#filter")
    await client.keep({name: client.tensor(VOLUME) for name in ("t10", "T9", "t100", "u")}, prefix="")
    await expect(page.locator("#name")).to_have_text("T9")
    await page.keyboard.type("t")
    await expect(page.locator("#tensors a span:first-child")).to_have_text(["T9", "t10", "t100"])
    await expect(page.locator("#filter")).to_be_focused()
