"""The page in a real browser. What its canvases hold is compared with NumPy."""

from asyncio import to_thread

import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from playwright.async_api import expect

from clsched_client import Axis, connect
from tests.support.arrays import noise
from tests.support.browsing import AWKWARD_NAMES, serving, web_process
from tests.support.servers import eventually
from tests.support.viewer import CELLS, FACE, FRONT, SIDE, Viewer, grey

pytestmark = pytest.mark.browser

VOLUME = 100 + noise((12, 14, 16)) % 900


async def test_planes_sliders_windows_and_projections(client, page, viewer):
    axes = [Axis("z", 0.002, 0, "mm"), Axis("y", 1, 0, "um"), Axis("x", 1.5, 10, "um")]
    await client.put(VOLUME, name="scan", axes=axes)
    await viewer.open("scan")
    await viewer.shows(FACE, grey(VOLUME[6], *np.sort(VOLUME, None)[[2, -3]].astype(float)))
    await viewer.set_window(0, 1000)
    boxes = [
        await viewer.shows(plane, grey(values))
        for plane, values in enumerate([VOLUME[6], VOLUME[:, 7], VOLUME[:, :, 8]])
    ]
    sizes = np.array([[box["width"], box["height"]] for box in boxes])
    np.testing.assert_allclose(sizes / sizes[0, 0] * 24, [[24, 14], [24, 24], [14, 24]], rtol=0.02)

    await viewer.slide("z", 2)
    await viewer.shows(FACE, grey(VOLUME[2]))
    await viewer.set_window(400, 600)
    await viewer.shows(FACE, grey(VOLUME[2], 400, 600))
    await page.fill("#level", "300")
    await page.press("#level", "Enter")
    await viewer.shows(SIDE, grey(VOLUME[:, :, 8], 200, 400))
    await page.locator("#histogram").click(position={"x": 220, "y": 40})
    high = float(await page.input_value("#high"))
    assert high > 600
    await viewer.shows(FACE, grey(VOLUME[2], 200, high))

    await viewer.set_window(0, 1000)
    await viewer.point_at(FACE, boxes[0], 3, 11, (14, 16))
    await expect(page.locator("#readout")).to_have_text(f"x 26.5 µm y 3 µm z 0.004 mm [2, 3, 11] = {VOLUME[2, 3, 11]}")
    await page.mouse.down()
    await page.mouse.up()
    await viewer.shows(FRONT, grey(VOLUME[:, 3]))
    await viewer.shows(SIDE, grey(VOLUME[:, :, 11]))
    await page.keyboard.press("ArrowUp")
    await viewer.shows(FACE, grey(VOLUME[3]))

    await page.check("#projection")
    for plane in range(3):
        await viewer.shows(plane, grey(VOLUME.max(plane)))
    await viewer.point_at(FACE, boxes[0], 5, 1, (14, 16))
    await expect(page.locator("#readout")).to_contain_text(f"max [:, 5, 1] = {VOLUME[:, 5, 1].max()}")


async def test_view_shows_the_demo(page):
    with web_process("view") as process:
        await page.goto(process.url)
        await expect(page.locator("#summary")).to_contain_text("uint16 224\u00d7256\u00d7240")
        await expect(page.locator("#readout")).to_contain_text("z 120 mm [112, 128, 120] = 620")
        await expect(page.locator(".plane[aria-busy=false]")).to_have_count(3)


async def test_a_thin_stack_has_strips_beside_its_face(client, viewer):
    await client.put(stack := VOLUME[:4], name="stack")
    await viewer.open("stack")
    await viewer.set_window(0, 1000)
    for plane, values in enumerate([stack[2], stack[:, 7], stack[:, :, 8].T]):
        await viewer.shows(plane, grey(values))


@pytest.mark.parametrize(
    "axes",
    [
        [Axis("z"), Axis("y", 1e-4, 0, "mm"), Axis("x", 1e-4, 0, "mm")],
        [Axis("z", 40, 0, "Hz"), Axis("y", 1e-3, 0, "s"), Axis("x", 2, 0, "um")],
        [Axis(name, 1e308) for name in "zyx"],
    ],
    ids=["depth unknown", "unlike units", "vast"],
)
async def test_samples_are_square_where_spacings_give_no_proportions(client, viewer, axes):
    await client.put(VOLUME, name="scan", axes=axes)
    await viewer.open("scan")
    await viewer.set_window(0, 1000)
    for plane, values in enumerate([VOLUME[6], VOLUME[:, 7], VOLUME[:, :, 8]]):
        box = await viewer.shows(plane, grey(values))
        assert box["height"] / box["width"] == pytest.approx(values.shape[0] / values.shape[1], rel=0.02)


async def test_the_thinnest_plane_can_be_seen(client, page, viewer):
    await client.put(VOLUME[0, :1], name="line", axes=[Axis("y", 1e-300), "x"])
    await viewer.open("line")
    await viewer.set_window(0, 1000)
    await viewer.shows(FACE, grey(VOLUME[0, :1]))

    await page.set_viewport_size({"width": 1400, "height": 45})
    await page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    await page.set_viewport_size({"width": 1400, "height": 900})
    await viewer.shows(FACE, grey(VOLUME[0, :1]))


async def test_a_narrow_window_far_from_zero_shows_its_ends(client, page, viewer):
    await client.put(1e9 + np.array([[0.25, 0.5]]), name="times")
    await viewer.open("times")
    for field, text in (("#low", "1000000000.25"), ("#high", "1000000000.5"), ("#width", "0.25")):
        await expect(page.locator(field)).to_have_value(text)


async def test_a_large_plane_comes_as_means_until_it_is_zoomed(client, page, viewer):
    blocks, ripple = 100 + noise((16, 16)) % 800, np.tile([[0, 100], [100, 0]], (2048, 2048))
    image = (np.kron(blocks, np.ones((256, 256), "u2")) + ripple).astype("u2")
    await client.put(image, name="slide")
    sizes = []
    page.on("response", lambda response: sizes.append(int(response.headers.get("content-length", 0))))
    await viewer.open("slide")
    await viewer.set_window(0, 1000)
    await viewer.shows(FACE, grey(blocks + 50))
    await expect(page.locator("#readout")).to_have_text(f"[2048, 2048] = {image[2048, 2048]}")
    for _ in range(7):
        await page.click("#zoom-in")

    async def shows_single_samples():
        corners = await viewer.canvas(FACE).evaluate(
            """(canvas) => [-9, 9].map((y) => [-9, 9].map((x) =>
                 canvas.getContext("2d").getImageData(canvas.width / 2 + x, canvas.height / 2 + y, 1, 1).data[0]))"""
        )
        return np.abs(corners - grey(image[2047:2049, 2047:2049])).max() <= 0.51

    await eventually(shows_single_samples)
    assert max(sizes) < image.nbytes / 8


async def test_it_follows_a_growing_tensor_until_the_user_steps_back(client, page, viewer):
    tensor = await client.put(VOLUME[:3], name="live", axes="tyx")
    await viewer.open("live")
    await viewer.set_window(0, 1000)
    await viewer.shows(FACE, grey(VOLUME[0]))
    await tensor.append(VOLUME[3:5])
    await viewer.shows(FACE, grey(VOLUME[4]))

    await viewer.slide("t", 1)
    tensor = await tensor.append(VOLUME[5:9])
    await expect(page.locator("#sliders output").first).to_have_text("1 / 8")
    await viewer.shows(FACE, grey(VOLUME[1]))
    await page.check("#follow")
    await viewer.shows(FACE, grey(VOLUME[8]))
    await tensor[8].write(VOLUME[0])
    await viewer.shows(FACE, grey(VOLUME[0]))


async def test_channels_labels_and_other_dtypes(client, page, viewer):
    photo = noise((6, 32, 3), "uint8")
    photo[0, :2] = [[0] * 3, [255] * 3]
    await client.put(photo, name="photo")
    await viewer.open("photo")
    await viewer.shows(FACE, photo)
    await page.uncheck("#composite")
    await viewer.slide("c", 2)
    await viewer.shows(FACE, photo[..., 2])

    for dtype in ("bfloat16", "int64", "float64", "complex64"):
        await client.put(array := VOLUME[0].astype(dtype), name=dtype)
        await viewer.open(dtype)
        await expect(page.locator("#summary")).to_contain_text(dtype)
        await viewer.set_window(0, 1000)
        await viewer.shows(FACE, grey(array.real))

    await client.put(np.array([[0, 2**60], [2**60, 2**60 + 1]]), name="cells")
    await viewer.open("cells")
    await expect(page.locator("#readout")).to_have_text(f"[1, 1] = {2**60 + 1}")
    await page.check("#labels")
    await expect(page.locator("#links")).to_contain_text("/ome-stride/cells.zarr")

    async def has_a_colour_for_each():
        (none, first), (same, second) = (await viewer.canvas(FACE).evaluate(CELLS, [2, 2]))["cells"]
        return none == [0, 0, 0] != first == same != second

    await eventually(has_a_colour_for_each)


async def test_names_are_text_and_the_lines_of_code_run(client, page, viewer):
    markup, names = AWKWARD_NAMES[-1], sorted([*AWKWARD_NAMES, ".."])
    for name in names:
        await client.put(VOLUME, name=name, axes=[markup, "y", Axis("x", unit=markup)], attrs={markup: markup})
    await page.goto(viewer.site.root)
    await expect(page.locator("#tensors a span:first-child")).to_have_text(names)
    await expect(page.locator("#devices")).to_contain_text((await client.devices())[0].name)
    for number, name in enumerate(names):
        await page.locator("#tensors a").nth(number).click()
        await expect(page.locator("#name")).to_have_text(name)
        await expect(page.locator("#readout")).to_contain_text(f"{markup} [6, 7, 8] = {VOLUME[6, 7, 8]}")
        lines = [line for line in await page.locator("#links code").all_text_contents() if "(" in line]
        assert len(lines) == 3
        for line in lines:
            scope = {"zarr": zarr, "xarray": xarray, "tensorstore": tensorstore}
            np.testing.assert_array_equal(await to_thread(np.asarray, await to_thread(eval, line, scope)), VOLUME)
    await expect(page.locator("#attrs")).to_contain_text("<img src=x")
    await expect(page.locator("img")).to_have_count(1)
    await page.fill("#filter", "TÊTE")
    await expect(page.locator("#tensors a")).to_have_count(1)


async def test_what_has_gone_is_an_error_and_no_picture(spawn, page):
    server = spawn()
    async with connect(server.address) as client, serving(client) as site:
        viewer, tensor = Viewer(page, site), await client.put(VOLUME, name="scan")
        await viewer.open("scan")
        await viewer.set_window(0, 1000)
        await viewer.slide("z", 2)
        await tensor.delete()
        await expect(page.locator("#problem")).to_contain_text("'scan'")
        await expect(page.locator(".plane")).to_have_count(0)
        await expect(page.locator("#controls")).to_be_hidden()

        await client.put(VOLUME[::-1], name="scan")
        await viewer.shows(FACE, grey(VOLUME[-3]))
        await expect(page.locator("#problem")).to_be_hidden()
        await client.put(VOLUME[0, 0], name="scan", replace=True)
        await expect(page.locator("#notice")).to_be_hidden()
        await expect(page.locator(".series")).to_contain_text(f"[15] = {VOLUME[0, 0, 15]}")
        server.process.kill()
        await expect(page.locator("#problem")).to_have_text(f"Cannot reach a server at {server.address}")
        for part in "#controls", "#tensors a", "#summary", ".series":
            await expect(page.locator(part)).to_be_hidden()
