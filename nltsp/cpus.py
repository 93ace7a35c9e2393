"""How many processors there are to use. Bundles carry this module."""

import math
import os
from contextlib import suppress
from pathlib import Path


def available_cpus() -> int:
    """The number of CPUs that this process's affinity and its container's quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count or 1, math.ceil(quota / period))
    return count or 1
