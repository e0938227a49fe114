"""The protocol, as a client in another language would speak it."""

import asyncio
import contextlib

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from clsched.limits import MIB
from clsched.queue.policy import Lane
from clsched.service.spin import Spinner
from clsched.wire import SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import decode_chunk, encode_chunk
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from tests.support.arrays import assert_same, noise
from tests.support.messages import LARGE, chunks, decoded, info, inline, refusal, upload, upload_job
from tests.support.servers import as_client, eventually, running

ARRAY = noise((4, 5, 6))


@pytest.fixture
async def server(start):
    return await start()


async def test_one_small_job_with_an_index_as_text(server):
    job = pb.Job(inputs=[inline(ARRAY)], nodes=[{"index": {"text": ":, 2, ::-1"}}, {"permute": {"axes": [1, 0]}}])
    assert_same(decoded((await server.stub.Run(pb.RunRequest(job=job))).result.outputs[0]), ARRAY[:, 2, ::-1].T)


async def test_an_unset_bound_is_not_zero(server):
    for bounds, expected in (({"start": 0, "step": -1}, [0]), ({"step": -1}, [2, 1, 0]), ({"stop": 0}, [])):
        job = pb.Job(inputs=[inline(np.arange(3))], nodes=[{"index": {"items": [{"range": bounds}]}}])
        assert decoded((await server.stub.Run(pb.RunRequest(job=job))).result.outputs[0]).tolist() == expected


async def test_a_stock_client_uploads_and_downloads_in_chunks(server):
    await server.stub.Upload(iter([upload_job(LARGE, "large"), *chunks(LARGE)]))
    job = pb.Job(inputs=[{"resident": {"name": "large"}}], nodes=[{"flip": {"axes": [1]}}])
    first, *middle, last = [message async for message in server.stub.Download(pb.DownloadRequest(job=job))]
    assert list(first.outputs) == [info(LARGE)]
    assert [(message.offset, len(message.data) <= MIB) for message in middle] == [(n * MIB, True) for n in range(4)]
    assert b"".join(message.data for message in middle) == LARGE[:, ::-1].tobytes()
    assert last.result.times.kernel_seconds > 0
    await server.stub.DeleteTensors(pb.DeleteTensorsRequest(refs=[{"name": "large"}]))
    await server.empty()


def test_spliced_chunks_are_ordinary_protobuf():
    for size in (1, 127, 128, MIB):
        message = pb.UploadRequest(data=bytes(range(256)) * (size // 256) + bytes(size % 256), input=3, offset=7)
        assert (
            encode_chunk(pb.UploadRequest(input=3, offset=7), memoryview(message.data)) == message.SerializeToString()
        )
        reordered = (
            pb.UploadRequest(offset=7).SerializeToString() + pb.UploadRequest(data=message.data).SerializeToString()
        )
        for raw in (message.SerializeToString(), reordered):
            rest, data = decode_chunk(pb.UploadRequest, raw)
            assert (rest.offset, bytes(data)) == (7, message.data)


async def test_validate_runs_nothing(server):
    source = pb.Input(inline=pb.InlineTensor(info=info(ARRAY)))
    response = await server.stub.Validate(
        pb.ValidateRequest(job=pb.Job(inputs=[source], nodes=[{"tile": {"reps": [2]}}]))
    )
    assert list(response.outputs) == [info(np.tile(ARRAY, 2))]
    assert response.memory_bytes >= 3 * ARRAY.nbytes
    assert server.worker.jobs == 0


async def test_keeping_with_the_same_id_is_safe_to_repeat(server):
    request = pb.RunRequest(job=pb.Job(inputs=[inline(ARRAY)], outputs=[{"keep": {"id": "x", "name": "once"}}]))
    assert (await server.stub.Run(request)).result.outputs == (await server.stub.Run(request)).result.outputs
    assert len(server.engine.store) == 1


def restride(**fields):
    return {"restride": {"sizes": [120], "strides": [1], "shape": [120]} | fields}


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({}, "no input"),
        ({"inputs": [{}]}, "input 0 has no source"),
        ({"inputs": [{"inline": {"info": {"shape": [-1, -1], "dtype": "uint8"}, "data": b"x"}}]}, "negative size"),
        ({"inputs": [{"inline": {"info": {"shape": [2**40, 2**40], "dtype": "uint8"}}}]}, "overflows"),
        ({"inputs": [{"inline": {"info": {"shape": [3], "dtype": "uint16"}, "data": b"12345"}}]}, "has 5 bytes"),
        ({"inputs": [{"inline": {"info": {"dtype": "object"}}}]}, "unknown dtype 'object'"),
        ({"inputs": [{"streamed": info(ARRAY)}]}, "goes in an Upload"),
        ({"nodes": [{}]}, "node 0: it has no operator"),
        (
            {"nodes": [{"name": "loop", "operands": [2], "flip": {}}, {"operands": [1], "flip": {}}]},
            "node 'loop': uses value 2",
        ),
        ({"nodes": [{"operands": [9], "flip": {}}]}, "value 9 does not exist"),
        ({"outputs": [{"value": 1}]}, "value 1 does not exist"),
        ({"nodes": [restride(offset=1)]}, "outside its source"),
        ({"nodes": [restride(strides=[-1], offset=118)]}, "outside its source"),
        ({"nodes": [restride(shape=[121])]}, "cannot give shape"),
        ({"nodes": [{"take": {"indices": [4]}}]}, "index 4 is out of range"),
        ({"nodes": [{"index": {"text": "1;2"}}]}, "cannot read"),
        ({"outputs": [{"keep": {}}]}, "needs a name"),
        ({"outputs": [{"keep": {"name": "a"}}] * 2}, "with one name"),
        ({"outputs": [{"keep": {"name": "a", "ttl_seconds": -1}}]}, "ttl must be"),
        ({"priority": 9}, "no priority 9"),
    ],
)
async def test_a_bad_job_is_named_and_leaves_nothing(address, job, cause):
    async with grpc.aio.insecure_channel(address) as channel:
        stub = SchedulerServiceStub(channel)
        before = await stub.ListDevices(pb.ListDevicesRequest())
        error = await refusal(stub.Run(pb.RunRequest(job=({"inputs": [inline(ARRAY)]} if job else {}) | job)))
        assert (error.code, cause in str(error)) == ("INVALID_ARGUMENT", True), error
        after = (await stub.ListDevices(pb.ListDevicesRequest())).devices[0]
        assert (after.launches, after.memory_used <= before.devices[0].memory_used) == (
            before.devices[0].launches,
            True,
        )


async def test_a_cached_plan_is_reused_for_other_offsets_but_only_within_bounds(server):
    array = noise((4000,), "uint8")

    def request(offset):
        return pb.RunRequest(job=pb.Job(inputs=[inline(array)], nodes=[restride(offset=offset, strides=[-3])]))

    for offset in (2000, 357, 3999, *range(1000, 1100)):
        assert_same(decoded((await server.stub.Run(request(offset))).result.outputs[0]), array[offset::-3][:120])
    assert len(server.engine.planner.plans._cache) == 16
    for offset in (357 - 16, 3999 + 16, -(2**63), 2**63 - 1):
        assert (await refusal(server.stub.Run(request(offset)))).reason == "OUT_OF_BOUNDS"


async def test_the_plan_cache_is_bounded(start, monkeypatch):
    monkeypatch.setattr("clsched.engine.plans._CACHE_BYTES", 100_000)
    server = await start()
    tensor = await (await server.client()).put(ARRAY.ravel())
    for size in range(100):
        await tensor[:size].read()
    assert 5 < len(server.engine.planner.plans._cache) < 50


async def test_bytes_that_are_no_message(server):
    server.stub  # noqa: B018
    assert (await refusal(server._channel.unary_unary(f"/{SERVICE}/Run")(b"\xff\xff\xff"))).reason == "MALFORMED"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (chunks(LARGE)[:2], "ended after 2097152 of its 3300000 bytes"),
        ([*chunks(LARGE), pb.UploadRequest(data=b"x")], "has 3300000"),
        ([chunks(LARGE)[0], pb.UploadRequest(data=b"xy", offset=MIB - 1)], "have come before"),
        ([pb.UploadRequest(data=bytes(MIB + 1))], "over the limit"),
        ([pb.UploadRequest(data=b"x", input=1)], "does not stream"),
    ],
)
async def test_an_upload_of_the_wrong_length_stores_nothing(server, messages, cause):
    assert cause in str(await refusal(upload(server, [upload_job(LARGE, "bad"), *messages])))
    await server.empty()


async def test_an_upload_cut_off_midway_stores_nothing(server):
    call = server.stub.Upload()
    for message in (upload_job(LARGE, "cut"), chunks(LARGE)[0]):
        await call.write(message)
    await eventually(lambda: server.worker.bytes_uploaded)
    call.cancel()
    await server.empty()


async def test_a_download_dropped_after_its_first_chunk_is_freed(server):
    call = server.stub.Download(
        pb.DownloadRequest(job=pb.Job(inputs=[inline(ARRAY)], nodes=[{"tile": {"reps": [10**6]}}]))
    )
    while not (await call.read()).data:
        pass
    call.cancel()
    await server.empty()
    assert server.worker.bytes_downloaded < 10**8


async def test_a_pipeline_answers_out_of_order_and_cancels_by_id(server):
    call = server.stub.Pipeline(metadata=as_client("raw"))
    jobs = [pb.Job(id=n, inputs=[inline(ARRAY)], nodes=[{"flip": {"axes": [0]}}]) for n in (1, 2, 3)]
    jobs[2].priority = pb.PRIORITY_HIGH
    with server.held():
        await call.write(pb.PipelineRequest(jobs=jobs))
        assert [update.job_id for update in (await call.read()).updates] == [3]
        await call.write(pb.PipelineRequest(cancel=[1]))
        await eventually(lambda: next(iter(server.engine.jobs)).error)
    await call.done_writing()
    updates = {}
    while (response := await call.read()) is not grpc.aio.EOF:
        updates |= {update.job_id: update for update in response.updates}
    assert updates[1].failure.code == "CANCELLED"
    assert updates[2].result.outputs[0].data == ARRAY[::-1].tobytes()
    await server.empty()


async def test_a_pipeline_deletes_before_it_takes_the_messages_jobs(server):
    await (await server.client()).put(ARRAY, name="old")
    deletions = [{"id": 1, "ref": {"name": "old"}}, {"id": 2, "ref": {"name": "never"}}]
    request = pb.PipelineRequest(jobs=[pb.Job(id=3, inputs=[{"resident": {"name": "old"}}])], deletions=deletions)
    replies = [reply async for reply in server.stub.Pipeline(iter([request]), metadata=as_client("raw"))]
    codes = {update.job_id: update.failure.code for reply in replies for update in reply.updates}
    assert codes == {1: "", 2: "NOT_FOUND", 3: "NOT_FOUND"}
    await server.empty()


async def test_an_answer_that_has_waited_leaves_though_the_other_jobs_never_end(server):
    call = server.stub.Pipeline(metadata=as_client("raw"))
    jobs = [pb.Job(id=n, inputs=[inline(ARRAY)], nodes=[{"flip": {"axes": [n]}}]) for n in (1, 2)]
    jobs[1].priority = pb.PRIORITY_HIGH
    with server.held():
        with server.held(Lane.URGENT):
            await call.write(pb.PipelineRequest(jobs=jobs))
            await server.offering(2)
            for job in server.engine.jobs:
                job.arrived -= 3600
        assert [update.job_id for update in (await call.read()).updates] == [2]
    call.cancel()
    await server.empty()


async def test_the_loop_stays_awake_only_for_a_client_that_asks_again_at_once(server):
    spinner = server.core.spinner = Spinner(enabled=True)
    spinner.expect(1)
    assert not spinner._until
    spinner.expect(0)
    assert spinner._until
    array = noise((4, 4))
    assert_same(await (await server.client()).tensor(array).T.read(), array.T)
    await eventually(lambda: not spinner._until)


async def test_health_and_reflection(address):
    async with grpc.aio.insecure_channel(address) as channel:
        for service in ("", SERVICE):
            status = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert status.status == status.SERVING
        stub, unknown = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest(service="unknown")
        assert (await refusal(stub.Check(unknown))).code == "NOT_FOUND"
        assert (await stub.Watch(unknown).read()).status == status.SERVICE_UNKNOWN
        request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE)
        (response,) = [
            r async for r in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]))
        ]
        assert b"StridedSlice" in response.file_descriptor_response.file_descriptor_proto[0]


async def test_a_watcher_hears_of_the_drain_after_another_has_left():
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(running())
        async with grpc.aio.insecure_channel(server.address) as channel:
            stub, response = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
            staying, leaving = (stub.Watch(health_pb2.HealthCheckRequest()) for _ in range(2))
            assert (await staying.read()).status == (await leaving.read()).status == response.SERVING
            leaving.cancel()
            await eventually(lambda: server.server._health.watches == 1)
            heard, _ = await asyncio.gather(staying.read(), stack.aclose())
            assert heard.status == response.NOT_SERVING


async def test_an_internal_error_reaches_the_client_without_its_details(server, monkeypatch, caplog):
    monkeypatch.setattr(server.engine.planner.plans, "plan", lambda *_, **__: {}["secret"])
    error = await refusal(server.stub.Run(pb.RunRequest(job=pb.Job(inputs=[inline(ARRAY)]))))
    assert (error.code, "secret" in str(error), "secret" in caplog.text) == ("INTERNAL", False, True)
    await server.empty()
