"""A server's life: opening devices, listening, draining and stopping."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack

import grpc

from clsched.device import open_devices
from clsched.engine.engine import Engine
from clsched.engine.prebuilding import prebuild
from clsched.errors import Unavailable
from clsched.queue.trace import Trace
from clsched.service import job_calls, listeners, operator_calls, route_calls, state_calls
from clsched.service.auth import Access, Gate, Tokens
from clsched.service.calls import Core, Handler, service_handler
from clsched.service.certificates import GrpcCertificates
from clsched.service.direct_port import DirectPort
from clsched.service.metrics import Metrics
from clsched.service.metrics_port import MetricsPort
from clsched.service.pipeline import Pipeline
from clsched.service.reloading import Reloader, Watched
from clsched.service.settings import Settings, address_of, host_and_port, unix_path
from clsched.service.shared_memory import SharedMemory
from clsched.service.spin import Spinner
from clsched.service.standard import HEALTH_REQUEST_BYTES, Health, reflection_handler
from clsched.service.turns import JobTurns, Throttle
from clsched.store.clients import Clients
from clsched.store.files import DataRoot
from clsched.store.state import StateDirectory
from clsched.wire import FIXED_WINDOW, KEEPALIVE_MS
from clsched.wire.graphs import decode_definition
from clsched.wire.pacer import Pacer

log = logging.getLogger(__name__)

_HANDLERS: dict[str, Handler] = {
    "GetServerInfo": state_calls.get_server_info,
    "ListDevices": state_calls.list_devices,
    "ListJobs": operator_calls.list_jobs,
    "CancelJob": operator_calls.cancel_job,
    "ListTenants": operator_calls.list_tenants,
    "Run": job_calls.run,
    "Validate": job_calls.validate,
    "Pipeline": lambda call: Pipeline(call).serve(),
    "Upload": job_calls.upload,
    "Download": job_calls.download,
    "GetTensor": state_calls.get_tensor,
    "ListTensors": state_calls.list_tensors,
    "Snapshot": state_calls.snapshot,
    "NameTensors": state_calls.name_tensors,
    "DeriveTensors": state_calls.derive_tensors,
    "DeleteTensors": state_calls.delete_tensors,
    "RenewLease": state_calls.renew_lease,
    "EndLease": state_calls.end_lease,
    "InspectFile": state_calls.inspect_file,
    "ShareMemory": route_calls.share_memory,
    "OpenDirect": route_calls.open_direct,
    "Heartbeat": lambda call: route_calls.Heartbeats(call).serve(),
}
_MAX_PENDING_CALLS = 1 << 17
_OPTIONS = [
    *FIXED_WINDOW,
    ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port without a word.
    ("grpc.http.tarpit", 0),  # Otherwise refusing a message that is too long would take up to a second.
    # gRPC would cancel calls at random once 1,000 wait for the event loop, which their clients take for an outage.
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * _MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 600),
    ("grpc.keepalive_time_ms", 2 * KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 4 * KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", 4 * KEEPALIVE_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.http2.max_pings_without_data", 0),
]
_LAST_WRITES_SECONDS = 2
_REFUSALS = 1 << 15  # Calls past the limit stay open while they are told so. Only past these does gRPC itself refuse.


class Server:
    """Made by `serve`."""

    def __init__(self, settings: Settings, on_failure: Callable[[], None]) -> None:
        self.addresses: list[str] = []
        self.core: Core
        self.reloader: Reloader
        self._settings, self._on_failure = settings, on_failure
        self._health = Health()

    @property
    def failed(self) -> bool:
        return all(worker.lost for worker in self.core.engine.workers)

    async def discard_staging(self) -> None:
        for worker in self.core.engine.workers:
            await worker.discard_staging()

    async def _start(self, cleanup: AsyncExitStack) -> None:
        settings, limits = self._settings, self._settings.limits
        tokens, tls, watched = Tokens(settings.token_file, limits), None, []
        if settings.tls_cert and settings.tls_key:
            tls = GrpcCertificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
            watched = [Watched("certificates", tls.files, tls.load)]
        files = cleanup.enter_context(ExitStack())
        trace = files.enter_context(settings.trace.open("w")) if settings.trace else None
        options = [*_OPTIONS, ("grpc.max_receive_message_length", limits.request_bytes)]
        gates = [Gate(tokens)] if settings.token_file else []
        most = min(2 * limits.calls + _REFUSALS, 1 << 30)
        servers = [grpc.aio.server(interceptors=gates, options=options, maximum_concurrent_rpcs=most)]

        root, state = DataRoot(settings.data_root, settings.stores, writable=settings.writable), None
        cleanup.callback(root.threads.shutdown)
        if settings.state_dir:
            state = await asyncio.to_thread(StateDirectory, settings.state_dir, root)
            files.callback(state.close)
            log.info("state directory ready", extra={"tensors": len(state.found)})

        devices = await open_devices(settings.device, memory=settings.memory)
        for device in devices:
            cleanup.push_async_callback(device.close)
            log.info("device ready", extra={"device": device.name, "kind": device.kind, "memory": device.pool.capacity})
        timeline = Trace() if trace else None
        if trace and timeline:
            cleanup.callback(timeline.write, trace, [device.name for device in devices])
        engine = Engine(devices, Clients(limits, settings.lease_seconds), timeline, state)
        engine.on_all_lost = self._on_failure
        engine.store.restore(tokens.tenant, decode_definition)
        direct = DirectPort(limits, pacer := Pacer())
        cleanup.push_async_callback(direct.close)
        turns = JobTurns(*pacer.ordinary, Throttle(direct.bulk))
        core = self.core = Core(engine, limits, root, Spinner(enabled=settings.spin), pacer, direct, tokens, turns)

        self.addresses = [listeners.bind(servers[0], address, tls, files) for address in settings.listen]
        direct.listen(settings, self.addresses, files)
        for address in direct.addresses:
            log.info("serving direct connections", extra={"address": address})
        if settings.health:
            options = [*_OPTIONS, ("grpc.max_receive_message_length", HEALTH_REQUEST_BYTES)]
            servers.append(grpc.aio.server(options=options, maximum_concurrent_rpcs=_REFUSALS))
            log.info("serving health", extra={"address": listeners.bind(servers[1], settings.health, None, files)})
        if settings.metrics:
            host, port = host_and_port(settings.metrics)
            core.metrics = Metrics(engine, direct, tokens.tenants.values())
            listener = listeners.tcp_listener(host, port)
            cleanup.push_async_callback(asyncio.to_thread, MetricsPort(listener, core.metrics.registry).close)
            log.info("serving metrics", extra={"address": address_of(host, listener.getsockname()[1])})
        if settings.shared_memory:
            paths = [f"{path}.shm" for path in map(unix_path, settings.listen) if path]
            core.shared = SharedMemory(engine.workers, paths)
            cleanup.push_async_callback(core.shared.close)

        access = Access(tokens, engine.clients)
        watched += [Watched("tokens", [settings.token_file], access.reload)] if settings.token_file else []
        self.reloader = Reloader(watched)
        cleanup.push_async_callback(self.reloader.close)
        servers[0].add_generic_rpc_handlers([service_handler(core, access, _HANDLERS), reflection_handler(tokens)])
        for server in servers:
            server.add_generic_rpc_handlers([self._health.handler])
            await server.start()
        # On a CPU, builds that nobody has asked for would take the cores from jobs.
        for builds in [asyncio.create_task(prebuild(device)) for device in devices if device.kind == "gpu"]:
            cleanup.push_async_callback(asyncio.wait, [builds])
            cleanup.callback(builds.cancel)
        cleanup.push_async_callback(self._stop, servers)

    async def _stop(self, servers: list[grpc.aio.Server]) -> None:
        """gRPC's own grace period cannot drain: an accepted job still needs new calls for its chunks."""
        engine = self.core.engine
        log.info("draining", extra={"jobs": len(engine.jobs)})
        self._health.draining.set()
        await engine.drain(self._settings.grace_seconds)
        await self.core.direct.flush(_LAST_WRITES_SECONDS)
        stopped = Unavailable("the server stopped before the job finished", "DRAINING")
        engine.end_clients(stopped)
        await asyncio.gather(*(server.stop(_LAST_WRITES_SECONDS) for server in servers))
        await engine.close(stopped)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback whenever a client leaves before it has been sent a call's status."""
    return "ExecuteBatchError" not in record.getMessage()


@contextlib.asynccontextmanager
async def serve(settings: Settings, on_failure: Callable[[], None] = lambda: None) -> AsyncIterator[Server]:
    """A running server. Leaving the block drains it. `on_failure` is called when no device is left."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    server = Server(settings, on_failure)
    async with AsyncExitStack() as cleanup:
        await server._start(cleanup)
        yield server
