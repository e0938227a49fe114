"""The generated stubs, and conversions between their messages and clsched's values."""

SERVICE = "clsched.v1.SchedulerService"
CLIENT_HEADER = "clsched-client"

MAX_JOBS_PER_MESSAGE = 256
KEEPALIVE_MS = 5000
"""How long either end lets a connection be silent before it pings. The server must allow what the client does."""
HEARTBEAT_SECONDS = 2.0
"""It is well under that, so that a connection with heartbeats is never pinged."""

_WINDOW_BYTES = 4 << 20
FIXED_WINDOW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.max_frame_size", _WINDOW_BYTES),
]
"""Options that bound what a call receives ahead of its reader. Left alone, gRPC lets that grow to tens of MiB."""
