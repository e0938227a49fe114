"""The commands that move tensors between files and a server."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clsched.cli.options import Json, Key, Raw, Remote, with_options, with_remote
from clsched.cli.process import limit_arenas
from clsched.cli.readers import lone, name_of, note_warnings, open_input, open_tensor, several, tensor_of
from clsched.cli.steps import Steps, attrs_after
from clsched.cli.terminal import note, printable, progress_bar, show, show_json, table
from clsched.errors import InvalidArgument, NotFound, brief
from clsched.formats import stem
from clsched.formats.writers import WRITTEN, check_writable, write
from clsched.graph.expression import Expression
from clsched.images import Labelled
from clsched.labels import KEY, axes_json, describe_axes
from clsched.limits import format_size
from clsched.tensor import Array, native_dtype
from clsched_client import sync

_READ = ".npy, .npz, safetensors or a picture; with clsched[formats], NIfTI, TIFF, Zarr or its URL, HDF5, MRC, DICOM."
Input = Annotated[str, Argument(help=_READ)]
Output = Annotated[Path, Option("--output", "-o", help=f"{WRITTEN}.")]
_NAME_HELP = "A tensor's name, or a group's: model or model/ for model/..., and mod* for all that begin so."
Name = Annotated[str, Argument(help=_NAME_HELP)]
Group = dict[str, sync.Tensor]

_SAVING_ARENAS = 1  # Pieces pass from thread to thread, and over a long result each would come to keep its own.


@with_remote(embedded=True)
@with_options(steps=Steps)
def run(remote: Remote, steps: Steps, file: Input, output: Output, key: Key = None, raw: Raw = False) -> None:
    """Slice, reduce, convert and permute a file's tensor. Runs an embedded server unless --server is given."""
    if remote.address is not ...:  # An embedded server has many busy threads, which need their own arenas.
        limit_arenas(_SAVING_ARENAS)
    reader = open_tensor(file, key, raw=raw)
    key = key or str(reader.attrs.get(KEY, "tensor"))
    # The draft runs nothing. It finds mistakes before a device takes its seconds to open, and follows the labels.
    whole = sync.Tensor(None, Expression(reader.info, labels=reader.axes))
    draft = (steps := steps.for_attrs(reader.attrs)).apply(whole)
    attrs = attrs_after(reader.attrs, draft)
    check_writable(output, {key: Labelled(draft, draft.axes, attrs)})
    with remote.connect() as client:
        _save(client, output, {key: Labelled(steps.apply(tensor_of(client, reader)), draft.axes, attrs)})


@with_remote(embedded=False)
def put(
    remote: Remote,
    file: Input,
    name: Annotated[str | None, Option(help="By default, the file's name without its extension.")] = None,
    key: Key = None,
    replace: Annotated[bool, Option("--replace", help="Take the name from a tensor that has it.")] = False,
    ttl: Annotated[float | None, Option(help="Seconds until it is deleted.")] = None,
    device: Annotated[str | None, Option(help="A device's number, kind or name.")] = None,
    open_: Annotated[bool, Option("--open", help="The tensor stays in this file under the data root.")] = False,
    raw: Raw = False,
) -> None:
    """Make a file's tensor resident. Without --key, a file's several tensors are named NAME/KEY."""
    if open_:
        with remote.connect() as client, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            tensor = client.open(
                file, key, raw=raw, name=name or stem(Path(file)), replace=replace, ttl=ttl, device=device
            )
        for warning in caught:
            note(str(warning.message))
        _print_kept([tensor])
        return
    contents, name = open_input(file, raw=raw), name or stem(Path(name_of(file)))
    group = several(contents, key)
    prefix, readers = (f"{name.removesuffix('/')}/", group) if group else ("", {name: lone(contents, key)})
    for reader in readers.values():
        note_warnings(reader)
    with remote.connect() as client, progress_bar(name) as progress:
        tensors = {key: tensor_of(client, reader) for key, reader in readers.items()}
        kept = client.keep(tensors, prefix=prefix, replace=replace, ttl=ttl, device=device, progress=progress)
        if prefix and (others := sorted({t.name or "" for t in client.tensors(prefix)} - {prefix + k for k in kept})):
            note(f"the group also has {len(others)} tensors that are not from this file: {brief(others)}")
    _print_kept(list(kept.values()))


def _print_kept(tensors: list[sync.Tensor]) -> None:
    for tensor in tensors:
        print(f"{printable(tensor.name or '')}: {tensor.dtype}{list(tensor.shape)}, {format_size(tensor.nbytes)}")


@with_remote(embedded=False)
@with_options(steps=Steps)
def get(remote: Remote, steps: Steps, name: Name, output: Output) -> None:
    """Write a resident tensor, a part of it, or a group of tensors to a file."""
    limit_arenas(_SAVING_ARENAS)
    with remote.connect() as client:
        found = _find(client, name, client.snapshot)
        sources = found if isinstance(found, dict) else {str(found.attrs.get(KEY, name)): found}
        spared, results = _whole_numbers(sources, steps), {}
        for key, tensor in sources.items():
            try:
                own = (dataclasses.replace(steps, dtype=None) if key in spared else steps).for_attrs(tensor.attrs)
                results[key] = own.apply(tensor)
            except InvalidArgument as error:
                raise (error.within(brief(key)) if sources is found else error) from None
        if any(tensor.quantization for tensor in results.values()):
            note("the values are as stored, and the file cannot say that they are quantized; --dtype gives real ones")
        attrs = {key: attrs_after(source.attrs, results[key]) for key, source in sources.items()}
        _save(client, output, {key: Labelled(result, result.axes, attrs[key]) for key, result in results.items()})


@with_remote(embedded=False)
def ls(
    remote: Remote, prefix: Annotated[str, Argument(help="Only those whose names begin so.")] = "", json: Json = False
) -> None:
    """List the named tensors."""
    with remote.connect() as client:
        held = client.tensors(prefix.removesuffix("*"))
    if json:
        show_json(list(map(_facts, held)))
        return
    headings = "name", "dtype", "shape", "size", "server", "device", "axes"
    rows = [
        (t.name, t.dtype, [*t.shape], format_size(t.nbytes), t.server, t.device, describe_axes(t.axes), _origin(t))
        for t in held
    ]
    count = len(headings) + any(row[-1] for row in rows)
    show(table((*headings, "derived from")[:count], [row[:count] for row in rows]))


def _origin(tensor: sync.Tensor) -> str:
    return "" if tensor.made_from is None else ", ".join(tensor.made_from) or "unnamed or private inputs"


def _facts(tensor: sync.Tensor) -> dict[str, object]:
    facts = {
        name: getattr(tensor, name) for name in ("name", "dtype", "shape", "nbytes", "server", "device", "made_from")
    }
    return facts | {"dtype": str(tensor.dtype), "axes": axes_json(tensor.axes)}


@with_remote(embedded=False)
def rm(remote: Remote, names: Annotated[list[str], Argument(help=_NAME_HELP)]) -> None:
    """Delete named tensors, or groups of them. If one does not exist, none is deleted."""
    with remote.connect() as client:
        found = [_find(client, name, lambda start: {t.name or "": t for t in client.tensors(start)}) for name in names]
        client.delete([tensor for each in found for tensor in (each.values() if isinstance(each, dict) else [each])])


def _find(client: sync.Client, name: str, group: Callable[[str], Group]) -> sync.Tensor | Group:
    """The tensor with that name, or else a group. `model` never stands for `model2/bias`, so that `rm` is safe."""
    try:
        return client.get(name)
    except NotFound:
        prefix = f"{name}/" if name[-1].isalnum() else name.removesuffix("*")
        if found := group(prefix):
            return found
        if others := client.tensors(name):
            advice = f"{brief(name + '*')} means the {len(others)} that begin so"
            raise NotFound(f"no tensor or group is named {brief(name)}; {advice}", "NO_SUCH_TENSOR") from None
        raise


def _whole_numbers(tensors: Group, steps: Steps) -> set[str]:
    """The keys of the indices and masks that a checkpoint has among its weights, if a cast would round them."""
    keys = {key for key, tensor in tensors.items() if tensor.dtype.kind in "biu" and not tensor.quantization}
    if not steps.dtype or steps.computes or native_dtype(steps.dtype).kind in "biu" or len(keys) in (0, len(tensors)):
        return set()
    note(f"--dtype leaves the integers and bools among floats as they are: {brief(sorted(keys))}")
    return keys


def _save(client: sync.Client, output: Path, tensors: Mapping[str, Labelled]) -> None:
    def fill(values: Group, out: dict[str, Array], release: Callable[[int, int], None]) -> None:
        with progress_bar(output.name) as draw:
            client.read(values, out=out, progress=lambda *counts: [tell(*counts) for tell in (release, draw)])

    for key, info in write(output, tensors, note, fill).items():
        print(f"{printable(str(output) if len(tensors) == 1 else key)}: {info.dtype}{list(info.shape)}")
