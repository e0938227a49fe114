"""Tables and progress bars. Whatever comes from a server or a file is shown as plain text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn
from rich.table import Column, Table
from rich.text import Text

_PIPE_WIDTH = 10_000  # so that a script sees each row whole, on one line


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(text: str) -> None:
    """Tells of something that the user may not expect, though the command goes on."""
    print(f"clsched: {printable(text)}", file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def show(content: RenderableType) -> None:
    Console(width=None if Console().is_terminal else _PIPE_WIDTH).print(content)


def show_json(content: object) -> None:
    """On one line, and all in ASCII. Dataclasses become objects."""
    print(json.dumps(content, default=vars), flush=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a `progress` callback. Shows nothing unless standard error is a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(True), TransferSpeedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(printable(label), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
