"""Messages and calls as a client in another language would make them."""

import contextlib

import grpc
import numpy as np
import pytest

from clsched.limits import MIB
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import from_status
from tests.support.arrays import noise

LARGE = noise((1100, 1500))


def info(array):
    return pb.TensorInfo(shape=array.shape, dtype=array.dtype.name)


def inline(array):
    return pb.Input(inline=pb.InlineTensor(info=info(array), data=array.tobytes()))


def decoded(output):
    return np.frombuffer(output.data, output.info.dtype).reshape(output.info.shape).copy()


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return from_status(raised.value.code(), raised.value.details(), raised.value.trailing_metadata())


def upload_job(array, name):
    return pb.UploadRequest(job=pb.Job(inputs=[pb.Input(streamed=info(array))], outputs=[{"keep": {"name": name}}]))


async def upload(server, messages, **options):
    call = server.stub.Upload(**options)
    for message in messages:
        await call.write(message)
    with contextlib.suppress(grpc.aio.InternalError):  # the last message may have ended the call
        await call.done_writing()
    return await call


def chunks(array):
    data = array.tobytes()
    return [pb.UploadRequest(data=data[at : at + MIB]) for at in range(0, len(data), MIB)]


def bearer(token):
    return [("authorization", f"Bearer {token}")]
