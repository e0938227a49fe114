"""Device memory that outlives the job that wrote it."""

from clsched.device import Buffer
from clsched.errors import ResourceExhausted
from clsched.limits import footprint
from clsched.queue.worker import Worker


class Block:
    """The owner of a resident buffer, which may be the only copy of its data.

    It counts the tensors that are made of it and the jobs that use it, and frees the buffer when both are gone.
    """

    __slots__ = ("_deleted", "_jobs", "_tensors", "buffer", "nbytes", "worker")

    def __init__(self, worker: Worker, buffer: Buffer) -> None:
        """Its maker has one hold on it. Until a tensor has it, it counts as deleted: it may replace as much."""
        self.worker, self.buffer, self.nbytes = worker, buffer, buffer.nbytes
        self._tensors, self._jobs = 0, 1
        self._deleted = True
        worker.policy.memory.deleted += footprint(self.nbytes)

    @staticmethod
    def allocate(worker: Worker, nbytes: int) -> "Block | None":
        """Memory that no job has reserved, if that much is free now."""
        if footprint(nbytes) > worker.policy.memory.free:
            return None
        try:
            buffer = worker.pool.allocate(nbytes)
        except ResourceExhausted:
            return None
        worker.policy.memory.resident += footprint(nbytes)
        return Block(worker, buffer)

    def hold(self) -> None:
        self._jobs += 1

    def release(self) -> None:
        self._jobs -= 1
        if not self._tensors and not self._jobs:
            self._update()

    def surrender(self) -> Buffer:
        """Gives the buffer to its only holder. It stops counting as resident when that hold is released."""
        assert (self._tensors, self._jobs) == (0, 1)
        buffer, self.buffer = self.buffer, self.worker.pool.empty
        return buffer

    def add_tensor(self) -> None:
        self._tensors += 1
        self._update()

    def remove_tensor(self) -> None:
        self._tensors -= 1
        self._update()

    def _update(self) -> None:
        # A job that uses a deleted block may keep it again, so deletion can be taken back.
        size, policy = footprint(self.nbytes), self.worker.policy
        was_deleted, self._deleted = self._deleted, not self._tensors
        policy.memory.deleted += size * (self._deleted - was_deleted)
        if self._deleted and not self._jobs:
            self.buffer.release()
            policy.freed(size)
            self.worker.obey()
