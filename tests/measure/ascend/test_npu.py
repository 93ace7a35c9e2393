"""The device worker, the bundle and the exported script, with only the NPU stood in for."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from tvm import te, topi

import tuner
from measure.kinds import accelerator_of
from measure.workers.discovery import Devices
from measure.workers.remote_device import RemoteDevice
from nltsp import InputError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.outcome import Source, Status
from scripts.soak import faults
from tests.support.programs import outcomes, space_of
from tests.support.runs import SAMPLES, command_here, environment, records, report_here
from tuner.backends.targets import open_workers

SPEC = "matmul:m=40,n=48,k=80,bias=1"
TARGET = ascend_target("910B3")


def run(*words, **more):
    return subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=300, **more)


@contextmanager
def device(space, python, timeout_s=None):
    devices = Devices(str(python), "ascend", TARGET.device, 1, Source.INTERPRETED)
    with open_workers(devices, timeout_s) as workers:
        yield RemoteDevice(
            accelerator_of("ascend"),
            space.workload.problem,
            TARGET,
            workers,
            Path("device").absolute(),
            0,
        )


def workers():
    return [line.split() for line in Path("workers.txt").read_text().splitlines()]


def test_the_command_tunes_on_each_npu_and_never_calls_an_interpreted_time_measured(
    npu_python, monkeypatch
):
    monkeypatch.setenv("STAND_IN_NPUS", "Ascend910B2 " * 2)
    words = "--workload", SPEC, "--target", "ascend", "--device-python", "./npu-python"
    result = report_here(*words, "--trials", 8, "--out", "run")
    assert (result["target"], result["trials"], result["failed"]) == ("ascend:910B2", 8, 0)
    assert (result["source"], result["latency_us"]) == ("predicted", None)
    assert result["verified"] == "interpreter" and len(result["runners_up"]) == 4
    assert {record.outcome.source for record in records("run")} == {"interpreted"}
    assert len({record.tree.options for record in records("run")}) > 1
    assert sorted(number for number, _ in workers()) == ["0", "1"]
    assert ", multibuffer=" in Path(result["kernel"]).read_text()


def test_the_worker_catches_each_kind_of_wrong_kernel(npu_python):
    space = space_of("softmax:m=9,n=40,dtype=float32", TARGET)
    good = space.default.program
    past_the_end = faults.with_last_store(
        good, lambda s: replace(s, write=s.write.buffer.at(s.write.index[0] + 1, s.write.index[1]))
    )
    in_place = faults.with_last_store(
        good, lambda s: replace(s, write=replace(s.write, buffer=good.inputs[0]))
    )
    with device(space, npu_python) as npu:
        found = outcomes(npu, [faults.wrong(good), past_the_end, in_place, good])
    assert [outcome.status for outcome in found] == [Status.WRONG] * 3 + [Status.OK]
    reasons = "off by", "outside its arrays", "changes its inputs"
    assert all(reason in outcome.reason for reason, outcome in zip(reasons, found, strict=False))
    assert len(workers()) == 1


@pytest.mark.scenario("Remote timeouts")
def test_a_poisoned_worker_and_a_hung_one_are_replaced(npu_python, monkeypatch):
    Path("faults").write_text("fault hang")
    monkeypatch.setenv("STAND_IN_FAULTS", str(Path("faults").absolute()))
    space = space_of(SPEC, TARGET)
    with device(space, npu_python, timeout_s=5) as npu:
        found = outcomes(npu, [space.default.program] * 3)
    assert [outcome.status for outcome in found] == [Status.RUN_ERROR, Status.TIMEOUT, Status.OK]
    assert "507015" in found[0].reason and len({pid for _, pid in workers()}) == 3


@pytest.mark.parametrize(
    ("options", "npus", "message"),
    [
        ({"device_python": "no-such-python"}, "", "no-such-python cannot run a worker"),
        ({"device_python": sys.executable}, "", "No module named 'torch_npu'.*set_env.sh"),
        ({}, "", "sees no NPU"),
        ({"target": "ascend:910B1"}, "Ascend910B3", "Use --target ascend:910B3"),
        ({"target": "ascend:910B3:10"}, "Ascend910B3", "has 10 cores, and the devices have 20"),
        ({"target": "cpu"}, "", "--device-python does not go with the CPU"),
    ],
)
def test_a_python_that_cannot_measure_is_refused(options, npus, message, npu_python, monkeypatch):
    monkeypatch.setenv("STAND_IN_NPUS", npus)
    with pytest.raises(InputError, match=message):
        tuner.autotune(SPEC, **{"target": "ascend", "device_python": npu_python} | options)


def test_a_bundle_goes_there_and_back_and_the_search_goes_on(npu_python):
    words = "--workload", "matmul:m=10..40,n=48,k=80", "--target", "ascend:910B3", "--out", "run"
    first = report_here(*words, "--bundle", "job.zip", "--trials", 6)
    assert (first["source"], first["verified"], first["trials"]) == ("predicted", "no", 0)

    Path("far").mkdir()
    shutil.copy(first["bundle"], "far")
    with zipfile.ZipFile("job.zip") as archive:
        one = json.loads(json.loads(archive.read("bundle.json"))["entries"][0]["record"])
    timed_out = {"at": 1.0, "outcome": {"status": "timeout", "source": "interpreted"}}
    Path("far/job.results.jsonl").write_text(json.dumps(one | timed_out))
    done = run(npu_python, "job.zip", cwd="far")
    assert done.returncode == 0 and "6 of 6 candidates" in done.stdout, done.stderr
    assert "0 of 6 candidates" in run(npu_python, "job.zip", cwd="far").stdout

    shutil.copy("far/job.results.jsonl", "run")
    second = report_here(*words, "--trials", 4)
    assert (second["trials"], second["failed"], second["verified"]) == (7, 1, "interpreter")
    assert {record.outcome.source for record in records("run")} == {"interpreted"}
    with zipfile.ZipFile(second["bundle"]) as archive:
        entries = json.loads(archive.read("bundle.json"))["entries"]
    planned = [json.loads(entry["record"]) for entry in entries]
    tried = [(record.workload, record.decisions) for record in records("run")]
    assert len(planned) == 4 and all((r["workload"], r["decisions"]) not in tried for r in planned)
    assert report_here(*words, "--trials", 0)["trials"] == 0 and len(records("run")) == 7


def test_measured_results_are_what_the_folder_then_exports():
    options = {"target": "ascend:910B3", "out": "run", "store": None, "bundle": "job.zip"}
    tuner.autotune(SPEC, trials=6, **options)
    with zipfile.ZipFile("job.zip") as archive:
        entries = json.loads(archive.read("bundle.json"))["entries"]
    made_up = {"status": "ok", "source": "measured", "verified": "device", "max_error": 1e-4}
    lines = [
        json.loads(entry["record"]) | {"at": 1.0, "outcome": made_up | {"times_us": [20.0 - at]}}
        for at, entry in enumerate(entries)
    ]
    Path("job.results.jsonl").write_text("\ufeff" + "\r\n".join(map(json.dumps, lines)))
    for more in (options, options | {"bundle": None}):
        kernel = tuner.autotune(SPEC, trials=0, **more)
        assert (kernel.source, kernel.verified, kernel.latency_us) == ("measured", "device", 15)
    assert "16 us, measured" in Path("run/kernel_2.py").read_text()
    with pytest.raises(InputError, match=r"measured on ascend:910B3\. Pass --target"):
        tuner.autotune(SPEC, "ascend", trials=0, out="run", store=None)


def test_a_bundle_starts_from_the_estimates_and_keeps_their_kernels(ascend_tools, warm_workers):
    options = {"target": "ascend", "out": "run", "store": None}
    estimated = tuner.autotune("matmul:m=200,n=96,k=96", trials=4, **options)
    source, best = estimated.path.read_text(), min(records("run"), key=lambda r: r.latency_us)
    kernel = tuner.autotune("matmul:m=200,n=96,k=96", trials=4, bundle="job.zip", **options)
    assert (kernel.source, kernel.path.read_text()) == ("estimated", source)
    with zipfile.ZipFile("job.zip") as archive:
        entries = json.loads(archive.read("bundle.json"))["entries"]
    packed = [json.loads(entry["record"])["decisions"] for entry in entries[:2]]
    assert any(best.decisions.items() <= decisions.items() for decisions in packed)


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_a_bundle_of_format_1_runs_by_its_own_code_under_other_pythons(version, npu_python):
    found = [
        shutil.which(f"python{version}"),
        *Path.home().glob(f".pyenv/versions/{version}*/bin/python"),
    ]
    if not (python := next((p for p in found if p and run(p, "-V").returncode == 0), None)):
        pytest.skip(f"needs python{version}: apt install python{version}")
    shutil.copy(SAMPLES / "bundle-1.zip", "old.zip")
    tuner.autotune(SPEC, "ascend:910B3", trials=1, store=None, bundle="new.zip")
    name = "old.zip" if version == "3.13" else "new.zip"
    words = python, "-S", "-m", "measure.run", name, "--device-python", npu_python
    done = run(*words, env=os.environ | {"PYTHONPATH": name, "STAND_IN_TRITON": '{"3.2.0": 1}'})
    assert done.returncode == 0 and "us, interpreted" in done.stdout, done.stderr


def test_the_runner_refuses_what_it_cannot_measure(npu_python):
    def error(bundle, **more):
        words = sys.executable, "-m", "measure.run", bundle, "--device-python", npu_python
        done = run(*words, env=environment(**more))
        assert done.returncode == 2 and "Traceback" not in done.stderr
        return done.stderr

    shutil.copy(SAMPLES / "bundle-1.zip", "job.zip")
    assert "this machine has an Ascend910B1" in error("job.zip", STAND_IN_NPUS="Ascend910B1")
    Path("cut.zip").write_bytes(Path("job.zip").read_bytes()[:5000])
    assert "not a usable bundle" in error("cut.zip") and "No such file" in error("none.zip")
    refused = command_here("--workload", SPEC, "--target", "ascend", "--bundle", "cut.zip")
    assert refused.returncode == 2 and "cut.zip is not a bundle" in refused.stderr


def swiglu_of_a_product():
    x, w = te.placeholder((20, 24), "float16", "x"), te.placeholder((24, 40), "float16", "w")
    gate = topi.nn.pad(topi.matmul(x, w), (0, 2), (0, 1))
    return te.create_prim_func([x, w, topi.max(topi.sigmoid(gate) * gate, 1)])


@pytest.mark.parametrize(
    "workload",
    [
        "conv2d:n=2,h=9,w=19,ci=24,co=40,stride=2,act=gelu",
        "matmul:m=1..70,n=24,k=40",
        swiglu_of_a_product,
    ],
)
@pytest.mark.sweep
def test_the_exported_file_checks_itself_and_registers_as_an_operator(workload, npu_python):
    workload = workload if isinstance(workload, str) else workload()
    tuner.autotune(workload, "ascend", trials=0, out="run", store=None, bundle="unused.zip")
    inputs = json.loads(Path("run/kernel.json").read_text())["inputs"]
    use = f"""
import runpy, torch, torch_npu
kernel = runpy.run_path("run/kernel.py")
inputs = [torch.randn(each["shape"]).half() for each in {inputs}]
operator = kernel["register"]()
torch.library.opcheck(operator, inputs, test_utils=("test_schema", "test_faketensor"))
assert torch.equal(operator(*inputs), kernel["launch"](*inputs))
try:
    kernel["launch"](*(each.clone().requires_grad_() for each in inputs)).sum().backward()
except RuntimeError as error:
    print(error)
assert kernel["main"]() == 0
kernel["main"].__globals__["launch"] = lambda *inputs: 1.1 * kernel["launch"](*inputs)
assert kernel["main"]() == 1
"""
    done = run(npu_python, "-c", use)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "has no gradient" in done.stdout
    assert "right, error" in done.stdout and "WRONG" in done.stdout and "torch_npu" in done.stdout


def truths_of_large_integers():
    a, b = (te.placeholder((5, 40), "int64", name) for name in "ab")
    large = te.compute((5, 40), lambda i, j: a[i, j] * (2**40 + 1) + b[i, j], name="large")
    below = te.compute((5, 40), lambda i, j: a[i, j] < b[i, j], name="below")
    return te.create_prim_func([a, b, large, below])


@pytest.mark.parametrize(
    "workload", ["matmul:m=20,n=24,k=4096,dtype=int8", truths_of_large_integers]
)
@pytest.mark.sweep
def test_integers_are_exact_in_the_worker_and_in_the_exported_file(workload, npu_python):
    workload = workload if isinstance(workload, str) else workload()
    options = {"trials": 1, "out": "run", "store": None, "device_python": "./npu-python"}
    assert tuner.autotune(workload, "ascend", **options).verified == "interpreter"
    done = run(npu_python, "run/kernel.py")
    assert done.returncode == 0 and "right, error 0.0e+00" in done.stdout, done.stdout + done.stderr
