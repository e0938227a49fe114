"""python -m tests.soak [JOBS] [--seed N] [--lives N] [--restarts N]

Fails on a wrong result, an error without a cause, a hang, a line in a log, or a leak.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from tests.soak.run import soak

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("jobs", type=int, nargs="?", default=100_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lives", type=int, default=1, help="long runs of the server, in which a leak can show")
parser.add_argument("--restarts", type=int, default=4, help="after each of those, by SIGKILL and SIGTERM in turn")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    asyncio.run(soak(Path(folder), args.jobs, args.seed, args.lives, args.restarts))
