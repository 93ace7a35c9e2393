"""On a real NVIDIA GPU. These need no TVM, and skip where torch reaches none.

One faults and hangs the GPU on purpose, and so runs only where NLTSP_FAULT_THE_GPU is 1.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from measure.workers.job import write_job
from nltsp.outcome import Status
from scripts.data.sampling import random_spec_of
from tests.support.gpus import candidate_with, source
from tests.support.programs import random_candidates, space_of
from tests.support.runs import records, report
from tuner.backends.targets import open_workers, resolve_target, with_devices
from tuner.workloads.spec import OPERATORS

pytestmark = pytest.mark.skipif(
    not (torch.version.cuda and torch.cuda.is_available()),
    reason="needs an NVIDIA GPU, nvcc, and a torch that is built for CUDA",
)


@pytest.fixture(scope="module")
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NLTSP_TRITON")  # Triton's kernels are tried too.
        target, devices = with_devices("cuda", resolve_target("cuda"), sys.executable)
    with open_workers(devices, 8) as workers:
        yield target, workers


def run_all(workers, space, sources, name="job"):
    write_job(space.workload.problem, job := Path(name).absolute(), 0)
    return [outcome for _, outcome in sorted(workers.measure(job, sources, samples=0))]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_random_schedules_of_every_operator_are_right(name, dtype, gpu):
    (target, workers), rng = gpu, np.random.default_rng([*f"{name}{dtype}".encode()])
    space = space_of(random_spec_of(name, rng, [dtype]), target, on_device=True)
    candidates = random_candidates(space, rng, 12)
    outcomes = run_all(workers, space, [source(space, each) for each in candidates])
    fitting = [each for each in outcomes if each.status is not Status.ILLEGAL]
    assert fitting and not [each.reason for each in fitting if each.reason], space.workload.spec


@pytest.mark.skipif(
    os.environ.get("NLTSP_FAULT_THE_GPU") != "1",
    reason="faults and hangs the GPU: set NLTSP_FAULT_THE_GPU=1 if nobody else uses it",
)
def test_a_stray_write_a_fault_and_a_slow_kernel_spoil_nothing(gpu):
    target, workers = gpu
    space = space_of("matmul:m=40,n=72,k=200", target)
    right = source(space, candidate_with(space.sketches[0], stages=3, copies=2))
    start, body = right.rsplit("KERNEL(", 1)
    planted = {
        "out_[-1] = 0;": Status.WRONG,
        "*(volatile int *)8 = 0;": Status.RUN_ERROR,
        "for (int i = 0; i < 20000; i++) __nanosleep(1000000);": Status.TIMEOUT,
    }
    sources = [f"{start}KERNEL({body.replace('const int', f'{p} const int', 1)}" for p in planted]
    outcomes = run_all(workers, space, [*sources, right])
    assert [each.status for each in outcomes] == [*planted.values(), Status.OK]


def test_the_command_tunes_and_the_kernel_serves_streams_and_threads():
    spec = "matmul:m=200,n=96,k=328,dtype=float16"
    done = report("--workload", spec, "--target", "cuda", "--trials", 17, "--out", "run")
    assert (done["source"], done["verified"]) == ("measured", "device")
    assert done["latency_us"] > 0 and done["torch_gpu_latency_us"] > 0
    x, w = (torch.randn(*shape, device="cuda").half() for shape in [(328, 200), (328, 96)])
    run, expected = tuner.load("run").prepare(w), (x.T.float() @ w.float()).cpu()
    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor(4) as pool:
        results = [run(x.T), *pool.map(run, [x.T] * 4), run(x.T.cpu().numpy())]
        results.append(run(x.T, out=torch.empty(200, 96, device="cuda").half()))
        torch.cuda.synchronize()
    for each in results:
        torch.testing.assert_close(torch.as_tensor(each).float().cpu(), expected, atol=0.1, rtol=0)


def test_a_bundle_goes_there_and_back(gpu):
    options = {"out": "run", "store": None, "trials": 4, "bundle": "b.zip"}
    tuner.autotune("softmax", str(gpu[0]), **options)
    there = subprocess.run([sys.executable, "b.zip"], capture_output=True, text=True)
    assert there.returncode == 0, there.stderr
    kernel = tuner.autotune("softmax", str(gpu[0]), **options)
    assert (kernel.source, kernel.verified, len(records("run"))) == ("measured", "device", 4)
