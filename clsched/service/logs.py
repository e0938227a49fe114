"""Logs as JSON lines on standard error. JSON's escapes keep whatever a client wrote from acting on a terminal."""

import atexit
import json
import logging
import os
import queue
import threading
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message"}
_MAX_WAITING = 10_000


class _Handler(logging.Handler):
    """Writes from its own thread, and drops lines rather than let a full pipe stop the event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._writer = threading.Thread(target=self._write, name="clsched-log", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            entry["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self._lines.qsize() < _MAX_WAITING:
            self._lines.put(json.dumps(entry, default=str) + "\n")

    def _write(self) -> None:
        with os.fdopen(2, "w", buffering=1, closefd=False) as stream:  # not sys.stderr, whose lock is needed at exit
            while line := self._lines.get():
                stream.write(line)

    def _finish(self) -> None:
        self._lines.put(None)
        self._writer.join(timeout=1)


def configure(level: str) -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_Handler()], force=True)
    logging.getLogger("clsched").setLevel(level.upper())
    logging.captureWarnings(True)
