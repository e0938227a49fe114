"""`clsched backup`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clsched.cli.terminal import printable, progress_bar
from clsched.limits import format_size


def backup(
    state: Annotated[Path, Argument(help="A state directory. Its server may be running.")],
    dest: Annotated[Path, Argument(help="A new or empty folder, or an earlier backup of the same directory.")],
    verify: Annotated[bool, Option("--verify", help="Also check what DEST has, and copy damaged files again.")] = False,
) -> None:
    """Copy a state directory as it is at one instant. To restore, start a server on the copy."""
    from clsched.store.backup import back_up  # The other commands start sooner without the store.

    with progress_bar(dest.name) as progress:
        tensors, nbytes, copied = back_up(state, dest, progress, verify=verify)
    count = f"{tensors} tensor{'s' * (tensors != 1)}"
    print(f"{printable(str(dest))}: {count} in {format_size(nbytes)}, of which {format_size(copied)} were new")
