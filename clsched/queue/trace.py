"""A bounded timeline of every command queue, in the Trace Event Format that Perfetto opens."""

import json
import time
from collections import deque
from collections.abc import Sequence
from typing import IO

from clsched.fairness import Flow
from clsched.queue.policy import Lane

_MAX_SPANS = 100_000
_STAGES = ("upload", "kernel", "download")


class Trace:
    """Keeps the latest spans."""

    def __init__(self) -> None:
        self._spans: deque[tuple[int, Lane, int, str, Flow, int, int]] = deque(maxlen=_MAX_SPANS)
        self._origin_ns = time.monotonic_ns()
        self._offsets_ns: dict[int, int] = {}  # from each device's clock to the host's

    def add(self, device: int, lane: Lane, stage: int, job: str, flow: Flow, start_ns: int, end_ns: int) -> None:
        # A command is seen to end only after it has, so the smallest difference is the nearest to the truth.
        offset = time.monotonic_ns() - self._origin_ns - end_ns
        self._offsets_ns[device] = min(offset, self._offsets_ns.get(device, offset))
        self._spans.append((device, lane, stage, job, flow, start_ns, end_ns))

    def write(self, file: IO[str], devices: Sequence[str]) -> None:
        events: list[dict[str, object]] = []
        for number, name in enumerate(devices):
            events.append({"ph": "M", "name": "process_name", "pid": number + 1, "args": {"name": name}})
            for lane in Lane:
                label = {"name": lane.name.lower()}
                events.append({"ph": "M", "name": "thread_name", "pid": number + 1, "tid": lane + 1, "args": label})
        for device, lane, stage, job, flow, start, end in self._spans:
            times = {"ts": (start + self._offsets_ns[device]) / 1000, "dur": (end - start) / 1000}
            place = {"pid": device + 1, "tid": lane + 1}
            events.append({"ph": "X", "name": _STAGES[stage], **place, **times, "args": {"job": job, **flow._asdict()}})
        json.dump({"traceEvents": events}, file)
