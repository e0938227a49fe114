"""`clsched demo`: the main job, from start to end."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from clsched.cli.options import Key, Remote, with_remote
from clsched.cli.readers import open_tensor, tensor_of
from clsched.cli.terminal import note, printable
from clsched.errors import Internal, InvalidArgument
from clsched.formats import Reader
from clsched.formats.picture import to_bytes
from clsched.formats.writers import check_writable, write
from clsched.images import Labelled
from clsched.limits import format_size
from clsched.tensor import Array

# A head of nested ellipsoids: each is its centre, its radii and its brightness.
_PHANTOM = (
    ((0, 0, 0), (0.72, 0.92, 0.82), 900),
    ((0, 0, 0), (0.67, 0.87, 0.77), 150),
    ((0, 0, 0.04), (0.63, 0.82, 0.69), 450),
    ((0, -0.04, 0.08), (0.48, 0.64, 0.5), 620),
    ((-0.13, 0, 0.05), (0.09, 0.34, 0.15), 80),
    ((0.13, 0, 0.05), (0.09, 0.3, 0.13), 80),
    ((0, 0.5, 0.05), (0.1, 0.1, 0.12), 1000),
    ((0, -0.1, -0.5), (0.12, 0.16, 0.36), 700),
)


@with_remote(embedded=True)
def demo(
    remote: Remote,
    file: Annotated[str | None, Argument(help="A volume. By default, a synthetic head.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The picture.")] = Path("clsched-demo.png"),
    key: Key = None,
) -> None:
    """Upload a volume, read three orthogonal planes, check them against NumPy, and draw them."""
    stored = None if file is None else open_tensor(file, key)
    if stored and (stored.info.ndim < 3 or not stored.info.size):
        raise InvalidArgument(f"the demo needs a volume with three axes or more, and this is {stored.info}")
    check_writable(output, {"tensor": Labelled(np.zeros((1, 1), np.uint8), (None, None), {})})
    planes = []
    with remote.connect() as client:
        source = tensor_of(client, stored) if stored else client.tensor(array := phantom())
        first, start = (0,) * (source.ndim - 3), time.perf_counter()
        volume = source[:, :, :, *first].keep()
        milliseconds, device = 1000 * (time.perf_counter() - start), client.devices()[volume.device or 0]
        print(f"uploaded {volume.dtype}{list(volume.shape)}, {format_size(volume.nbytes)}, in {milliseconds:.1f} ms")
        print(f"device: {printable(device.name)} ({device.kind})")
        for axis in range(3):
            index = tuple(size // 2 if a == axis else slice(None) for a, size in enumerate(volume.shape))
            start = time.perf_counter()
            planes.append(volume[index].T[::-1].read(priority="high"))
            milliseconds = 1000 * (time.perf_counter() - start)
            expected = _part(stored, (*index, *first)) if stored else array[index]
            if planes[-1].tobytes() != expected.T[::-1].astype(volume.dtype).tobytes():
                raise Internal(f"the plane across axis {axis} differs from NumPy's")
            text = ", ".join(":" if isinstance(item, slice) else str(item) for item in index)
            print(f"volume[{text}].T[::-1]: {list(planes[-1].shape)} in {milliseconds:.2f} ms, equal to NumPy's")
    height = max(map(len, planes))
    margins = [(((height - len(p)) // 2, (height - len(p) + 1) // 2), (2, 2)) for p in planes]
    picture = np.hstack([np.pad(to_bytes(plane), margin) for plane, margin in zip(planes, margins, strict=True)])
    write(output, {"tensor": Labelled(picture, (None, None), {})}, note)
    print(f"wrote {printable(str(output))}")


def _part(stored: Reader, index: tuple[int | slice, ...]) -> Array:
    spans = (range(size)[item] for size, item in zip(stored.info.shape, index, strict=True))
    box = tuple(span if isinstance(span, range) else range(span, span + 1) for span in spans)
    return stored.read(box)[tuple(item if isinstance(item, slice) else 0 for item in index)]


def phantom() -> Array:
    axes = np.ogrid[-1:1:224j, -1:1:256j, -1:1:240j]
    volume = np.zeros([axis.size for axis in axes], np.uint16)
    for centre, radii, brightness in _PHANTOM:
        x, y, z = (np.square((axis - c) / r, dtype=np.float32) for axis, c, r in zip(axes, centre, radii, strict=True))
        volume[x + y < 1 - z] = brightness
    return volume
