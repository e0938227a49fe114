import contextlib
import os

import hypothesis
import pytest

from clsched.cli import main
from clsched_client import connect, sync
from tests.support.servers import ServerProcess, running

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("CLSCHED_")]:
    del os.environ[variable]


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="session")
def address(data_root):
    """A server in its own process, for tests that leave it as they found it."""
    with ServerProcess("--shared-memory", "--data-root", data_root) as server:
        yield server.address


@pytest.fixture
async def client(address):
    async with connect(address) as client:
        yield client
        for tensor in await client.tensors():
            await tensor.delete()


@pytest.fixture(scope="session")
def blocking(address):
    with sync.connect(address) as client:
        yield client


@pytest.fixture
def spawn():
    """Starts servers in their own processes, with the given flags."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(ServerProcess(*flags, **options))


@pytest.fixture
async def start():
    """Starts servers on the test's loop, with the given settings, so that the test can hold up their devices."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(running(**settings))


@pytest.fixture
def clsched(address, capsys, blocking):
    """Runs a command, and gives its error or else what it noted. Its output is then in `printed`."""

    def run(*arguments, server=address):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), "--server", server])
        run.printed, noted = capsys.readouterr()
        return stopped.value.code or noted

    yield run
    blocking.delete(blocking.tensors())
