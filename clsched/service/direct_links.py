"""The direct connections of one client and priority, and the jobs whose streams travel on them."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from clsched.endpoints.stream import StreamClosed, Streams
from clsched.engine.job import Job
from clsched.errors import Error, typed
from clsched.fairness import Priority
from clsched.store.clients import Client
from clsched.tasks import Background
from clsched.wire.link import Frame, Link, lost, piece_bytes
from clsched.wire.pacer import Pacer


class LinkGroup:
    """Any link may carry any piece of any of the group's jobs. So a link that breaks fails them all."""

    def __init__(self, client: Client, priority: Priority, pacer: Pacer, on_close: Callable[[], object]) -> None:
        self.client, self.priority = client, priority
        self.links: list[Link] = []
        self._pacer, self._on_close, self._closed = pacer, on_close, False
        self._jobs: dict[int, tuple[Job, Streams]] = {}
        self._tasks = Background()
        client.resources.add(self)

    async def serve(self, link: Link) -> None:
        """Takes in the link's frames until it breaks."""
        if self._closed:
            link.close()
            return
        self.links.append(link)
        try:
            while True:
                frame = await link.next_frame()
                self.client.heard_heartbeat()
                if frame.size and frame.job_id in self._jobs:  # Otherwise the job has ended, and the frame is skipped.
                    await self._receive(link, frame)
                else:  # A header that has already come is read without waiting, so a flood would hold the loop.
                    await asyncio.sleep(0)
        except Exception as cause:
            link.close(error := typed(cause))
            self.links.remove(link)
            self._fail_jobs(error if error.reason == "CONNECTION_LOST" else lost(error))

    def carry(self, job: Job, streams: Streams) -> None:
        """From now on the job's inputs are taken from the links, and its outputs are sent as soon as they are there."""
        self._jobs[job.id] = job, streams
        self._tasks.start(self._carry(job, streams, list(self.links)))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.client.resources.discard(self)
            self._on_close()
            self._fail_jobs(lost("the direct connections were replaced"))
            for link in self.links:
                link.close()

    def abort(self, error: Error) -> None:
        """The client's lease has ended."""
        self.close()

    def _fail_jobs(self, error: Error) -> None:
        jobs, self._jobs = self._jobs, {}
        for job, _ in reversed(jobs.values()):  # Newest first, so that none starts now.
            job.abort(error)

    async def _receive(self, link: Link, frame: Frame) -> None:
        job, streams = self._jobs[frame.job_id]
        try:
            await self._pacer.turn(job.flow, frame.size)
            while link.unread:
                await link.ready()
                await streams.push_staged(frame.number, frame.offset + frame.size - link.unread, link.receive_into)
                self.client.heard_heartbeat()
        except StreamClosed:
            pass
        except Error as error:
            job.abort(error.with_traceback(None))
            if error.reason == "BAD_LENGTH":  # Nothing more that comes on this link can be trusted.
                raise

    async def _carry(self, job: Job, streams: Streams, links: list[Link]) -> None:
        # A job may end while its last pieces are being sent. Cancelling a send does not lose its frame.
        senders = [asyncio.create_task(self._send(link, job, streams, len(links))) for link in links if streams.outputs]
        await job.ended()
        if job.id in self._jobs and self._jobs[job.id][0] is job:
            del self._jobs[job.id]
        for sender in senders:
            sender.cancel()

    async def _send(self, link: Link, job: Job, streams: Streams, links: int) -> None:
        try:
            with contextlib.suppress(StreamClosed):
                while nbytes := await streams.next_output():
                    async with link.turn():
                        await self._pacer.turn(job.flow, size := piece_bytes(nbytes, links))
                        await streams.pull_staged(size, partial(link.send, job.id))
        except Exception as cause:
            job.abort(typed(cause, job=job.label))
