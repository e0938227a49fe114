"""Renewing a lease and freeing dropped tensors, from a thread, so that a blocked event loop loses nothing."""

import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue

import grpc

from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub

BUSY_SECONDS = 60
"""How long a server may take over a trivial call. Pings find a frozen one sooner, so this allows for a busy one."""

_RENEWALS_PER_LEASE = 5
_LONGEST_PAUSE_SECONDS, _PROBE_SECONDS = 60.0, 1.0
_IDS_PER_CALL = 1000


class Lease:
    def __init__(self, channel: grpc.Channel, metadata: Sequence[tuple[str, str]]) -> None:
        self.seconds = _RENEWALS_PER_LEASE * _PROBE_SECONDS
        self.reachable = True
        """Whether the server answered last time. While it does not, it is probed each second."""
        self.dropped: set[str] = set()
        """The ids of tensors that nobody can use any more, until the server has freed them."""
        self._channel, self._metadata = channel, tuple(metadata)
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # unlike an Event, safe to use from the garbage collector
        threading.Thread(target=self._keep, name="clsched-lease", daemon=True).start()

    def drop(self, tensor_id: str) -> None:
        self.dropped.add(tensor_id)
        self._wakeups.put(True)

    def update(self, *, reachable: bool, seconds: float | None = None) -> None:
        self.reachable, self.seconds = reachable, seconds or self.seconds
        self._wakeups.put(True)

    def next_deletion(self) -> tuple[list[str], pb.DeleteTensorsRequest]:
        ids = list(self.dropped.copy())[:_IDS_PER_CALL]
        return ids, pb.DeleteTensorsRequest(refs=[pb.TensorRef(id=tensor_id) for tensor_id in ids])

    def stop(self) -> None:
        self._wakeups.put(False)

    def _keep(self) -> None:
        stub = SchedulerServiceStub(self._channel)  # type: ignore[no-untyped-call]
        options = {"timeout": BUSY_SECONDS, "metadata": self._metadata}
        with self._channel:
            while self._pause():
                try:
                    if not self.dropped:
                        self.seconds = stub.RenewLease(pb.RenewLeaseRequest(), **options).lease_seconds
                    while self.dropped:
                        ids, request = self.next_deletion()
                        stub.DeleteTensors(request, **options)
                        self.dropped.difference_update(ids)
                    self.reachable = True
                except grpc.RpcError as error:  # A server that refuses a call for a limit is there.
                    self.reachable = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    def _pause(self) -> bool:
        """Waits for the next renewal or a wake-up. Gives False once stopped."""
        seconds = min(self.seconds / _RENEWALS_PER_LEASE, _LONGEST_PAUSE_SECONDS if self.reachable else _PROBE_SECONDS)
        try:
            while self._wakeups.get(timeout=seconds):
                seconds = 0
        except Empty:
            return True
        return False
