"""The page in a real browser, as its user drives it."""

import base64
import io
from urllib.parse import urlencode

import numpy as np
import PIL.Image
from playwright.async_api import expect

from tests.support.servers import eventually

expect.set_options(timeout=60_000)

FACE, FRONT, SIDE = range(3)

# The colour at the middle of each of rows x columns cells, in the box that is not transparent.
CELLS = """(canvas, [rows, columns]) => {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const opaque = (x, y) => data[4 * (y * width + x) + 3] === 255;
  const xs = [...Array(width).keys()].filter((x) => opaque(x, height >> 1));
  const ys = [...Array(height).keys()].filter((y) => opaque(width >> 1, y));
  const middles = (all, count) => [...Array(count).keys()].map((n) => all[Math.floor((n + 0.5) * all.length / count)]);
  const colour = (x, y) => [0, 1, 2].map((part) => data[4 * (y * width + x) + part] ?? -9);
  const cells = middles(ys, rows).map((y) => middles(xs, columns).map((x) => colour(x, y)));
  return { cells, left: xs[0], top: ys[0], width: xs.length, height: ys.length };
}"""

_GO = """(hash) => new Promise((done) => {
  addEventListener("hashchange", () => done(), { once: true });
  if (location.hash === `#${hash}`) done();
  location.hash = hash;
})"""


class Viewer:
    def __init__(self, page, site):
        self.page, self.site = page, site

    async def open(self, name, **view):
        """It returns when the page has taken the new address."""
        if not self.page.url.startswith(self.site.root):
            await self.page.goto(f"{self.site.root}#{urlencode({'name': name, **view})}")
        else:
            await self.page.evaluate(_GO, urlencode({"name": name, **view}))
        await expect(self.page.locator("#display")).to_be_visible()
        if await self.page.locator("#crosshair").is_visible():
            await self.page.uncheck("#crosshair")

    async def set_window(self, low, high):
        for field, value in (("#low", -1e9), ("#high", high), ("#low", low)):
            await self.page.fill(field, str(value))
            await self.page.press(field, "Enter")

    async def slide(self, axis, position):
        await self.page.get_by_role("slider", name=axis, exact=True).fill(str(position))

    def canvas(self, plane):
        return self.page.locator(".plane canvas").nth(plane)

    async def shows(self, plane, expected):
        """Waits until the plane has these grey levels or colours, but for a rounding. Gives the picture's box."""
        colours = expected if expected.ndim == 3 else expected[..., None]

        async def matching():
            drawn = await self.canvas(plane).evaluate(CELLS, list(expected.shape[:2]))
            return np.abs(np.array(drawn["cells"]) - colours).max() <= 0.51 and drawn

        return await eventually(matching)

    async def pixels(self, plane=FACE):
        """All of the canvas, as RGBA, once nothing is being loaded."""
        await expect(self.page.locator(".plane").nth(plane)).to_have_attribute("aria-busy", "false")
        url = await self.canvas(plane).evaluate("(canvas) => canvas.toDataURL()")
        return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA"))

    async def picture(self, plane=FACE):
        """The part of that which has been drawn on."""
        drawn = (pixels := await self.pixels(plane))[..., 3] > 0
        return pixels[np.ix_(drawn.any(1), drawn.any(0))]

    async def window(self):
        await expect(self.page.locator(".plane[aria-busy=true]")).to_have_count(0)
        return [float(await self.page.input_value(field)) for field in ("#low", "#high")]

    async def point_at(self, plane, box, row, column, shape):
        corner = await self.canvas(plane).bounding_box()
        x, y = box["width"] * (column + 0.5) / shape[1], box["height"] * (row + 0.5) / shape[0]
        await self.page.mouse.move(corner["x"] + box["left"] + x, corner["y"] + box["top"] + y)


def grey(values, low=0, high=1000):
    return ((values.astype(float) - low) * 255 / (high - low)).clip(0, 255)
