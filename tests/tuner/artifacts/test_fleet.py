"""One export has kernels for several chips, and each CPU takes the best that it can run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tuner
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import CHIPS, cpu_target, runnable_chips
from nltsp.runtime.c.features import bits_of
from tests.support.c_interface import built
from tests.support.networks import model_of, saved
from tests.support.runs import environment, normal, records, report_here
from tuner.artifacts.cpu.chips import label_of
from tuner.backends.targets import resolve_fleet

pytestmark = [
    pytest.mark.usefixtures("warm_workers", "compiler"),
    pytest.mark.skipif("avx2" not in runnable_chips(), reason="it needs a CPU with two chips"),
]

NET = """(int64[6] ids) => (float[] y) {
    words = Gather(table, ids)  z = MatMul(words, w)  y = Softmax(z)
}"""
TABLE_BYTES, SPEC = 4 * 8000 * 40, "matmul:m=9,n=20,k=12"


@pytest.fixture(scope="module")
def fleet(compiler, warm_workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    path = saved(model_of(NET, table=(8000, 40), w=(40, 52)), folder / "m.onnx")
    words = "--target", "cpu:all", "--trials", 0, "--out", folder / "run"
    return folder / "run", report_here("--workload", path, *words)


def on(cpu, *words):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("apt install qemu-user")
    emulator = ["qemu-x86_64", "-cpu", f"{cpu},check=off"] if cpu else []
    env = environment()
    env.pop("OPENBLAS_CORETYPE", None)  # It would make numpy use instructions that the CPU lacks.
    return subprocess.run([*emulator, *words], capture_output=True, text=True, env=env)


def test_the_chips_may_be_typed_in_any_order_and_twice():
    for typed in ("cpu:sse4,avx2", "CPU: avx2, cpu:sse4, avx-2,"):
        assert [*map(label_of, resolve_fleet(typed))] == ["avx2", "sse4"]
    every = resolve_fleet("cpu:all")
    assert (
        every[0] == cpu_target() and [t.chip for t in every if not t.features] == runnable_chips()
    )


def test_c_knows_every_feature_that_a_chip_needs():
    for name, chip in CHIPS.items():
        extras = [extra.linux for extra in chip.extras.values()]
        assert {*chip.features, *extras} <= bits_of(name, extras).keys()


def test_the_weights_that_are_packed_alike_are_stored_once(fleet):
    folder, report = fleet
    assert [*report["fleet"]][-1] == "cpu:sse4" and all(report["fleet"].values())
    assert TABLE_BYTES < (folder / "weights.bin").stat().st_size < 1.1 * TABLE_BYTES
    assert [path.name for path in folder.glob("*.bin")] == ["weights.bin"]


@pytest.mark.parametrize(("cpu", "chip"), [("", ""), ("Haswell", "avx2"), ("Nehalem", "sse4")])
def test_each_cpu_runs_its_best_kernels_from_c_and_from_python(fleet, cpu, chip):
    folder, chip = fleet[0], chip or cpu_target().chip
    peer = onnxruntime.InferenceSession(folder.parent / "m.onnx")
    (right,) = peer.run(None, {"ids": np.ones(6, "i8")})
    first, *_, last = on(
        cpu, built(folder, "example", folder / "example.c"), folder
    ).stdout.splitlines()
    assert first.startswith(f"kernels for cpu:{chip},")
    np.testing.assert_allclose([*map(float, last.split()[-5:])], right[0, :5], rtol=1e-4)
    source = (
        f"import numpy, tuner; network = tuner.load({str(folder)!r})\n"
        "print(network.path.stem, *network(numpy.ones(6, 'i8'))[0, :5])"
    )
    name, *numbers = on(cpu, sys.executable, "-c", source).stdout.split()
    assert json.loads((folder / f"{name}.json").read_text())["target"]["chip"] == chip
    np.testing.assert_allclose([*map(float, numbers)], right[0, :5], rtol=1e-4)


def test_a_cpu_that_can_run_none_gets_an_error(fleet):
    done = on("core2duo", built(fleet[0], "example", fleet[0] / "example.c"), fleet[0])
    assert (
        done.returncode == 1 and "needs at least cpu:sse4, and this CPU lacks SSE41" in done.stderr
    )


def test_an_operators_fleet_and_a_later_run_for_one_chip(monkeypatch):
    x, w, options = normal(9, 12), normal(12, 20), {"out": "run", "store": None}
    tuner.autotune(SPEC, "cpu:avx2,sse4", trials=2, **options)
    assert sorted(record.target.chip for record in records("run")) == ["avx2"] * 2 + ["sse4"] * 2
    example = built("run", "example", "run/example.c")
    assert on("Nehalem", example, "run").stdout.startswith("kernels for cpu:sse4")
    with monkeypatch.context() as patch:
        patch.setattr("nltsp.runtime.cpu.library.missing_features", lambda c, _: {c} - {"sse4"})
        kernel = tuner.load("run")
    assert kernel.path.name == "kernel-sse4.so" and tuner.load("run").path.name == "kernel.so"
    np.testing.assert_allclose(kernel.prepare(w)(x), x @ w, atol=1e-5)
    tuner.autotune(SPEC, "cpu:avx2", trials=0, **options)
    assert not [*Path("run").glob("*sse4*")]
    assert "this CPU lacks FMA3" in on("Nehalem", example, "run").stderr


def test_a_later_run_for_one_chip_takes_a_networks_others_away(fleet):
    shutil.copytree(fleet[0].parent, "copy")
    tuner.autotune("copy/m.onnx", trials=0, out="copy/run", store=None)
    assert not [*Path("copy/run").glob("network-*")]
    assert "others" not in json.loads(Path("copy/run/network.json").read_text())


def test_what_cannot_be_a_fleet_is_refused():
    with pytest.raises(InputError, match="cannot be measured here"):
        tuner.autotune(SPEC, "cpu:avx2,neon", store=None)
    with pytest.raises(InputError, match="for one chip"):
        tuner.autotune(SPEC, "cpu:all", rpc="127.0.0.1:9/key", store=None)
    with pytest.raises(InputError, match="for one chip"):
        tuner.TunePass(target="cpu:avx2,sse4")
    Path("run").mkdir()
    Path("run/kernel-sse4.so").write_text("mine")
    with pytest.raises(InputError, match=r"kernel-sse4\.so is not from a tuning run"):
        tuner.autotune(SPEC, "cpu:avx2,sse4", out="run", store=None)
