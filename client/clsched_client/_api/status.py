"""Asking every server what it is doing, and stopping a job on whichever has it."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from clsched.errors import NotFound
from clsched.wire import clsched_pb2 as pb
from clsched_client._transport.retry import retry
from clsched_client._transport.servers import Server, Servers
from clsched_client._transport.values import PRIORITIES, DeviceStatus, JobStatus, TenantStatus

T = TypeVar("T")

_PRIORITY_NAMES = {number: name for name, number in PRIORITIES.items()}


async def devices_of(server: Server) -> list[DeviceStatus]:
    await server.free_dropped()
    devices = (await server.call("ListDevices")).devices
    return [DeviceStatus(**_fields(each, server, number=number)) for number, each in enumerate(devices)]


async def jobs_of(server: Server) -> list[JobStatus]:
    jobs = (job for page in await server.stream("ListJobs", pb.ListJobsRequest()) for job in page.jobs)
    return [
        JobStatus(**_fields(job, server, priority=_PRIORITY_NAMES[job.priority], tensors=job.tensors[:]))
        for job in jobs
    ]


async def tenants_of(server: Server) -> list[TenantStatus]:
    return [TenantStatus(**_fields(each, server)) for each in (await server.call("ListTenants")).tenants]


async def of_all(servers: Servers, listed: Callable[[Server], Awaitable[list[T]]]) -> list[T]:
    return [item for items in (await retry(lambda: servers.ask_all(listed))).values() for item in items]


async def cancel(servers: Servers, job_id: str) -> None:
    """Two addresses may be one server, of which only the first to be asked has the job."""
    cancelled, refusals = list[Server](), list[NotFound]()

    async def ask(server: Server) -> None:
        try:
            await server.call("CancelJob", pb.CancelJobRequest(id=job_id))
            cancelled.append(server)
        except NotFound as error:
            refusals.append(error)

    await retry(lambda: servers.ask_all(ask))
    if not cancelled:
        raise refusals[0]


def _fields(message: Message, server: Server, **others: object) -> dict[str, Any]:
    own = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {**own, "server": server.address, **others}
