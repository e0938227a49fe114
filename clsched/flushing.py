"""Getting what has been written onto the disk."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Blocks until a file's bytes, or the names in a folder, are durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
