import math
import re
from dataclasses import replace

import psutil
import pytest

from nltsp.cost.models.model import RandomModel
from nltsp.errors import InputError, TuningError
from nltsp.ir.chips import cpu
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.values.nodes import Const, apply
from nltsp.outcome import Status
from nltsp.runtime.cpu.toolchain import Runtime
from scripts.soak import faults
from tests.support import programs
from tests.support.programs import cpu_device, outcomes, space_of
from tests.support.runs import search

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


@pytest.fixture
def space():
    return space_of("matmul:m=32,n=32,k=32", cpu_target())


@pytest.mark.scenario("One bad candidate ends the run")
@pytest.mark.scenario("Remote timeouts")
def test_each_fault_is_recorded_with_its_cause_and_the_next_candidate_runs(space):
    good = space.default.program
    planted = {
        faults.unbuildable: Status.BUILD_ERROR,
        faults.wrong: Status.WRONG,
        faults.overrunning: Status.CRASH,
        faults.altering_its_input: Status.CRASH,
        faults.hanging: Status.TIMEOUT,
    }
    with cpu_device(space.workload, space.target, timeout_s=2) as device:
        *bad, last = outcomes(device, [*(fault(good) for fault in planted), good])
    assert [outcome.status for outcome in bad] == list(planted.values())
    assert all(outcome.reason and not outcome.times_us for outcome in bad)
    assert (
        "no_such_op" in bad[0].reason
        and "off by 0.01" in bad[1].reason
        and "--timeout" in bad[4].reason
    )
    assert last.latency_us > 0 and last.max_error < 1e-5


@pytest.mark.scenario("Wrong output")
def test_a_kernel_that_writes_half_cannot_hide_behind_an_earlier_one(space):
    good = space.default.program
    with cpu_device(space.workload, space.target) as device:
        whole, half = outcomes(device, [good, faults.half_written(good)])
    assert (whole.status, half.status) == (Status.OK, Status.WRONG) and "unwritten" in half.reason


@pytest.mark.scenario("Wrong output")
def test_a_wrong_finalist_never_wins(space):
    good = space.default.program
    finalists = [faults.half_written(good), faults.overrunning(good), good]
    with cpu_device(space.workload, space.target) as device:
        verdicts = device.choose(finalists, 0.1)
    assert [verdicts[at].status for at in range(3)] == [Status.WRONG, Status.CRASH, Status.OK]


def test_a_hopeless_trial_stops_after_one_sample(space):
    with cpu_device(space.workload, space.target) as device:
        ((_, outcome),) = device.measure([space.default.program], 1e-3, math.inf)
    assert len(outcome.times_us) == 1


@pytest.mark.slow
@pytest.mark.scenario("Memory growth")
def test_memory_levels_off_over_1000_candidates():
    space = space_of("matmul:m=1,n=1,k=1", cpu_target())

    def variant(number):
        nothing = Const(number * 1e-20, "float32")
        return faults.with_last_store(
            space.default.program, lambda s: replace(s, value=apply("add", s.value, nothing))
        )

    def resident_bytes():
        return sum(p.memory_info().rss for p in [psutil.Process(), *psutil.Process().children()])

    with cpu_device(space.workload, space.target) as device:
        sizes, passed = [], 0
        for start in range(0, 1000, 200):
            batch = [variant(number) for number in range(start, start + 200)]
            passed += sum(o.status is Status.OK for _, o in device.measure(batch, 1e-3, math.inf))
            sizes.append(resident_bytes())
    assert passed == 1000 and sizes[-1] - sizes[0] < 40 << 20


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spec", ["matmul:m=197,n=61,k=127", "conv2d:h=13,w=1,ci=17,co=31"])
@pytest.mark.scenario("Awkward shapes")
def test_prime_sizes_and_sizes_of_1(spec, seed):
    space = space_of(spec, cpu_target())
    with cpu_device(space.workload, space.target) as device:
        run, history, _ = search(space, device, 3, seed, RandomModel(seed))
        assert run.choose(0)[1].max_error < 1e-5
    assert [record.outcome.status for record in history.records] == [Status.OK] * 3


def test_a_missing_compiler_is_named_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(TuningError, match=r"cannot run no-such-compiler.*apt install gcc"):
        Runtime.compile(tmp_path)


def test_numpy_still_tells_the_cpus_features():
    assert cpu.runnable_chips() and len(cpu.runnable_chips()) < len(cpu.CHIPS)


def test_a_chip_that_this_machine_lacks_is_refused():
    foreign = next(chip for chip in cpu.CHIPS if chip not in cpu.runnable_chips())
    with pytest.raises(InputError, match=f"cpu:{foreign} cannot be measured here: this CPU lacks"):
        cpu_target(foreign)


@pytest.mark.parametrize(
    ("chip", "triple", "instruction"),
    [
        ("neon", "aarch64-linux-gnu", r"fmla\s+v\d+\.4s"),
        ("avx2", "x86_64-linux-gnu", r"vfmadd\w+ps\s.*ymm"),
        ("avx512", "x86_64-linux-gnu", r"vfmadd\w+ps\s.*zmm"),
    ],
)
def test_each_chip_gets_its_own_vectors_whatever_the_machine(chip, triple, instruction):
    import tvm

    from measure.cpu.build import generate, stage_function

    facts = cpu.CHIPS[chip]
    target = replace(
        programs.AVX2, chip=chip, vector_bytes=facts.vector_bytes, registers=facts.registers
    )
    function = stage_function("f", space_of("matmul", target).default.program.body)
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": facts.llvm_cpu})
    assembly = generate([function], llvm).inspect_source("asm")
    assert len(re.findall(instruction, assembly)) >= 4 * 2
