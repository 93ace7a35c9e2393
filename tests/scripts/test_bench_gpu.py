"""The one command for a GPU that is at hand for a few minutes, on a pretended one."""

import gzip
import importlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from measure.device import PeerTimes
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.logs.reading import RecordCounts, read_records
from tests.support.gpus import gpu_space, source, target_of
from tests.support.runs import ROOT, environment
from tuner.workloads.spec import OPERATORS, keys_of, parse_spec

# The command, with shapes that OpenCL can run. One of its layers has no kernel for a GPU.
SMALL = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from scripts import bench_gpu
from scripts.bench.gpu import workloads

workloads.HEADLINES = ["matmul:m=8,n=16,k=16,dtype=float32"]
workloads.checked = lambda *_: ["max_pool2d:h=5,w=5,c=3,dtype=float16"]
workloads.layers = lambda _: [
    ("training", "matmul:dtype=float64"), ("training", "softmax:m=4,n=24,dtype=float16")
]
bench_gpu.main()
"""


@pytest.fixture
def bench():
    return lambda name: importlib.import_module(f"scripts.bench.gpu.{name}")


def command(gpu_python, *options):
    Path("tvm.py").write_text("raise ImportError")
    words = [sys.executable, "-c", SMALL, "kernels", "--device-python", gpu_python, "--out", "out"]
    variables = environment(PYTHONPATH=str(Path.cwd()))
    return subprocess.Popen([*words, *options], stdout=subprocess.PIPE, text=True, env=variables)


def timed(folder):
    found = [*read_records([Path(folder)], counts := RecordCounts())]
    assert not counts.damaged
    return found


def test_the_checks_reach_every_operator_sketch_and_pipeline(bench):
    workloads, kinds, rng = bench("workloads"), bench("kinds"), np.random.default_rng(0)
    checked = {*workloads.checked(target_of("sm_90"), rng), *kinds.OTHER_KINDS}
    spaces = [gpu_space(spec, "sm_90") for spec in checked]
    specs = [keys_of(space.spec) for space in spaces]
    styles = "direct/tiled direct/split direct/rows direct/points parts/rows parts/points"
    styles += " online/tiled online/split"
    assert {sketch.name for space in spaces for sketch in space.sketches} == {*styles.split()}
    reached = {(name, keys["dtype"]) for name, keys in specs}
    assert reached >= {(name, dtype) for name in OPERATORS for dtype in workloads.FLOATS}
    assert ("matmul", "int32") in reached
    assert {keys.get("act") for _, keys in specs} == {None, "relu", "gelu", "silu"}
    candidates_to_check = kinds.candidates_to_check(
        gpu_space(workloads.THOROUGH[1], "sm_90"), True, rng
    )
    pipelines = {
        (each.sketch.name, kinds.pipeline_of(each.decisions)[:2]) for each in candidates_to_check
    }
    depths = [(1, 1), (2, 1), (2, 2), (3, 2), (4, 2), (5, 2)]
    assert pipelines == {(f"direct/{s}", each) for s in ("tiled", "split") for each in depths}


def test_the_checks_reach_every_kind_of_triton_kernel_with_tma(bench, with_triton):
    rng, workloads = np.random.default_rng(0), bench("workloads")
    spaces = [gpu_space(spec, "sm_90", on_device=True) for spec in workloads.BY_TMA]
    found = [each for space in spaces for each in bench("tasks").with_tma(space, rng)]
    names = {"direct/triton", "direct/triton_tf32", "online/triton", "online/triton_peeled"}
    assert {each.sketch.name for each in found} == names
    assert all("make_tensor_descriptor" in source(spaces[0], each) for each in found[:2])


def test_a_winner_with_tf32_is_held_against_torch_with_tf32(bench):
    results, outcome = (
        bench("results").Results(Path()),
        Outcome(Status.OK, Source.MEASURED, (5,), max_error=0),
    )
    for spec, sketch in (
        ("conv2d:dtype=float32", "direct/triton_tf32"),
        ("matmul:dtype=float32", "direct/tiled"),
    ):
        race = bench("results").Race(spec, 1, 1, sketch, outcome, 5, PeerTimes(40, 10), 7, None)
        results.add_race(spec, race)
    text = bench("summary").summary(results)
    assert re.findall(r"\| 7.0 \|  \| 40.0 \| 10.0 \| (\S+)", text) == ["2.00", "8.00"]


def test_no_layer_is_trained_on_and_held_out_too(bench):
    workloads, shapes = bench("workloads"), {"training": set(), "held-out": set()}
    layers = [*workloads.layers(np.random.default_rng(0))]
    for split, spec in layers + [("held-out", parse_spec(s).spec) for s in workloads.HEADLINES]:
        shapes[split].add(re.sub(r":\w+=\d+|,dtype=.*", "", spec))  # in any batch and dtype
    assert len(layers) > 500 and not shapes["training"] & shapes["held-out"]


def test_a_kind_is_avoided_once_it_faults_on_a_second_workload(bench):
    kinds, results = bench("kinds"), bench("results").Results(Path())
    space = gpu_space("matmul:m=64,n=64,k=64,dtype=float16", "sm_90")
    kind = kinds.KernelKind("direct/tiled", "float16", copies=True)
    for spec in "aab":
        assert not results.avoided()
        results.add_check(bench("results").Verdict(kind, spec, (), Status.RUN_ERROR))
    sketch, rng = space.sketches[0], np.random.default_rng(0)
    ranker = kinds.AvoidingRanker(
        bench("tasks").open_model("random", space.target, 0), space, {kind}
    )
    ranked = ranker.rank(sketch, kinds.population(sketch, rng, 50)).top(50, ())
    assert results.avoided() == {kind}
    assert {candidate.decisions["pipeline.copies"] for _, _, candidate in ranked} == {1}


def test_any_number_of_failures_leaves_the_files_and_the_summary_small(bench, monkeypatch):
    monkeypatch.setattr(bench("results"), "_MAX_FILE_BYTES", 5000)
    results, rng = bench("results").Results(Path()), np.random.default_rng(0)
    results.races = dict.fromkeys(bench("workloads").HEADLINES)
    for _ in range(50):
        results.add_failure("softmax", text := rng.bytes(500).hex())
        results.note(text)
        results.save()
    saved = Path("failures.jsonl.gz").read_bytes()
    assert len(saved) <= 5000 and json.loads(gzip.decompress(saved).splitlines()[-1])["reason"]
    assert len(bench("summary").summary(results)) < 8000


def test_the_remedy_at_the_end_of_a_long_failure_is_shown(bench):
    results = bench("results").Results(Path())
    results.add_failure("the run", "nvcc failed: " + "an error " * 80 + "Install g++.")
    assert "Install g++. (the run)" in bench("summary").summary(results)


@pytest.mark.slow
def test_it_checks_races_and_collects_without_tvm_and_outlives_failures(gpu_python, with_triton):
    process = command(gpu_python, "--trials", "4")
    assert process.stdout.readline().split()[-1].startswith("max_pool2d")
    while "timing begins" not in Path("out/summary.md").read_text():
        time.sleep(0.05)
    Path("fault").touch()
    said = process.communicate()[0]
    assert said.endswith(Path("out/summary.md").read_text() + "\n") and process.returncode == 1
    for words in ("| max_pool2d | 3 of 3 |", "`tuner.load` were right", "float32: ", "2 failures"):
        assert words in said, said
    files = {str(path.relative_to("out")) for path in Path("out").rglob("*") if path.is_file()}
    records = ["training/{}.random", "training/{}.searched", "held-out/{}.searched", "failures"]
    assert files == {"summary.md", *(f"{r.format('a-pretended-gpu')}.jsonl.gz" for r in records)}
    assert len(timed("out/training")) + len(timed("out/held-out")) >= 7
    failures = map(
        json.loads, gzip.decompress(Path("out/failures.jsonl.gz").read_bytes()).splitlines()
    )
    refused, faulty = sorted(failures, key=lambda each: each["reason"])
    assert "illegal memory access" in faulty["reason"] and "KERNEL(" in faulty["source"]
    assert "float64" in refused["reason"] and "Traceback" in refused["traceback"]


@pytest.mark.slow
def test_a_kill_leaves_the_records_readable(gpu_python):
    process = command(gpu_python, "softmax:m=4,n=24,dtype=float32")
    while not any(path.stat().st_size for path in Path("out").glob("held-out/*")):
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    process.communicate()
    assert timed("out/held-out") and "records" in Path("out/summary.md").read_text()


@pytest.mark.slow
def test_it_ends_by_itself_when_the_gpu_never_answers():
    (python := Path("stuck").absolute()).write_text("#!/bin/sh\nexec tail --pid=$3 -f /dev/null\n")
    python.chmod(0o755)
    process = command(python, "--minutes", "0.05")
    assert "stopped with work under way" in process.communicate()[0] and process.returncode == 1


@pytest.mark.slow
def test_bert_s_race_outlives_a_contender(bench, compiler, monkeypatch):
    """It is rehearsed on the CPU, with a mode of `torch.compile` that there is not."""
    bert = bench("bert")
    monkeypatch.setattr(bert, "_SHARES", {"eager": 0.5, "torch.compile, none": 0.5, bert.OURS: 1})
    run = bert.BertRun(
        "cpu", "cpu", "float32", layers=1, heads=1, batch=2, tokens=8, seconds=600, trials=0
    )
    assert bert.race(run, sys.executable, Path()) == 1
    rows = re.findall(r"\| (.+) \| (\w+) \| .+ \|", Path("bert.md").read_text())[1:]
    assert [time_us.isdigit() for _, time_us in rows] == [True, False, True], rows
    assert "Traceback" in Path("bert-failures.txt").read_text()
