"""The asynchronous client: arrays in and out, lifetimes, and small jobs."""

import asyncio
import gc
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc

import grpc
import numpy as np
import pytest

from clsched.limits import MIB
from clsched.store import copies
from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import AlreadyExists, Cancelled, InvalidArgument, NotFound, Unavailable, connect
from clsched_client._transport.lease import Lease
from tests.support.arrays import assert_same, noise
from tests.support.servers import as_client, closed_port, eventually

ARRAY = noise((30, 20), "float32")


@pytest.mark.parametrize("shape", [(1000, 32), (1200, 700)])
@pytest.mark.parametrize(
    "dress",
    [
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: np.asfortranarray(a.astype(">f4")),
        lambda a: a[::-1, 1::2],
        lambda a: np.broadcast_to(a[0], a.shape),
    ],
)
async def test_any_layout_or_byte_order_gives_the_same_values(client, shape, dress):
    array = dress(np.random.default_rng(0).random(shape, np.float32))
    assert_same(await (await client.put(array)).read(), array)
    assert_same(await client.tensor(array)[1:].T.read(), array[1:].T)


async def test_lists_scalars_and_dlpack(client):
    class Exporter:
        def __dlpack__(self, **options):
            return ARRAY.__dlpack__(**options)

    for given, expected in (([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])), (2.5, np.array(2.5)), (Exporter(), ARRAY)):
        assert_same(await (await client.put(given)).read(), expected)
    for unsupported in (["text"], [[1], [1, 2]], np.zeros(2, "i4,i4"), np.zeros(2, "M8[s]"), client.tensor(ARRAY)):
        with pytest.raises(InvalidArgument):
            await client.put(unsupported)


async def test_put_takes_a_snapshot_and_tensor_borrows(client):
    array = ARRAY.copy()
    snapshot, borrowed = await client.put(array), client.tensor(array)
    array[:] = 1
    assert_same(await snapshot.read(), ARRAY)
    assert_same(await borrowed.read(), array)


async def test_a_34_mb_result_fills_out_and_reports_progress_without_a_second_copy(client):
    array, reports = noise((4250, 4000)), []
    out = np.zeros_like(array[::-1])
    tracemalloc.start()
    assert await client.tensor(array[::-1]).read(out=out, progress=lambda *report: reports.append(report)) is out
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same(out, array[::-1])
    assert reports == sorted(reports)
    assert reports[-1] == (2 * array.nbytes,) * 2
    assert peak < array.nbytes / 2


async def test_a_wrong_out_or_option_is_refused(client):
    tensor, frozen = client.tensor(ARRAY), ARRAY.copy()
    frozen.flags.writeable = False
    for out in (
        ARRAY[1:].copy(),
        ARRAY.astype("f8"),
        ARRAY.astype(">f4"),
        np.asfortranarray(ARRAY),
        frozen,
        ARRAY.tolist(),
    ):
        with pytest.raises(InvalidArgument, match="out "):
            await tensor.read(out=out)
    for options in ({"priority": "urgent"}, {"timeout": "1"}):
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            await tensor.read(**options)


async def test_several_outputs_of_every_size_in_one_job(client):
    array = noise((700, 1000))
    tensor, indices = await client.put(array), [np.s_[:], np.s_[0], np.s_[:0], np.s_[:400], np.s_[300:], np.s_[0]]
    before = (await client.devices())[0].jobs
    results = await client.read([tensor[index] for index in indices] + [tensor])
    assert (await client.devices())[0].jobs == before + 1
    kept = await client.keep([tensor[index] for index in indices], name=[None, "row", None, None, None, None])
    for index, result, again in zip([*indices, ...], results, await client.read([*kept, tensor]), strict=True):
        assert_same(result, array[index])
        assert_same(again, array[index])
    assert kept[1].name == "row"


async def test_a_handle_means_one_version(client):
    first = await client.put(ARRAY, name="scan")
    with pytest.raises(AlreadyExists, match="'scan'"):
        await client.put(ARRAY, name="scan")
    second = await first.T.keep("scan", replace=True)
    assert_same(await (await client.get("scan")).read(), ARRAY.T)
    with pytest.raises(NotFound, match="replaced"):
        await first.read()
    await first.delete()
    assert [tensor.name for tensor in await client.tensors()] == ["scan"]
    with pytest.raises(InvalidArgument, match="expression"):
        await second.T.delete()
    await second.delete()
    with pytest.raises(NotFound, match="no tensor is named 'scan'"):
        await client.get("scan")


async def test_of_two_puts_with_one_name_one_wins(client):
    results = await asyncio.gather(*(client.put(noise((MIB,)), name="race") for _ in range(2)), return_exceptions=True)
    assert sum(isinstance(result, AlreadyExists) for result in results) == 1


async def test_delete_lets_this_clients_reads_finish(client):
    tensor = await client.put(ARRAY)
    *results, _ = await asyncio.gather(*(tensor[n].read(priority="low") for n in range(30)), tensor.delete())
    assert_same(np.stack(results), ARRAY)


async def test_an_unnamed_tensor_lasts_as_long_as_its_expressions(start):
    server = await start()
    client = await server.client()
    gc.disable()  # no cycle may be what holds it
    try:
        plane = (await client.put(ARRAY))[3]
        assert len(await client.tensors()) == 1
        assert_same(await plane.read(), ARRAY[3])
        del plane
        await server.empty()
    finally:
        gc.enable()
    held = await client.put(ARRAY)
    await client.close()
    await server.empty()
    with pytest.raises(Cancelled, match="closed"):
        await held.read()


async def test_closing_a_client_cancels_its_jobs_and_tries_none_again(start, monkeypatch):
    """The client may have one job at the server. That one holds up the closing, while the upload waits behind it."""
    monkeypatch.setattr("clsched_client._transport.connection._FAREWELL_SECONDS", 1000)
    server, large = await start(client_jobs=2), np.zeros(2 * MIB, "u1")
    client = await server.client()
    tensor = await client.put(large)
    with server.held():
        job = asyncio.create_task(tensor[::-1].keep())
        await server.offering(1)
        upload = asyncio.create_task(client.put(large, name="late"))
        await client.devices()  # By its end the upload waits.
        closing = asyncio.create_task(client.close())
        await eventually(upload.done)
    await closing
    errors = await asyncio.gather(job, upload, return_exceptions=True)
    assert [error.reason for error in errors] == ["CLIENT_CLOSED"] * 2
    await server.empty()


@pytest.mark.parametrize("turns", [1, 2, 4])
async def test_a_closing_that_is_cancelled_still_frees_everything(start, turns):
    server = await start()
    client = await connect(server.address)
    tensor = await client.put(np.zeros(2 * MIB, "u1"))
    closing = asyncio.create_task(client.close())
    for _ in range(turns):
        await asyncio.sleep(0)
    closing.cancel()
    await asyncio.wait([closing])
    with pytest.raises(Cancelled):
        await tensor.read()
    assert not [task for task in asyncio.all_tasks() if "clsched_client" in repr(task)]
    await server.empty()


async def test_a_deleted_tensor_is_not_deleted_again_when_its_handle_is_dropped(client, monkeypatch):
    dropped = []
    monkeypatch.setattr(Lease, "drop", lambda lease, tensor_id: dropped.append(tensor_id))
    deleted, forgotten = await client.put([1]), await client.put([2])
    expected = [forgotten._handle.ref.id]
    await deleted.delete()
    del deleted, forgotten
    gc.collect()
    await eventually(lambda: dropped)
    assert dropped == expected


async def test_jobs_that_start_together_share_the_deletion_of_dropped_handles(start, monkeypatch):
    # The lease's thread would delete them too, at any moment.
    monkeypatch.setattr(Lease, "_keep", lambda lease: lease._channel.close())
    server, deletions, delete = await start(), [], copies.delete
    client = await server.client()
    dropped = await client.keep([client.tensor(ARRAY)] * 50)
    monkeypatch.setattr(copies, "delete", lambda *given: deletions.append(given) or delete(*given))
    del dropped
    gc.collect()
    for result in await asyncio.gather(*(client.tensor(ARRAY).T.read() for _ in range(50))):
        assert_same(result, ARRAY.T)
    assert len(deletions) == 1
    await server.empty()


@pytest.mark.slow
async def test_the_lease_is_renewed_while_the_loop_is_blocked(spawn):
    server = spawn("--lease", "5")
    async with connect(server.address) as client:
        tensor = await client.put(ARRAY)
        # This blocks the loop until a client that came later, and went silent, has lost its lease.
        with grpc.insecure_channel(server.address) as channel:
            SchedulerServiceStub(channel).RenewLease(pb.RenewLeaseRequest(), metadata=as_client("silent"))
        while "lease ran out" not in server.log_text():
            time.sleep(0.01)
        assert_same(await tensor.read(), ARRAY)


@pytest.mark.slow
async def test_listing_takes_several_pages(client):
    names = [f"t{n:04}" for n in range(2100)]
    await client.keep([client.tensor(ARRAY[0])] * len(names), names)
    tensors = await client.tensors()
    assert [tensor.name for tensor in tensors] == names
    await asyncio.gather(*(tensor.delete() for tensor in tensors))


async def test_only_named_tensors_pickle_and_without_credentials(client, address):
    named = await client.put(ARRAY, name="pickled")
    for other in (named.T, await client.put(ARRAY), client.tensor(ARRAY)):
        with pytest.raises(InvalidArgument, match="only a named"):
            pickle.dumps(other)
    async with connect(address, token="hunter2") as other:
        data = pickle.dumps(await other.get("pickled"))
    assert b"hunter2" not in data
    with pytest.raises(InvalidArgument, match="attach"):
        await pickle.loads(data).read()
    assert_same(await (await client.attach(pickle.loads(data))).read(), ARRAY)


def test_a_forked_child_cannot_use_the_client_and_frees_nothing(address):
    program = f"""
import os, sys, numpy, clsched_client, clsched_client.sync as sync
with sync.connect("{address}") as client:
    tensor = client.put(numpy.arange(3))
    if not os.fork():
        try:
            tensor.read()
        except clsched_client.Error as error:
            print(error.reason, flush=True)
        del tensor
        sys.exit()
    os.wait()
    print(tensor.read())
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60).stdout
        == "FORKED\n[0 1 2]\n"
    )


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-3], np.s_[5], np.s_[None, 2:4]])
async def test_concurrent_small_reads_share_launches(client, index):
    array = noise((300, 7, 50), "uint8")
    tensor, rows = await client.put(array), np.random.default_rng(0).integers(0, 300, 500)
    before = (await client.devices())[0].launches
    reads = [asyncio.create_task(tensor[row].T[index].read()) for row in rows]
    await asyncio.sleep(0)
    reads.pop(7).cancel()
    for row, result in zip(np.delete(rows, 7), await asyncio.gather(*reads), strict=True):
        assert_same(result, array[row].T[index])
    assert (await client.devices())[0].launches - before < 20


async def test_gathered_reads_each_get_their_error(client):
    tensor = await client.put(ARRAY)
    await tensor.delete()
    errors = await asyncio.gather(*(tensor[n].read() for n in range(30)), return_exceptions=True)
    assert {type(error) for error in errors} == {NotFound}


async def test_connecting_to_nothing_names_the_address():
    address = closed_port()
    with pytest.raises(Unavailable, match=address):
        await connect(address)
    for bad in (None, "", [], "no-port"):
        with pytest.raises(InvalidArgument, match="address"):
            await connect(bad)


async def test_a_proxy_variable_is_ignored(address, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{closed_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    async with connect(address) as client:
        assert await client.devices()


async def test_an_embedded_server_leaves_no_thread_behind():
    def ours():
        return {thread for thread in threading.enumerate() if thread.name.startswith("clsched")}

    before = ours()
    client = await connect()
    assert_same(await client.tensor(ARRAY).T.pad(0).read(), ARRAY.T)
    await client.close()
    await eventually(lambda: ours() <= before)


@pytest.mark.large
async def test_a_3_3_gb_upload(client):
    array = noise((3300, 10**6), "uint8")
    assert_same(await (await client.put(array))[:, ::997].read(), array[:, ::997])


@pytest.mark.large
@pytest.mark.parametrize("shape", [(5800, 5800, 64), (1291, 1291, 1288)])
async def test_indexing_around_2_to_the_31(client, shape):
    array = noise(shape, "uint8")
    result = await client.tensor(array).T.read()
    assert all(np.array_equal(result[:, n], array[:, n].T) for n in range(shape[1]))


async def test_closing_ends_every_transfer(address):
    client, array = await connect(address), noise((2048, 2048))
    reads = [asyncio.create_task(client.tensor(array).T.read()) for _ in range(20)]
    await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
    await client.close()
    assert {type(outcome) for outcome in await asyncio.gather(*reads, return_exceptions=True)} == {
        np.ndarray,
        Cancelled,
    }


async def test_a_handle_that_version_0_2_0_pickled_is_attached(client):
    pickled = (
        b"cclsched_client._lazy\n_detached\n(cclsched_client._client\nTensor\nccopy_reg\n_reconstructor\n"
        b"(cclsched.tensor\nTensorInfo\nc__builtin__\nobject\nNtR(dVshape\n(I2\nI3\ntsVdtype\ncnumpy\ndtype\n"
        b"(Vu2\nI00\nI01\ntR(I3\nV<\nNNNI-1\nI-1\nI0\ntbsVquantization\nNsVsize\nI6\nsVnbytes\nI12\nsb"
        b"c_codecs\nencode\n(V\x12\x04scan\nVlatin1\ntRI0\nVa:1\nNV\ntR."
    )
    await client.put(array := noise((2, 3)), name="scan")
    assert_same(await (await client.attach(pickle.loads(pickled))).read(), array)
