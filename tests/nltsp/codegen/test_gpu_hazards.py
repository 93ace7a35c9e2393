"""What OpenCL forgives and a GPU does not: a stray or misaligned access, and a missed barrier."""

import numpy as np
import pytest

from scripts.data.sampling import drawn, random_spec_of
from tests.support.gpus import candidate_with, gpu_space, source
from tests.support.sanitized import hazard
from tuner.workloads.spec import OPERATORS


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("(shared + 0)", "(shared + 4)", "misaligned"),
        ("(shared + 0)", "(shared + 65536)", "AddressSanitizer"),
        ("wanted ? ", "1 ? ", "heap-buffer-overflow"),
        ("  BARRIER();", "  if (THREAD) BARRIER();", "part at a barrier"),
    ],
)
def test_each_kind_is_seen(old, new, words):
    space = gpu_space("matmul:m=41,n=72,k=200,dtype=float16", "sm_90")
    text = source(space, candidate_with(space.sketches[0], stages=3, copies=2))
    assert words in hazard(text.replace(old, new))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPERATORS)
def test_no_kernel_has_one(name, dtype):
    rng = np.random.default_rng([*(name + dtype).encode()])
    space = gpu_space(random_spec_of(name, rng, [dtype], (6, 38, 72)), "sm_90", on_device=True)
    (candidate,) = drawn(space, 1, rng)
    assert not hazard(source(space, candidate)), (space.spec, candidate.decisions)
