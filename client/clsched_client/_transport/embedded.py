"""A server inside the client's process. It is the real one, on a private Unix socket."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from importlib.util import find_spec
from pathlib import Path

from clsched import memfd
from clsched.errors import Unavailable
from clsched.limits import Limits, parse_size

_FOREVER = 10**9  # the server shares the client's loop, so a pause says nothing about whether the client lives


@contextlib.asynccontextmanager
async def embedded_server() -> AsyncIterator[str]:
    """Gives its address. It heeds CLSCHED_DEVICE, CLSCHED_MEMORY and CLSCHED_DATA_ROOT."""
    if not find_spec("clsched.service"):
        cause = "an embedded server needs the full clsched package, and this is the client alone"
        cure = "run `pip uninstall clsched-client` and then `pip install .` at the root of clsched's repository"
        raise Unavailable(f"{cause}. Give connect a server's address, or {cure}", "NO_SERVER_PACKAGE")
    from clsched.service.server import serve
    from clsched.service.settings import Settings

    memory = os.environ.get("CLSCHED_MEMORY")
    parent = "/tmp" if len(tempfile.gettempdir()) > 60 else None  # a socket's path must be short
    directory = Path(tempfile.mkdtemp(prefix="clsched-", dir=parent))
    try:
        settings = Settings(
            listen=(f"unix:{directory}/socket",),
            direct=f"unix:{directory}/direct",
            device=os.environ.get("CLSCHED_DEVICE") or None,
            memory=parse_size(memory) if memory else None,
            data_root=Path(os.environ.get("CLSCHED_DATA_ROOT", ".")).absolute(),
            writable=True,
            stores=dict(each.partition("=")[::2] for each in os.environ.get("CLSCHED_STORE", "").split(",") if each),
            shared_memory=memfd.AVAILABLE,
            lease_seconds=_FOREVER,
            grace_seconds=0,
            limits=Limits(stall_seconds=_FOREVER),
        )
        async with serve(settings) as server:
            yield server.addresses[0]
    finally:
        shutil.rmtree(directory, ignore_errors=True)
