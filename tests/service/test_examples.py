"""The programs under examples/, at small sizes, and every Python block of the manual."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import zarr

from tests.support.arrays import assert_same, noise
from tests.support.servers import example

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_orthogonal_views(tmp_path, address):
    np.save(tmp_path / "volume.npy", noise((20, 30, 40)))
    assert "axial: (30, 20)" in example("orthogonal_views.py", tmp_path / "volume.npy", address)


def test_reshard_checkpoint(tmp_path, address):
    shapes = {
        "h.0.attn.c_attn.weight": (8, 24),
        "h.0.attn.c_attn.bias": (24,),
        "h.0.mlp.c_proj.weight": (32, 8),
        "wte": (5, 8),
    }
    weights = {key: noise(shape, "bfloat16") for key, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    assert "bit for bit" in example("reshard_checkpoint.py", tmp_path / "model.safetensors", 4, tmp_path, address)
    second = safetensors.numpy.load_file(tmp_path / "rank1.safetensors")["h.0.attn.c_attn.weight"]
    assert_same(second, weights["h.0.attn.c_attn.weight"][:, [2, 3, 10, 11, 18, 19]])


def test_shuffled_batches(address):
    assert example("shuffled_batches.py", 2048, 16, address).count("batch (1024, 3, 14, 14)") == 2


def test_data_loader(address):
    pytest.importorskip("torch")
    assert example("data_loader.py", address).count("batch (16, 16, 32, 32)") == 4


@pytest.mark.slow
def test_zarr_sinograms(tmp_path):
    projections = noise((30, 40, 24))
    zarr.create_array(tmp_path / "in.zarr", data=projections, chunks=(7, 40, 24))
    example("zarr_sinograms.py", tmp_path / "in.zarr", tmp_path / "out.zarr")
    np.testing.assert_array_equal(zarr.open(tmp_path / "out.zarr")[:], projections[:, 4:-4, 4:-4].transpose(1, 0, 2))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
async def test_the_manuals_python(page, start, tmp_path, monkeypatch):
    """A page's blocks run in order, as in `python -m asyncio`, against a server that stands in for the default one."""
    monkeypatch.chdir(tmp_path)
    server, scope = await start(shared_memory=True, data_root=tmp_path, writable=True), {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        code = compile(
            block.replace("127.0.0.1:50051", server.address), page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        )
        await (eval(code, scope) if code.co_flags & inspect.CO_COROUTINE else asyncio.to_thread(exec, code, scope))


def test_the_manuals_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_anchors_name_headings(page):
    links = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())
    assert [(file, to) for file, to in links if to not in anchors(page.parent / (file or page.name))] == []
