import asyncio
import shutil
import subprocess
import sys

import numpy as np
import pytest

from clsched.device import open_devices
from clsched.kernels import Tables, Target, launches
from clsched.kernels.layout import divisor
from clsched.view import Copy, View
from tests.support.layouts import check_copy, check_random_copies, random_copy


@pytest.fixture(scope="module", params=["gpu", "cpu"])
def device(request):
    device = asyncio.run(open_devices(None if request.param == "gpu" else "cpu", kernels=request.param))[0]
    yield device
    asyncio.run(device.close())


def test_random_copies_reach_every_kernel_and_touch_nothing_else(device):
    used = check_random_copies(device, 1, [500, 5000, 50_000, 400_000] * 200)
    assert set(used) == set(device.program.kernels)


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2049, 2051), (1, 0)), ((3, 700, 1001), (1, 2, 0)), ((700, 1001, 3), (2, 0, 1)), ((2,) * 21, range(20, -1, -1))],
)
def test_copies_large_enough_for_streaming_stores(device, shape, axes, itemsize):
    src = View.contiguous(shape).permute(axes)
    check_copy(device, Copy((src,), View.contiguous(src.shape), itemsize), np.random.default_rng(0))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("family", ["gpu", "cpu"])
def test_no_stray_access_or_race_under_oclgrind(family, monkeypatch):
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")  # That cache warns of what other processes do to it.
    # Optimized, Oclgrind 21.10 splits a vector store into one of undefined bytes and several more, and reports that.
    simulator = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable"]
    sizes = ["1500", "3000", "9000"] * 6
    run = subprocess.run(
        [*simulator, sys.executable, "-m", "tests.support.layouts", family, *sizes], capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("Oclgrind")


@pytest.mark.parametrize(
    "target", [Target("gpu", 64, 16 << 10), Target("gpu", 256, 48 << 10), Target("cpu", 1, 32 << 10)]
)
def test_launches_respect_the_local_memory_of_small_devices(target):
    rng = np.random.default_rng(2)
    for _ in range(150):
        assert all(
            launch.local_bytes <= target.local_bytes for launch in launches(random_copy(rng, 30e6), target, Tables())
        )


def test_division_by_reciprocal_is_exact_up_to_31_bits():
    for value in (1, 2, 3, 7, 641, 65_535, 65_537, 2**30 - 1, 2**30):
        _, reciprocal, shift = divisor(value)
        assert reciprocal < 2**32
        for index in (0, value - 1, value, (2**31 - 1) // value * value - 1, 2**31 - 1):
            assert (2 * index * reciprocal >> 32) >> shift == index // value
