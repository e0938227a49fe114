"""The fuzzer, in brief. A new call, operator, kind of input or route fails here until the fuzzer has learnt it."""

from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from clsched.web.app import _application
from clsched.wire import clsched_pb2 as pb
from tests.fuzz import web
from tests.fuzz.run import fuzz


@pytest.mark.slow
async def test_a_short_fuzz_gets_answers_from_every_call_and_right_ones_from_every_operator(tmp_path):
    outcomes = await fuzz(tmp_path, 2000, seed=1)
    calls = pb.DESCRIPTOR.services_by_name["SchedulerService"].methods_by_name
    assert [name for name in calls if not outcomes[name]["right"] + outcomes[name]["answered"]] == []

    fields = *pb.Node.DESCRIPTOR.oneofs_by_name["op"].fields, *pb.Input.DESCRIPTOR.oneofs_by_name["source"].fields
    checked = [f"job with {field.name}" for field in fields]
    checked += ["write", "append", "direct ticket", "direct frames", "web npy", "web png", "web zarr", "web ome"]
    checked += ["shared handover", "token", "health", "reflection", "metrics", "derived", "saved", "cancelled"]
    assert [kind for kind in checked if not outcomes[kind]["right"]] == []
    assert outcomes["Run"]["INVALID_ARGUMENT"] > 100


async def test_the_fuzzer_knows_every_route():
    router = _application(Mock(), "secret").router
    paths = ["/secret" + path.format(name="name", key="key") for path in web.ROUTES.values()]
    reached = {(await router.resolve(make_mocked_request("GET", path))).route.resource for path in paths}
    assert reached == set(router.resources())
