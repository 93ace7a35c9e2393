"""A GPU's worker checks many launches, the timed ones too, and cuts slow trials short."""

import json
import subprocess
from pathlib import Path

import pytest

from measure.gpu.checking import GpuChecker
from measure.gpu.opencl import OpenClWorker
from measure.workers.carried import carry_code
from measure.workers.job import write_job
from measure.workers.remote import FEW_LAUNCHES, MANY_LAUNCHES
from nltsp.codec import decode
from nltsp.outcome import Outcome, Status
from tests.support.gpus import gpu_space, source
from tests.support.runs import environment

SPEC = "matmul:m=8,n=16,k=16"


class Unsteady(OpenClWorker):
    """The launch of the number `lost` stores nothing. Each seems to take `launch_us`."""

    _options, measure = "-w -cl-opt-disable", GpuChecker.measure

    def __init__(self, lost=0, launch_us=10.0):
        super().__init__(0)
        self.lost, self.launch_us, self.launches = lost, launch_us, 0

    def bind(self, source, arrays):
        launch = super().bind(source, arrays)

        def call():
            self.launches += 1
            if self.launches != self.lost:
                launch()

        return call

    def _wall_us(self, call):
        call()
        return self.launch_us

    def times_us(self, call, count, around):
        for _ in range(count):
            super().times_us(call, 1, around)
        return [self.launch_us] * count


def measured(worker, samples, launches):
    space = gpu_space(SPEC)
    write_job(space.workload.problem, job := Path("job").absolute(), 0)
    return decode(
        Outcome, worker.measure(str(job), source(space, space.default), samples, launches)
    )


@pytest.mark.parametrize(
    ("lost", "samples", "launches", "reason"),
    [
        (10, 0, MANY_LAUNCHES, "1 of its 64 launches gave another result"),
        (10, 5, FEW_LAUNCHES, "1 of its 16 launches gave another result"),
        (108, 15, MANY_LAUNCHES, "1 of its 108 launches gave another result"),
        (1, 5, FEW_LAUNCHES, "unwritten"),
    ],
)
def test_one_wrong_launch_is_enough(lost, samples, launches, reason, opencl):
    outcome = measured(Unsteady(lost), samples, launches)
    assert outcome.status is Status.WRONG and reason in outcome.reason and not outcome.times_us


@pytest.mark.parametrize(("launch_us", "samples", "launches"), [(10, 5, 16), (1e5, 1, 2)])
def test_a_slow_trial_is_cut_short(launch_us, samples, launches, opencl):
    outcome = measured(worker := Unsteady(launch_us=launch_us), 5, FEW_LAUNCHES)
    assert (outcome.times_us, worker.launches) == ((launch_us,) * samples, launches)


ON_THE_GPU = """
import json, sys
from measure.gpu.worker import GpuWorker

worker, copies = GpuWorker(0), []
worker.download = lambda array: copies.append(array) or GpuWorker.download(worker, array)
for job, source in json.load(sys.stdin):
    copies.clear()
    print(json.dumps([worker.measure(job, source, 5, 64), len(copies)]))
"""


def test_a_right_output_stays_on_the_gpu_and_the_host_judges_the_others(gpu_python, opencl):
    specs = [f"{SPEC},dtype=int32", "conv2d:h=3,w=4,ci=8,co=5,k=1,layout=nchw,dtype=float16"]
    jobs, calls = [Path(f"job{at}").absolute() for at in range(2)], []
    for spec, job in zip(specs, jobs, strict=True):
        space = gpu_space(spec, "sm_86")
        write_job(space.workload.problem, job, 0)
        calls.append((str(job), source(space, space.default)))
    job, right = calls[0]
    calls += [(job, f"{right}// It misses one launch of {n}.") for n in (10, 1)]
    carry_code(Path())  # A worker compiles into a folder beside its code.
    words, given = [gpu_python, "-c", ON_THE_GPU], json.dumps(calls)
    done = subprocess.run(words, input=given, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    outcomes, copies = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert copies == (0, 0, 0, 1)
    on_host = [opencl.measure(job, text, 0) for job, text in calls[:2]]
    for outcome, expected in zip(outcomes, on_host, strict=False):
        assert outcome["max_error"] == pytest.approx(expected["max_error"], abs=1e-6)
    assert "launches gave another" in outcomes[2]["reason"] and "unwritten" in outcomes[3]["reason"]


STALLING = """
import json, os
from contextlib import nullcontext
from sitecustomize import stall
from measure.gpu.worker import GpuWorker

worker = GpuWorker(0)
for count, stalls in (15, [0, 1]), (1, [0]), (3, range(6)):
    numbers = iter(range(99))
    times = worker.times_us(lambda: next(numbers) in stalls and stall(0.2), count, nullcontext)
    print(json.dumps([len(times), sum(each > 2e5 for each in times)]))
print(json.dumps(os.environ.get("CUDA_LAUNCH_BLOCKING")))
"""


def test_a_delay_of_the_host_is_not_taken_for_the_gpus_time(gpu_python):
    variables = environment(CUDA_LAUNCH_BLOCKING="1")
    said = subprocess.check_output([gpu_python, "-c", STALLING], text=True, env=variables)
    assert [*map(json.loads, said.splitlines())] == [[13, 0], [1, 0], [3, 3], None]
