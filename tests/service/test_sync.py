"""The synchronous client, and the array libraries that take its tensors."""

import asyncio
import inspect
from concurrent.futures import CancelledError, ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from PIL import Image

import clsched_client
from clsched_client import InvalidArgument, Quantization, sync, to_torch
from tests.support.arrays import assert_same, noise

ARRAY = noise((12, 10, 8), "int16")


@pytest.mark.parametrize("name", ["Client", "Tensor"])
def test_it_has_the_same_calls(name):
    def calls(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {name: list(inspect.signature(member).parameters) for name, member in members if name[0] != "_"}

    blocking = calls(getattr(sync, name))
    blocking.pop("submit", None)
    assert blocking == calls(getattr(clsched_client, name))


def test_from_several_threads(blocking):
    def work(seed):
        array = noise((600, 1000 if seed % 4 == 0 else 10), seed=seed)
        assert_same(blocking.put(array).T.keep().read(), array.T)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(40)))) == 40


async def test_inside_a_running_loop_beside_the_asynchronous_client(client, caplog):
    with sync.connect() as embedded:
        for _ in range(20):
            assert_same(np.asarray(embedded.tensor(ARRAY)[3]), await client.tensor(ARRAY)[3].read())
    with pytest.raises(InvalidArgument, match="await"):
        np.asarray(client.tensor(ARRAY))
    assert not caplog.records


async def test_a_submitted_read_can_be_cancelled(start):
    server = await start()
    blocking = await asyncio.to_thread(sync.connect, server.address)
    with server.held():
        wanted, unwanted = (blocking.tensor(ARRAY).T.submit() for _ in range(2))
        await server.queued(2)
        assert unwanted.cancel()
    assert_same(await asyncio.wrap_future(wanted), ARRAY.T)
    with pytest.raises(CancelledError):
        unwanted.result()
    await asyncio.to_thread(blocking.close)
    await server.empty()


def test_numpy_functions_stay_lazy(blocking):
    tensor = blocking.put(ARRAY)
    before = blocking.devices()[0].bytes_downloaded
    calls = [
        lambda x: np.take(x, [3, -1], axis=1),
        lambda x: np.take(x, 7),
        lambda x: np.reshape(x, (-1, 8)),
        np.transpose,
        lambda x: np.transpose(x, (1, 0, 2)),
        lambda x: np.moveaxis(x, 0, -1),
        lambda x: np.squeeze(x[:1]),
    ]
    lazy = [call(tensor) for call in calls]
    assert (np.size(tensor), np.size(tensor, 1), np.shape(tensor), len(tensor)) == (960, 10, ARRAY.shape, 12)
    assert blocking.devices()[0].bytes_downloaded == before
    for call, result in zip(calls, lazy, strict=True):
        assert_same(result.read(), call(ARRAY))
    assert_same(np.asarray(tensor[0], np.float32), ARRAY[0].astype(np.float32))


def test_dask_from_array(blocking):
    array = da.from_array(blocking.put(ARRAY), chunks=5)
    assert (array[2:, 3].sum(axis=0).compute() == ARRAY[2:, 3].sum(axis=0)).all()
    np.testing.assert_array_equal(array.compute(), ARRAY)


def test_handles_describe_themselves(blocking, address):
    tensor = blocking.put(ARRAY, name="scan")
    assert repr(tensor) == f"<Tensor int16[12, 10, 8] 'scan' on device 0 of {address}>"
    assert repr(tensor[0]) == "<Tensor int16[10, 8] lazy>"
    tensor.delete()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
def test_pytorch_in_and_out_without_a_copy(blocking, dtype):
    torch = pytest.importorskip("torch")
    source = torch.randn(6, 5, requires_grad=True).to(getattr(torch, dtype)).T
    result = blocking.put(source)[1:].read()
    assert to_torch(result).data_ptr() == result.ctypes.data
    assert to_torch(result).dtype == source.dtype
    assert torch.equal(to_torch(result).float(), source[1:].float())
    out = torch.zeros(5, 6, dtype=source.dtype)
    blocking.tensor(source).read(out=out)
    assert torch.equal(out.float(), source.float())


def test_in_looks_at_the_values(blocking):
    tensor = blocking.put(np.arange(6.0).reshape(2, 3))
    assert 3.0 in tensor[1]
    assert 3.0 not in tensor[0]


def test_a_mask_is_never_dropped(blocking):
    masked = np.ma.masked_equal([4, -999, 6], -999)
    lazy = da.ma.masked_equal(da.from_array(masked.data, 2), -999)

    class Variable:
        def __array__(self, dtype=None, copy=None):
            return masked

    for data in (masked, [masked, masked], [[masked]], Variable(), lazy, [lazy, lazy]):
        with pytest.raises(InvalidArgument, match="mask"):
            blocking.put(data)
    tensor = blocking.tensor(np.arange(3))
    for call in (tensor.take, tensor.rescale, lambda m: tensor.pad(1, m[1]), lambda m: Quantization(m, axis=0)):
        with pytest.raises(InvalidArgument, match=r"the mask|no mask"):
            call(np.ma.masked_equal([1, 2, 1], 2))
    assert blocking.put(np.ma.array([4, 6])).read().tolist() == [4, 6]
    assert blocking.put(lazy[::2]).read().tolist() == [4, 6]
    assert blocking.put(da.ma.filled(lazy, 0)).read().tolist() == [4, 0, 6]


def test_dlpack_reads_a_tensor_or_says_what_to_call(blocking):
    tensor = blocking.put(array := noise((4, 5)))
    assert_same(np.from_dlpack(tensor.T).copy(), array.T)
    with pytest.raises(BufferError, match="to_torch"):
        np.from_dlpack(tensor.view("bfloat16"))


def test_a_palette_is_never_dropped(blocking):
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    for data in (image, image.convert("PA"), [image, image]):
        with pytest.raises(InvalidArgument, match="palette"):
            blocking.put(data)
    assert blocking.put(image.convert("RGB")).read().tolist() == [[[10, 20, 30]]]
    assert blocking.put(np.asarray(image)).read().tolist() == [[1]]


def test_torch_as_tensor_reads_a_tensor(blocking):
    torch = pytest.importorskip("torch")
    assert torch.as_tensor(blocking.tensor([[1, 2], [3, 4]]).T).tolist() == [[1, 3], [2, 4]]
