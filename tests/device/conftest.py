import asyncio

import pytest

from clsched.device import open_devices


# A CPU takes minutes to compile the kernels that are meant for GPUs.
@pytest.fixture(scope="module", params=[pytest.param("gpu", marks=pytest.mark.slow), "cpu"])
def device(request):
    device = asyncio.run(open_devices(None if request.param == "gpu" else "cpu", kernels=request.param))[0]
    yield device
    asyncio.run(device.close())


def pytest_itemcollected(item):
    """A case that is slow both by itself and by its family is left to a real GPU, or to someone with an hour."""
    if len(list(item.iter_markers("slow"))) > 1:
        item.add_marker(pytest.mark.exhaustive)
