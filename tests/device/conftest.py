import asyncio

import pytest

from clsched.device import open_devices


# A CPU takes minutes to compile the kernels that are meant for GPUs.
@pytest.fixture(scope="module", params=[pytest.param("gpu", marks=pytest.mark.slow), "cpu"])
def device(request):
    device = asyncio.run(open_devices(None if request.param == "gpu" else "cpu", kernels=request.param))[0]
    yield device
    asyncio.run(device.close())
