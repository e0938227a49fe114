"""The tensors and the files that requests refer to."""

from pathlib import Path

import ml_dtypes
import numpy as np

from clsched_client import Axis, Client, Quantization
from tests.support.arrays import noise

RESIDENT, OUTSIDE = "fuzz", "outside.npy"
FILES = {"fuzz.npy": noise((2, 6, 4), "u2", 1).T, "fuzz.npz": noise((2, 2, 2), "u1", 2)}
TENSORS = {
    RESIDENT: noise((4, 6, 2), "u2", 0),
    "web/scalar": np.array(7, "i8"),
    "web/empty": np.zeros((0, 3), "u1"),
    "web/bool": noise((5, 4), "u1", 3) > 127,
    "web/not finite": np.array([[np.nan, np.inf], [-np.inf, 1e308], [-1e308, 0]]),
    "web/complex": np.arange(12, dtype="c8").reshape(3, 4),
    "web/bfloat16": np.arange(12).astype(ml_dtypes.bfloat16).reshape(3, 4),
    "web/quantized": noise((3, 4), "i1", 4),
    "web/five axes": noise((2, 3, 2, 150, 140), "u1", 5),
    "web/é?#%.zarr/0": noise((40, 5, 3), "u1", 6),
}


def write_files(root: Path) -> None:
    """One file lies beside the tenant's folder, so that only the server's check keeps it from being read."""
    root.mkdir(parents=True)
    np.save(root / "fuzz.npy", FILES["fuzz.npy"])
    np.savez(root / "fuzz.npz", a=FILES["fuzz.npz"], text="a")
    np.save(root.parent / OUTSIDE, FILES["fuzz.npy"])


async def put_tensors(client: Client) -> None:
    options = {
        "web/quantized": {"quantization": Quantization([0.5, 1, 2], axis=0)},
        "web/five axes": {"axes": [Axis(name, -2 if name == "z" else 1) for name in "tczyx"]},
    }
    for name, array in TENSORS.items():
        await client.put(array, name=name, **options.get(name, {}))
