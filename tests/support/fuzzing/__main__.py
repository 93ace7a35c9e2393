"""Fuzz for long, in a worker, so that a crash, a hang or a huge allocation is one more fault.

python -m tests.support.fuzzing [PARSER ...] [--inputs 1000] [--first SEED]
"""

import argparse
import os
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil

from measure.workers.pool import Pool, WorkerSpec
from nltsp.outcome import Failure
from tests.support.fuzzing.parsers import MORE_PARSERS, PARSERS, Fuzzer
from tests.support.runs import ROOT

_TIMEOUT_S, _ROOM_BYTES = 120, 3 << 30


class Worker(Fuzzer):
    def __init__(self):
        import torch  # noqa: F401
        import tvm  # noqa: F401

        limit = psutil.Process().memory_info().vms + _ROOM_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    def verdict(self, parser, seed):
        """What became of it, and its CPU seconds or a fault's message."""
        start = time.process_time()
        try:
            return "read" if self.case(parser, seed) else "refused", time.process_time() - start
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [
                f
                for f in frames
                if f.filename.startswith(str(ROOT)) and "/.venv/" not in f.filename
            ][-1]
            place = f"{os.path.relpath(last.filename, ROOT)}:{last.lineno}"
            return f"{type(error).__name__} at {place}", ascii(str(error))[:160]


def fuzz(pool, parser, first, inputs):
    """Returns the number of faults."""
    counts, slowest = Counter(), (0, first)
    for seed in range(first, first + inputs):
        result = pool.call("verdict", parser, seed, timeout_s=_TIMEOUT_S)
        verdict, message = (
            (str(result.status), result.reason[:160]) if isinstance(result, Failure) else result
        )
        if verdict in ("read", "refused"):
            slowest = max(slowest, (message * (counts.total() > 20), seed))
        elif counts[verdict] < 1 + 4 * isinstance(result, Failure):
            print(f"  {parser} {seed}: {verdict}: {message}", flush=True)
        counts[verdict] += 1
    faults = counts.total() - counts["read"] - counts["refused"]
    print(
        f"{parser}: {counts.total():,} inputs, {counts['read']:,} read, "
        f"{counts['refused']:,} refused, {faults} unclean; "
        f"the slowest, {slowest[1]}, took {slowest[0]:.1f} s of CPU",
        flush=True,
    )
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    every = PARSERS + MORE_PARSERS
    parser.add_argument("parsers", nargs="*", default=every, help=", ".join(every))
    parser.add_argument("--inputs", type=int, default=1000, help="for each parser")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given = parser.parse_args()
    spec = WorkerSpec("tests.support.fuzzing.__main__:Worker", growth_bytes=1 << 30)
    with tempfile.TemporaryDirectory() as folder, closing(Pool(spec, 1, Path(folder))) as pool:
        pool.wait_until_ready()
        return int(sum(fuzz(pool, each, given.first, given.inputs) for each in given.parsers) > 0)


if __name__ == "__main__":
    sys.exit(main())
