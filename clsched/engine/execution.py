"""The order of a job's work on one device: fill the inputs, compute, drain the outputs."""

from collections.abc import Callable

from clsched.device import Buffer
from clsched.engine.plans import DevicePlan
from clsched.engine.spec import CardPlace, JobSpec
from clsched.ops import TensorPack
from clsched.queue.device_job import DeviceJob
from clsched.tasks import together


async def execute(
    device_job: DeviceJob,
    spec: JobSpec,
    plan: DevicePlan,
    source_shift: int,
    on_read: Callable[[], None] = lambda: None,
) -> None:
    """Every buffer is allocated by the DeviceJob, or borrowed from a source or a sink that holds it.

    `on_read` is called when the device has no more use for the caller's inputs.
    """
    await device_job.admit()
    sources, sinks, operator = spec.sources, spec.sinks, plan.operator
    # The inputs of another device's share stay empty here, since no kernel of this plan reads them.
    inputs: list[Buffer] = [device_job.worker.pool.empty] * len(sources)
    for n in plan.inputs:
        block = None if n in plan.filled else sources[n].block
        card = sources[n].card if n in plan.read_in_place else None
        nbytes = plan.filled.get(n, sources[n].info.nbytes)  # A source may have been cropped.
        inputs[n] = device_job.borrow(block) if block else _buffer(device_job, card, nbytes)
    results = [
        _buffer(device_job, sinks[plan.written_in_place[n]].card if n in plan.written_in_place else None, info.nbytes)
        for n, info in enumerate(operator.results, len(inputs))
    ]
    pack = TensorPack(inputs, results, device_job.allocate(nbytes) if (nbytes := operator.workspace()) else None)
    buffers = inputs + results

    if plan.quick:
        uploads = [(inputs[n], sources[n].data or b"") for n in plan.filled]
        downloads = [buffers[plan.outputs[n]] for n in plan.replies]
        replies = await device_job.all_in_one_step(uploads, operator, pack, source_shift, downloads)
        for n, data in zip(plan.replies, replies, strict=True):
            sinks[n].data = data
    else:
        await together(sources[n].fill(device_job, inputs[n]) for n in plan.filled)
        if not plan.read_in_place:
            on_read()
        await device_job.compute(operator, pack, source_shift)
    on_read()
    if plan.drained:
        await together(sinks[n].drain(device_job, buffers[plan.outputs[n]]) for n in plan.drained)


def _buffer(device_job: DeviceJob, card: CardPlace | None, nbytes: int) -> Buffer:
    return device_job.use(card.buffer(nbytes)) if card else device_job.allocate(nbytes)
