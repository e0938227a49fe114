"""Cases for writes and appends. One that is refused must leave its tensor as it was."""

import numpy as np

from clsched.errors import Error
from clsched.tensor import DTYPES
from clsched.wire import clsched_pb2 as pb
from tests.fuzz.session import Session
from tests.fuzz.spoiling import NUMBERS, spoil_some
from tests.support.arrays import noise


async def change(kind: str, session: Session) -> str:
    rng = session.rng
    before = noise((4, 6, 5), "u2", rng.getrandbits(32))
    # A named tensor changes in the state directory, and an unnamed one on the device.
    keep = pb.Keep(name=f"changed/{rng.getrandbits(64)}" if rng.random() < 0.5 or not session.client_id else "")
    ref = (await session.run(pb.Job(inputs=[_inline(before)], outputs=[{"keep": keep}]))).kept.ref

    shape = [rng.randint(0, 3), *(before.shape[1:] if kind == "append" else (rng.randint(1, 3), rng.randint(1, 3)))]
    if rng.random() < 0.2:
        shape = rng.choice((shape[1:], [*shape, 1], shape[::-1]))
    data = noise(tuple(shape), "u2" if rng.random() < 0.9 else rng.choice(("i2", "u1")), rng.getrandbits(32))
    write = pb.Write(ref=ref, starts=[rng.randrange(2) for _ in range(3)], steps=[rng.randint(1, 2) for _ in range(3)])
    if rng.random() < 0.4:
        numbers = rng.choice((write.starts, write.steps))
        numbers[rng.randrange(3) : rng.choice((None, 3, 1))] = [rng.choice(NUMBERS[:-1])] * rng.choice((0, 1, 1, 2))
    job = pb.Job(inputs=[_inline(data)], outputs=[{"append": ref} if kind == "append" else {"write": write}])
    if rng.random() < 0.3:
        spoil_some(job.inputs[0].inline.info, rng)

    session.sent, expected, outcome = job, before, "right"
    try:
        ref = (await session.run(job)).kept.ref
    except Error as error:
        outcome = error.code
    else:
        expected = _changed(before, job)
    try:
        found = await session.run(pb.Job(inputs=[{"resident": {"name": ref.name} if ref.name else ref}]))
    except Error as error:
        raise AssertionError(f"the tensor cannot be read after {outcome}") from error
    assert (tuple(found.info.shape), found.data) == (expected.shape, expected.tobytes()), f"wrong after {outcome}"
    await session.call("DeleteTensors", [pb.DeleteTensorsRequest(refs=[ref]).SerializeToString()])
    return outcome


def _inline(array: np.ndarray) -> pb.Input:
    return pb.Input(inline={"info": {"shape": array.shape, "dtype": array.dtype.name}, "data": array.tobytes()})


def _changed(before: np.ndarray, job: pb.Job) -> np.ndarray:
    given, write = job.inputs[0].inline, job.outputs[0].write
    data = np.frombuffer(given.data, DTYPES[given.info.dtype]).reshape(tuple(given.info.shape))
    assert (data.dtype, data.ndim) == (before.dtype, before.ndim), "data of another dtype or rank was accepted"
    if job.outputs[0].HasField("append"):
        return np.concatenate([before, data])
    after = before.copy()
    if data.size:
        starts, steps = write.starts or [0] * data.ndim, write.steps or [1] * data.ndim
        assert min(starts) >= 0 and min(steps) > 0, "a region that is not allowed was accepted"
        after[np.ix_(*(at + step * np.arange(n) for at, step, n in zip(starts, steps, data.shape, strict=True)))] = data
    return after
