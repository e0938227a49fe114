import os
import shutil

import pytest
from playwright.async_api import async_playwright

from tests.support.browsing import serving
from tests.support.viewer import Viewer


@pytest.fixture
def density():
    """The screen's pixels for each of the page's."""
    return 1


@pytest.fixture
async def page(density):
    """Any script error, and any request that leaves the site, fails the test."""
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium, or set CHROMIUM to its path"
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=program) as browser:
        screen = {"viewport": {"width": 1440, "height": 900}, "device_scale_factor": density, "has_touch": True}
        page, errors, requests = await browser.new_page(**screen), [], []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request))
        yield page
        assert errors == []
        assert all(request.url.startswith(page.url.partition("#")[0]) for request in requests)
        assert not any(request.headers.get("referer") for request in requests)


@pytest.fixture
async def viewer(client, page):
    async with serving(client) as site:
        yield Viewer(page, site)
