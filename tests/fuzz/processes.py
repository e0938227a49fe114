"""The processes under test, with every port that they can have."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from tests.fuzz.fixtures import write_files
from tests.fuzz.session import HOST, TENANT, TOKEN, Ports
from tests.support.processes import Served, listening, server

STALL_SECONDS = 2
_LIMITS = f"--limit stall_seconds={STALL_SECONDS} --limit tenant_disk_bytes=256MiB"
_FLAGS = f"--memory 64MiB --shared-memory {_LIMITS} --log-level info"


@contextlib.contextmanager
def processes(folder: Path) -> Iterator[tuple[Served, Served, Ports, str]]:
    """Gives the server, the web process, their ports and the web's secret. A warning in their log is a failure."""
    write_files(folder / "data" / TENANT)
    (folder / "tokens").write_text(f"{TENANT} {TOKEN} publish=true")
    flags = [*_FLAGS.split(), f"--health={HOST}:0", f"--metrics={HOST}:0", f"--token-file={folder}/tokens"]
    flags += [f"--data-root={folder}/data", f"--state-dir={folder}/state", "--writable"]
    web = "clsched", "web", f"--token={TOKEN}", f"--listen={HOST}:0"
    with (
        (log := folder / "log").open("a") as stream,
        server(*flags, stderr=stream) as served,
        listening(*web, f"--server={served.address}", stderr=stream) as pages,
    ):
        try:
            addresses = served.address, _logged_address(log, "health"), _logged_address(log, "metrics")
            url = urlsplit(pages.address)
            ports = Ports(*(int(address.rpartition(":")[2]) for address in addresses), url.port)
            yield served, pages, ports, url.path.rstrip("/")
        finally:
            for each in (served, pages):  # One that hangs would not heed SIGTERM.
                each.process.kill()
            print(*(complaints := [line for line in _lines(log) if not _is_info(line)]), sep="\n")
    assert not complaints, "the server or the web process logged a warning, or a line that is not JSON"


def _logged_address(log: Path, name: str) -> str:
    """A thread writes the log, so its lines can come after `listening`."""
    while not (found := [line for line in _lines(log) if f'"serving {name}"' in line]):
        time.sleep(0.01)
    return json.loads(found[0])["address"]


def _lines(log: Path) -> list[str]:
    """Only whole lines."""
    return log.read_text().split("\n")[:-1]


def _is_info(line: str) -> bool:
    try:
        return json.loads(line)["level"] == "info" and TOKEN not in line
    except ValueError:
        return False
