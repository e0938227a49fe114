"""The generated stubs, and conversions between their messages and clsched's values."""

SERVICE = "clsched.v1.SchedulerService"
CLIENT_HEADER = "clsched-client"

MAX_JOBS_PER_MESSAGE = 256
KEEPALIVE_MS = 5000
"""How long either end lets a connection be silent before it pings. The server must allow what the client does."""
