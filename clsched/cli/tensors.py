"""The commands that move tensors between files and a server."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from clsched.cli.options import with_options
from clsched.cli.readers import check_fits, device_memory, read_part
from clsched.cli.remote import Remote, with_remote
from clsched.cli.steps import Steps
from clsched.cli.terminal import note, printable, progress_bar, show, table
from clsched.cli.writers import Labelled, check_writable, write
from clsched.errors import AlreadyExists, brief
from clsched.formats import Reader, open_file, stem
from clsched.graph.expression import Expression
from clsched.labels import Attrs, Axes, Axis
from clsched.limits import Limits, format_size
from clsched.tensor import TensorInfo
from clsched_client import sync

Input = Annotated[
    Path, Argument(help=".npy, .npz, safetensors or a picture; with the formats extra, NIfTI, TIFF, Zarr, HDF5 or MRC.")
]
Output = Annotated[
    Path, Option("--output", "-o", help=".npy, .npz, .safetensors, .zarr, .ome.zarr, .ome.tif or, for a plane, .png.")
]
Key = Annotated[str | None, Option(help="Which of the file's tensors.")]

_NOTED_MEMBERS = 20


@with_remote(embedded=True)
@with_options(steps=Steps)
def run(remote: Remote, steps: Steps, file: Input, output: Output, key: Key = None) -> None:
    """Slice, reduce, convert and permute a file's tensor. Runs an embedded server unless --server is given."""
    reader, key = open_file(file).one(key), key or "tensor"
    # The draft runs nothing. It finds mistakes before a device takes its seconds to open, and follows the labels.
    whole = sync.Tensor(None, Expression(reader.info, labels=reader.axes))
    draft = steps.after_index(whole[steps.items])._expression  # noqa: SLF001
    check_writable(output, {key: draft.info})
    attrs = _still_true(reader, draft, steps)
    with remote.connect() as client:
        source = client.tensor(read_part(reader, device_memory(client), steps.items))
        with progress_bar(output.name) as progress:
            result = steps.after_index(source).read(progress=progress)
    _save(output, {key: Labelled(result, draft.axes, attrs)})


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
    contents, name = open_file(file), name or stem(file)
    found = contents.all() if key is None else {}
    if key is None:
        for error in itertools.islice(contents.refused.values(), _NOTED_MEMBERS):
            note(f"left out {error}")
        if (more := len(contents.refused) - _NOTED_MEMBERS) > 0:
            note(f"left out {more} more")
    readers = {f"{name}/{k}": one for k, one in found.items()} if len(found) > 1 else {name: contents.one(key)}
    with remote.connect() as client:
        for tensor in _put_all(client, readers, replace=replace, ttl=ttl, device=device):
            print(f"{printable(tensor.name or '')}: {tensor.dtype}{list(tensor.shape)}, {format_size(tensor.nbytes)}")


@with_remote(embedded=False)
@with_options(steps=Steps)
def get(remote: Remote, steps: Steps, name: str, output: Output) -> None:
    """Write a resident tensor, or a part of it, to a file."""
    with remote.connect() as client:
        tensor = steps.after_index(client.get(name)[steps.items])
        check_writable(output, {name: TensorInfo(tensor.shape, tensor.dtype)})
        with progress_bar(output.name) as progress:
            result = tensor.read(progress=progress)
    _save(output, {name: Labelled(result, (None,) * result.ndim, {})})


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


def _put_all(client: sync.Client, readers: Mapping[str, Reader], **options: Any) -> list[sync.Tensor]:
    """Several tensors go up unnamed and are named only when all are there, so that a failure leaves none behind."""
    memory, several = device_memory(client), len(readers) > 1
    for reader in readers.values():
        check_fits(reader, reader.info.nbytes, memory)
    if several and not options["replace"] and (taken := readers.keys() & {t.name for t in client.tensors()}):
        raise AlreadyExists(f"a tensor is already named {brief(min(taken))}; give --replace to take the name")
    by_server: dict[str | None, dict[str, sync.Tensor]] = {}
    for name, reader in readers.items():
        with progress_bar(name) as progress:
            given = {"device": options["device"]} if several else {"name": name, **options}
            tensor = client.put(read_part(reader, memory), progress=progress, **given)
        if not several:
            return [tensor]
        by_server.setdefault(tensor.server, {})[name] = tensor
    named = []
    for tensors in by_server.values():
        names, most = list(tensors), Limits().graph_nodes
        for batch in (names[start : start + most] for start in range(0, len(names), most)):
            named += client.keep([tensors[name] for name in batch], batch, **options)
    return named


def _still_true(reader: Reader, result: Expression, steps: Steps) -> Attrs:
    """The file's attrs that hold for the result too."""
    attrs = dict(reader.attrs)
    if (result.info.shape, result.axes) != (reader.info.shape, reader.axes):
        attrs.pop("affine", None)
    if _channels(reader.info, reader.axes) != _channels(result.info, result.axes):
        attrs.pop("channels", None)
    if steps.computes and attrs.pop("palette", None):
        note(f"{reader.name} holds indices into a palette, and the result is computed from those, not from the colours")
        attrs.pop("photometric", None)
    return attrs


def _channels(info: TensorInfo, axes: Axes) -> list[tuple[int, Axis]]:
    return [(size, axis) for size, axis in zip(info.shape, axes, strict=True) if axis and axis.name == "c"]


def _save(output: Path, tensors: Mapping[str, Labelled]) -> None:
    for key, array in write(output, tensors).items():
        print(f"{printable(str(output) if len(tensors) == 1 else key)}: {array.dtype}{list(array.shape)}")
