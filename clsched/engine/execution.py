"""The order of a job's work on one device: fill the inputs, compute, drain the outputs."""

from collections.abc import Callable

from clsched.device import Buffer
from clsched.engine.plans import DevicePlan
from clsched.engine.spec import CardPlace, JobSpec, Source
from clsched.ops import TensorPack
from clsched.queue.block import Block
from clsched.queue.device_job import DeviceJob
from clsched.store.loading import Wanted, load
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
    for n in plan.whole:
        inputs[n] = await _whole(device_job, sources[n])
    for n in plan.read_in_place:
        inputs[n] = _buffer(device_job, sources[n].card, sources[n].info.nbytes)
    for n, nbytes in plan.filled.items():
        inputs[n] = device_job.allocate(nbytes)
    results = [
        _buffer(device_job, sinks[plan.written_in_place[n]].card if n in plan.written_in_place else None, info.nbytes)
        for n, info in enumerate(operator.results, len(inputs))
    ]
    blocks = plan.paging.resident(sources, device_job.worker.pool.empty) if plan.paging else []
    pack = TensorPack(
        inputs + blocks, results, device_job.allocate(nbytes) if (nbytes := operator.workspace()) else None
    )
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
        if plan.paging:
            await plan.paging.compute(device_job, sources, pack)
        else:
            await device_job.compute(operator, operator.windows, pack, source_shift)
    on_read()
    for n, value in plan.shared.items():
        contents = sources[value].contents
        assert contents
        sinks[n].share(contents)
    if plan.drained:
        await together(sinks[n].drain(device_job, buffers[plan.outputs[n]]) for n in plan.drained)


async def _whole(device_job: DeviceJob, source: Source) -> Buffer:
    """A cached block was complete when the job came, but may have been evicted while it waited."""
    block, contents = source.whole, source.contents
    assert block and contents
    if isinstance(block, Block):
        buffer = block.buffer
    else:
        buffer = device_job.use_cached(block)
        if block.complete:
            device_job.worker.cache.hits += 1
        else:
            with source.naming_errors():
                await load(device_job, [Wanted(contents.grids[0], block, block.box)])
    return buffer if buffer.nbytes == source.info.nbytes else buffer.part(0, source.info.nbytes)


def _buffer(device_job: DeviceJob, card: CardPlace | None, nbytes: int) -> Buffer:
    return device_job.use(card.buffer(nbytes)) if card else device_job.allocate(nbytes)
