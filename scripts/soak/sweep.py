"""Build random schedules of random workloads, and check that no kernel is wrong.

    python -m scripts.soak.sweep [--count 2000] [--seed 0] [--target KIND] [--only CASE]

The operators take turns, no workload comes twice, and each gets one legal schedule: a random
algorithm, then a sketch, then its holes. The CPU's cases are spread over the instruction sets that
this machine runs and over thread counts. GPU kernels run through OpenCL, and Ascend's in the
vendor's interpreter. The exit status is 1 if any case fails, and each failure says how to repeat
it.
"""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from sys import executable

import numpy as np

from measure.ascend import tools
from measure.ascend.device import interpreters
from measure.ascend.interpreter import InterpreterCheck
from measure.cpu.device import CpuDevice
from measure.cpu.workers import CpuWorkers
from measure.device import DeviceSettings
from measure.sources import source_of
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.job import write_job
from measure.workers.remote import Workers
from nltsp.codegen.gpu.values import ARRAY_TYPES
from nltsp.codegen.triton.source import launches
from nltsp.errors import InputError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.chips.cpu import cpu_target, runnable_chips
from nltsp.ir.chips.gpu import CHIPS, gpu_target
from nltsp.ir.chips.kinds import KINDS
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Source, Status
from nltsp.schedule.sketch import Candidate
from nltsp.terminal import new_parser
from scripts.bench import tables
from scripts.data.sampling import drawn, random_spec_of
from tuner.backends.ascend import rules
from tuner.backends.space import Space
from tuner.workloads.spec import DTYPES, OPERATORS, parse_spec
from tuner.workloads.workload import Workload

_LENGTHS = (1, 1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 38, 48, 64, 67, 96, 130, 257, 600, 1031)
_SIDES = (1, 2, 3, 5, 7, 8, 13, 14, 19, 28, 31)
_ANY_WINDOW = {
    "n": (1, 1, 2, 3),
    "d": (1, 2, 5, 9),
    "h": _SIDES,
    "w": _SIDES,
    "k": (1, 1, 2, 3, 3, 4, 5, 7),
    "stride": (1, 1, 2, 3),
    "pad": (0, 1, 2, 3),
    "output_pad": (0, 1, 2),
    "dilation": (1, 1, 2, 3),
    "groups": (1, 1, 1, 2, 3, 8),
}
# Winograd needs this window, which would seldom be drawn.
_USUAL_WINDOW = _ANY_WINDOW | {"k": (3,), "stride": (1,), "dilation": (1,), "groups": (1, 1, 2)}
_THREADS = (1, 2, 3, 8)
_TIMEOUT_S = 300.0
_ALL_STEPS = 20_000
_NO_RULES = "no rules"


@dataclass(frozen=True)
class SweepCase:
    number: int
    workload: Workload
    target: Target

    @property
    def operator(self) -> str:
        return self.workload.spec.partition(":")[0]


Check = Callable[[SweepCase, Nest], Outcome | Failure]


def targets(kind: str) -> list[Target]:
    if kind == "cpu":
        chips = map(cpu_target, runnable_chips())
        return [replace(chip, cores=threads) for chip in chips for threads in _THREADS]
    if kind == "ascend":
        return [ascend_target()]
    return [gpu_target(kind, name) for name, chip in CHIPS.items() if chip.kind == kind]


def draw_cases(kind: str, count: int, seed: int) -> list[SweepCase]:
    """Draw the cases. A smaller count gives a prefix of a larger count's cases."""
    rng, choices, found = np.random.default_rng(seed), targets(kind), dict[str, SweepCase]()
    dtypes = {"cpu": ("float32", *DTYPES), "ascend": rules.DTYPES}.get(kind, (*ARRAY_TYPES,))
    # An interpreter is far slower than a kernel.
    most_flops, most_bytes = (4e8, 16 << 20) if kind == "cpu" else (1e7, 1 << 20)
    while len(found) < count:
        name = [*OPERATORS][len(found) % len(OPERATORS)]
        window = _USUAL_WINDOW if rng.random() < 0.4 else _ANY_WINDOW
        workload = parse_spec(random_spec_of(name, rng, dtypes, _LENGTHS, window))
        if workload.problem.flops <= most_flops and workload.problem.size_bytes <= most_bytes:
            target = choices[rng.integers(len(choices))]
            found.setdefault(workload.spec, SweepCase(len(found), workload, target))
    return [*found.values()]


def draw_schedule(space: Space, rng: np.random.Generator) -> Candidate:
    """Draw a schedule. An algorithm with many sketches is no likelier than one with few."""
    family = rng.choice(sorted({sketch.family for sketch in space.sketches}))
    own = replace(space, sketches=tuple(s for s in space.sketches if s.family == family))
    return [*drawn(own, 1, rng), own.default][0]


@contextmanager
def on_the_cpu(cases: Sequence[SweepCase], folder: Path, seed: int) -> Iterator[Check]:
    def check(case: SweepCase, program: Nest) -> Outcome:
        # With an unreachable best time, a trial stops as soon as it is verified.
        device = CpuDevice(workers, cases.index(case))
        return dict(device.measure([program], 1e-9, math.inf))[0]

    problems = [case.workload.problem for case in cases]
    settings = DeviceSettings(folder, seed, _TIMEOUT_S)
    with closing(CpuWorkers(problems, cases[0].target, settings)) as workers:
        yield check


@contextmanager
def through_opencl(cases: Sequence[SweepCase], folder: Path, seed: int) -> Iterator[Check]:
    def check(case: SweepCase, program: Nest) -> Outcome:
        problem, job = case.workload.problem, folder / f"job{case.number}"
        write_job(problem, job, seed)
        return dict(workers.measure(job, [source_of(program, problem, case.target)], 0))[0]

    carry_code(folder)
    with closing(Workers(Devices.find(executable, "opencl", folder), folder, None)) as workers:
        yield check


@contextmanager
def in_the_interpreter(cases: Sequence[SweepCase], folder: Path, seed: int) -> Iterator[Check]:
    def check(case: SweepCase, program: Nest) -> Outcome | Failure:
        interpreter = InterpreterCheck(pool, case.workload.problem, folder, seed, _TIMEOUT_S)
        result = interpreter.check(launches(program, case.target), _ALL_STEPS)
        return result if isinstance(result, Failure) else Outcome(Status.OK, Source.INTERPRETED)

    with closing(interpreters(tools.find(), folder, 0)) as pool:
        yield check


def sweep(cases: Sequence[SweepCase], seed: int) -> Iterator[tuple[SweepCase, str, str, str]]:
    """Each case, with its sketch's name, its status and the reason for a failure."""
    for target in dict.fromkeys(case.target for case in cases):
        own = [case for case in cases if case.target == target]
        way = {"cpu": on_the_cpu, "ascend": in_the_interpreter}.get(target.kind, through_opencl)
        with tempfile.TemporaryDirectory() as folder, way(own, Path(folder), seed) as check:
            for case in own:
                try:
                    space = Space.of(case.workload, target)
                except InputError as error:
                    yield case, "", _NO_RULES, str(error)
                    continue
                candidate = draw_schedule(space, np.random.default_rng([seed, case.number]))
                assert isinstance(candidate.program, Nest)
                outcome = check(case, candidate.program)
                yield case, candidate.sketch.name, str(outcome.status), outcome.reason


def main() -> int:
    parser = new_parser("scripts.soak.sweep", __doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", choices=KINDS, default="cpu")
    parser.add_argument("--only", type=int, nargs="+", metavar="CASE", help="repeat these alone")
    arguments = parser.parse_args()
    kind, seed, only = arguments.target, arguments.seed, arguments.only
    cases = draw_cases(kind, max(only) + 1 if only else arguments.count, seed)
    os.environ["OMP_WAIT_POLICY"] = "passive"  # There may be more threads than cores.
    counts, sketches = Counter[tuple[str, str]](), Counter[str]()
    for case, sketch, status, reason in sweep([cases[at] for at in only or ()] or cases, seed):
        counts[case.operator, status] += 1
        sketches[sketch] += 1
        if only or status not in (Status.OK, _NO_RULES):
            print(
                f"{status}: {case.workload.spec} as {sketch} on {case.target.chip}, "
                f"{case.target.cores} cores. {reason}\n"
                f" python -m scripts.soak.sweep --target {kind} --seed {seed} --only {case.number}",
                flush=True,
            )
    statuses = [*dict.fromkeys([Status.OK, Status.WRONG, *(status for _, status in counts)])]
    tables.header("operator", *statuses)
    for name in OPERATORS:
        tables.row(name, *(counts[name, status] for status in statuses))
    tables.row("all", *(sum(counts[name, status] for name in OPERATORS) for status in statuses))
    del sketches[""]
    families = Counter(name.partition("/")[0] for name in sketches.elements())
    print(f"\n{len(sketches)} sketches, of", ", ".join(f"{k} {n}" for k, n in families.items()))
    return int(any(status not in (Status.OK, _NO_RULES) for _, status in counts))


if __name__ == "__main__":
    raise SystemExit(main())
