"""The server, which can be restarted on the same addresses, and the web process beside it."""

import asyncio
import contextlib
import signal
from pathlib import Path

import psutil

from clsched.limits import MIB
from tests.support.processes import listening

MEMORY_BYTES = 64 * MIB
HANG_SECONDS = 120


class Processes(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.data_root, self.state_dir, self._log = folder / "data", folder / "state", folder / "log"
        self.address, self.unix_address = "127.0.0.1:0", f"unix:{folder}/socket"
        self.epoch = 0
        """It rises when an outage begins and when it ends, so it is odd while the server is away."""
        self.data_root.mkdir()

    def start(self) -> None:
        self._stderr = self.enter_context(self._log.open("a"))
        self._running = self.enter_context(contextlib.ExitStack())
        self._start_server()
        command = "clsched", "web", "--server", self.address, "--listen", "127.0.0.1:0"
        self.url, self.web = self.enter_context(listening(*command, stderr=self._stderr))

    async def restart(self, how: signal.Signals) -> None:
        self.epoch += 1
        self.server.send_signal(how)
        status = await asyncio.to_thread(self.server.wait, HANG_SECONDS)
        assert status == (0 if how == signal.SIGTERM else -how), f"after {how.name} the server gave status {status}"
        await asyncio.to_thread(self._start_server)
        self.epoch += 1

    def kill(self) -> None:
        for process in (self.server, self.web):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def has_direct_connections(self) -> bool:
        grpc_port = int(self.address.rpartition(":")[2])
        return any(each.raddr and each.laddr.port != grpc_port for each in self.server.net_connections("tcp"))

    def was_away_since(self, epoch: int) -> bool:
        return epoch != self.epoch or epoch % 2 == 1

    def logged(self) -> str:
        return self._log.read_text()

    def _start_server(self) -> None:
        flags = f"--memory {MEMORY_BYTES} --lease 4 --grace 1 --shared-memory --writable --log-level warning".split()
        flags += ["--listen", self.address, "--listen", self.unix_address]
        flags += ["--data-root", str(self.data_root), "--state-dir", str(self.state_dir)]
        self._running.close()  # The last server's pipe would look like a leak in the client.
        self.address, self.server = self._running.enter_context(
            listening("clsched", "serve", *flags, stderr=self._stderr)
        )
