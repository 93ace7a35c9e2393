"""A network's package for an NPU or a GPU: what is written, what is checked, and how it runs."""

import ast
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from nltsp import InputError, NltspError, TuningError
from nltsp.runtime.package.contents import PackageContents
from tests.support.networks import model_of, saved
from tests.support.packages import in_a_stand_in
from tests.support.runs import SAMPLES, normal, records, report_here
from tuner.backends.ascend import rules
from tuner.backends.packaging.ascend import AscendPackager
from tuner.backends.space import Space

# A lookup, a product, a scan that no accelerator has a kernel for, and a last map.
MIXED = """(int64[n] ids, float[n,32] x) => (float[n,16] y) {
    rows = Gather(table, ids)
    sums = CumSum(rows, one)
    both = Add(sums, x)
    p = MatMul(both, w)
    y = Tanh(p)
}"""
DENSE = "(float[16,32] x) => (float[16,16] y) { p = MatMul(x, w) y = Tanh(p) }"
# What a user's script starts with, where there is no nltsp.
START = """
import sys, warnings
import numpy as np, torch
sys.path.insert(0, {folder!r})
import tuned_network
table, w = (np.load({folder!r} + f"/../{{name}}.npy") for name in ("table", "w"))

def case(n):
    ids, x = torch.randint(9, (n,)), torch.randn(n, 32)
    return ids, x, ((torch.from_numpy(table)[ids].cumsum(1) + x) @ torch.from_numpy(w)).tanh()

def close(ours, right):
    torch.testing.assert_close(ours.cpu(), right, rtol=1e-4, atol=1e-4)
"""


def mixed(path="net.onnx"):
    weights = {"table": normal(9, 32) / 4, "w": normal(32, 16) / 4}
    for name, array in weights.items():
        np.save(Path(path).with_name(f"{name}.npy"), array)
    return saved(model_of(MIXED, one=1, **weights), path)


def dense():
    return saved(model_of(DENSE, w=(32, 16)))


def script(python, folder, text, **variables):
    Path("script.py").write_text(START.format(folder=str(folder.absolute())) + text)
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), python, "script.py"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def dear_operators(monkeypatch):
    """So that every task which has a kernel keeps it, however small it is."""
    monkeypatch.setattr("tuner.backends.packaging.ascend.OPERATOR_CALL_US", 1e6)


@pytest.fixture
def no_tools(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


@pytest.fixture(scope="module")
def for_ascend(ascend_tools, tmp_path_factory):
    """The folder and the JSON of one tuning for a range of sizes."""
    folder = tmp_path_factory.mktemp("ascend")
    words = "--target ascend --trials 0 --input-shape n=1..40"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.backends.packaging.ascend.OPERATOR_CALL_US", 1e6)
        path = mixed(folder / "net.onnx")
        return folder / "run", report_here(
            "--workload", path, "--out", folder / "run", *words.split()
        )


def test_the_summary_says_what_is_left_to_torch_and_how_far_the_package_was_checked(for_ascend):
    folder, done = for_ascend
    assert (done["verified"], done["checked_with_kernels"]) == ("interpreter", True)
    assert done["source"] == "estimated" and done["graph_latency_us"] < done["latency_us"]
    assert 0 < done["kernel_launches"] < done["launches"] and done["max_error"] < 1e-4
    assert any(line.endswith("it is a scan") for line in done["left_to_torch"])
    assert "it is a scan" in (folder / "report.html").read_text()
    assert Path(done["package"], "__init__.py").is_file()


def test_on_an_npu_the_package_takes_any_size_and_replays_graphs(for_ascend, npu_machine):
    text = """
import pretended_graphs
from tuned_network._nltsp.runtime.package import network as runtime
assert not any(name.startswith(("nltsp", "tuner", "measure")) for name in sys.modules)
network, state = tuned_network.load(), pretended_graphs.state
cases = [case(n) for n in (5, 5, 5, 1, 5)]
kept = [network(ids.npu(), x=x.npu()) for ids, x, _ in cases]
assert (network.graphs, state.replays) == (1, 3) and kept[0].device.type == "npu"
for ours, (*_, right) in zip(kept, cases):
    close(ours, right)

ids, x, right = case(5)
for _ in range(2):
    try:
        network(ids + 9, x)
    except ValueError as error:
        assert "outside" in str(error)
    else:
        raise AssertionError("a stray index was taken")
    close(network(ids, x), right)
np.testing.assert_allclose(network(ids.numpy(), x.numpy()), right, 1e-4, 1e-4)

# A larger arena ends the graphs that point into the old one.
ids, x, right = case(57)
close(network(ids.npu(), x.T.contiguous().npu().T), right)
assert network.graphs == 0

runtime.MAX_GRAPHS = 2
for n in (2, 2, 3, 3, 4, 4, 4):
    *given, right = case(n)
    close(network(*given), right)
assert network.graphs == 2

before, after = torch.npu.current_stream(), torch.npu.Stream()
torch.npu.set_stream(after)
with torch.inference_mode():
    close(network(*given), right)
assert after.waited_for == [before]
"""
    script(npu_machine, for_ascend[0], text)


@pytest.mark.slow
def test_where_a_capture_fails_the_calls_are_launched_one_by_one(for_ascend, npu_machine):
    text = """
network, stream = tuned_network.load("npu:0"), torch.npu.current_stream()
with warnings.catch_warnings(record=True) as said:
    for *given, right in map(case, (3, 3, 3, 3)):
        close(network(*given), right)
assert len(said) == 1 and "cannot capture" in str(said[0].message)
assert network.graphs == 0 and torch.npu.current_stream() is stream
"""
    script(npu_machine, for_ascend[0], text, STAND_IN_NO_CAPTURE=1)


def test_the_package_keeps_to_python_3_10(for_ascend):
    for path in (for_ascend[0] / "tuned_network").rglob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 10))
        froms = [n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and not n.level]
        plain = [a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names]
        foreign = {name.partition(".")[0] for name in froms + plain} - sys.stdlib_module_names
        assert foreign <= {"numpy", "torch", "triton", "scipy"}, path


def test_load_describes_the_network_anywhere_and_says_what_a_call_needs(for_ascend):
    network = tuner.load(for_ascend[0])
    assert network.ranges == {"n": range(1, 41)} and network.outputs == {
        "y": ("float32", ("n", 16))
    }
    assert isinstance(network, tuner.Network) and network.verified == "interpreter"
    with pytest.raises(NltspError, match="runs on an Ascend NPU"):
        network(np.ones(3, int), normal(3, 32))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("weights.bin", lambda old: b"x" + old[1:], "weights.bin is damaged"),
        ("package.json", lambda old: old[:-40], "is cut short"),
        ("package.json", lambda old: old.replace(b'"format": 1', b'"format": 9'), "Upgrade nltsp"),
        ("package.json", lambda old: old.replace(b"layers.py", b"../layers.py"), "is impossible"),
    ],
)
def test_a_damaged_package_is_refused(for_ascend, file, change, message):
    shutil.copytree(for_ascend[0] / "tuned_network", "copy")
    Path("copy", file).write_bytes(change(Path("copy", file).read_bytes()))
    with pytest.raises(InputError, match=message):
        tuner.load("copy")


def test_the_sample_of_format_1_runs(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    network, x = tuner.load(SAMPLES / "package-1"), normal(16, 32)
    np.testing.assert_allclose(network(x), np.tanh(x @ normal(32, 16) / 4), 1e-4, 1e-5)


def test_a_small_product_is_left_to_torch_for_its_cheaper_launch(no_tools, monkeypatch):
    body = "(float[16,32] x) => (float[16,16] y) { y = MatMul(x, w) }"
    network = tuner.autotune(
        saved(model_of(body, w=(32, 16))), "ascend", trials=0, out="run", store=None
    )
    (task,) = json.loads(Path("run/tasks.json").read_text())["tasks"]
    assert "torch is faster" in task["left_to_torch"]
    assert network[task["workload"]].path.parent == Path("run", task["folder"]).absolute()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    x, out = normal(16, 32), np.empty((16, 16), "float32")
    assert network(x=x, out=out) is out
    np.testing.assert_allclose(out, x @ normal(32, 16) / 4, 1e-4, 1e-5)
    for wrong, message in [
        ((x[1:],), "shape"),
        ((x.astype("f8"),), "float64"),
        ((x, x), "1 inputs"),
    ]:
        with pytest.raises(InputError, match=message):
            network(*wrong)


def test_without_the_tools_it_says_that_the_kernels_have_not_run(no_tools, dear_operators):
    words = "--target ascend --trials 0 --no-install --out run"
    done = report_here("--workload", dense(), *words.split())
    assert (done["verified"], done["checked_with_kernels"], done["launches"]) == ("no", False, 1)
    assert "have not run together" in Path("run/report.html").read_text()


def test_a_users_files_are_kept(no_tools):
    Path("run/tuned_network").mkdir(parents=True)
    with pytest.raises(InputError, match="tuned_network is not from a tuning run"):
        tuner.autotune(dense(), "ascend", trials=0, out="run", store=None)
    Path("run/tuned_network").rmdir()
    tuner.autotune(dense(), "ascend", trials=0, out="run", store=None)
    Path("run/tuned_network/notes.txt").write_text("mine")
    tuner.autotune(dense(), "ascend", trials=0, out="run", store=None)
    assert Path("run/tuned_network/notes.txt").read_text() == "mine"


def test_a_layer_that_differs_from_the_original_stops_the_export(no_tools, monkeypatch):
    monkeypatch.setattr("tuner.session.network.linking.as_bytes", lambda array: 0)
    with pytest.raises(TuningError, match="'y' is off by"):
        tuner.autotune(dense(), "ascend", trials=0, out="run", store=None)
    assert not Path("run/tuned_network").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("tl.sigmoid(", "tl.exp(", "gives a wrong result"),
        ("tl.store(", "tl.store(4096 + ", "fails"),
    ],
)
def test_a_kernel_that_fails_in_the_network_gives_way_to_torch(
    ascend_tools, dear_operators, monkeypatch, old, new, reason
):
    def spoilt(*arguments, source=AscendPackager.source):
        found = source(*arguments)
        return found._replace(text=found.text.replace(old, new))

    monkeypatch.setattr(AscendPackager, "source", spoilt)
    done = report_here(
        "--workload", dense(), *["--target", "ascend", "--trials", "0", "--out", "run"]
    )
    assert done["kernel_launches"] == 0 and reason in done["left_to_torch"][0]


@pytest.mark.slow
def test_what_reads_only_weights_runs_once(ascend_tools, dear_operators, monkeypatch):
    def packing(*arguments, sketches=rules.sketches):
        every = [*sketches(*arguments)]
        return [s for s in every if s.family == "aligned"]

    monkeypatch.setattr(rules, "sketches", packing)
    body = "(float[40,16] x) => (float[40,150] y) { y = MatMul(x, w) }"
    tuner.autotune(saved(model_of(body, w=(16, 150))), "ascend", trials=0, out="run", store=None)
    contents, x = PackageContents.read(Path("run/tuned_network")), normal(40, 16)
    assert len(contents.plan.calls) < "".join(contents.sources.values()).count("@triton.jit")
    with in_a_stand_in("run") as network:
        np.testing.assert_allclose(network(x)[0], x @ normal(16, 150) / 4, 1e-4, 1e-4)


@pytest.mark.slow
def test_on_an_npu_the_kernels_and_torch_are_timed_and_the_package_is_checked_there(npu_machine):
    words = f"--target ascend --trials 4 --input-shape n=5 --out run --device-python {npu_machine}"
    done = report_here("--workload", mixed(), *words.split())
    assert (done["source"], done["verified"]) == ("measured", "device")
    assert done["graph_latency_us"] == pytest.approx(done["latency_us"], 1e-3)
    assert done["kernel_launches"] and done["eager_latency_us"] is None


@pytest.mark.slow
def test_a_bundle_carries_all_the_tasks_and_its_results_choose_the_kernels(npu_machine):
    body = "(float[16,32] x) => (float[16,16] y) { p = MatMul(x, w) y = Softmax(p) }"
    words = ["--workload", saved(model_of(body, w=(32, 16))), "--target", "ascend:910B3"]
    done = report_here(*words, "--out", "run", "--bundle", "b.zip", "--trials", 4)
    assert done["bundle"] == str(Path("b.zip").absolute())
    subprocess.run([npu_machine, "b.zip"], check=True, capture_output=True)
    shutil.move("b.results.jsonl", "run")
    done = report_here(*words, "--out", "run", "--trials", 2)
    folders = [Path(each).parent for each in done["kernels"]]
    assert [len(records(each)) for each in folders] == [2, 2] and done["trials"] == 4
    assert [tuner.load(each).source for each in folders] == ["measured"] * 2
    assert Path(done["bundle"]) == Path("run/bundle.zip").absolute()


def test_a_networks_bundle_has_candidates_of_each_task(no_tools):
    body = "(float[16,32] x) => (float[16,16] y) { p = MatMul(x, w) y = Softmax(p) }"
    path = saved(model_of(body, w=(32, 16)))
    tuner.autotune(path, "ascend", trials=4, bundle="b.zip", out="run", store=None)
    entries = json.loads(zipfile.ZipFile("b.zip").read("bundle.json"))["entries"]
    assert sorted(entry["job"] for entry in entries) == ["job0", "job0", "job1", "job1"]


@pytest.mark.slow
def test_on_a_gpu_the_driver_launches_a_kernel_in_the_arena(gpu_python, monkeypatch):
    def only_products(workload, *others, space_of=Space.of):
        if "matmul" not in workload.spec:
            raise InputError("the pretended driver holds one source at a time")
        return space_of(workload, *others)

    monkeypatch.setattr(Space, "of", only_products)
    tuner.autotune(mixed(), "cuda:sm_86", trials=0, input_shape="n=1..6", out="run", store=None)
    text = """
from tuned_network._nltsp.runtime.package import kinds
# The pretended GPU's tensors are on the host, and it has no graphs.
kinds._indexed = lambda *_: torch.device("cpu")
torch.cuda.CUDAGraph = None
network = tuned_network.load()
for *given, right in map(case, (5, 1, 70, 5)):
    close(network(*given), right)
assert sys.modules["sitecustomize"].loaded.launches >= 4
"""
    script(gpu_python, Path("run"), text)


def test_eagers_launches_and_time_stand_beside_the_packages(no_tools):
    class Attends(torch.nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).chunk(3, -1)
            return (q @ k.mT * 0.3).softmax(-1) @ v

    torch.export.save(torch.export.export(Attends(8, 24), (torch.randn(2, 9, 8),)), "net.pt2")
    words = "--workload net.pt2 --target ascend --trials 0 --no-install --out run"
    done = report_here(*words.split())
    assert done["eager_launches"] == 5 and done["eager_latency_us"] == 5 * 12
