"""Keeps the event loop awake between the requests of a client that asks again as soon as it is answered."""

import asyncio
import time

_LONGEST_SECONDS = 2e-3


class Spinner:
    """Waking a sleeping core, with its caches gone cold, adds a third to a small job's round trip."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._until = 0.0  # It is 0 while the loop may sleep.

    def expect(self, seconds: float) -> None:
        """Another request is likely in about that time. A long wait is not worth a core."""
        if self._enabled and seconds < _LONGEST_SECONDS:
            if not self._until:
                asyncio.get_running_loop().call_soon(self._spin)
            self._until = time.monotonic() + _LONGEST_SECONDS

    def _spin(self) -> None:
        if time.monotonic() < self._until:
            asyncio.get_running_loop().call_soon(self._spin)
        else:
            self._until = 0.0
