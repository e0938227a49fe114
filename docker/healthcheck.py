"""The image's health check: exits with 0 only if the server in this container is serving."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

port = os.environ["CLSCHED_HEALTH"].rpartition(":")[2]
with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=3)
    except grpc.RpcError as error:
        sys.exit(error.details())
sys.exit(response.status != response.SERVING)
