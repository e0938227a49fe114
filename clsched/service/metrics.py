"""Prometheus metrics. No label holds text that a client chose."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from clsched.engine.engine import Engine, Load
from clsched.errors import Error
from clsched.queue.worker import Worker
from clsched.service.direct_port import DirectPort
from clsched.store.clients import Tenant

_BUCKETS = [10**power * base for power in range(-4, 2) for base in (1, 2.5, 5)]

_DEVICE_GAUGES: dict[str, tuple[str, Callable[[Worker], float]]] = {
    "up": ("1 while the device serves", lambda w: not w.lost),
    "memory_total_bytes": ("The memory that the server may use", lambda w: w.pool.capacity),
    "memory_used_bytes": ("The memory of tensors and jobs", lambda w: w.pool.used),
    "memory_idle_bytes": ("The memory that the pool holds for reuse", lambda w: w.pool.idle),
    "memory_cached_bytes": ("The part of the used memory that also lies in files", lambda w: w.cache.nbytes),
    "queued_jobs": ("Jobs that are waiting or running", lambda w: w.queued),
}
_DEVICE_COUNTERS: dict[str, tuple[str, Callable[[Worker], float]]] = {
    "launches": ("Kernel launches", lambda w: w.device.program.launches),
    "builds": ("Programs built for formulas", lambda w: w.device.program.builds),
    "kernel_seconds": ("Time spent in kernels", lambda w: w.kernel_ns / 1e9),
    "uploaded_bytes": ("Bytes from the host to the device", lambda w: w.bytes_uploaded),
    "downloaded_bytes": ("Bytes from the device to the host", lambda w: w.bytes_downloaded),
    "cache_hits": ("Blocks that a job found on the device", lambda w: w.cache.hits),
    "cache_misses": ("Blocks that a job had to read from a file, in whole or in part", lambda w: w.cache.misses),
    "cache_evictions": ("Blocks that gave way", lambda w: w.cache.evictions),
}

_TENANT_GAUGES: dict[str, tuple[str, Callable[[Tenant, Load], float]]] = {
    "tensors": ("What counts against tenant_tensors", lambda t, _: t.tensors),
    "memory_bytes": ("What its tensors count against tenant_memory", lambda t, _: t.memory),
    "shared_bytes": ("What counts against tenant_shared_bytes", lambda t, _: t.shared_bytes),
    "disk_bytes": ("What its tensors count against tenant_disk_bytes", lambda t, _: t.disk_bytes),
    "weight": ("Its weight in the fair order", lambda t, _: t.weight),
    "jobs": ("Its unfinished jobs", lambda _, load: load.jobs),
    "job_memory_bytes": ("The device memory that those have reserved", lambda _, load: load.job_memory),
    "oldest_job_seconds": ("The age of the oldest of them", lambda _, load: load.oldest_job_seconds),
}
_TENANT_COUNTERS: dict[str, tuple[str, Callable[[Tenant, Load], float]]] = {
    "device_seconds": ("Time spent in its kernels and transfers", lambda _, load: load.device_seconds),
    "waiting_seconds": ("The rest of the time that its ended jobs took", lambda t, _: t.waiting_seconds),
}


class Metrics(Collector):
    """Served from a thread, which reads the loop's counters but changes nothing."""

    def __init__(self, engine: Engine, direct: DirectPort, tenants: Iterable[Tenant]) -> None:
        """`tenants` may grow, as when tokens are reloaded."""
        self._engine, self._clients, self._direct, self._tenants = engine, engine.clients, direct, tenants
        registry = self.registry = CollectorRegistry()
        self._jobs = Counter("clsched_jobs", "Jobs that have ended", ["priority", "code"], registry=registry)
        timed = partial(Histogram, labelnames=["priority"], buckets=_BUCKETS, registry=registry)
        self._seconds = timed("clsched_job_seconds", "From a job's arrival to its end")
        self._queued = timed("clsched_job_queued_seconds", "From its arrival to its first command")
        ProcessCollector(registry=registry)
        registry.register(self)

    def job_ended(self, priority: str, error: Error | None, seconds: float, queued_seconds: float) -> None:
        self._jobs.labels(priority, error.code if error else "OK").inc()
        self._seconds.labels(priority).observe(seconds)
        self._queued.labels(priority).observe(queued_seconds)

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, _DEVICE_GAUGES), (CounterMetricFamily, _DEVICE_COUNTERS)):
            for name, (text, read) in table.items():
                family = kind(f"clsched_device_{name}", text, labels=["device", "name"])
                for worker in self._engine.workers:
                    family.add_metric([str(worker.number), worker.device.name], read(worker))
                yield family
        loads, tenants = self._engine.loads(), list(self._tenants)
        for kind, tenant_table in ((GaugeMetricFamily, _TENANT_GAUGES), (CounterMetricFamily, _TENANT_COUNTERS)):
            for name, (text, measure) in tenant_table.items():
                family = kind(f"clsched_tenant_{name}", text, labels=["tenant"])
                for tenant in tenants:
                    family.add_metric([tenant.name], measure(tenant, loads[tenant.name]))
                yield family
        yield GaugeMetricFamily("clsched_clients", "Clients with a lease or a call", len(self._clients))
        yield GaugeMetricFamily("clsched_direct_connections", "Open, or with a ticket", self._direct.connections)
        yield GaugeMetricFamily("clsched_buffered_bytes", "Requests and replies in memory", self._clients.buffered)
