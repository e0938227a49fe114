"""python -m tests.fuzz [CASES] [--seed N]

Every answer must be a typed error that is not INTERNAL, or a result that equals NumPy's.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from tests.fuzz.run import fuzz

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("cases", type=int, nargs="?", default=100_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    for target, outcomes in sorted(asyncio.run(fuzz(Path(folder), args.cases, args.seed)).items()):
        print(f"{target:24}{outcomes.total():>8,}  {dict(outcomes.most_common())}")
