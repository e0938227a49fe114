"""Bulk data on direct connections: straight between the caller's arrays and the sockets."""

import asyncio
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from clsched.boxes import BOX_NUMBERS
from clsched.errors import Unavailable
from clsched.tasks import first, together
from clsched.wire.link import Frame, Link, Threads, lost, piece_bytes
from clsched.wire.pacer import Pacer
from clsched_client._transport.pipeline import Pending
from clsched_client._transport.transfer import Transfer

_SILENT_SECONDS = 10
_IDLE_SECONDS = 60  # After that the server's connections are left to other clients.


class _Expected(NamedTuple):
    transfer: Transfer
    failure: "asyncio.Future[BaseException | None]"
    """It is None once every output has come."""

    def settle(self, failure: BaseException | None) -> None:
        if not self.failure.done():
            self.failure.set_result(failure)


class Links:
    """The route that one priority's transfers share. Once `broken`, it takes no more."""

    def __init__(self, connections: Sequence[socket.socket], pacer: Pacer, beat_seconds: float) -> None:
        self.broken = False
        self._pacer, self._pool = pacer, ThreadPoolExecutor(2 * len(connections), "clsched-link")
        threads = Threads(self._pool.submit, self._pool.submit)
        self._links = [Link(connection, threads, beat_seconds, _SILENT_SECONDS) for connection in connections]
        self._expected: dict[int, _Expected] = {}
        self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)
        self.task = asyncio.create_task(self._run())

    async def carry(self, transfer: Transfer, pending: Pending) -> None:
        """Start it in the turn of the loop in which the job is submitted, since the server sends outputs unasked."""
        if self.task.done():
            raise lost("the direct connections have closed")
        expected = self._expected[pending.id] = _Expected(transfer, asyncio.get_running_loop().create_future())
        self._idle.cancel()
        try:
            if transfer.inputs:  # Bytes that a socket has taken may yet be lost, until the job has ended.
                start = pending.id % len(self._links)  # So jobs of one piece each spread out.
                links, ends = self._links[start:] + self._links[:start], list[Any]([pending.outcome, expected.failure])
                uploads = [self._upload(link, transfer, pending.id) for link in links]
                await first([asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED), *uploads])
                if pending.outcome.done() and not transfer.outputs:
                    return
            if failure := await expected.failure:
                raise failure
        finally:
            del self._expected[pending.id]
            if not self._expected and not self.broken:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)
            if transfer.missing:  # A thread may be writing to an output.
                await together(link.idle() for link in self._links)

    def close(self) -> None:
        self.broken = True
        self._idle.cancel()
        for link in self._links:
            link.close()

    async def _run(self) -> None:
        error = lost("the client was stopped")
        try:
            error = (await together(map(self._read, self._links)))[0]
        finally:
            self.close()
            self._pool.shutdown(wait=False)
            for expected in self._expected.values():
                expected.settle(error)

    async def _read(self, link: Link) -> Unavailable:
        try:
            while True:
                frame = await link.next_frame()
                if frame.size and (expected := self._expected.get(frame.job_id)):
                    await self._receive(link, frame, expected)
                    del expected
        except Unavailable as error:
            # What is on its way on the other links may still complete a transfer, as when a server has drained.
            self.broken = True
            for other in self._links:
                other.finish()
            return error

    async def _receive(self, link: Link, frame: Frame, expected: _Expected) -> None:
        transfer = expected.transfer
        try:
            await self._pacer.turn(transfer.flow, frame.size)
            own = transfer.landing(frame.number, frame.offset, frame.size)
            memory = own or np.empty(frame.size, "u1").data
            while link.unread:
                await link.ready()
                if frame.job_id not in self._expected:
                    return
                await link.receive_into(memory[frame.size - link.unread :])
            if frame.job_id in self._expected and frame.number >= BOX_NUMBERS:
                await link.beside(partial(transfer.place, frame.number, frame.offset, memory))
            elif frame.job_id in self._expected and not own:
                transfer.place(frame.number, frame.offset, memory)
            if frame.job_id in self._expected:
                transfer.received(frame.number, frame.size)
                if not transfer.missing:
                    expected.settle(None)
        except Exception as error:
            expected.settle(error)

    async def _upload(self, link: Link, transfer: Transfer, job_id: int) -> None:
        while True:
            piece = await transfer.next_piece(partial(piece_bytes, links=len(self._links)))
            async with link.turn():
                await self._pacer.turn(transfer.flow, len(piece[2]))
                await link.send(job_id, *piece)
            transfer.sent(len(piece[2]))
