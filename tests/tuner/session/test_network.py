"""Tuning a network's file, and using what that leaves, as users do."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, takewhile
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from measure.cpu.device import CpuDevice
from measure.device import DevicesOnDemand
from measure.predicted import PredictedDevice
from nltsp import InputError, TuningError
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.outcome import Outcome, Source, Status
from tests.support.networks import model_of, residual_block, saved
from tests.support.programs import all_illegal
from tests.support.runs import (
    SAMPLES,
    MadeUpDevice,
    command_here,
    normal,
    python,
    records,
    report_here,
)
from tuner.backends.space import LazySpace
from tuner.importers.onnx import evaluators
from tuner.search.budget import Budget
from tuner.session.checks import verifier
from tuner.session.network import linked

pytestmark = pytest.mark.usefixtures("warm_workers")

INPUTS = normal(1, 8, 6, 6), np.array([3])
DENSE = "(float[4,6] x) => (float[4,5] y) { a = MatMul(x, w) y = Relu(a) }"


@pytest.fixture(scope="module")
def run(compiler, warm_workers, tmp_path_factory):
    """Its folder, and its JSON."""
    folder = tmp_path_factory.mktemp("network")
    options = "--input-shape", "batch=1", "--trials", 16, "--store", folder / "store"
    path = saved(residual_block(), folder / "net.onnx")
    return folder, report_here("--workload", path, *options, "--out", folder / "run")


def assert_right(results, folder):
    feed = dict(zip(("image", "token"), INPUTS, strict=True))
    expected = evaluators.session(folder / "net.onnx", 1).run(None, feed)
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-4)


def test_the_command_exports_a_network_that_is_checked(run):
    folder, done = run
    assert (done["source"], done["verified"], done["trials"]) == ("measured", "device", 16)
    assert done["max_error"] < 1e-5 and done["latency_us"] > 0 < done["original_latency_us"]
    network = tuner.load(done["kernel"])
    assert network.inputs == {"image": ("float32", (1, 8, 6, 6)), "token": ("int64", (1,))}
    assert [*network.outputs] == ["scores", "row"] and network.peak_bytes == done["peak_bytes"]
    assert_right(network(*INPUTS), folder)


def test_calls_take_tensors_and_threads_and_refuse_wrong_input(run):
    network = tuner.load(run[0] / "run")
    results = network(*map(torch.from_numpy, INPUTS))
    assert_right([each.numpy() for each in results], run[0])
    with ThreadPoolExecutor(4) as pool:
        for each in pool.map(lambda _: network(*INPUTS), range(200)):
            np.testing.assert_array_equal(each[0], results[0])
    with pytest.raises(InputError, match="'row' got an index outside -5 to 4"):
        network(INPUTS[0], np.array([10**9]))
    with pytest.raises(InputError, match=r"image is float32 of shape \(1, 4, 6, 6\)"):
        network(INPUTS[0][:, :4], INPUTS[1])


def test_it_runs_with_numpy_alone_on_the_threads_that_are_asked_for(compiler):
    # Large enough that no chip's best kernel is serial.
    body = "(float[384,384] x) => (float[384,384] y) { y = MatMul(x, w) }"
    tuner.autotune(saved(model_of(body, w=(384, 384))), trials=1, threads=2, out="run", store=None)
    source = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
for name in "torch xgboost tvm onnx onnxruntime sklearn scipy jinja2 rich psutil".split():
    sys.modules[name] = None
import numpy as np, tuner
for threads in (1, 5):
    y = tuner.load("run", threads=threads)(np.eye(384, dtype="float32"))
    print(len(os.listdir("/proc/self/task")), y[3, 4])
"""
    weight = normal(384, 384)[3, 4] / 4
    assert python(source).split() == ["1", str(weight), "5", str(weight)]


def test_another_network_with_the_same_layers_costs_no_search(run, monkeypatch):
    shutil.copytree(run[0] / "store", "store")
    (model := residual_block()).graph.initializer[0].raw_data = normal(8, 8, 3, 3).tobytes()
    monkeypatch.setattr(CpuDevice, "measure", None)
    options = {"input_shape": {"batch": 1}, "out": "second", "store": "store"}
    network = tuner.autotune(saved(model), **options)
    assert all(record.chosen for record in records("second"))
    assert_right(network(*INPUTS), Path())


def test_a_folder_is_rebuilt_from_its_records_and_kept_from_another_network(run):
    shutil.copytree(run[0] / "run", "run")
    before, library = len(records("run")), Path("run/network.so")
    library.write_bytes(library.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"network\.so is damaged.*--trials 0"):
        tuner.load("run")
    options = {"trials": 0, "out": "run", "store": None}
    with pytest.raises(InputError, match="holds another network"):
        tuner.autotune(run[0] / "net.onnx", input_shape="batch=2", **options)
    tuner.autotune(run[0] / "net.onnx", input_shape="batch=1", **options)
    assert_right(tuner.load("run")(*INPUTS), run[0])
    assert all(record.chosen for record in records("run")[before:])


def test_damaged_weights_and_a_later_format_are_refused(run):
    shutil.copytree(run[0] / "run", "run")
    weights, description = Path("run/weights.bin"), Path("run/network.json")
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"weights\.bin is damaged"):
        tuner.load("run")
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format": 9}))
    with pytest.raises(InputError, match="format 9"):
        tuner.load("run")


@pytest.mark.scenario("Budget starves tasks")
def test_every_task_gets_a_trial_before_any_gets_more(run):
    first = [record.workload for record in records(run[0] / "run") if not record.chosen]
    tasks = [*dict.fromkeys(first)]
    assert len(tasks) > 3 and set(first[: 2 * len(tasks)]) == set(tasks)


@pytest.mark.scenario("Budget starves tasks")
def test_tasks_that_the_budget_starves_are_listed_and_run(run):
    options = "--input-shape", "batch=1", "--trials", 2, "--out", "run"
    done = report_here("--workload", run[0] / "net.onnx", *options)
    assert len({record.workload for record in records("run")}) == done["trials"] == 2
    assert len(done["untuned"]) == done["tasks"] - 2
    assert_right(tuner.load("run")(*INPUTS), run[0])


@pytest.mark.parametrize("trials", [100, 4])
@pytest.mark.scenario("Budget starves tasks")
def test_a_gpus_tasks_share_the_trials_and_any_with_none_is_listed(trials, monkeypatch):
    batches = []

    class Batched(MadeUpDevice, PredictedDevice):
        batch_size = 64

        def measure(self, programs, best_us, deadline):
            batches.append((self, len(programs)))
            return super().measure(programs, best_us, deadline)

    def devices(backend, problems, *_):
        return DevicesOnDemand(lambda at: Batched(lambda _: problems[at].flops / 1e3))

    monkeypatch.setattr("tuner.backends.gpu.backend.GpuBackend.devices", devices)
    monkeypatch.setattr("tuner.backends.gpu.backend.assembly_of", lambda source: "")
    widths = [2048, 2048, *range(1, 10)]
    layers = " ".join(f"v{at + 1} = MatMul(v{at}, w{at})" for at in range(10))
    weights = {f"w{at}": shape for at, shape in enumerate(pairwise(widths))}
    model = model_of(f"(float[8,2048] v0) => (float[8,9] v10) {{ {layers} }}", **weights)
    words = f"--target cuda --model random --trials {trials} --out run"
    done, tried = report_here("--workload", saved(model), *words.split()), min(trials, 10)
    assert (done["tasks"], done["trials"], len(done["untuned"])) == (10, trials, 10 - tried)
    assert [tuner.load(Path(each).parent).verified for each in done["kernels"]] == ["device"] * 10
    early = {device for device, _ in takewhile(lambda batch: batch[1] < 64, batches)}
    assert len(early) == tried and (trials < 64 or max(size for _, size in batches) == 64)
    # The trials that are left after the first round go to the layer that takes the time.
    largest, *others = (len(records(Path(each).parent)) for each in done["kernels"])
    assert largest > sum(others) or trials < 64


@pytest.mark.scenario("Search never ends")
def test_a_task_with_no_legal_candidate_says_so_and_the_next_is_tuned(compiler, monkeypatch):
    space_of = LazySpace.of

    def without_products(*arguments):
        space = space_of(*arguments)
        return all_illegal(space) if "matmul" in space.spec else space

    monkeypatch.setattr(LazySpace, "of", without_products)
    body = "(float[4,6] x) => (float[4,5] y) { a = MatMul(x, w) y = Softmax(a) }"
    tuner.autotune(saved(model_of(body, w=(6, 5))), trials=5, out="run", store=None)
    assert "plain loops, because no candidate fits" in Path("run/report.html").read_text()
    assert {record.workload.partition(":")[0] for record in records("run")} == {"layer.reduce"}


def test_a_network_that_differs_from_the_original_is_not_exported(compiler, monkeypatch):
    monkeypatch.setattr("nltsp.runtime.cpu.library.Library.pack", lambda *_: None)
    with pytest.raises(TuningError, match="'y' is off by"):
        tuner.autotune(saved(model_of(DENSE, w=(6, 5))), trials=1, out="run", store=None)
    assert not Path("run/network.so").exists()


def test_a_concatenation_joins_the_work_after_it(compiler):
    body = """(float[3,32] a, float[3,16] b) => (float[3,80] y) {
        c = Concat<axis=1>(a, b, a)
        y = Pow(c, three)
    }"""
    network = tuner.autotune(saved(model_of(body, three=3.0)), trials=1, out="run", store=None)
    a, b = normal(3, 32), normal(3, 16)
    np.testing.assert_allclose(network(a, b), np.hstack([a, b, a]) ** 3, rtol=1e-6)
    assert "1 layers" in repr(network)


@pytest.mark.scenario("No usable result")
def test_a_task_whose_candidates_all_fail_runs_as_plain_loops(compiler, monkeypatch):
    crash = Outcome(Status.CRASH, Source.MEASURED, reason="boom")
    monkeypatch.setattr(CpuDevice, "measure", lambda _, some, *__: enumerate([crash] * len(some)))
    network = tuner.autotune(saved(model_of(DENSE, w=(6, 5))), trials=2, out="run", store=None)
    x = normal(4, 6)
    np.testing.assert_allclose(network(x), np.maximum(x @ normal(6, 5) / 4, 0), atol=1e-5)


def test_a_wrong_call_says_so_before_any_tuning():
    done = command_here("--workload", saved(residual_block()))
    assert done.returncode == 2 and "Traceback" not in done.stderr and not Path("runs").exists()
    assert "symbolic (batch)" in done.stderr


@pytest.mark.parametrize("target", ["rocm", "ascend"])
def test_without_a_device_each_task_gets_a_kernel_or_a_reason(target, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    body = "(float[16,32] x) => (int64[1,16] y) { a = MatMul(x, w) y = ArgMax(a) }"
    kernels = tuner.autotune(
        saved(model_of(body, w=(32, 16))), target, time=3, out="run", store=None
    )
    (kernel, *_), listed = kernels.values(), json.loads(Path("run/tasks.json").read_text())
    assert kernel.source == "predicted" and kernel.path.exists()
    product, rest, *_ = (listed["tasks"][step["task"]] for step in listed["steps"])
    assert tuner.load(Path("run", product["folder"])).path == kernel.path
    assert ("folder" if target == "rocm" else "unsupported") in rest
    np.testing.assert_array_equal(np.load("run/weights.npz")["0.w"], normal(32, 16) / 4)


def test_the_sample_of_format_1_loads():
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    x = normal(4, 6)
    expected = np.maximum(x @ normal(6, 5) / 4, 0)
    np.testing.assert_allclose(tuner.load(SAMPLES / "network-1")(x), expected, atol=1e-5)


def test_the_sample_of_a_list_of_tasks_is_still_known():
    shutil.copytree(SAMPLES / "network-1-tasks", "run")
    with pytest.raises(InputError, match="holds a kernel for each task"):
        tuner.load("run")
    with pytest.raises(InputError, match="holds another network"):
        tuner.autotune(saved(model_of(DENSE, w=(6, 5))), "rocm", out="run", store=None)


def test_the_last_task_gets_a_kernel_when_the_others_have_spent_the_time(ascend_tools, monkeypatch):
    late = Budget(60, start=time.monotonic() - 90)
    monkeypatch.setattr("tuner.session.api.budget_of", lambda *_, **__: late)
    model = model_of("(float[16,32] x) => (float[16,16] y) { y = MatMul(x, w) }", w=(32, 16))
    (kernel,) = tuner.autotune(saved(model), "ascend", time=60, out="run", store=None).values()
    assert kernel.source == "estimated"


def test_ctrl_c_in_the_last_check_exports_the_network_that_passed(compiler, monkeypatch, caplog):
    judge, checked = verifier.judge, []

    def interrupted(parts, assembly, *rest):
        checked.append(assembly.library)
        if len(checked) > 1:
            raise KeyboardInterrupt
        return judge(parts, assembly, *rest)

    def race(parts, tasks, *_):
        for task in tasks:
            task.winner = None

    monkeypatch.setattr(verifier, "judge", interrupted)
    monkeypatch.setattr(linked, "race", race)
    with pytest.raises(KeyboardInterrupt):
        tuner.autotune(saved(model_of(DENSE, w=(6, 5))), trials=1, out="run", store=None)
    network, x = tuner.load("run"), normal(4, 6)
    assert network.path.read_bytes() == checked[0] != checked[1]
    np.testing.assert_allclose(network(x), np.maximum(x @ normal(6, 5) / 4, 0), atol=1e-5)
    assert "last check was interrupted" in caplog.text
    assert "plain loops" not in Path("run/report.html").read_text()


def test_ctrl_c_exports_the_tasks_of_a_gpus_network_that_have_had_a_trial(monkeypatch):
    class Interrupted(MadeUpDevice, PredictedDevice):
        def measure(self, programs, best_us, deadline):
            if self.judge is None:
                raise KeyboardInterrupt
            return super().measure(programs, best_us, deadline)

    devices = DevicesOnDemand(lambda at: Interrupted(None if at else lambda _: 9.0))
    monkeypatch.setattr("tuner.backends.gpu.backend.GpuBackend.devices", lambda *_: devices)
    monkeypatch.setattr("tuner.backends.gpu.backend.assembly_of", lambda source: "")
    body = "(float[8,64] x) => (float[8,5] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    path = saved(model_of(body, v=(64, 32), w=(32, 5)))
    with pytest.raises(KeyboardInterrupt):
        tuner.autotune(path, "cuda", trials=9, model="random", out="run", store=None)
    (exported,) = Path("run/tasks").glob("*/kernel.json")
    assert tuner.load(exported.parent).latency_us == 9
