"""MinIO on loopback. Nothing is left to a default, which might ask a cloud for credentials."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import tensorstore

from tests.support.servers import closed_port, eventually

KEY, SECRET, REGION = "testing-key", "testing-secret", "us-east-1"


def store_at(environment, path):
    """TensorStore's description of a prefix in the bucket. It takes the credentials from this process's environment."""
    given = {"endpoint": environment["AWS_ENDPOINT_URL"], "aws_region": REGION}
    return {"driver": "s3", "bucket": "bucket", "path": path, "aws_credentials": {"type": "environment"}, **given}


@contextlib.asynccontextmanager
async def serving(files):
    """It has a folder's files under s3://bucket/data. Gives the environment that reaches it, which is set meanwhile."""
    address, before = closed_port(), dict(os.environ)
    own = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": REGION}
    own["AWS_ENDPOINT_URL"] = own["AWS_ENDPOINT_URL_S3"] = f"http://{address}"
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}

    def is_up():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2])))

    with tempfile.TemporaryDirectory() as data:
        Path(data, "bucket").mkdir()
        with subprocess.Popen(
            ["minio", "server", data, "--address", address, "--quiet"], env=before | settings
        ) as minio:
            try:
                await eventually(is_up)
                os.environ.update(own)
                store = await tensorstore.KvStore.open(store_at(own, "data/"))
                for path in filter(os.path.isfile, files.rglob("*")):
                    await store.write(path.relative_to(files).as_posix(), path.read_bytes())
                yield own
            finally:
                minio.kill()
                for name in own:
                    os.environ.pop(name, None)
                os.environ.update(before)
