"""CUDA arrays. All but the first three tests need an NVIDIA GPU, PyTorch and CuPy."""

import asyncio
import gc
import os
import re
import socket
import sys
import time
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from clsched import memfd
from clsched.limits import MIB
from clsched.view import View
from clsched.wire import clsched_pb2 as pb
from clsched_client import Error, InvalidArgument, NotFound, PermissionDenied, ResourceExhausted, connect, sync
from clsched_client._interop.cuda import Card
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._interop.dlpack import Described, describe
from tests.support.arrays import assert_same, noise
from tests.support.messages import refusal
from tests.support.servers import as_client, eventually, example

ARRAY = noise((300, 200, 50), "i2")
_BUSY_CYCLES = 200_000_000  # About a tenth of a second.


async def test_a_card_that_the_server_does_not_have_is_refused(start):
    server, request = await start(shared_memory=True), pb.ShareMemoryRequest(size=2 * MIB, card_uuid=bytes(16))
    assert (await refusal(server.stub.ShareMemory(request, metadata=as_client("raw")))).reason == "NO_SUCH_CARD"
    if not find_spec("cuda"):
        with pytest.raises(Error, match=r"clsched\[cuda\]"):
            await (await server.client()).cuda_array(1, "u1")


async def test_numpy_does_not_take_a_cuda_array_apart(client):
    array = CudaArray(Described(0, 1 << 30, View.contiguous((4, 5)), np.dtype("f4")), None)  # It is never read.
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(array)
    with pytest.raises(InvalidArgument, match="from_dlpack"):
        client.tensor([array, array])


def test_a_negative_step_is_not_handed_out():
    array = CudaArray(Described(0, 1 << 30, View.contiguous((4, 5)), np.dtype("f4")), None)  # It is never read.
    for index in (np.s_[::-1], np.s_[:, ::-2]):
        with pytest.raises(BufferError, match="negative step"):
            array[index].__dlpack__()
    assert min(describe(capsule := array[2:1:-1].__dlpack__()).view.strides) > 0, capsule


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("it needs an NVIDIA GPU")
    return module


@pytest.fixture
def cupy(torch):
    return pytest.importorskip("cupy")


async def on_the_bus(client):
    (device,) = await client.devices()
    return device.bytes_uploaded + device.bytes_downloaded


def shared_bytes(server):
    return next(iter(server.engine.clients._known.values())).tenant.shared_bytes


async def test_a_job_that_writes_a_cuda_array_has_true_times(client, torch):
    tensor, out, times = await client.put(ARRAY), await client.cuda_array(ARRAY.T.shape, "i2"), []
    start = time.monotonic()
    await tensor.T.read(out=out, on_times=times.append)
    assert 0 < times[0].kernel < time.monotonic() - start


async def test_a_result_lands_in_a_cuda_array_or_a_view_of_it(client, torch, cupy):
    tensor, out = await client.put(ARRAY), await client.cuda_array((3, *ARRAY.T.shape), "i2")
    wrapped, before = torch.from_dlpack(out), await on_the_bus(client)
    assert wrapped.is_cuda and not wrapped.any()
    await tensor.T.read(out=out[0])
    view = wrapped[2]
    assert await tensor[::-1].T.read(out=view) is view
    await tensor[0, 0, :7].read(out=cupy.from_dlpack(out)[1, 0, 0, 1:8])
    await tensor.read(out=(whole := await client.cuda_array(ARRAY.shape, "i2")))
    assert await on_the_bus(client) == before
    expected = np.stack([ARRAY.T, np.zeros_like(ARRAY.T), ARRAY[::-1].T])
    expected[1, 0, 0, 1:8] = ARRAY[0, 0, :7]
    assert_same(wrapped.cpu().numpy(), expected)
    assert_same(cupy.from_dlpack(out).get(), expected)
    assert_same(cupy.from_dlpack(whole).get(), ARRAY)


@pytest.mark.parametrize("flags", [["--shared-memory"], [], ["--shared-memory", "--device", "cpu"]])
async def test_any_cuda_tensor_goes_in_and_out_with_or_without_sharing(spawn, torch, cupy, flags):
    async with connect(spawn(*flags).address) as client:
        for source in (torch.from_numpy(ARRAY).cuda(), cupy.asarray(ARRAY)):
            tensor, out = await client.put(source), source * 0
            await tensor[::-1].read(out=out)
            assert_same(cupy.from_dlpack(out).get(), ARRAY[::-1])
            await client.tensor(source[5, 1]).flip().read(out=out[0, 0])
            assert_same(cupy.from_dlpack(out)[0, 0].get(), ARRAY[5, 1, ::-1])
            assert_same(await client.tensor(source[:, 3:, ::2].swapaxes(0, 2)).read(), ARRAY[:, 3:, ::2].T)
            assert (await client.tensor(source[:0]).read(out=out[:0])).shape[0] == 0
        if flags != ["--shared-memory"]:
            with pytest.raises((PermissionDenied, NotFound), match=r"--shared-memory|card"):
                await client.cuda_array(1, "u1")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", "float8_e4m3fn", "int64", "complex64"])
async def test_dtypes_arrive_as_themselves(client, torch, dtype):
    array, out = noise((40, 16), dtype), await client.cuda_array((40, 16), dtype)
    await client.tensor(array).read(out=out)
    wrapped = torch.from_dlpack(out)
    assert wrapped.dtype == getattr(torch, dtype)
    assert wrapped.view(torch.uint8).cpu().numpy().tobytes() == array.tobytes()
    assert_same(await client.tensor(wrapped).T.read(), array.T)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_earlier_work_on_a_busy_stream_comes_first(blocking, torch, cupy, library, shared):
    def new():
        return (
            torch.from_dlpack(blocking.cuda_array(MIB, "i4")) if shared else torch.zeros(MIB, dtype=torch.int32).cuda()
        )

    source, out, stream = new(), new(), torch.cuda.Stream()
    given = torch.from_dlpack if library == "torch" else cupy.from_dlpack
    with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        arrays = given(source), given(out)
        for value in (1, 2, 3):
            torch.cuda._sleep(_BUSY_CYCLES)
            source.fill_(value)
            earlier = out.clone()
            blocking.tensor(arrays[0])[::-1].read(out=arrays[1])
            assert (out == value).all() and (earlier == value - 1).all()


async def test_out_may_overlap_an_input(client, torch):
    array = noise((4 * MIB,), "i4")
    memory = torch.from_dlpack(await client.cuda_array(array.shape, "i4"))
    for source, out in ((slice(None), slice(None)), (slice(0, -64), slice(64, None)), (slice(64, None), slice(0, -64))):
        memory.copy_(torch.from_numpy(array))
        await client.tensor(memory[source])[::-1].read(out=memory[out])
        assert_same(memory[out].cpu().numpy(), array[source][::-1])


async def test_normalised_patches_and_reductions_go_straight_there(client, torch):
    volume, origins = await client.put(ARRAY), np.random.default_rng(0).integers(0, 30, (100, 3))
    outs = [await client.cuda_array(*each) for each in (((100, 8, 9, 10), "f4"), ((200, 50), "i8"), (16, "i8"))]
    wanted = [volume.patches(origins, (8, 9, 10)).rescale(0.5, 1), volume.sum(0), volume.histogram(16, (0, 1024))]
    for _ in range(2):
        await client.read(wanted, out=outs)
    patches = np.stack([ARRAY[z : z + 8, y : y + 9, x : x + 10] for z, y, x in origins]).astype("f4") / 2 + 1
    for out, expected in zip(outs, (patches, ARRAY.sum(0), np.histogram(ARRAY, 16, (0, 1024))[0]), strict=True):
        assert_same(torch.from_dlpack(out).cpu().numpy(), expected)


async def test_a_wrong_out_is_refused(client, torch):
    tensor, out = client.tensor(ARRAY[0]), torch.zeros(200, 100, dtype=torch.int16, device="cuda")
    for wrong in (out, out[:, ::2], out[:, :50].contiguous().float()):
        with pytest.raises(InvalidArgument, match="out "):
            await tensor.read(out=wrong)
    with pytest.raises(NotFound, match="no CUDA device 99"):
        await client.cuda_array(1, "u1", device=99)


@pytest.mark.parametrize("fault", ["too small", "memfd", "pipe"])
async def test_a_false_size_or_a_wrong_descriptor_is_refused(start, torch, fault):
    server, card = await start(shared_memory=True), Card.numbered(0)
    request = pb.ShareMemoryRequest(size=64 * MIB, card_uuid=card.uuid)
    offer = await server.stub.ShareMemory(request, metadata=as_client("raw"))
    memory, exported = card.allocate(2 * MIB)
    descriptors = {"too small": exported, "memfd": memfd.create(), "pipe": os.pipe()[0]}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
        side.connect("\0" + offer.sockets[0][1:])
        socket.send_fds(side, [offer.ticket], [descriptors[fault]])
        assert pb.Failure.FromString(await asyncio.to_thread(side.recv, 4096)).reason == "BAD_DESCRIPTOR"
    del memory
    await eventually(lambda: not shared_bytes(server))
    assert_same(await (await server.client()).tensor(ARRAY).T.read(), ARRAY.T)


async def test_the_quota_counts_it_until_its_last_view_goes(start, torch):
    server = await start(shared_memory=True, tenant_shared_bytes=64 * MIB)
    client, descriptors = await server.client(), []
    for _ in range(3):
        view = torch.from_dlpack(await client.cuda_array(64 * MIB, "u1"))[5:]
        gc.collect()
        with pytest.raises(ResourceExhausted, match="tenant_shared_bytes"):
            await client.cuda_array(1, "u1")
        await client.tensor(view[:9]).read()
        del view
        gc.collect()
        await eventually(lambda: not shared_bytes(server) and not server.core.shared._tasks)
        descriptors.append(psutil.Process().num_fds())
    assert descriptors[2] <= descriptors[1]


_VICTIM = """
import sys, clsched_client.sync
client = clsched_client.sync.connect(sys.argv[1])
out = client.cuda_array((1024, 1 << 20), "u1")
print(flush=True)
while True:
    client.tensor(out[0]).broadcast_to(out.shape).read(out=out)
"""


async def test_a_killed_clients_memory_returns_to_the_card(start, torch):
    server = await start(shared_memory=True)
    client = await server.client()
    victim = await asyncio.create_subprocess_exec(sys.executable, "-c", _VICTIM, server.address, stdout=-1)
    await victim.stdout.readline()
    await eventually(lambda: server.worker.accounts)
    free = torch.cuda.mem_get_info()[0]
    victim.kill()
    await victim.wait()
    await eventually(lambda: not shared_bytes(server) and torch.cuda.mem_get_info()[0] >= free + 1024 * MIB)
    assert_same(await client.tensor(ARRAY).T.read(), ARRAY.T)


def test_with_an_embedded_server(torch):
    with sync.connect() as client:
        out = client.put(ARRAY).T.read(out=client.cuda_array(ARRAY.T.shape, "i2"))
        assert_same(torch.from_dlpack(out).cpu().numpy(), ARRAY.T)


def test_a_rings_array_is_not_overwritten_while_enqueued_work_reads_it(blocking, torch):
    """The caller runs far ahead of its card, on a stream that no other waits for."""
    tensor, copies, addresses = blocking.put(ARRAY), [], set()
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in blocking.prefetch(({"x": tensor[n].T, "y": tensor[n, 0]} for n in range(12)), cuda=True):
            torch.cuda._sleep(_BUSY_CYCLES)
            copies.append([torch.from_dlpack(each).clone() for each in batch.values()])
            addresses.add(torch.from_dlpack(batch["x"]).data_ptr())
    torch.cuda.synchronize()
    assert len(addresses) == 3
    for number, (x, y) in enumerate(copies):
        assert_same(x.cpu().numpy(), ARRAY[number].T)
        assert_same(y.cpu().numpy(), ARRAY[number, 0])


async def test_a_ring_grows_with_its_batches_and_is_freed_when_the_loop_is_left(start, torch):
    server = await start(shared_memory=True)
    client, count = await server.client(), 0
    tensor = await client.put(ARRAY)
    async for batch in client.prefetch((tensor[: 30 * n] for n in range(10)), cuda=True):
        assert_same(torch.from_dlpack(batch).cpu().numpy(), ARRAY[: 30 * count])
        if (count := count + 1) == 7:
            break
    del batch
    await eventually(lambda: not shared_bytes(server))


def test_the_training_example_learns_and_trainers_share_its_volumes(spawn):
    pytest.importorskip("torch")
    address = spawn("--shared-memory", "--memory", "1GiB").address
    first, *_, last = re.findall(r"loss (\S+)", example("training_patches.py", 201, address))
    assert float(last) < float(first) / 3
    with sync.connect(address) as client:
        versions = [each.version for each in client.tensors()]
        example("training_patches.py", 1, address)
        assert [each.version for each in client.tensors()] == versions != []
