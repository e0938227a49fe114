"""The calls that show who is using a server, and stop a job. Only an admin reaches beyond its own tenant."""

import asyncio
import contextlib
import logging
import time

from clsched.engine.job import Job, Phase
from clsched.errors import Cancelled, DeadlineExceeded, NotFound, brief
from clsched.service.calls import Call
from clsched.store.clients import Tenant
from clsched.wire import clsched_pb2 as pb

log = logging.getLogger(__name__)

_PAGE_JOBS = 128
_CANCEL_SECONDS = 5


async def list_jobs(call: Call, request: pb.ListJobsRequest) -> None:
    await call.turn()
    jobs = [job for job in call.core.engine.jobs if _sees(call, job.client.tenant)]
    for start in range(0, len(jobs), _PAGE_JOBS):
        await call.turn()
        page = [_encode(call, job) for job in jobs[start : start + _PAGE_JOBS] if job.phase is not Phase.ENDED]
        await call.write(pb.ListJobsResponse(jobs=page).SerializeToString())


async def cancel_job(call: Call, request: pb.CancelJobRequest) -> pb.CancelJobResponse:
    await call.turn()
    job = call.core.engine.find(request.id)
    if not job or not _sees(call, job.client.tenant) or not (job.can_abort or job.error):
        raise NotFound(f"there is no unfinished job {brief(request.id)}", "NO_SUCH_JOB")
    log.info("cancelling a job", extra={"id": request.id, "by": call.client.tenant.name})
    job.abort(Cancelled(f"job {request.id} was cancelled by request", "CANCELLED_BY_REQUEST"))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(job.ended(), _CANCEL_SECONDS)
    if job.phase is not Phase.ENDED:
        cause = job.status().waiting_for or "its device"
        raise DeadlineExceeded(f"job {request.id} is cancelled, but still waits for {cause}", "STILL_ENDING")
    return pb.CancelJobResponse()


async def list_tenants(call: Call, request: pb.ListTenantsRequest) -> pb.ListTenantsResponse:
    await call.turn()
    response, loads = pb.ListTenantsResponse(), call.core.engine.loads()
    for tenant in call.core.tokens.tenants.values():
        if _sees(call, tenant):
            own = "name", "weight", "tensors", "memory", "disk_bytes", "waiting_seconds"
            response.tenants.add(**{name: getattr(tenant, name) for name in own}, **vars(loads[tenant.name]))
    return response


def _sees(call: Call, tenant: Tenant) -> bool:
    return call.identity.is_admin or tenant is call.client.tenant


def _encode(call: Call, job: Job) -> pb.JobStatus:
    return pb.JobStatus(
        id=call.core.engine.public_id(job),
        tenant=job.flow.tenant,
        client=job.flow.client,
        priority=f"PRIORITY_{job.flow.priority.upper()}",
        seconds=time.monotonic() - job.arrived,
        tensors=job.names,
        **job.status()._asdict(),
    )
