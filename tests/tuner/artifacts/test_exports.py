"""An export replaces the last one in one step, and never what is not its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from nltsp import InputError
from nltsp.files import replacing
from nltsp.ir.chips.cpu import runnable_chips
from tests.support.networks import model_of, saved
from tests.support.runs import SAMPLES, environment, normal, records
from tuner.artifacts import exports, network_files
from tuner.artifacts.cpu import opening
from tuner.session import kernels
from tuner.training.writing import package

pytestmark = pytest.mark.usefixtures("warm_workers", "compiler")

DENSE = "(float[4,6] x) => (float[4,5] y) { a = MatMul(x, w) y = Relu(a) }"
X, CATS, DOGS = normal(4, 6), normal(6, 5) / 4, normal(6, 5)[::-1] / 2
QUICK = {"trials": 0, "store": None, "model": "random"}
MATMUL = "matmul:m=4,n=5,k=6"


def dense(path, weights, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return saved(model_of(DENSE, w=weights), path, **options)


def computes(folder, weights):
    return np.allclose(tuner.load(folder)(X), np.maximum(X @ weights, 0), atol=1e-5)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def project(compiler, warm_workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    tuner.autotune(dense(folder / "cats/model.onnx", CATS), out=folder / "run", **QUICK)
    return folder


@pytest.fixture
def cats(project):
    """A copy of `cats/model.onnx`, with its export in `run`."""
    shutil.copytree(project, ".", dirs_exist_ok=True)


@contextmanager
def snapshots(folder):
    """Copies of the folder as a kill would leave it, before each change to a name in it."""
    found = []

    def watched(change):
        def call(path, *more, **options):
            if Path(path).absolute().is_relative_to(Path(folder).absolute()):
                found.append(shutil.copytree(folder, Path(f"killed{len(found)}")))
            return change(path, *more, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield found


def test_a_kill_at_any_point_leaves_the_old_network_or_the_retrained_one(cats):
    with snapshots("run") as killed:
        tuner.autotune(dense("cats/model.onnx", DOGS), out="run", **QUICK)
    is_new = [computes(folder, DOGS) for folder in killed]
    assert is_new == sorted(is_new) and sum(is_new) > 3 and not is_new[0]
    for folder, new in zip(killed, is_new, strict=True):
        with exports.settled(folder):
            assert computes(folder, DOGS if new else CATS)
        assert not [*folder.glob(".nltsp*")]


def test_a_retrained_weight_of_one_number_makes_no_other_network():
    body = "(float[4,6] x) => (float[4,6] y) { y = Mul(x, w) }"
    for scale in (2.0, 3.0):
        network = tuner.autotune(saved(model_of(body, w=[scale])), out="run", **QUICK)
        np.testing.assert_array_equal(network(X), X * scale)
    with pytest.raises(InputError, match="another model"):
        tuner.autotune(saved(model_of(body, w=[4.0]), "other.onnx"), out="run", **QUICK)


def test_a_kill_at_any_point_leaves_a_whole_kernel():
    tuner.autotune(MATMUL, out="run", **QUICK)
    Path("run/.0123abcd.kernel.so").write_text("the draft of a killed run")
    with snapshots("run") as killed:
        tuner.autotune(MATMUL, f"cpu:{runnable_chips()[-1]}", out="run", **QUICK | {"seed": 1})
    assert len({(folder / "kernel.so").read_bytes() for folder in killed}) == 2
    for folder in killed:
        np.testing.assert_allclose(tuner.load(folder)(X, CATS), X @ CATS, atol=1e-5)
    assert not [*Path("run").glob(".*")]


def test_a_load_that_an_export_overtakes_gets_the_new_network(cats, monkeypatch):
    read = opening._checked

    def overtaken(*given):
        monkeypatch.setattr(opening, "_checked", read)
        tuner.autotune(dense("cats/model.onnx", DOGS), out="run", **QUICK)
        return read(*given)

    monkeypatch.setattr(opening, "_checked", overtaken)
    assert computes("run", DOGS)


def test_the_draft_of_a_killed_writer_is_removed_and_that_of_a_living_one_is_not():
    source = """
import os, pathlib, nltsp.files
with nltsp.files.replacing(pathlib.Path("a")):
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", source], env=environment())
    assert done.returncode == -signal.SIGKILL and len([*Path().iterdir()]) == 1
    with replacing(Path("a")) as first:
        first.write_text("first")
        with replacing(Path("a")) as second:
            second.write_text("second")
    assert contents(".") == {Path("a"): b"first"}


def test_two_models_of_one_name_and_one_architecture_get_a_folder_each():
    first = tuner.autotune(dense("cats/model.onnx", CATS), **QUICK)
    second = tuner.autotune(dense("dogs/model.onnx", DOGS), **QUICK)
    assert computes(first.path, CATS) and computes(second.path, DOGS)
    again = tuner.autotune(dense("cats/model.onnx", -CATS).absolute(), **QUICK)
    assert again.path == first.path and computes(first.path, -CATS)


def test_the_export_of_another_model_is_refused_before_any_work(cats):
    before = contents("run")
    with pytest.raises(InputError, match=r"another model.*'model\.onnx'. Pass another --out"):
        tuner.autotune(dense("dogs/model.onnx", DOGS), out="run", **QUICK)
    assert contents("run") == before


def test_a_model_that_was_moved_is_still_known(cats):
    tuner.autotune(Path("cats/model.onnx").rename("moved.onnx"), out="run", **QUICK)
    assert computes("run", CATS) and str(Path.cwd()) not in Path("run/network.json").read_text()


def test_a_models_external_data_and_a_users_records_are_left_alone():
    outside = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path = dense("run/model.onnx", CATS, **outside)
    Path("run/records.jsonl").write_text('{"epoch": 1, "loss": 0.3}\n')
    before = contents("run")
    with pytest.raises(InputError, match=r"weights\.bin is not from a tuning run"):
        tuner.autotune(path, out="run", **QUICK)
    assert contents("run") == before


def test_weights_that_are_not_those_of_the_last_export_keep_their_place(cats, caplog):
    Path("run/weights.bin").write_text("mine")
    tuner.autotune("cats/model.onnx", out="run", **QUICK)
    assert Path("run/weights.bin").read_text() == "mine" and "weights_2.bin" in caplog.text
    assert computes("run", CATS)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("cpu", "kernel.so"),
        ("cpu", "kernel.json"),
        ("cpu", "model.npz"),
        ("cpu", "records.jsonl"),
        ("cuda", "kernel.cu"),
        ("rocm", "kernel.s"),
        ("ascend", "kernel.py"),
        ("ascend", "kernel_3.py"),
    ],
)
def test_a_users_file_is_left_alone_beside_their_own_records(target, name):
    for each in (name, "records.jsonl"):
        Path(each).write_text('{"format": 1, "name": "mine"}\n')
    before = contents(".")
    with pytest.raises(InputError, match=f"{name} is not from a tuning run"):
        tuner.autotune(MATMUL, target, out=".", **QUICK)
    assert contents(".") == before


def test_a_file_that_appears_during_the_search_is_left_alone(monkeypatch):
    export = kernels.export

    def late(*given):
        Path("run/kernel.so").write_text("mine")
        return export(*given)

    monkeypatch.setattr(kernels, "export", late)
    with pytest.raises(InputError, match=r"kernel\.so is not from a tuning run"):
        tuner.autotune(MATMUL, out="run", **QUICK)
    assert Path("run/kernel.so").read_text() == "mine"


def of_format_1(folder, file):
    """The sample, as a release whose importers made other layers of `file` left it."""
    shutil.copytree(SAMPLES / "network-1", folder)
    described = json.loads(Path(folder, "network.json").read_text())
    Path(folder, "network.json").write_text(json.dumps(described | {"layers": "0" * 16}))
    shutil.copy(SAMPLES / "records-1.jsonl", Path(folder, "records.jsonl"))
    Path(folder, "report.html").write_text(f"<title>{file} on cpu:sse4</title>")


def test_a_default_folder_of_format_1_is_resumed_and_loses_nothing():
    folder = Path(f"runs/model-abcdef-cpu-{runnable_chips()[0]}")
    of_format_1(folder, path := dense("cats/model.onnx", DOGS))
    earlier, weights = records(folder), (folder / "weights.bin").read_bytes()
    with pytest.raises(InputError, match="another model"):
        tuner.autotune(dense("dogs/model.onnx", CATS), out=folder, **QUICK)
    assert tuner.autotune(path, **QUICK).path.parent == folder.absolute()
    assert computes(folder, DOGS) and records(folder)[: len(earlier)] == earlier
    assert next(folder.glob("previous-*/weights.bin")).read_bytes() == weights


def test_the_kernels_of_a_folder_are_taken_over_by_tasks_with_other_names():
    path, options = dense("model.onnx", CATS), QUICK | {"out": "run", "trials": 4}
    tuner.autotune(path, **options)
    log, described = Path("run/records.jsonl"), json.loads(Path("run/network.json").read_text())
    log.write_text(log.read_text().replace("id=v2-", "id=h"))
    del described["origin"]
    Path("run/network.json").write_text(json.dumps(described | {"format": 1, "layers": "0"}))
    earlier = records("run")
    tuner.autotune(path, **options | {"trials": 0, "seed": 5})
    first = records("run")[len(earlier)]
    assert first.workload != earlier[-1].workload and earlier[-1].chosen
    assert first.tree == earlier[-1].tree


def test_a_folder_of_format_1_for_other_sizes_is_refused():
    path = saved(model_of(DENSE.replace("[4,", "[2,"), w=CATS))
    of_format_1("run", path)
    with pytest.raises(InputError, match="holds another network"):
        tuner.autotune(path, out="run", **QUICK)


def test_the_samples_of_format_2_are_known():
    assert network_files.exported(SAMPLES / "network-2-tasks").origin.name == "net.onnx"
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    assert computes(SAMPLES / "network-2", CATS)


def test_a_fused_package_is_replaced_whole_and_keeps_what_the_user_added():
    shutil.copytree(SAMPLES / "step-2", "run")
    Path("run/fused_step/notes.txt").write_text("mine")
    Path("run/fused_step/step_0.bin").write_text("of the last package")
    with snapshots("run") as killed, package.drafting(Path("run"), "0123456789abcdef") as draft:
        (draft / "__init__.py").write_text("new")
    assert killed and all((each / "fused_step/__init__.py").exists() for each in killed)
    assert {path.name: text for path, text in contents("run").items()} == {
        "__init__.py": b"new",
        "notes.txt": b"mine",
    }


def test_the_fingerprint_of_a_module_follows_its_layers_and_not_its_weights():
    first, retrained, other = (torch.nn.Sequential(torch.nn.Linear(3, n)) for n in (4, 4, 5))
    prints = [*map(package.fingerprint_of, (first, retrained, other))]
    assert prints[0] == prints[1] != prints[2]
