"""Looking names up. A look-up costs nearly as much as a chunk, so the requests of a busy viewer share them."""

import asyncio

from clsched_client import Client, Tensor


class Names:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._running: dict[str, asyncio.Task[Tensor]] = {}
        self._next: dict[str, asyncio.Task[Tensor]] = {}

    async def get(self, name: str) -> Tensor:
        """The answer is to a question that was sent after this call began, so it misses no earlier change."""
        if name not in self._next:
            self._next[name] = asyncio.create_task(self._ask(name))
            self._next[name].add_done_callback(lambda task: task.cancelled() or task.exception())  # All may have left.
        return await asyncio.shield(self._next[name])

    async def _ask(self, name: str) -> Tensor:
        if name in self._running:
            await asyncio.wait([self._running[name]])
        self._running[name] = self._next.pop(name)
        try:
            return await self._client.get(name)
        finally:
            del self._running[name]
