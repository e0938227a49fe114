"""Logs as JSON lines on standard error. JSON's escapes keep whatever a client wrote from acting on a terminal."""

import atexit
import json
import logging
import os
import queue
import threading
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from typing import Any

_STANDARD = {*vars(logging.makeLogRecord({})), "message"}
_MAX_WAITING = 10_000


class _Handler(QueueHandler):
    """Drops lines rather than let a full pipe stop the event loop."""

    queue: queue.SimpleQueue[str]

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            entry["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self.queue.qsize() < _MAX_WAITING:
            self.queue.put(json.dumps(entry, default=str) + "\n")


class _Writer(QueueListener):
    """A StreamHandler, sys.stderr and the usual `stop` would each keep the process from exiting past a full pipe."""

    def handle(self, record: Any) -> None:
        if isinstance(record, threading.Event):
            record.set()
            return
        data = record.encode()
        while data:
            data = data[os.write(2, data) :]

    def stop(self) -> None:
        self.queue.put_nowait(written := threading.Event())
        written.wait(timeout=1)


def configure(level: str) -> None:
    writer = _Writer(queue.SimpleQueue())
    writer.start()
    atexit.register(writer.stop)
    logging.basicConfig(level=logging.WARNING, handlers=[_Handler(writer.queue)], force=True)
    logging.getLogger("clsched").setLevel(level.upper())
    logging.captureWarnings(True)
