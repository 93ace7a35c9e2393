"""Attention on a GPU is one kernel, and every layer of a transformer has a kernel."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from measure.workers.job import add_harder, write_job
from nltsp.ir.validate import nest_faults
from nltsp.runtime.gpu.compilers import GpuBinary
from nltsp.runtime.gpu.launches import plan_in
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.nltsp.codegen.test_gpu_kernels import assert_right
from tests.support.accelerators import Gpu
from tests.support.gpus import candidate_with, gpu_space, source, target_of
from tests.support.graphs import with_kernels
from tests.support.networks import part_of
from tests.support.sanitized import hazard
from tests.tuner.decoders.test_attention import FORMS, attention_in, graph_of, operands
from tuner.backends.space import Space
from tuner.session.network.part import workloads_of
from tuner.workloads.spec import parse_spec

CHIPS = ["sm_80", "gfx90a", "gfx906"]
SLOW = pytest.mark.slow
GROUPED = "attention:b=2,m=37,n=131,d=24,group=2,causal=1"


def each_sketch(space, seed=0):
    assert {sketch.family for sketch in space.sketches} == {"online"}
    rng = np.random.default_rng(seed)
    return [Candidate(s, tuple(population(s, rng, 1, 500)[0].tolist())) for s in space.sketches]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "spec",
    [
        f"{GROUPED},dtype=float16",
        pytest.param(f"{GROUPED},dtype=float32", marks=SLOW),
        pytest.param("attention:b=3,m=1,n=300,d=7,group=3,dtype=bfloat16", marks=SLOW),
        pytest.param("attention:b=1,m=70,n=33,d=160,causal=1,dtype=bfloat16", marks=SLOW),
    ],
)
def test_every_sketch_is_right(spec, chip, opencl):
    space = gpu_space(spec, chip)
    assert_right(opencl, space, each_sketch(space))


@SLOW
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_it_is_right_on_the_harder_inputs(dtype, opencl):
    space, job = gpu_space(f"{GROUPED},dtype={dtype}"), Path("job").absolute()
    add_harder(write_job(space.workload.problem, job, 0), job)
    for candidate in each_sketch(space):
        outcome = opencl.measure(str(job), source(space, candidate), 0)
        assert outcome["status"] == "ok", outcome


@pytest.mark.parametrize("sizes", [(1, 1), pytest.param((20, 150), marks=SLOW)])
def test_one_program_takes_any_lengths(sizes, opencl):
    workload = parse_spec("attention:b=1,m=1..64,n=1..512,d=16,causal=1")
    space = Space.of(workload.at(dict(zip("mn", sizes, strict=True))), target_of("sm_80"))
    deep = [candidate_with(sketch, stages=3, copies=2, keys=16) for sketch in space.sketches]
    assert_right(opencl, space, deep)


_QUICK = ("window", "infinite")


@pytest.mark.parametrize(
    ("form", "chip", "dtype"),
    [
        *(pytest.param(f, "sm_80", "float32", marks=() if f in _QUICK else SLOW) for f in FORMS),
        *(
            pytest.param(form, chip, "float16", marks=SLOW)
            for form in ("boolean", "window", "flattened")
            for chip in CHIPS
        ),
    ],
)
def test_each_form_gives_pytorchs_results(form, chip, dtype, opencl):
    inputs, gpu = operands(getattr(torch, dtype)), Gpu(opencl, chip)
    graph, right = graph_of(FORMS[form], *inputs), FORMS[form](*inputs).numpy()
    task = attention_in(graph).task
    for candidate in each_sketch(Space.of(task, gpu.target)):

        def kernel_of(layer, program=candidate.program):
            return layer.task.spec == task.spec and (lambda arrays: gpu.run(program, arrays))

        (ours,) = with_kernels(graph, kernel_of)(*(x.numpy() for x in inputs))
        np.testing.assert_allclose(ours, right, atol=2e-5 if dtype == "float32" else 4e-3)


def test_chunks_that_a_causal_mask_hides_are_never_read(opencl):
    space, gpu = gpu_space("attention:b=1,m=64,n=64,d=8,causal=1"), Gpu(opencl)
    program = candidate_with(space.sketches[0], keys=16, row_warps=2, row_tiles=2).program
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 64, 8), "f4")
    v[:, 16:] = np.nan
    (y,) = gpu.run(program, [q, k, v])
    assert np.isfinite(y[:, :16]).all() and np.isnan(y[:, 16:]).all()


@pytest.mark.parametrize(("chip", "instruction"), [("sm_90", "mma.sync"), ("gfx90a", "v_mfma")])
def test_long_attention_has_matrix_instructions_and_no_scratch(chip, instruction, gpu_compiler):
    space = gpu_space("attention:b=8,m=32768,n=32768,d=128,group=4,causal=1,dtype=bfloat16", chip)
    plan = plan_in(text := source(space, space.default))
    assert len(plan.calls) == 1 and not plan.scratch
    assert re.search(instruction, gpu_compiler(chip).build(text, Path("built")).assembly)


def test_the_keys_of_a_few_queries_are_shared_among_blocks():
    space = gpu_space("attention:b=14,m=1,n=4096,d=64,group=7,dtype=float16")
    split = candidate_with(space.sketches[1], parts=32)
    assert plan_in(source(space, split)).calls[0].blocks == 2 * 32
    assert not [*nest_faults(split.sketch.nest, split.decisions)]


def test_heads_that_no_tile_holds_get_the_plain_stages():
    assert gpu_space("attention:b=1,m=20,n=20,d=2048").default.sketch.family == "direct"


@SLOW
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_no_kernel_has_a_hazard(dtype):
    space = gpu_space(f"{GROUPED},dtype={dtype}", "sm_90")
    for candidate in (each for seed in range(3) for each in each_sketch(space, seed)):
        assert not hazard(source(space, candidate)), candidate.decisions


class _WithMask(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


@SLOW
@pytest.mark.parametrize(("name", "chip"), [("Qwen2", "gfx90a"), ("Bert", "sm_80")])
def test_every_layer_of_a_transformer_compiles_and_is_right(name, chip, opencl, gpu_compiler):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **heads, use_cache=False)
    model = _WithMask(getattr(transformers, f"{name}Model")(config)).to(torch.bfloat16).eval()
    examples = torch.randint(0, 50, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    shape = {0: torch.export.Dim("b", max=4), 1: torch.export.Dim("s", max=64)}
    torch.export.save(torch.export.export(model, examples, dynamic_shapes=[shape] * 2), "net.pt2")
    for task, _ in workloads_of([part_of("net.pt2")]):
        point = dict(zip(task.algorithm.dimensions, (3, 21), strict=False))
        space = Space.of(task.at(point) if point else task, target_of(chip))
        assert_right(opencl, space, [space.default])
        built = gpu_compiler(chip).build(source(space, space.default), Path("built"))
        assert isinstance(built, GpuBinary), (task.spec, built)
