"""Device memory that outlives the job that wrote it."""

from clsched.device import Buffer
from clsched.device.memory import footprint
from clsched.queue.worker import Worker


class Block:
    """The owner of a resident buffer, which nothing writes to any more.

    It counts the tensors that are made of it and the jobs that use it, and frees the buffer when both are gone.
    """

    __slots__ = ("_deleted", "_jobs", "_tensors", "buffer", "worker")

    def __init__(self, worker: Worker, buffer: Buffer) -> None:
        """Its maker calls `hold` at once. Until a tensor has it, it counts as deleted: it may replace as much."""
        self.worker, self.buffer = worker, buffer
        self._tensors = self._jobs = 0
        self._deleted = True
        worker.policy.deleted(footprint(buffer.nbytes))

    def hold(self) -> None:
        self._jobs += 1

    def release(self) -> None:
        self._jobs -= 1
        if not self._tensors and not self._jobs:
            self._update()

    def add_tensor(self) -> None:
        self._tensors += 1
        self._update()

    def remove_tensor(self) -> None:
        self._tensors -= 1
        self._update()

    def _update(self) -> None:
        # A job that uses a deleted block may keep it again, so deletion can be taken back.
        size, policy = footprint(self.buffer.nbytes), self.worker.policy
        was_deleted, self._deleted = self._deleted, not self._tensors
        policy.deleted(size * (self._deleted - was_deleted))
        if self._deleted and not self._jobs:
            self.buffer.release()
            policy.freed(size)
            self.worker.obey()
