"""Which device runs which of a job's outputs."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from clsched.errors import NotFound, Unavailable, brief
from clsched.graph.graph import Graph
from clsched.limits import footprint
from clsched.queue.worker import Worker

_JOB_SECONDS = 50e-6
_TRANSFER_BYTES_PER_SECOND = 10e9


class Share(NamedTuple):
    """The positions of the inputs that a device needs, and of the outputs that it gives."""

    worker: Worker
    inputs: Sequence[int]
    outputs: Sequence[int]


def expected_seconds(worker: Worker, transferred: int, computed: int) -> float:
    return _JOB_SECONDS + transferred / _TRANSFER_BYTES_PER_SECOND + computed / worker.bytes_per_second


def eligible(workers: Sequence[Worker], hint: str) -> list[Worker]:
    """The working devices that a position, a kind or part of a name stands for."""
    word = hint.lower()
    if word.isdecimal():
        workers = [worker for worker in workers if str(worker.number) == word]
    elif word:
        by_kind = word in ("gpu", "cpu", "accelerator")
        workers = [w for w in workers if (word == w.device.kind if by_kind else word in w.device.name.lower())]
    if not workers:
        raise NotFound(f"no device of this server matches {brief(hint)}", "NO_SUCH_DEVICE")
    if working := [worker for worker in workers if not worker.lost]:
        return working
    raise Unavailable(str(workers[0].loss()), "DEVICE_LOST")


def place(
    graph: Graph, homes: Sequence[Worker | None], workers: Sequence[Worker], *, keeping: bool, may_spread: bool
) -> list[Share]:
    """Sends each connected part of the graph to the device that holds most of its resident inputs.

    An output may overwrite an input in the caller's memory, so the parts with such inputs are one, which is first.
    But if it may spread and no device has the room for all outputs, each part goes where the most is left.
    """
    inputs, outputs = tuple(range(len(graph.inputs))), tuple(range(len(graph.outputs)))
    left = {worker: worker.policy.memory.projected_room for worker in workers}
    spread = may_spread and sum(footprint(info.nbytes) for info in graph.results) > max(left.values())

    def best(own: Sequence[int], made: Sequence[int]) -> Worker:
        resident: Counter[Worker] = Counter()
        for n in own:
            if (home := homes[n]) and home in workers:
                resident[home] += graph.inputs[n].nbytes
        computed = [graph.values[graph.outputs[n]].nbytes for n in made if graph.outputs[n] >= len(graph.inputs)]
        sent = [graph.inputs[n].nbytes for n in own]
        return resident.most_common(1)[0][0] if resident else _soonest(workers, sent, computed, keeping=keeping)

    if len({*homes}) == 1 and (homes[0] or not spread):
        return [Share(best(inputs, outputs), inputs, outputs)]

    labels = graph.components()
    together = {labels[n] for n in inputs if homes[n] is None and not spread}
    parts: dict[int, tuple[list[int], list[int]]] = {-1: ([], [])} if together else {}
    for side, values in enumerate((inputs, graph.outputs)):
        for position, value in enumerate(values):
            parts.setdefault(-1 if labels[value] in together else labels[value], ([], []))[side].append(position)
    shares: dict[Worker, Share] = {}
    for own, made in parts.values():
        free = spread and not any(homes[n] for n in own)
        worker = max(left, key=left.__getitem__) if free else best(own, made)
        left[worker] -= sum(footprint(graph.values[graph.outputs[n]].nbytes) for n in made)
        share = shares.get(worker, Share(worker, (), ()))
        shares[worker] = Share(worker, (*share.inputs, *own), (*share.outputs, *made))
    return list(shares.values())


def _soonest(workers: Sequence[Worker], sent: list[int], made: list[int], *, keeping: bool) -> Worker:
    need, largest = sum(map(footprint, sent + made)), max(sent + made, default=0)
    roomy = [w for w in workers if need <= w.policy.memory.projected_room and largest <= w.pool.largest]
    if not roomy:
        return max(workers, key=lambda w: (w.policy.memory.projected_room, -w.backlog_seconds))
    if keeping:
        return roomiest(roomy)
    return min(roomy, key=lambda w: w.backlog_seconds + expected_seconds(w, sum(sent + made), sum(made)))


def roomiest(workers: Sequence[Worker]) -> Worker:
    """Where a new tensor goes. Later jobs follow it, so it goes to the fastest kind of device, and spreads there."""
    return max(workers, key=lambda w: (w.device.kind != "cpu", _spare(w), -w.backlog_seconds))


def _spare(worker: Worker) -> int:
    return worker.policy.memory.projected_room - worker.cache.nbytes
