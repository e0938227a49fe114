"""The commands that move tensors between files and a server."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clsched.cli.readers import read_all, read_one
from clsched.cli.remote import Remote, with_remote
from clsched.cli.terminal import printable, progress_bar, show, table
from clsched.cli.writers import check_writable, write
from clsched.errors import InvalidArgument, brief
from clsched.limits import format_size
from clsched.ops import Index
from clsched.store.formats import choose
from clsched_client import sync
from clsched_client._leaves import borrowed

Input = Annotated[Path, Argument(help=".npy or .safetensors; with the formats extra, NIfTI, TIFF or Zarr.")]
Output = Annotated[Path, Option("--output", "-o", help=".npy, .safetensors or, for a plane, .png.")]
Key = Annotated[str | None, Option(help="Which of the file's tensors.")]
IndexText = Annotated[str | None, Option(help='A NumPy index, such as "::2, :, ::-1". Applied first.')]
Axes = Annotated[str | None, Option(help="Axes, such as 2,0,1. Applied second.")]
Sizes = Annotated[str | None, Option(help="Sizes, such as 8,-1. Applied last.")]
Pattern = Annotated[str | None, Option(help='For the last two, einops: "n (h a) c -> n c h a, a=2".')]


@with_remote(embedded=True)
def run(
    remote: Remote,
    file: Input,
    output: Output,
    key: Key = None,
    index: IndexText = None,
    permute: Axes = None,
    reshape: Sizes = None,
    rearrange: Pattern = None,
) -> None:
    """Slice, permute and reshape a file's tensor. Runs an embedded server unless --server is given."""
    array = read_one(file, key)
    draft = _transformed(sync.Tensor(None, borrowed(array)), index, permute, reshape, rearrange)
    check_writable(output, draft.shape, draft.dtype)  # before a device takes its seconds to open
    with remote.connect() as client:
        # Indexing is a view here too, and then only what is wanted is read and sent.
        part = array if index is None else array[*(items := Index.parse(index).items), *[...] * (... not in items)]
        source, index = (part, None) if 4 * part.size < array.size else (array, index)
        _save(_transformed(client.tensor(source), index, permute, reshape, rearrange), output, key)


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
    readers = read_all(file)
    several = key is None and len(readers) > 1
    named = {f"{name}/{k}": read for k, read in readers.items()} if several else {name: choose(readers, key, file.name)}
    with remote.connect() as client:
        for name, read in named.items():
            with progress_bar(name) as progress:
                tensor = client.put(read(), name=name, replace=replace, ttl=ttl, device=device, progress=progress)
            print(f"{printable(name)}: {tensor.dtype}{list(tensor.shape)}, {format_size(tensor.nbytes)}")


@with_remote(embedded=False)
def get(
    remote: Remote,
    name: str,
    output: Output,
    index: IndexText = None,
    permute: Axes = None,
    reshape: Sizes = None,
    rearrange: Pattern = None,
) -> None:
    """Write a resident tensor, or a part of it, to a file."""
    with remote.connect() as client:
        _save(_transformed(client.get(name), index, permute, reshape, rearrange), output, name)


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


def _transformed(
    tensor: sync.Tensor, index: str | None, permute: str | None, reshape: str | None, rearrange: str | None
) -> sync.Tensor:
    if rearrange is not None and (permute, reshape) != (None, None):
        raise InvalidArgument("give --rearrange, or --permute and --reshape, but not both")
    if index is not None:
        tensor = tensor[Index.parse(index).items]
    if permute is not None:
        tensor = tensor.permute(_integers("--permute", permute))
    if reshape is not None:
        tensor = tensor.reshape(_integers("--reshape", reshape))
    if rearrange is not None:
        pattern, *settings = rearrange.split(",")
        sizes = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", setting) for setting in settings]
        if not all(sizes):
            raise InvalidArgument(f"--rearrange: write each size after the pattern as name=2, not {brief(settings)}")
        tensor = tensor.rearrange(pattern, **{size[1]: int(size[2]) for size in sizes if size})
    return tensor


def _integers(option: str, text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise InvalidArgument(f"{option}: {brief(text)} is not a list of integers, such as 2,0,1") from None


def _save(tensor: sync.Tensor, output: Path, key: str | None) -> None:
    check_writable(output, tensor.shape, tensor.dtype)
    with progress_bar(output.name) as progress:
        result = tensor.read(progress=progress)
    write(output, result, key or "tensor")
    print(f"{printable(str(output))}: {result.dtype}{list(result.shape)}")
