"""The commands that move tensors between files and a server."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clsched.cli.options import with_options
from clsched.cli.readers import Box, open_all, open_one
from clsched.cli.remote import Remote, with_remote
from clsched.cli.steps import Steps
from clsched.cli.terminal import printable, progress_bar, show, table
from clsched.cli.writers import check_writable, write
from clsched.graph.expression import Expression
from clsched.limits import format_size
from clsched.ops.selection import IndexItem
from clsched.ops.slicing import spelled_out
from clsched.store.formats import choose
from clsched.tensor import Shape
from clsched_client import sync

Input = Annotated[Path, Argument(help=".npy or .safetensors; with the formats extra, NIfTI, TIFF or Zarr.")]
Output = Annotated[Path, Option("--output", "-o", help=".npy, .safetensors or, for a plane, .png.")]
Key = Annotated[str | None, Option(help="Which of the file's tensors.")]


@with_remote(embedded=True)
@with_options(steps=Steps)
def run(remote: Remote, steps: Steps, file: Input, output: Output, key: Key = None) -> None:
    """Slice, reduce, convert and permute a file's tensor. Runs an embedded server unless --server is given."""
    stored = open_one(file, key)
    whole, items = sync.Tensor(None, Expression(stored.info)), steps.items
    draft = steps.after_index(whole[items])
    check_writable(output, draft.shape, draft.dtype)  # before a device takes its seconds to open
    # A small part is cut out on the host, so that only what is wanted is read and sent.
    box, items = _cut_out(items, whole.shape) if 4 * whole[items].size < whole.size else ((), items)
    with remote.connect() as client:
        source = client.tensor(stored.read_for(client, box))
        _save(steps.after_index(source[items]), output, key)


@with_remote(embedded=False)
def put(
    remote: Remote,
    file: Input,
    name: Annotated[str | None, Option(help="By default, the file's name without its extension.")] = None,
    key: Key = None,
    replace: Annotated[bool, Option("--replace", help="Take the name from a tensor that has it.")] = False,
    ttl: Annotated[float | None, Option(help="Seconds until it is deleted.")] = None,
    device: Annotated[str | None, Option(help="A device's number, kind or name.")] = None,
) -> None:
    """Make a file's tensor resident. Without --key, a file's several tensors are named NAME/KEY."""
    name = name or Path(file.name[:-3] if file.name.lower().endswith(".gz") else file.name).stem
    found = open_all(file)
    several = key is None and len(found) > 1
    named = {f"{name}/{k}": one for k, one in found.items()} if several else {name: choose(found, key, file.name)}
    with remote.connect() as client:
        for name, stored in named.items():
            array = stored().read_for(client)
            with progress_bar(name) as progress:
                tensor = client.put(array, name=name, replace=replace, ttl=ttl, device=device, progress=progress)
            print(f"{printable(name)}: {tensor.dtype}{list(tensor.shape)}, {format_size(tensor.nbytes)}")


@with_remote(embedded=False)
@with_options(steps=Steps)
def get(remote: Remote, steps: Steps, name: str, output: Output) -> None:
    """Write a resident tensor, or a part of it, to a file."""
    with remote.connect() as client:
        _save(steps.after_index(client.get(name)[steps.items]), output, name)


@with_remote(embedded=False)
def ls(remote: Remote) -> None:
    """List the named tensors."""
    with remote.connect() as client:
        rows = [(t.name, t.dtype, list(t.shape), format_size(t.nbytes), t.server, t.device) for t in client.tensors()]
    show(table(("name", "dtype", "shape", "size", "server", "device"), rows))


@with_remote(embedded=False)
def rm(remote: Remote, names: list[str]) -> None:
    """Delete named tensors. If one does not exist, none is deleted."""
    with remote.connect() as client:
        for tensor in [client.get(name) for name in names]:
            tensor.delete()


def _cut_out(items: tuple[IndexItem, ...], shape: Shape) -> tuple[Box, tuple[IndexItem, ...]]:
    """A valid index in two steps: a box with just its elements, and what is left to do to that."""
    box: list[slice] = []
    rest: list[IndexItem] = []
    for item in spelled_out(items, len(shape)):
        if item is None:
            rest.append(None)
        elif isinstance(span := range(shape[len(box)])[item], int):
            box.append(slice(span, span + 1))
            rest.append(0)
        else:
            low, high = sorted((span[0], span[-1])) if span else (0, -1)
            box.append(slice(low, high + 1, abs(span.step)))
            rest.append(slice(None, None, 1 if span.step > 0 else -1))
    return tuple(box), tuple(rest)


def _save(tensor: sync.Tensor, output: Path, key: str | None) -> None:
    check_writable(output, tensor.shape, tensor.dtype)
    with progress_bar(output.name) as progress:
        result = tensor.read(progress=progress)
    write(output, result, key or "tensor")
    print(f"{printable(str(output))}: {result.dtype}{list(result.shape)}")
