"""What a job asks of one device, and the order of its work there: fill the inputs, compute, drain the outputs."""

from collections.abc import Callable

from clsched.device.memory import footprint
from clsched.engine.plans import DevicePlan
from clsched.engine.spec import JobSpec
from clsched.limits import CHUNK_BYTES, MIB
from clsched.ops import TensorPack
from clsched.queue.admission import Ticket
from clsched.queue.device_job import DeviceJob
from clsched.queue.fairness import Flow
from clsched.queue.placement import expected_seconds
from clsched.queue.worker import Account
from clsched.tasks import together

_URGENT_BYTES = 32 * MIB  # A larger job of high priority takes the ordinary queues, or it would block the urgent one.
_QUICK_TRANSFERS = 16


def device_job(spec: JobSpec, plan: DevicePlan, flow: Flow, label: str) -> DeviceJob:
    """Works out the job's ticket. Nothing is reserved or allocated yet."""
    graph, cost = plan.graph, plan.operator.cost
    need, keeps, transferred, transfers, inline = plan.need, 0, 0, 0, True
    filled = _inputs_to_fill(spec, plan)
    for n in filled:
        need += footprint(graph.inputs[n].nbytes)
        transferred, transfers = transferred + graph.inputs[n].nbytes, transfers + 1
        inline &= spec.sources[n].data is not None
    kept_inputs = set()
    for n in plan.outputs:
        sink, value = spec.sinks[n], graph.outputs[n]
        if not sink.resident:
            transferred, transfers = transferred + graph.values[value].nbytes, transfers + 1
            inline &= sink.inline
        elif value >= len(graph.inputs):
            keeps += footprint(graph.values[value].nbytes)
        else:
            kept_inputs.add(value)
    if kept_inputs:  # An input that is kept as it is takes new memory only once, and none if it is resident here.
        keeps += sum(footprint(graph.inputs[n].nbytes) for n in kept_inputs.intersection(filled))
    quick = (
        inline
        and transferred <= CHUNK_BYTES
        and transfers <= _QUICK_TRANSFERS
        and len(plan.operator.windows) <= 1
        and cost <= _URGENT_BYTES
    )
    account = Account(label, expected_seconds(plan.worker, transferred, cost))
    urgent = flow.priority == "high" and transferred + cost <= _URGENT_BYTES
    return DeviceJob(plan.worker, Ticket(flow, need, keeps, quick), account, urgent=urgent)


async def execute(
    job: DeviceJob, spec: JobSpec, plan: DevicePlan, source_shift: int, on_filled: Callable[[], None]
) -> None:
    """Runs an admitted job. Every buffer is allocated by `job`, or borrowed from a source that holds its block."""
    graph, operator, sources, sinks = plan.graph, plan.operator, spec.sources, spec.sinks
    filled = {n: job.allocate(graph.inputs[n].nbytes) for n in _inputs_to_fill(spec, plan)}
    inputs = {n: job.borrow(block) for n in plan.inputs if n not in filled and (block := sources[n].block)} | filled
    results = {n: job.allocate(info.nbytes) for n, info in zip(plan.computed, operator.results, strict=True)}
    outputs = {n: results.get(n) or inputs[graph.outputs[n]] for n in plan.outputs}
    workspace = job.allocate(operator.workspace())
    # No kernel of this plan reads the inputs of another device's share, so any buffer can stand in for those.
    pack = TensorPack([inputs.get(n, workspace) for n in range(len(sources))], list(results.values()), workspace)

    if job.ticket.quick:
        replies = [n for n in plan.outputs if sinks[n].inline]
        uploads = [(buffer, sources[n].data or b"") for n, buffer in filled.items()]
        downloads = [outputs.pop(n) for n in replies]
        for n, data in zip(
            replies, await job.all_in_one_step(uploads, operator, pack, source_shift, downloads), strict=True
        ):
            sinks[n].data = data
    else:
        await together(sources[n].fill(job, buffer) for n, buffer in filled.items())
        on_filled()
        await job.compute(operator, pack, source_shift)
    if outputs:
        await together(sinks[n].drain(job, buffer) for n, buffer in outputs.items())


def _inputs_to_fill(spec: JobSpec, plan: DevicePlan) -> list[int]:
    return [n for n in plan.inputs if not (block := spec.sources[n].block) or block.worker is not plan.worker]
