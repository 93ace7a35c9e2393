"""Measure the tuner of users' Triton kernels, with no device.

    python -m scripts.bench.triton --public-logs DIR --timings DIR [PART ...]

    products   replay the real networks' products, beside the baselines
    attention  replay attention, which is in no training set
    own        rank the same products as our own `tiled` kernels
    other-gpu  rank Ansor's programs from an RTX 3080
    speed      ranking 100 configurations, beside compiling one
    shared     our count of shared memory, beside Triton's compiler
    ascend     our verdicts on overflow, beside the vendor's compiler
    fit        fit the prior's rates to the synthetic products

It needs Triton: put `.venv/triton` on PYTHONPATH. Three models are trained first, as the shipped
one is; they stay in --keep.
"""

from nltsp.terminal import new_parser
from scripts.bench.model.figures import run_parts
from scripts.bench.triton import compilers, fitting, replays, transfer

_PARTS = {
    "products": replays.products,
    "attention": replays.attention,
    "own": transfer.own_kernels,
    "other-gpu": transfer.other_gpu,
    "speed": compilers.speed,
    "shared": compilers.shared,
    "ascend": compilers.ascend,
    "fit": fitting.fit,
}


if __name__ == "__main__":
    run_parts(new_parser("scripts.bench.triton", __doc__), _PARTS)
