"""The console command, `nltsp bench`, and files of examples."""

import io
import json
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tuner
from tests.support.networks import model_of, saved
from tests.support.runs import SAMPLES, normal
from tuner import console

pytestmark = pytest.mark.usefixtures("warm_workers", "compiler")

NET = """(float[rows, 8] x, int64[rows] ids) => (float[] y) {
    z = MatMul(x, w)  e = Gather(table, ids)  y = Add(z, e)
}"""
QUICKLY = "--trials", 0, "--store", "none", "--out", "run"


def nltsp(*words):
    """The exit status, and all that is printed."""
    threads = torch.get_num_threads()
    with (
        mock.patch("signal.signal"),
        mock.patch("logging.root.handlers", []),
        mock.patch.object(sys, "argv", ["/bin/nltsp"]),
        mock.patch("measure.timing._SETTLING_S", 0),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            status = console.main([*map(str, words)])
        except SystemExit as end:
            status = end.code
    torch.set_num_threads(threads)
    return status, output.getvalue() or errors.getvalue()


@pytest.mark.parametrize("name", ["tune", "bench", "fuse", "train", "evaluate", "doctor"])
def test_each_command_has_its_help_under_the_name_that_was_typed(name):
    status, text = nltsp(name, "--help")
    assert status == 0 and text.startswith(f"usage: nltsp {name} ") and "python -m" not in text
    assert f"\n  {name} " in nltsp("--help")[1]


def test_a_misspelt_or_missing_command():
    assert nltsp("tuen") == (2, mock.ANY) and "Did you mean 'tune'" in nltsp("tuen")[1]
    assert nltsp() == (2, nltsp("-h")[1])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, text = nltsp("fuse", "model.py:make")
    assert status == 2 and "pip install '.[torch]'" in text


@pytest.fixture(scope="module")
def tuned(compiler, warm_workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    path = saved(model_of(NET, w=(8, 4), table=(9, 4)), folder / "m.onnx")
    np.savez(folder / "named.npz", ids=np.arange(5), x=normal(5, 8))
    np.savez_compressed(folder / "placed.npz", normal(2, 8, dtype=">f4"), np.arange(2))
    words = "--workload", path, "--inputs", folder / "named.npz", *QUICKLY[:-1], folder / "run"
    assert nltsp("tune", *words)[0] == 0
    return folder


@pytest.fixture
def here(tuned):
    shutil.copytree(tuned, ".", dirs_exist_ok=True)


def test_examples_give_the_sizes_to_tune_for_and_others_work_too(tuned):
    network, x = tuner.load(tuned / "run"), normal(7, 8)
    assert network.ranges == {"rows": range(5, 6)}
    right = x @ normal(8, 4) / 4 + normal(9, 4)[:7] / 4
    np.testing.assert_allclose(network(x, np.arange(7)), right, atol=1e-5)


def test_a_race_on_each_file_of_inputs(here):
    status, text = nltsp(
        "bench", "run", "--inputs", "named.npz", "placed.npz", "--time", 0.05, "--json"
    )
    races = json.loads(text)["races"]
    assert status == 0 and [race["shapes"]["x"] for race in races] == [[5, 8], [2, 8]]
    assert all(
        r["errors"]["y"] < 1e-6 < r["latency_us"] and r["original_latency_us"] for r in races
    )


def test_a_race_shows_the_error_against_other_weights(here):
    saved(model_of(NET, w=-normal(8, 4) / 4, table=(9, 4)), "other.onnx")
    status, text = nltsp("bench", "run", "--workload", "other.onnx", "--time", 0.05)
    assert status == 0 and "random: x [5, 8]" in text and "× as fast" in text
    assert float(text.split()[-1]) > 0.5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": normal(5, 8)}, "lacks ids"),
        ({"x": normal(5, 8), "id": np.arange(5)}, "Did you mean 'ids'"),
        ({"x": normal(5, 8).astype(float), "ids": np.arange(5)}, "x is float64"),
        ({"x": normal(5, 8), "ids": np.arange(4)}, "disagree on rows"),
        ({"x": np.array([{}]), "ids": np.arange(4)}, "as arrays of numbers"),
        ({"arr_0": normal(5, 8)}, "x, ids"),
        (None, "cannot read the examples in wrong.npz"),
    ],
)
def test_wrong_examples_are_named(here, arrays, message):
    np.savez("wrong.npz", **arrays) if arrays else Path("wrong.npz").write_text("1, 2")
    for words in (("bench", "run"), ("tune", "--workload", "m.onnx", *QUICKLY)):
        status, text = nltsp(*words, "--inputs", "wrong.npz")
        assert status == 2 and message in text


def test_a_file_that_is_not_in_sight_must_be_named(here):
    Path("m.onnx").unlink()
    status, text = nltsp("bench", "run")
    assert status == 2 and "'m.onnx', is not in sight" in text


@pytest.mark.parametrize("spec", ["conv2d:h=6,w=7,ci=4,co=8", "matmul:m=1..9,n=6,k=5"])
def test_an_operator_races_pytorch(spec):
    assert nltsp("tune", "--workload", spec, *QUICKLY)[0] == 0
    status, text = nltsp("bench", "run", "--time", 0.05, "--json")
    assert status == 0 and max(json.loads(text)["races"][0]["errors"].values()) < 1e-5


@pytest.mark.parametrize(
    ("output", "node"),
    [
        ("seq(map(int64, float)) y", "ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1, 2]>(z)"),
        ("seq(float) y", "SplitToSequence(z)"),
    ],
)
def test_a_race_of_a_sequence(output, node):
    model = model_of(f"(float[2, 8] x) => ({output}) {{ z = MatMul(x, w) y = {node} }}", w=(8, 3))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    assert nltsp("tune", "--workload", saved(model), *QUICKLY)[0] == 0
    status, text = nltsp("bench", "run", "--time", 0.05, "--json")
    assert status == 0 and json.loads(text)["races"][0]["errors"]["y"] < 1e-6


def test_a_network_for_a_device_is_not_raced():
    status, text = nltsp("bench", SAMPLES / "network-2-tasks")
    assert status == 2 and "one that is for the CPU" in text


def test_a_pt2_races_pytorch():
    torch.export.save(torch.export.export(torch.nn.Linear(8, 4), (torch.ones(2, 8),)), "net.pt2")
    np.savez("x.npz", input=normal(2, 8))
    assert nltsp("tune", "--workload", "net.pt2", "--inputs", "x.npz", *QUICKLY)[0] == 0
    report = json.loads(nltsp("bench", "run", "--inputs", "x.npz", "--time", 0.05, "--json")[1])
    assert report["peer"] == "PyTorch" and report["races"][0]["errors"]["output0"] < 1e-6
