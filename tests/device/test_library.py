"""Operators on a device, in-process."""

import asyncio
import dataclasses

import numpy as np
import pytest

from clsched import (
    InputLayer,
    InvalidArgument,
    Permute,
    PermuteLayer,
    Quantization,
    Reshape,
    ReshapeLayer,
    ResourceExhausted,
    Slice,
    Stream,
    StridedSlice,
    TensorInfo,
    TensorPack,
    Unavailable,
)
from clsched.device import open_devices
from clsched.errors import Internal
from clsched.graph.plan import Move, Plan, Role, Slot
from clsched.limits import footprint
from clsched.view import Copy, View
from tests.support.arrays import assert_same, noise

INFO = TensorInfo((6, 5, 4), np.uint16)


@pytest.fixture
async def device():
    (device, *_) = await open_devices(memory=8 << 20)
    yield device
    await device.close()


async def run(device, configured, array):
    pack = TensorPack(await device.upload(array), device.allocate(configured.results[0].nbytes))
    await configured.run(pack, device.compute)
    return await device.download(pack.dst[0], configured.results[0])


async def test_one_configured_operator_serves_200_jobs_at_once(device):
    configured = device.configure(StridedSlice((0, 4), (0, 0), (2, -1), end_mask=0b11), INFO)
    arrays = [noise(INFO.shape, seed=seed) for seed in range(200)]
    for array, result in zip(arrays, await asyncio.gather(*(run(device, configured, a) for a in arrays)), strict=True):
        assert_same(result, array[::2, 4::-1])


async def test_a_graph_states_its_workspace_and_borrows_one_if_none_is_given(device):
    stream = Stream() << InputLayer(INFO) << PermuteLayer((2, 0, 1)) << ReshapeLayer((15, 8)) << PermuteLayer((1, 0))
    configured, array = device.configure(stream.finalize()), noise(INFO.shape)
    assert configured.workspace() >= INFO.nbytes
    assert_same(await run(device, configured, array), array.transpose(2, 0, 1).reshape(15, 8).T)
    assert device.pool.used == 2 * footprint(INFO.nbytes)


def test_operators_are_frozen_values():
    assert Permute([1, 0]) == Permute(np.array([1, 0]))
    assert len({Slice((0,), (1,)), Slice([0], [1])}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        Reshape((1,)).shape = (2,)


@pytest.mark.parametrize(
    ("dst", "aspect"),
    [
        (TensorInfo((4, 6, 5), np.uint16), "shape"),
        (TensorInfo((4, 5, 6), np.int16), "dtype"),
        (TensorInfo((4, 5, 6), np.uint16, Quantization(0.5)), "quantization"),
    ],
)
def test_validate_checks_the_destination(dst, aspect):
    with pytest.raises(InvalidArgument, match=f"permute: the destination's {aspect}"):
        Permute((2, 1, 0)).validate(INFO, dst)


async def test_a_pack_is_checked_before_anything_is_enqueued(device):
    configured, whole, short = device.configure(Permute((2, 1, 0)), INFO), device.allocate(240), device.allocate(239)
    for pack, cause in (
        (TensorPack(whole, short), "dst holds 239 bytes"),
        (TensorPack(whole, whole), "only once"),
        (TensorPack([], whole), "0 buffers in src"),
        (TensorPack(np.zeros(240), whole), "not a buffer"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            await configured.run(pack, device.compute)
    assert device.program.launches == 0


async def test_a_plan_that_leaves_its_buffers_is_never_launched(device, monkeypatch):
    stray = Copy((View((120,), (1,), 1),), View((120,), (1,)), 2)
    monkeypatch.setattr(
        "clsched.device.device.plan",
        lambda *arguments: Plan((Move((Slot(Role.SOURCE),), Slot(Role.DESTINATION), stray),), 0, b""),
    )
    with pytest.raises(Internal, match="outside its buffer"):
        device.configure(Reshape((-1,)), INFO)


async def test_idle_blocks_count_against_the_memory_and_make_way(device):
    for size in range(1 << 20, 7 << 20, 300_000):
        device.allocate(size).release()
        assert device.pool.used + device.pool.idle <= 8 << 20
    held = device.allocate(6 << 20)
    with pytest.raises(ResourceExhausted, match="does not fit"):
        device.allocate(3 << 20)
    held.release()
    assert device.pool.used == 0


async def test_a_closed_device_says_so():
    (device, *_) = await open_devices()
    configured, pack = device.configure(Reshape((-1,)), INFO), TensorPack(*map(device.allocate, np.array([240, 240])))
    await device.close()
    for call in (device.upload(noise((4,))), device.download(pack.src[0], INFO), configured.run(pack, device.compute)):
        with pytest.raises(Unavailable, match="closed"):
            await call
