import os
import signal
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, as_completed, futures_of
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from clsched.limits import MIB
from clsched_client import InvalidArgument, sync
from clsched_client.dask import relayout, to_dask
from tests.support.arrays import noise

ARRAY = noise((10, 7, 6))


@settings(max_examples=60)
@given(data=st.data(), index=hnp.basic_indices(ARRAY.shape, allow_newaxis=True))
def test_relayout_equals_numpy(address, data, index):
    axes = data.draw(st.permutations(range(np.ndim(ARRAY[index]))))
    with dask.config.set({"clsched.server": address}):
        result = relayout(da.from_array(ARRAY, chunks=((3, 0, 7), 4, 6)), index, axes)
        np.testing.assert_array_equal(result.compute(), ARRAY[index].transpose(axes), strict=True)


def test_reversed_ranges_that_dask_gets_wrong_with_an_embedded_server():
    for index in (np.s_[-11:-7:-2], np.s_[5:-11:-1], np.s_[0::-1]):
        assert relayout(da.arange(10, chunks=3), index).compute().tolist() == np.arange(10)[index].tolist()
    with pytest.raises(InvalidArgument, match="out of range"):
        relayout(da.arange(10), 10)


def test_to_dask_on_threads(blocking):
    np.testing.assert_array_equal(to_dask(blocking.put(ARRAY).T, 4).compute(), ARRAY.T)


@pytest.mark.slow
def test_two_workers_with_a_server_each_and_then_one_killed(spawn):
    servers = [spawn("--memory", "16MiB") for _ in range(2)]
    source = da.random.default_rng(0).integers(0, 1 << 16, (128, 512, 512), np.uint16, chunks=(4, 512, 512))
    assert source.nbytes == 4 * 16 * MIB
    index, axes = np.s_[::-1, 9:500, 1::2], (1, 0, 2)
    expected = source.compute()[index].transpose(axes)
    result = relayout(source, index, axes).rechunk((64, -1, -1))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 2, "threads_per_worker": 1}
    with (
        LocalCluster(**local) as cluster,
        Client(cluster) as client,
        sync.connect([s.address for s in servers]) as both,
    ):
        pids = client.run(os.getpid)
        for worker, server in zip(pids, servers, strict=True):
            client.run(
                lambda address: bool(dask.config.set({"clsched.server": address})), server.address, workers=[worker]
            )
        assert np.array_equal(result.compute(), expected)
        jobs = [device.jobs for device in both.devices()]
        assert (sum(jobs), min(jobs) > 0) == (32, True)

        np.testing.assert_array_equal(to_dask(both.put(ARRAY, name="resident"), 4).compute(), ARRAY)

        blocks = relayout(source, index, axes).persist()
        next(as_completed(futures_of(blocks)))
        os.kill(next(iter(pids.values())), signal.SIGKILL)
        assert np.array_equal(blocks.rechunk((64, -1, -1)).compute(), expected)


@pytest.mark.slow
def test_with_query_planning():
    """It can be switched on only before Dask's arrays are imported."""
    selected = f"{__file__}::test_relayout_equals_numpy", f"{__file__}::test_to_dask_on_threads"
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    run = subprocess.run([sys.executable, "-m", "pytest", *selected], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
