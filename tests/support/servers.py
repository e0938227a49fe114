"""Real servers for tests, in this process or their own."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pyopencl as cl

from clsched.limits import Limits
from clsched.queue.policy import Lane
from clsched.service.server import serve
from clsched.service.settings import Settings
from clsched.wire import CLIENT_HEADER
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import connect

TWO_DEVICES = {"POCL_DEVICES": "pthread pthread", "CLSCHED_DEVICE": "cpu"}


def whole_lines(log):
    """What another process has written so far. It shares the file's position, so that must stay where it is."""
    return b"".join(os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).rpartition(b"\n")[:2]).decode()


class ServerProcess:
    def __init__(self, *flags, listen="127.0.0.1:0", env=None, module="clsched"):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", module, "serve", "--listen", listen, *map(str, flags)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=os.environ | (env or {})
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log_text()
        self.address = line.split()[-1]

    def log_text(self):
        return whole_lines(self._log)

    def log(self):
        return [json.loads(line) for line in self.log_text().splitlines()]

    async def logged(self, message):
        return await eventually(lambda: next((entry for entry in self.log() if entry["message"] == message), None))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process, self._log:
            self.process.kill()


class Running:
    """A server on this loop."""

    def __init__(self, server, stack):
        self.server, self.core, self.address, self._stack = server, server.core, server.addresses[0], stack
        self.engine = self.core.engine
        self.worker = self.engine.workers[0]
        self._channel = None

    async def client(self, **options):
        return await self._stack.enter_async_context(connect(self.address, **options))

    @property
    def stub(self):
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self.address)
            self._stack.push_async_callback(self._channel.close)
        return SchedulerServiceStub(self._channel)

    def held(self, lane=Lane.COMPUTE):
        return held(self.worker.device, lane)

    async def queued(self, count):
        await eventually(lambda: self.worker.queued == count)

    async def offering(self, count):
        """Waits until so many jobs have steps at the device. One that is only queued may still be getting its pages."""
        await eventually(lambda: sum(bool(account.unanswered) for account in self.worker.accounts.values()) == count)

    async def empty(self):
        """Waits until the server holds nothing at all."""
        engine, memory = self.engine, self.worker.policy.memory
        await eventually(lambda: not (self.worker.pool.used or engine.clients.jobs or engine.clients.buffered))
        await eventually(lambda: not (self.worker.accounts or len(engine.store)))
        assert (memory.resident, memory.reserved, memory.deleted, len(engine.store)) == (0, 0, 0, 0)
        assert not any(budget.held_bytes for budget in engine.planner.budgets.values())
        assert all(len(queue.slots) == 16 for queue in self.worker.device.queues)
        pools = set(self.worker.staging.values())
        await eventually(lambda: sum(len(pool.free) for pool in pools) == len(self.worker.device.pieces))


@contextlib.contextmanager
def held(device, lane=Lane.COMPUTE):
    """Keeps whatever is enqueued in a lane, on its real command queues, from starting."""
    event = cl.UserEvent(device.context)
    for each in (lane, Lane.OVERTAKING) if lane is Lane.COMPUTE else (lane,):
        cl.enqueue_barrier(device.queues[each].raw, wait_for=[event])
    try:
        yield
    finally:
        event.set_status(cl.command_execution_status.COMPLETE)


@contextlib.asynccontextmanager
async def running(**settings):
    limits = Limits(**{name: settings.pop(name) for name in vars(Limits()) if name in settings})
    defaults = {"listen": ("127.0.0.1:0",), "grace_seconds": 0, "limits": limits}
    async with serve(Settings(**defaults | settings)) as server, contextlib.AsyncExitStack() as stack:
        yield Running(server, stack)


async def eventually(condition):
    """Polls a state, plain or awaited, until it is true."""
    async with asyncio.timeout(60):
        while not (value := await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.002)
    return value


def skip_ahead(monkeypatch, seconds):
    """Sets this loop's clock forward. To its timers that is a pause of that length."""
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + seconds)


def closed_port():
    """A connection that has just closed there keeps the system from giving the port to another test for a minute."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return f"127.0.0.1:{listener.getsockname()[1]}"


def as_client(name):
    return [(CLIENT_HEADER, name)]


def command(*arguments, env=None, cwd=None):
    arguments = [sys.executable, "-m", "clsched", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd, timeout=120)


def example(name, *arguments):
    path = Path(__file__).parents[2] / "examples" / name
    run = subprocess.run([sys.executable, path, *map(str, arguments)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout
