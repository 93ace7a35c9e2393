"""A target is added in one file, and nothing outside the targets' own code knows of their kinds."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nltsp
import tuner
from nltsp.codec import encode
from nltsp.cost.priors.gpu import GpuPrior
from nltsp.cost.priors.kinds import prior_of
from nltsp.ir.chips.kinds import KINDS
from nltsp.records.record import Record
from tests.support.runs import ROOT, command_here, normal, python, records, report_here
from tuner.backends.kinds import backend_of
from tuner.backends.targets import resolve_target

SPEC = "matmul:m=8,n=6,k=5"
ENTRY_POINTS = """
[nltsp.backends]
toy = tests.support.toy:ToyBackend
broken = tests.support.toy:Missing
[nltsp.priors]
wide = nltsp.cost.priors.gpu:GpuPrior
"""
# What may know of kinds: each target's own folders, and the tables that lead to them.
ALLOWED = re.compile(
    r".*/(cpu|gpu|ascend|triton|chips|priors)/.*|.*/kinds\.py|measure/workers/routes\.py"
    r"|nltsp/cost/tvm_target\.py"  # It translates TVM's kinds into ours.
    r"|tuner/training/api\.py"  # Training steps are fused for Ascend alone.
)


@pytest.fixture
def toy_package(tmp_path, monkeypatch):
    """What pip would leave of a package that declares the toy."""
    (info := tmp_path / "site" / "toy-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)
    yield
    backend_of.cache_clear()
    prior_of.cache_clear()


def test_a_toy_target_is_tuned_exported_and_loaded(toy_package):
    x, w = normal(8, 5), normal(5, 6)
    tuned = tuner.autotune(SPEC, "toy", trials=6, out="run", store="store")
    assert (tuned.source, tuned.verified, tuned.path.name) == ("measured", "device", "kernel.toy")
    for result in tuned(x, w), tuner.load("run").prepare(w)(x, out=np.empty((8, 6), "float32")):
        np.testing.assert_allclose(result, x @ w, atol=1e-5)
    found = records("run")
    assert len({str(record.decisions) for record in found if record.latency_us}) == 6
    assert {record.target for record in found} == {resolve_target("toy")}
    scores = nltsp.Scorer(encode(found[0].target)).score(record.tree for record in found)
    assert len({*scores}) > 1


def test_the_command_tunes_for_a_toy_and_resumes_from_its_records(toy_package):
    words = "--workload", SPEC, "--target", "toy:two", "--out", "run"
    first = report_here(*words, "--trials", 3)
    assert (first["target"], first["trials"], first["failed"]) == ("toy:two", 3, 0)
    again = command_here(*words, "--trials", 2)
    assert again.returncode == 0 and "checked on the device" in again.stdout, again.stderr
    assert len({str(record.decisions) for record in records("run")}) == 5
    # Without the package, its records are still read, and its kernel is refused with the reason.
    said = python(
        "import nltsp, pathlib, tuner\n"
        "from nltsp.records.log import RecordLog\n"
        "print(len(RecordLog(pathlib.Path('run/records.jsonl')).read()))\n"
        "try: tuner.load('run')\n"
        "except nltsp.InputError as error: print(error)"
    )
    assert said.startswith("5\ncannot load the kernel in run: unknown target 'toy'")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tou"}, "Did you mean 'toy'"),
        ({"target": "broken"}, "tests.support.toy:Missing, cannot be imported"),
        ({"bundle": "b.zip"}, "--bundle does not go with the TOY target"),
        ({"threads": 2}, "Leave it out for toy"),
        ({"cluster": "auto"}, "and not for toy"),
        ({"rpc": "127.0.0.1:1/key"}, "does not go with --target toy"),
    ],
)
def test_what_a_backend_lacks_is_refused_by_name(options, message, toy_package):
    with pytest.raises(nltsp.InputError, match=message):
        tuner.autotune(SPEC, **{"target": "toy", "trials": 1, "store": None} | options)


def test_a_package_may_bring_a_prior_and_need_not(toy_package):
    assert isinstance(prior_of("wide"), GpuPrior)
    assert prior_of("toy").pretrained is None and prior_of("cpu").pretrained == "cpu"


def test_a_backend_names_the_intrinsics_of_a_chip():
    targets = map(resolve_target, ["cuda:sm_80", "rocm:gfx90a", "rocm:gfx906"])
    assert [backend_of(t.kind).intrinsics(t) for t in targets] == [("MMA",), ("MFMA",), ("DOT2",)]


def test_features_do_not_orphan_the_records_that_lack_them():
    line = (ROOT / "tests/samples/records-1.jsonl").read_text().splitlines()[0]
    old = Record.of(json.loads(line))
    new = replace(old, target=replace(old.target, features=("vnni",)))
    assert old.target.features == () and old.target.identity == new.target.identity
    assert Record.of(json.loads(new.to_json())) == new


def branches(source):
    """The lines that test for a kind of target, key a table by one, or import one's backend."""

    def is_kind(node):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(is_kind, node.elts))
        return isinstance(node, ast.Constant) and node.value in KINDS

    def is_branch(node):
        match node:
            case ast.Compare(left=ast.Attribute(attr="type")):  # of a torch.device
                return False
            case ast.Compare():
                return any(map(is_kind, [node.left, *node.comparators]))
            case ast.Dict(keys=listed) | ast.Tuple(elts=listed) | ast.List(elts=listed):
                return sum(map(is_kind, listed)) > (not isinstance(node, ast.Dict))
            case ast.MatchValue(value=value):
                return is_kind(value)
            case ast.Subscript(slice=ast.Attribute(attr="kind") as key):
                return ast.unparse(key).endswith("target.kind")
            case ast.Attribute():  # A torch.Tensor has is_cpu and is_cuda.
                flags = r"(\.is_(gpu|npu|rocm|ascend)|(target|backend)\.is_(cpu|cuda))$"
                return bool(re.search(flags, ast.unparse(node)))
            case ast.ImportFrom(module=str(module)):
                return bool(re.search(r"\.(cpu|gpu|ascend)\.(backend|kind)$", module))
        return False

    return [node.lineno for node in ast.walk(ast.parse(source)) if is_branch(node)]


@pytest.mark.parametrize(
    "line",
    [
        "target.kind == 'cpu'",
        "kind not in ('cuda', 'rocm')",
        "options.target.is_gpu",
        "NAMES = {'ascend': 1}",
        "NAMES[request.target.kind]",
        "from tuner.backends.gpu.backend import GpuBackend",
    ],
)
def test_the_scan_sees_a_branch(line):
    assert branches(line)


def test_nothing_else_branches_on_the_kind_of_a_target():
    files = [p for top in ("nltsp", "measure", "tuner") for p in (ROOT / top).rglob("*.py")]
    names = [name for p in files if not ALLOWED.fullmatch(name := str(p.relative_to(ROOT)))]
    found = [f"{name}:{at}" for name in names for at in branches(Path(ROOT, name).read_text())]
    assert len(names) > 100 and not found, "move what differs into a Backend or a DeviceKind"
