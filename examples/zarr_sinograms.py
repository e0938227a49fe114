"""Crop tomography projections (angle, row, column) in a Zarr store, and write them as sinograms (row, angle, column).

python examples/zarr_sinograms.py PROJECTIONS.zarr SINOGRAMS.zarr [DASK_SCHEDULER]
"""

import sys

import dask.array as da
import numpy as np
from distributed import Client

from clsched_client.dask import relayout

MARGIN, ROWS_PER_CHUNK = 4, 8


def main(source: str, target: str, scheduler: str | None = None) -> None:
    with Client(scheduler) if scheduler else Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        projections = da.from_zarr(source)
        sinograms = relayout(projections, np.s_[:, MARGIN:-MARGIN, MARGIN:-MARGIN], (1, 0, 2))
        sinograms.rechunk((ROWS_PER_CHUNK, -1, -1)).to_zarr(target)
    print(f"{projections.shape} became {sinograms.shape}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
