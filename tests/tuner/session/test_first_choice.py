"""A network with no search: how little is derived and built, and what a later run takes over."""

import json
from itertools import starmap
from pathlib import Path

import numpy as np
import pytest

import tuner
from measure.cpu.builders import Builders
from measure.cpu.device import CpuDevice
from nltsp.cost.models.files import open_model
from nltsp.cost.paths import paths_of_trees
from nltsp.errors import TuningError
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from nltsp.runtime.cpu.library import Library
from tests.support.networks import model_of, part_of, saved
from tests.support.programs import AVX2
from tests.support.records import record_of, timed
from tests.support.runs import normal, python, records
from tuner.backends.backend import RuleOptions
from tuner.backends.cpu.rules import CpuRules
from tuner.backends.space import LazySpace, Space
from tuner.importers.onnx import evaluators
from tuner.search import scheduler
from tuner.session.checks.probes import CheckInputs
from tuner.session.network import linked
from tuner.session.network.run import NetworkRun
from tuner.workloads.spec import parse_spec

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")

CONVOLUTIONS = """(float[1,16,12,12] x) => (float[] y) {
    a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a)
    c = Conv<pads=[1,1,1,1]>(b, v) d = Add(c, b)
    y = Conv<strides=[2,2]>(d, w)
}"""
X = normal(1, 16, 12, 12)


def network_file(scale=1, path="net.onnx"):
    w = normal(16, 16, 3, 3) / 12
    return saved(model_of(CONVOLUTIONS, w=w * scale, v=w[::-1].copy()), path)


def tuned(path, out, trials=0, **options):
    network = tuner.autotune(path, trials=trials, out=out, store=None, **options)
    (right,) = evaluators.session(Path(path), 1).run(None, {"x": X})
    np.testing.assert_allclose(network(X), right, atol=1e-3 * np.abs(right).max())
    return Path(out, "network.so").read_bytes()


@pytest.fixture
def derived(monkeypatch):
    """The names of the sketches that have been derived."""
    names, sketch = [], CpuRules.sketch

    def noting(rules):
        names.append((found := sketch(rules)).name)
        return found

    monkeypatch.setattr(CpuRules, "sketch", noting)
    return names


def test_few_sketches_are_derived_until_a_search_goes_on(derived):
    for layer in part_of(network_file()).layers:
        Space.of(layer.task, AVX2)
    every, derived[:] = [*derived], []
    tuned("net.onnx", "first")
    assert len(derived) < len(every) / 2 and any("winograd" in name for name in derived)
    assert "direct/fused/rows" not in derived


@pytest.mark.slow
def test_a_longer_search_reaches_every_sketch(derived):
    tuned(network_file(), "run", trials=130)
    assert "direct/fused/rows" in derived and len(records("run")) >= 130


def test_a_later_run_derives_and_builds_nothing_even_for_other_weights(cache, derived, monkeypatch):
    first = tuned(network_file(), "first")
    derived.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Builders, "start", None)
        assert tuned(network_file(-2, "other.onnx"), "second") == first and not derived
    for at, path in enumerate(cache.iterdir()):
        path.write_bytes(path.read_bytes()[:-1] if at % 2 else b"")
    assert tuned("net.onnx", "third") == first and derived


def test_a_cached_choice_is_not_taken_where_the_options_forbid_it(cache):
    wide = "(float[1,64,24,24] x) => (float[] y) { a = Conv<pads=[1,1,1,1]>(x, w) y = Conv(a, w) }"
    path = saved(model_of(wide, w=(64, 64, 3, 3)))
    for out, winograd in (("with", True), ("without", False)):
        tuner.autotune(path, trials=0, out=out, store=None, winograd=winograd)
        assert ("winograd" in Path(out, "report.html").read_text()) == winograd


def test_a_choice_that_follows_a_failure_is_not_cached(cache, monkeypatch):
    path = saved(model_of("(float[40,64] x) => (float[] y) { y = MatMul(x, w) }", w=(64, 96)))
    measure, measured = CpuDevice.measure, []

    def late_at_first(device, programs, *more):
        measured.extend(programs)
        if programs and len(measured) == 1:
            return iter([(0, Outcome(Status.TIMEOUT, Source.MEASURED))])
        return measure(device, programs, *more)

    monkeypatch.setattr(CpuDevice, "measure", late_at_first)
    for out in ("first", "second", "third"):
        tuner.autotune(path, trials=0, out=out, store=None)
    assert len(measured) == 3 and measured[0] == measured[2] != measured[1]


def test_the_likeliest_tile_that_does_no_harm_is_likely():
    workload = parse_spec("conv2d:h=56,w=56,ci=64,co=64")
    for barred, is_likely in ((), False), (("winograd4", "winograd6"), True):
        recipes = LazySpace(workload, AVX2, RuleOptions(True, True, frozenset(barred))).recipes
        assert any(r.is_likely for r in recipes if r.family == "winograd2") == is_likely


def test_a_new_process_needs_neither_torch_nor_tvm_and_then_no_worker(cache):
    source = f"""
import json, subprocess, sys, tuner
started, start = [], subprocess.Popen.__init__
def noting(self, words, *more, **named):
    started.append(str(words))
    start(self, words, *more, **named)
subprocess.Popen.__init__ = noting
tuner.autotune({str(network_file())!r}, trials=0, out="run", store=None)
print(json.dumps([[*{{"torch", "tvm"}} & {{*sys.modules}}], sum("serve.py" in s for s in started)]))
"""
    (imported, workers), later = (json.loads(python(source)) for _ in range(2))
    assert not imported and workers and later == [[], 0]


def test_the_very_same_network_is_checked_on_its_examples_only(cache, monkeypatch):
    drawn, draw = [], CheckInputs.__iter__
    monkeypatch.setattr(CheckInputs, "__iter__", lambda self: drawn.append(1) or draw(self))
    for out, scale, seed, is_new in (
        ("a", 1, 0, 1),
        ("b", 1, 0, 0),
        ("c", 2, 0, 1),
        ("d", 2, 1, 1),
    ):
        drawn.clear()
        tuned(network_file(scale), out, seed=seed)
        assert len(drawn) == is_new
    monkeypatch.setattr(Library, "pack", lambda *_: None)
    with pytest.raises(TuningError, match="on the example input"):
        tuned(network_file(), "e")


def test_times_are_recalled_only_if_they_were_steady_wins_and_are_said_to_be(cache, monkeypatch):
    def recalled(out, ours_us, theirs_us):
        monkeypatch.setattr(linked, "_timed", lambda *_: ((ours_us,), [250.0] * 4))
        monkeypatch.setattr(NetworkRun, "_compare", lambda *_: [theirs_us, ours_us])
        tuned("net.onnx", out)
        return Path(out, "report.html").read_text().count("by an earlier run")

    assert len(part_of(network_file()).layers) == 4
    runs = ("slow", 9000, 2000), ("steady", 1000, 2000), ("again", 9000, 2000)
    assert [*starmap(recalled, runs)] == [0, 0, 3]


def test_a_layers_weights_are_cold_for_the_model_and_in_its_records():
    text = "(float[4,512] x) => (float[] y) { y = MatMul(x, w) }"
    (layer,) = part_of(saved(model_of(text, w=(512, 512)))).layers
    space = Space.of(layer.task, AVX2)
    line = record_of(space, space.default, timed(1.0)).to_json()
    cold, warm = (
        Record.of(json.loads(each)).tree for each in (line, line.replace(',"cold":true', ""))
    )
    marked = {a.buffer for statement in cold.statements for a in statement.accesses if a.cold}
    assert len(marked) == 1 and marked.pop().startswith("w") and cold == warm
    for name in ("untrained", "pretrained"):
        model = open_model(name, AVX2, 0)
        scores = model.predict(model.features(paths_of_trees([cold, warm]), 2, AVX2))
        assert scores[0] < scores[1]


def test_a_layer_takes_its_twins_choice_but_not_that_of_one_with_another_stride(monkeypatch):
    text = """(float[1,32,24,24] x) => (float[] y) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) b = Conv<pads=[1,1,1,1]>(a, w) c = Relu(b)
        d = Conv<pads=[1,1,1,1]>(c, w) e = Conv(d, v) y = GlobalAveragePool(e)
    }"""
    found, first_round = [], scheduler.first_round
    monkeypatch.setattr(scheduler, "first_round", lambda t, b: found.extend(t) or first_round(t, b))
    path = saved(model_of(text, w=(32, 32, 3, 3), v=(8, 32, 1, 1)))
    tuner.autotune(path, trials=0, out="run", store=None)
    tasks = [task for task in found if task.spec.startswith("layer.conv")]
    assert sorted(len(task.twins) for task in tasks) == [1, 2, 2]
    assert len({(t.winner.sketch.name, t.winner.values) for t in tasks if t.twins[1:]}) == 1
