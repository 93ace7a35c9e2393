"""Loop trees and generated source stay as they are, unless a change means to alter them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from measure.sources import source_of
from nltsp.codec import encode
from nltsp.codegen.cpu import tir
from nltsp.codegen.gpu import printer
from nltsp.errors import InputError
from nltsp.runtime.planning import arguments
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.support.golden import digest
from tests.support.programs import AVX2, space_of
from tuner.backends.targets import resolve_target
from tuner.workloads.spec import OPERATORS

TARGETS = {
    "cpu": AVX2,
    "cuda": resolve_target("cuda:sm_80"),
    "rocm": resolve_target("rocm:gfx90a"),
    "ascend": resolve_target("ascend:910B3"),
}
CONVOLUTION = "conv2d:h=9,w=9,ci=16,co=32,bias=1,act=relu"
# Each of these is kept in full, with its default schedule.
READABLE = [
    *((kind, spec) for kind in ("cpu", "cuda", "ascend") for spec in (CONVOLUTION, "layer_norm")),
    ("cpu", "softmax:m=40,n=100"),
    ("cuda", "matmul:m=100,n=256,k=512,dtype=float16"),
    ("rocm", "matmul:m=100,n=256,k=512,dtype=float16"),
    ("ascend", "attention"),
    ("ascend", "matmul:m=10..16,n=256,k=512"),
]
# Of these, and of every operator, each sketch is kept as digests.
VARIANTS = [
    "conv2d:h=15,w=15,ci=3,co=20,k=5,stride=2,layout=nchw,bias=1",
    "matmul:m=7,n=50,k=5000,bias=1,act=gelu,dtype=float16",
]


def source(candidate, space):
    """Less the headers that every GPU's source begins with."""
    program = candidate.program
    if space.target is AVX2:
        parts = {"setup": program.setup, "run": program.body}
        functions = [tir.c_function(name, n, arguments(n)) for name, n in parts.items() if n]
        return "\n".join(function.script() for function in functions)
    text = source_of(program, space.workload.problem, space.target)
    for header in Path(printer.__file__).parent.glob("*.h"):
        text = text.replace(header.read_text(), "")
    return text


@pytest.mark.parametrize(("kind", "spec"), READABLE)
def test_a_default_schedule_prints_as_before(kind, spec, golden):
    space = space_of(spec, TARGETS[kind])
    parts = space.spec, space.default.sketch.name, space.default.tree, source(space.default, space)
    golden.check(f"{kind}/{spec.partition(':')[0]}", "\n\n".join(map(str, parts)))


@pytest.mark.parametrize("kind", ["cpu", "cuda", "ascend"])
def test_every_sketch_gives_the_trees_and_the_source_that_it_did(kind, golden):
    lines = []
    for spec in [*OPERATORS, *VARIANTS]:
        try:
            space = space_of(spec, TARGETS[kind])
        except InputError:
            continue
        lines.append(spec)
        for at, sketch in enumerate(space.sketches):
            rng = np.random.default_rng(zlib.crc32(sketch.name.encode()))
            drawn = [Candidate(sketch, tuple(row.tolist())) for row in population(sketch, rng, 1)]
            trees = digest(
                *(json.dumps(encode(each.tree)) for each in drawn), sketch.default.decisions
            )
            printed = digest(*(source(each, space) for each in drawn)) if at % 3 == 0 else "-"
            lines.append(f"  {sketch.name} of {sketch.size}: trees {trees}, source {printed}")
    golden.check(f"{kind}/sketches", "\n".join(lines))
