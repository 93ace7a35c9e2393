import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from nltsp import InputError, NltspError
from nltsp.ir.chips.cpu import CHIPS, runnable_chips
from tests.support.runs import SAMPLES, normal, python, records
from tuner.artifacts.exports import settled

pytestmark = pytest.mark.usefixtures("warm_workers")

SPEC = "conv2d:h=14,w=15,ci=32,co=40"
X, W = normal(1, 14, 15, 32), normal(3, 3, 32, 40)


def expected(x=X, w=W):
    image, weight = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(w).permute(3, 2, 0, 1)
    return torch.conv2d(image, weight, padding=1).permute(0, 2, 3, 1).numpy()


def assert_right(y, x=X):
    np.testing.assert_allclose(y, expected(x), atol=5e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, compiler):
    out = tmp_path_factory.mktemp("run")
    tuner.autotune(SPEC, trials=6, out=out, store=None)
    return out


@pytest.fixture
def kernel(folder):
    return tuner.load(folder)


def test_loading_names_a_full_disk(folder, monkeypatch):
    monkeypatch.setattr("tempfile.NamedTemporaryFile", lambda **_: io.FileIO("/dev/full", "w"))
    with pytest.raises(NltspError, match=r"the disk is full at .* set TMPDIR"):
        tuner.load(folder)


def edited(folder, change):
    shutil.copytree(folder, "copy")
    manifest = json.loads(Path("copy/kernel.json").read_text())
    change(manifest)
    Path("copy/kernel.json").write_text(json.dumps(manifest))
    return "copy"


def test_the_same_kind_comes_out_as_went_in_and_is_fresh(kernel):
    first, second = kernel(X, W), kernel(torch.tensor(X, requires_grad=True), torch.tensor(W))
    assert isinstance(first, np.ndarray) and isinstance(second, torch.Tensor)
    kernel(-X, W)
    assert_right(first)
    assert_right(second)
    assert (kernel.source, kernel.verified, kernel.path.name) == ("measured", "device", "kernel.so")
    assert kernel.latency_us > 0


def test_prepare_keeps_the_weights_as_they_were(kernel):
    run = kernel.prepare(w := W.copy())
    w[:] = 0
    assert_right(run(X))
    assert not kernel(X, w).any()


def test_strided_read_only_and_unaligned_inputs(kernel):
    strided = np.asfortranarray(X)
    frozen = X.copy()
    frozen.flags.writeable = False
    shifted = [np.ndarray(X.shape, X.dtype, np.empty(X.nbytes + 8, np.uint8), at) for at in (1, 4)]
    for array in shifted:
        array[...] = X
    for x in (
        strided,
        frozen,
        *shifted,
        torch.tensor(X).permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1),
    ):
        assert_right(kernel(x, W))


def test_out_is_filled_even_if_strided_or_overlapping_the_input(kernel):
    run, shape = kernel.prepare(W), expected().shape
    for out in (np.empty(shape, "f4"), np.empty(shape, "f4", order="F"), torch.empty(shape)):
        assert run(X, out=out) is out
        assert_right(out)
    out = np.empty(shape, "f4")
    x = out.reshape(-1)[: X.size].reshape(X.shape)
    x[...] = X
    assert_right(run(x, out=out))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k(X), r"takes 2 inputs \(x, w\), not 1"),
        (lambda k: k.prepare(), r"prepare takes 1 inputs \(w\), not 0"),
        (lambda k: k.prepare(W)(X, W), r"takes 1 inputs \(x\), not 2"),
        (lambda k: k(X.astype("f8"), W), "x is float64 .* is for float32"),
        (lambda k: k(X, W[:2]), r"w is float32 of shape \(2, 3, 32, 40\)"),
        (lambda k: k(X, W, out=np.empty(3, "f4")), "y is float32 of shape"),
        (lambda k: k(X, W, out=np.broadcast_to(np.float32(0), (1, 14, 15, 40))), "read-only"),
        (lambda k: k(X, W, out=torch.zeros(()).expand(1, 14, 15, 40)), "or broadcast"),
        (lambda k: k(torch.tensor(X).to_mkldnn(), W), "takes dense tensors"),
        (lambda k: k(torch.empty(X.shape, device="meta"), W), "x is on meta"),
    ],
)
def test_a_wrong_call_is_refused(kernel, call, message):
    with pytest.raises(InputError, match=message):
        call(kernel)


def test_autograd_notices_that_out_was_overwritten(kernel):
    out, scale = kernel(torch.tensor(X), W), torch.ones((), requires_grad=True)
    loss = (out * scale).sum()
    kernel(-X, W, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_users_own_files_are_not_overwritten():
    Path("kernel.py").write_text("mine")
    with pytest.raises(InputError, match=r"kernel\.py is not from a tuning run"):
        tuner.autotune("matmul", "ascend", out=".", store=None)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_calls_from_several_threads(kernel):
    run = kernel.prepare(W)
    with ThreadPoolExecutor(4) as threads:
        results = list(
            threads.map(lambda n: run(X * n) if n % 2 else kernel(X, W * n), range(1, 200))
        )
    for n, y in enumerate(results, 1):
        assert_right(y / n)


def test_it_runs_without_torch_or_tvm_in_a_fork_too_and_leaves_affinity_alone(folder):
    np.savez("arrays.npz", x=X, w=W)
    output = python(f"""
import os, sys, numpy as np, tuner
before = os.sched_getaffinity(0)
arrays = np.load("arrays.npz")
run = tuner.load({str(folder)!r}).prepare(arrays["w"])
np.save("y.npy", y := run(arrays["x"]))
if not (child := os.fork()):
    os._exit(int(not np.array_equal(run(arrays["x"]), y)))
heavy = {{"torch", "tvm"}} & set(sys.modules)
print(os.waitpid(child, 0)[1], before == os.sched_getaffinity(0), heavy)
""")
    assert output == "0 True set()"
    assert_right(np.load("y.npy"))


def test_mod_compiles_with_tvm_and_takes_the_plain_weights(kernel, monkeypatch):
    import tvm

    arguments = [
        tvm.runtime.tensor(array) for array in (X, W, np.zeros_like(expected(), order="C"))
    ]
    monkeypatch.setenv("TVM_BIND_THREADS", "0")  # Or TVM pins this process, and all later tests.
    tvm.compile(kernel.mod, "llvm")(*arguments)
    assert_right(arguments[-1].numpy())


def test_after_the_rules_change_the_kernel_runs_but_is_not_rebuilt(folder):
    def change(manifest):
        record = manifest["winograd"]["plain"] if "winograd" in manifest else manifest["record"]
        record.update(fingerprint="0" * 16)
        record["tree"]["loops"][0]["extent"] += 1

    kernel = tuner.load(edited(folder, change))
    assert_right(kernel(X, W))
    with pytest.raises(NltspError, match="no longer derives its sketch"):
        kernel.mod  # noqa: B018


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=9), "kernel format 9; this nltsp reads up to 2"),
        (lambda m: m.update(sha256="0"), "is damaged, .* --trials 0"),
        (lambda m: m.pop("inputs"), "lacks the field 'inputs'"),
        pytest.param(
            lambda m: m["record"]["target"].update(chip=min(CHIPS.keys() - runnable_chips())),
            "this CPU lacks",
            marks=pytest.mark.scenario("Record for the wrong target"),
        ),
    ],
)
def test_a_kernel_that_cannot_run_here_is_refused(folder, change, message):
    with pytest.raises(InputError, match=message):
        tuner.load(edited(folder, change))


def test_an_empty_folder_is_refused():
    with pytest.raises(InputError, match="holds no tuned kernel"):
        tuner.load(".")


def test_a_script_is_found_after_its_export_has_moved_into_place():
    arriving = shutil.copytree(SAMPLES / "kernel-1-ascend", Path("run/.nltsp-arriving"))
    (arriving / "kernel.py").write_text("def launch(x, w):\n    return x + w\n")
    kernel = tuner.load("run")
    with settled(Path("run")):
        assert not arriving.exists()
    assert kernel(1, 2) == 3


def test_a_network_describes_its_arrays_in_builtin_types():
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    network = tuner.load(SAMPLES / "network-2")
    arrays = network.inputs | network.outputs
    assert arrays and b"nltsp" not in pickle.dumps(arrays)


def test_the_samples_of_format_1_load():
    assert tuner.load(SAMPLES / "kernel-1-ascend").source == "predicted"
    if "sse4" not in runnable_chips():
        pytest.skip("the CPU sample is for x86-64")
    x, w = normal(3, 5), normal(5, 6)
    np.testing.assert_allclose(tuner.load(SAMPLES / "kernel-1-cpu")(x, w), x @ w, atol=1e-5)


def test_the_folder_of_another_workload_is_not_overwritten(folder):
    with pytest.raises(InputError, match=r"holds the kernel of conv2d.* Pass another --out"):
        tuner.autotune("matmul", trials=1, out=folder, store=None)


def test_a_workload_in_the_store_is_not_searched_again(compiler, monkeypatch):
    monkeypatch.setattr("tuner.session.kernel_task._TUNED", 3)
    tuner.autotune("matmul:m=20,n=20,k=20", trials=3, out="first", store="store")
    kernel = tuner.autotune("matmul:m=20,n=20,k=20", out="second", store="store")
    assert kernel.verified == "device" and not Path("second/records.jsonl").read_text()


def test_the_store_carries_records_to_a_new_folder(compiler):
    options = {"workload": "batch_matmul:b=2,m=20,n=20,k=20", "store": "store"}
    tuner.autotune(trials=3, out="first", **options)
    kernel = tuner.autotune(trials=2, out="second", **options)
    assert not {r.tree for r in records("first")} & {r.tree for r in records("second")}
    x, y = normal(2, 20, 20), normal(2, 20, 20).swapaxes(1, 2)
    for result in (kernel.prepare()(x, y), kernel.prepare(y)(x)):
        np.testing.assert_allclose(result, x @ y, atol=1e-4)


def test_bfloat16_tensors(compiler):
    kernel = tuner.autotune("matmul:m=9,n=40,k=30,dtype=bfloat16", trials=0, out="run", store=None)
    x, w = (torch.tensor(normal(*shape)).bfloat16() for shape in [(9, 30), (30, 40)])
    torch.testing.assert_close(
        kernel(x, w), (x.float() @ w.float()).bfloat16(), atol=0.05, rtol=0.02
    )


@pytest.mark.scenario("Worker start method")
def test_a_script_needs_no_main_guard_even_under_spawn(compiler):
    output = python("""
import multiprocessing, tuner
multiprocessing.set_start_method("spawn")
open("runs of the script", "a").write("x")
print(tuner.autotune("matmul:m=8,n=8,k=8", trials=2, store=None).verified)
""")
    assert (output, Path("runs of the script").read_text()) == ("device", "x")


@pytest.mark.scenario("Worker start method")
def test_a_nested_function_is_named_as_what_cannot_be_sent():
    def make_workload():
        return "conv2d"

    with pytest.raises(InputError, match=r"<locals>\.make_workload cannot be sent"):
        tuner.autotune(make_workload, store=None)


def test_the_library_never_installs_the_ascend_tools(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    kernel = tuner.autotune("matmul", "ascend", store=None)
    assert (kernel.source, kernel.verified, kernel.latency_us) == ("predicted", "no", None)
    assert "cost model only" in caplog.text and not (tmp_path / "cache" / "nltsp").exists()
    with pytest.raises(NltspError, match="needs CANN, torch_npu and triton-ascend"):
        kernel(X, W)
