"""Each dot-product instruction: on this CPU if it has it, under qemu, or by its definition."""

from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tvm

from measure.checks.inputs import InputKind
from measure.checks.verify import Case
from measure.cpu.build import generate, stage_function
from measure.cpu.builders import Builders
from measure.rpc.hardware import BoardHardware
from measure.rpc.run import BoardJob, BoardRunner
from nltsp import InputError
from nltsp.codegen.cpu.narrow import dots
from nltsp.ir.chips.cpu import CHIPS, Machine, cpu_target, missing_features
from nltsp.ir.nest import regions
from nltsp.outcome import Status
from nltsp.runtime.cpu.library import open_library
from nltsp.schedule.intrinsics import INTRINSICS, SMALL
from tests.support.boards import EmulatedBoard
from tests.support.instructions import compiler_for, target_for
from tests.support.programs import AVX2, assert_trees_agree, random_candidates, space_of
from tuner.backends.space import Space

X86 = [each for each in INTRINSICS.values() if each.chip != "neon"]
MNEMONICS = {"vnni": "vpdpbusd", "vnniw": "vpdpwssd", "madd": "pmaddwd", "dpbf": "vdpbf16ps"}
MNEMONICS["maddubs"] = "vpmaddubsw"
SPECS = [
    "matmul:m=7,n=37,k=61,bias=1,act=relu",
    "batch_matmul:b=2,m=5,n=19,k=14",
    "conv2d:h=9,w=8,ci=3,co=18,k=5,stride=2,layout=nchw",
    "conv2d:h=6,w=7,ci=18,co=20,groups=2",
    "matmul:m=1..9,n=20,k=1..23",
]
WINOGRAD = "conv2d:h=7,w=9,ci=9,co=18"


def spaces_of(intrinsic):
    """The sketches that use the instruction. One for 16 bits, beside one for 8, is for Winograd."""
    dtype = "bfloat16" if intrinsic.rows.is_float else "int8"
    for spec in [*SPECS, WINOGRAD]:
        space = space_of(f"{spec},dtype={dtype}", target_for(intrinsic))
        if intrinsic.halves and not space.workload.problem.point:
            small = replace(space.workload.algorithm, small=frozenset("w"))
            problem = replace(space.workload.problem, integer_bound=SMALL)
            space = Space.of(
                replace(space.workload, algorithm=small, problem=problem), space.target
            )
        if own := tuple(s for s in space.sketches if s.family.split("_")[0] == intrinsic.name):
            yield replace(space, sketches=own)


@pytest.mark.parametrize("intrinsic", X86, ids=lambda each: each.name)
def test_kernels_are_right_and_exact_at_the_extremes(intrinsic, compiler, tmp_path):
    if cpu_target().chip == "neon":
        pytest.skip("needs an x86 CPU")
    rng, spaces = np.random.default_rng(0), [*spaces_of(intrinsic)]
    assert spaces
    with compiler_for(intrinsic, tmp_path) as build:
        for space in spaces:
            problem = space.workload.problem
            for candidate in random_candidates(space, rng, 2):
                run = build.kernel(candidate.program.at(dict(problem.point)), problem)
                inputs = [tensor.empty() for tensor in problem.inputs]
                kind = InputKind.NOISE if intrinsic.rows.is_float else InputKind.WIDE
                verdict = Case(problem, inputs, 0, kind).verdict(run(inputs))
                assert not isinstance(verdict, str), (space.spec, candidate.sketch.name)
                for ends in [(-128, -128), (127, -128), (127, 127)] * intrinsic.rows.is_integer:
                    for array, end in zip(inputs, ends, strict=False):
                        array[...] = end
                    inputs[1].clip(*[-SMALL, SMALL] if intrinsic.halves else [-128, 127], inputs[1])
                    (right,) = problem.reference(inputs)
                    ours = np.moveaxis(run(inputs)[0], right.axis, -1)
                    np.testing.assert_array_equal(ours.reshape(right.values.shape), right.values)


@pytest.mark.parametrize("intrinsic", INTRINSICS.values(), ids=INTRINSICS)
def test_each_compiles_to_its_instruction(intrinsic):
    chip, program = CHIPS[intrinsic.chip], next(spaces_of(intrinsic)).default.program
    (region,) = filter(dots.intrinsics_in, regions(program.body))
    triple = "aarch64" if intrinsic.chip == "neon" else "x86_64"
    settings = {"kind": "llvm", "mtriple": f"{triple}-linux-gnu", "mcpu": chip.llvm_cpu}
    settings["mattr"] = [f"+{chip.extras[each].llvm}" for each in target_for(intrinsic).features]
    text = generate([stage_function("f", region)], tvm.target.Target(settings)).inspect_source("s")
    assert MNEMONICS.get(intrinsic.name.rstrip("0123456789"), intrinsic.name) in text
    assert f"nltsp_{intrinsic.name}" not in text


@pytest.mark.parametrize("name", ["sdot", "usdot", "bfdot"])
def test_arms_instructions_under_qemu(name, compiler, tmp_path):
    rng = np.random.default_rng(1)
    with (
        closing(EmulatedBoard(tmp_path, "max")) as board,
        closing(Builders("neon", tmp_path, None, board.toolchain)) as builders,
    ):
        for space in [*spaces_of(INTRINSICS[name])][:4]:
            runner = BoardRunner(board, BoardJob.of(space.workload.problem, 1, 0, None))
            programs = [each.program for each in random_candidates(space, rng, 1)]
            for _, built in builders.build(programs, final=True):
                outcome = runner.measure(built.read(), 1e-3)
                assert outcome.status is Status.OK, (space.spec, outcome.reason)


def test_the_trees_of_instructions_are_those_of_their_loops():
    space = next(spaces_of(INTRINSICS["vnni512"]))
    assert_trees_agree(space, np.random.default_rng(0))


def machine(*extras):
    return Machine("a CPU", frozenset([*CHIPS["avx512"].features, *extras]), 2, 2, AVX2.memories)


def test_a_target_lists_its_features_unless_a_chip_is_named():
    both = machine("avx512_vnni", "avx512_bf16")
    assert both.target(None, None).features == ("vnni", "bf16")
    assert both.target("avx512", None).features == both.target("avx2", None).features == ()
    assert both.target("avx-512+bf16", None).features == ("bf16",)
    with pytest.raises(InputError, match=r"lacks avx_vnni\. Use cpu:avx512\+vnni\+bf16"):
        both.target("avx2+vnni", None)
    with pytest.raises(InputError, match=r"no feature 'amx'\. Choose from: vnni, bf16"):
        both.target("avx512+amx", None)
    board = BoardHardware.of("aarch64", {"/proc/cpuinfo": "Features\t: fp asimd asimddp i8mm\n"})
    assert board.machine.target(None, None).features == ("dotprod", "i8mm")


def test_a_library_is_refused_only_for_the_features_that_it_uses(compiler, tmp_path):
    if missing_features("avx2"):
        pytest.skip("needs a CPU with AVX2")
    target = target_for(INTRINSICS["vnni256"])
    programs = [space_of(f"{SPECS[0]},dtype={t}", target).default.program for t in ("fp32", "int8")]
    with closing(Builders("avx2", tmp_path, None)) as builders:
        plain, with_vnni = (builders.library([each])[0] for each in programs)
    with mock.patch("nltsp.ir.chips.cpu.extras_in", return_value=frozenset()):
        open_library(plain, target)
        with pytest.raises(InputError, match="this CPU lacks avx_vnni"):
            open_library(with_vnni, target)
