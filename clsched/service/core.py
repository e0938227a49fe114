"""What all of a server's calls share."""

from dataclasses import dataclass, field

from clsched.endpoints.stream import Streams
from clsched.engine.engine import Engine
from clsched.engine.job import Job
from clsched.errors import PermissionDenied
from clsched.limits import Limits
from clsched.service.direct_port import DirectPort
from clsched.service.metrics import Metrics
from clsched.service.shared_memory import SharedMemory
from clsched.service.spin import Spinner
from clsched.store.clients import Client
from clsched.store.files import DataRoot
from clsched.wire.pacer import Pacer


@dataclass
class Core:
    """Owned by the event loop's thread."""

    engine: Engine
    limits: Limits
    files: DataRoot
    spinner: Spinner
    pacer: Pacer
    direct: DirectPort
    shared: SharedMemory | None = None
    metrics: Metrics | None = None
    streaming: dict[tuple[Client, int], tuple[Job, Streams]] = field(default_factory=dict)
    """The unfinished jobs of Pipeline calls whose chunks come in other calls, by client and job id."""

    def shared_memory(self) -> SharedMemory:
        if self.shared is None:
            raise PermissionDenied("this server shares no memory; start it with --shared-memory", "NO_SHARED_MEMORY")
        return self.shared
