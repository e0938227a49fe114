"""The HTTP port for metrics. It has no authentication, so it bounds connections as prometheus_client's does not."""

import contextlib
import logging
import socket
import socketserver
import sys
import threading
import time
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 32
_ACCEPT_PAUSE_SECONDS = 0.5


class _Handler(MetricsHandler):
    timeout = 10

    def do_GET(self) -> None:
        try:
            super().do_GET()
        except ValueError:
            self.send_error(400, "The URL or a header is malformed")


class MetricsPort(socketserver.ThreadingTCPServer):
    """It has a thread for each connection, so it answers even while the event loop is held up."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, registry: CollectorRegistry) -> None:
        super().__init__(listener.getsockname(), _Handler.factory(registry), bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._connections: list[socket.socket] = []  # The oldest is first.
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, name="clsched-metrics", daemon=True).start()

    def close(self) -> None:
        """Blocks."""
        self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            connection, address = super().get_request()
        except OSError:  # Out of descriptors, the listener stays readable, and the thread would spin on it.
            time.sleep(_ACCEPT_PAUSE_SECONDS)
            raise
        with self._lock:
            self._connections.append(connection)
            # The oldest gives way, so that idle connections cannot keep a scraper out. Its thread then ends.
            if len(self._connections) > _MAX_CONNECTIONS:
                with contextlib.suppress(OSError):
                    self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        return connection, address

    def close_request(self, request: Any) -> None:
        with self._lock, request, contextlib.suppress(ValueError):
            self._connections.remove(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Otherwise the caller has only left.
            log.exception("a request for metrics failed")
