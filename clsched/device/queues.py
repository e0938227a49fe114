"""In-order command queues, and the bridge from their events to asyncio."""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from clsched.device.memory import Buffer, Pinned
from clsched.errors import Error, Internal, ResourceExhausted, Unavailable
from clsched.limits import CHUNK_BYTES
from clsched.tasks import wait_out
from clsched.view import View, coalesce, offsets

Event = cl.Event
DriverError = cl.Error
Completion = Callable[[Error | None], None]

STAGING_SLOTS = 16

# A small job is done within this time, and waking a thread and being woken by it would take longer.
# On a CPU, polling takes a core from the kernels.
_POLL_SECONDS, _CPU_POLL_SECONDS = 500e-6, 150e-6

_MAX_PITCH = 1 << 30  # NVIDIA takes none of 2 GiB or more.
_START, _END = cl.profiling_info.START, cl.profiling_info.END


class CommandQueue:
    """Commands run in the order in which they were enqueued. No method blocks. Made by a Device.

    Completion is polled for a moment, and then awaited by one thread for each queue. The driver's own callbacks cost
    a thread each, and PoCL never fires them for a failed command.
    """

    def __init__(self, context: cl.Context, name: str) -> None:
        self.name = name
        self._poll_seconds = _CPU_POLL_SECONDS if context.devices[0].type & cl.device_type.CPU else _POLL_SECONDS
        self.raw = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._staging = Pinned(context, STAGING_SLOTS * CHUNK_BYTES + 1)
        *self.slots, last_byte = self._staging.split(CHUNK_BYTES)
        """Free pinned staging slots. Pop one for a transfer, and append it again when that has completed."""
        self._beacon = last_byte, cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytes(1))
        # Dropping a transfer's event waits for it while holding the GIL, so events are kept here until they complete.
        self._pending: deque[tuple[Sequence[Event], Completion]] = deque()
        self._polling = self._waiting = self._closed = False
        self._awaited: SimpleQueue[tuple[Sequence[Event], asyncio.AbstractEventLoop] | None] = SimpleQueue()
        self._waiter = threading.Thread(target=self._wait, name=f"clsched-{name}", daemon=True)
        self._waiter.start()

    def check_open(self) -> None:
        if self._closed:
            raise Unavailable("the device is closed", "DEVICE_CLOSED")

    def write(self, buffer: Buffer, offset: int, host: Any) -> Event:
        assert buffer.raw
        return cl.enqueue_copy(self.raw, buffer.raw, host, dst_offset=buffer.offset + offset, is_blocking=False)

    def move_view(self, buffer: Buffer, view: View, host: memoryview, own: View, *, upload: bool) -> Iterator[Event]:
        """Copies between a view of the buffer and the host's own. Each is a box of a row-major tensor, in bytes."""
        views = coalesce(view._replace(offset=buffer.offset + view.offset), own)
        if not views[0].shape or max(each.strides[-1] for each in views) > 1:
            views = tuple(View((*each.shape, 1), (*each.strides, 1), each.offset) for each in views)
        # So many axes go in one command.
        inner = min(3, *(sum(stride < _MAX_PITCH for stride in each.strides) for each in views))
        region, (pitches, host_pitches) = (
            views[0].shape[: -inner - 1 : -1],
            (v.strides[-2 : -inner - 1 : -1] for v in views),
        )
        outer = (
            offsets(zip(v.shape[-inner - 1 :: -1], v.strides[-inner - 1 :: -1], strict=True)) + v.offset for v in views
        )
        assert buffer.raw
        for offset, start in zip(*(each.tolist() for each in outer), strict=True):
            if not pitches:
                yield (self.write if upload else self.read)(buffer, offset - buffer.offset, host[start:][: region[0]])
                continue
            origin: list[int] = []
            for pitch in reversed(pitches):
                position, offset = divmod(offset, pitch)
                origin.insert(0, position)
            place: Any = {"buffer_origin": (offset, *origin), "buffer_pitches": pitches, "region": region}
            place |= {"host_origin": (0,), "host_pitches": host_pitches}
            ends: Any = (buffer.raw, host[start:]) if upload else (host[start:], buffer.raw)
            yield cl.enqueue_copy(self.raw, *ends, is_blocking=False, **place)

    def map(self, buffer: Buffer) -> tuple[Any, Event]:
        """An array of the buffer's bytes, for the host to overwrite once the event has ended, and until `unmap`."""
        assert buffer.raw
        flags, shape = cl.map_flags.WRITE_INVALIDATE_REGION, (buffer.nbytes,)
        return cl.enqueue_map_buffer(  # type: ignore[return-value]
            self.raw, buffer.raw, flags, buffer.offset, shape, np.dtype("u1"), is_blocking=False
        )

    def unmap(self, mapped: Any) -> Event:
        event: Event = mapped.base.release(self.raw)
        return event

    def clear(self, buffer: Buffer) -> Event:
        assert buffer.raw
        word = bytes(math.gcd(16, buffer.offset, buffer.nbytes))
        return cl.enqueue_fill_buffer(self.raw, buffer.raw, word, buffer.offset, buffer.nbytes)

    def read(self, buffer: Buffer, offset: int, host: Any) -> Event:
        assert buffer.raw
        return cl.enqueue_copy(self.raw, host, buffer.raw, src_offset=buffer.offset + offset, is_blocking=False)

    def copy(self, source: Buffer, target: Buffer) -> Event:
        assert source.raw and target.raw
        place: Any = {"byte_count": source.nbytes, "src_offset": source.offset, "dst_offset": target.offset}
        return cl.enqueue_copy(self.raw, target.raw, source.raw, **place)

    def beacon(self) -> Event:
        """A read of one byte, which tells promptly that the commands before it have ended.

        NVIDIA reports a kernel's end only once the kernels enqueued before it on all queues have ended too.
        """
        return cl.enqueue_copy(self.raw, *self._beacon, is_blocking=False)

    def watch(self, events: Sequence[Event], completion: Completion, *, poll: bool = True) -> None:
        """Calls `completion` in a later turn of the loop, once the events, the latest on this queue, have ended.

        By then the host may read what the commands wrote. `completion` must not raise. Polling answers sooner,
        but a loop that never sleeps keeps the interpreter's lock from gRPC's thread, which delays every call.
        """
        if not self._pending:  # An idle device starts at once. Further commands share the flush in the next turn.
            self._flush()
        self._pending.append((events, completion))
        if not self._polling:
            self._polling = True
            asyncio.get_running_loop().call_soon(self._begin_polling, self._poll_seconds * poll)

    async def wait(self, events: Sequence[Event]) -> None:
        """Awaits the events. Commands cannot be stopped, so a cancellation takes effect only when they have ended."""
        ended: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self.watch(events, ended.set_result)
        try:
            error = await asyncio.shield(ended)
        finally:
            await wait_out(ended)
        if error:
            raise error

    def close(self) -> None:
        """Blocks until the queue is empty."""
        self._closed = True
        self._awaited.put(None)
        self._waiter.join()
        with contextlib.suppress(cl.Error):  # a lost device fails these too
            self.raw.finish()
        self._staging.close()

    def _flush(self) -> None:
        with contextlib.suppress(cl.Error):  # The events will report it.
            self.raw.flush()

    def _begin_polling(self, poll_seconds: float) -> None:
        self._flush()
        self._poll(time.perf_counter() + poll_seconds)

    def _poll(self, until: float) -> None:
        loop, pending = asyncio.get_running_loop(), self._pending
        self._polling = False  # a completion that enqueues more work starts a new poll, with its flush
        before = len(pending)
        self._reap()
        if not pending or self._polling:
            return
        if before > len(pending) == 1:  # The last step has just begun, and somebody's answer waits for it.
            until = time.perf_counter() + self._poll_seconds
        if time.perf_counter() < until:
            loop.call_soon(self._poll, until)
        elif not self._waiting:
            self._waiting = True
            self._awaited.put((pending[0][0], loop))

    def _reap(self) -> None:
        # Steps may end as fast as completions enqueue more, so this takes only those that have ended now.
        statuses: list[int] = []
        succeeded: list[Event] = []
        for events, _ in self._pending:
            if (status := _settled_status(events)) is None:
                break
            statuses.append(status)
            succeeded += () if status else events[-1:]
        unseen = _synchronize(succeeded)
        for status in statuses:
            code, completion = status or unseen, self._pending.popleft()[1]
            completion(failure(code, f"a command on the {self.name} queue") if code else None)

    def _woken(self) -> None:
        self._waiting = False
        if not self._polling:
            self._poll(0.0)

    def _wait(self) -> None:
        while awaited := self._awaited.get():
            events, loop = awaited
            with contextlib.suppress(cl.Error):  # the cause is read from the event's status
                cl.wait_for_events([event for event in events if _is_needed(event, events)])
            del awaited, events
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._woken)


def _is_needed(event: Event, events: Sequence[Event]) -> bool:
    """A kernel has ended if a later command has, whatever its own event says. A transfer's event must say so itself."""
    return event is events[-1] or isinstance(event, cl.NannyEvent)


def _settled_status(events: Sequence[Event]) -> int | None:
    """None while any of the commands has not ended. Otherwise 0 for success, or a failure's negative code."""
    worst = 0
    for event in reversed(events):
        try:
            status: int = event.command_execution_status
        except cl.Error as error:
            status = -abs(error.code)
        if status > 0 and (worst or _is_needed(event, events)):
            return None
        worst = min(worst, status)
    return worst


def _synchronize(completed: Sequence[Event]) -> int:
    """Lets the host see what these commands, and those before them on their queue, wrote. Gives 0, or an error's code.

    Reading a status is no synchronization point in OpenCL. Waiting is one, and returns at once here.
    """
    try:
        if completed:
            cl.wait_for_events(completed)
    except cl.Error as error:
        return -abs(error.code)
    return 0


def span_ns(events: Sequence[Event], last: Event) -> tuple[Any, Any] | None:
    """When some completed commands started and ended, on the device's clock, if the driver can tell.

    For kernels whose end it has not yet reported, this is how long the step's `last` command waited for them.
    """
    try:
        return events[0].get_profiling_info(_START), events[-1].get_profiling_info(_END)
    except cl.Error:
        with contextlib.suppress(cl.Error):
            return last.get_profiling_info(cl.profiling_info.QUEUED), last.get_profiling_info(_START)
    return None


def failure(code: int, what: str) -> Error:
    """The error for an OpenCL status code."""
    name = cl.status_code.to_string(code, "status %d")  # type: ignore[operator]
    if code in (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY):
        message = f"{what} found no memory ({name}); another process may be using the device"
        return ResourceExhausted(message, "OUT_OF_MEMORY")
    return Internal(f"{what} failed with {name}", "DEVICE_COMMAND_FAILED")
