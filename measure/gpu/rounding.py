"""The limit on a kernel's error follows what it multiplies in.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from dataclasses import replace

from measure.gpu.checking import Loaded
from nltsp.runtime.gpu import tf32
from nltsp.runtime.plan import Plan


def judged_for(plan: Plan, loaded: Loaded) -> Loaded:
    """The job as it is for a plan's kernels. Only those that use TF32 may be less exact."""
    if not any(tf32.setting_of(call.kernel) for call in plan.calls):
        return loaded
    return replace(loaded, job=loaded.job.no_more_exact_than(tf32.AS_EXACT_AS))
