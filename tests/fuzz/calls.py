"""Cases for each gRPC call."""

import contextlib
import itertools
import posixpath
from collections import Counter

from google.protobuf.message import DecodeError, Message

from clsched.wire import clsched_pb2 as pb
from tests.fuzz import oracle
from tests.fuzz.fixtures import FILES, RESIDENT, TENSORS
from tests.fuzz.requests import plausible_request
from tests.fuzz.session import Session, assert_typed
from tests.fuzz.spoiling import garble, spoil_some

METHODS = list(pb.DESCRIPTOR.services_by_name["SchedulerService"].methods_by_name)

_JOB_SECONDS = 20  # A hostile size can make a valid job that would run for hours.


async def call(name: str, session: Session) -> str:
    rng, requests = session.rng, [plausible_request(name, session.rng, session.ports.grpc)]
    if name == "Upload":
        requests += _as_chunks(requests[0].job, rng.randint(1, 99))
    # Most of what can go wrong lies in the nodes, which a walk from the top of the message would seldom reach.
    nodes = [node for job in _jobs(requests[0]) for node in job.nodes]
    spoil_some(rng.choice(rng.choice((nodes or requests, requests, requests[:1], nodes[-1:] or requests))), rng)
    for job in _jobs(requests[0]):
        if not job.HasField("timeout_seconds"):
            job.timeout_seconds = _JOB_SECONDS
    raws = [request.SerializeToString() for request in requests]
    if rng.random() < 0.15:
        raws[at] = garble(raws[at := rng.randrange(len(raws))], rng)
    if rng.random() < 0.03 and name != "Pipeline":
        raws = rng.choice(([], raws[:-1], raws * 2))
    requests = []
    with contextlib.suppress(DecodeError):
        for raw in raws:
            requests.append(getattr(pb, f"{name}Request").FromString(raw))
    if any(map(_changes_resident, requests)):
        return "not sent"
    session.sent = raws, requests
    replies = await session.call(name, raws)
    kinds = _CHECKS[name](requests, replies) if name in _CHECKS else []
    for kind in set(kinds) - {name}:
        session.outcomes[f"job with {kind}"]["right"] += 1
    return "right" if kinds else "answered"


def _jobs(request: Message) -> list[pb.Job]:
    return [request.job] if hasattr(request, "job") and request.HasField("job") else getattr(request, "jobs", [])


def _as_chunks(job: pb.Job, size: int) -> list[pb.UploadRequest]:
    """Turns an inline input into a streamed one."""
    if not job.inputs[0].HasField("inline"):
        return []
    data = job.inputs[0].inline.data
    job.inputs[0].CopyFrom(pb.Input(streamed=job.inputs[0].inline.info))
    return [pb.UploadRequest(data=data[at : at + size], offset=at) for at in range(0, len(data), size)][::-1]


def _changes_resident(request: Message) -> bool:
    """The oracle's copy of the resident tensor must stay true."""
    targets = [each for job in _jobs(request) for out in job.outputs for each in (out.keep, out.write.ref, out.append)]
    targets += [
        *getattr(request, "refs", []),
        *(each.keep for key in ("namings", "derivations") for each in getattr(request, key, [])),
    ]
    return any(target.name == RESIDENT for target in targets)


def _run(requests: list, replies: list) -> list[str]:
    return oracle.check(requests[0].job, replies[0].result.outputs)


def _upload(requests: list, replies: list) -> list[str]:
    if sum(each.HasField("streamed") for each in requests[0].job.inputs) > 1:
        return []
    data, end = bytearray(sum(len(chunk.data) for chunk in requests)), 0
    for chunk in (each for each in requests if each.data):
        start = chunk.offset if chunk.HasField("offset") else end
        end = start + len(chunk.data)
        data[start:end] = chunk.data
    return oracle.check(requests[0].job, replies[0].result.outputs, bytes(data))


def _download(requests: list, replies: list) -> list[str]:
    if not requests[0].HasField("job"):
        return []
    first, *chunks, last = replies
    for result, info in zip(last.result.outputs, first.outputs, strict=True):
        result.info.CopyFrom(info)
    for chunk in chunks:
        assert chunk.offset == len(last.result.outputs[chunk.output].data), "a chunk came out of order"
        last.result.outputs[chunk.output].data += chunk.data
    return oracle.check(requests[0].job, last.result.outputs)


def _pipeline(requests: list, replies: list) -> list[str]:
    jobs, kinds = requests[0].jobs, []
    ends = [update for reply in replies for update in reply.updates if not update.HasField("started")]
    ids = Counter(each.id for each in (*jobs, *requests[0].deletions))
    assert Counter(update.job_id for update in ends) == ids, "each job must end once"
    for update, job in itertools.product(ends, jobs):
        if update.HasField("failure"):
            assert_typed(update.failure.code, update.failure.message)
        elif update.job_id == job.id and ids[job.id] == 1:
            kinds += oracle.check(job, update.result.outputs)
    return kinds


def _get_tensor(requests: list, replies: list) -> list[str]:
    if requests[0].ref.name != RESIDENT:
        return []
    assert tuple(replies[0].tensor.info.shape) == TENSORS[RESIDENT].shape
    return ["GetTensor"]


def _list_tensors(requests: list, replies: list) -> list[str]:
    if requests[0].page_token or replies[0].next_page_token:
        return []
    _check_names(requests[0].prefix, [tensor.ref.name for tensor in replies[0].tensors])
    return ["ListTensors"]


def _snapshot(requests: list, replies: list) -> list[str]:
    _check_names(requests[0].prefix, [requests[0].prefix + key for reply in replies for key in reply.keys])
    assert not any(tensor.ref.name for reply in replies for tensor in reply.tensors), "a snapshot has a name"
    return ["Snapshot"]


def _check_names(prefix: str, names: list[str]) -> None:
    assert all(name.startswith(prefix) for name in names), names
    assert {name for name in TENSORS if name.startswith(prefix)} <= set(names), names


def _name_tensors(requests: list, replies: list) -> list[str]:
    tensors = [tensor for reply in replies for tensor in reply.tensors]
    for naming, tensor in zip(requests[0].namings, tensors, strict=True):
        assert naming.keep.id or tensor.ref.name == naming.keep.name  # An id that exists gives that tensor.
    return ["NameTensors"]


def _inspect_file(requests: list, replies: list) -> list[str]:
    path = posixpath.normpath(requests[0].path)
    assert not path.startswith(".."), "a file was read that is not under the data root"
    if path not in FILES:
        return []
    assert [tuple(each.info.shape) for each in replies[0].tensors] == [FILES[path].shape]
    return ["InspectFile"]


# Each raises if the answer is wrong. It gives what it has checked, which is nothing if it cannot tell.
_CHECKS = {
    "Run": _run,
    "Upload": _upload,
    "Download": _download,
    "Pipeline": _pipeline,
    "GetTensor": _get_tensor,
    "ListTensors": _list_tensors,
    "Snapshot": _snapshot,
    "NameTensors": _name_tensors,
    "InspectFile": _inspect_file,
}
