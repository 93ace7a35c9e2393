"""Each parser, with all that is done with what it accepts. Only `InputError` may come out.

They work in the current folder.
"""

import contextlib
import gzip
import io
import json
import logging
import random
import shutil
import warnings
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import numpy as np

import tuner
from measure import run
from measure.rpc import tracker
from measure.workers.bundle import results_path
from measure.workers.discovery import Devices
from nltsp import Scorer
from nltsp.codec import encode
from nltsp.cost.metrics import summary
from nltsp.cost.models.files import PRETRAINED, load_model
from nltsp.errors import InputError
from nltsp.outcome import Source
from nltsp.records.log import RecordLog
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from nltsp.records.tasks import learn, tasks_of
from nltsp.runtime.gpu.launches import plan_in
from tests.support import logs
from tests.support.fuzzing.mutations import Mutator
from tests.support.programs import space_of
from tests.support.records import record_of, some_records, timed
from tests.support.runs import ROOT, SAMPLES
from tuner.artifacts.manifest import Manifest
from tuner.artifacts.network_files import read_listing
from tuner.backends.kinds import backend_of
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.graph.memory.goal import parse_size
from tuner.importers.shapes import input_shapes, parse_shapes
from tuner.search import store
from tuner.search.history import History
from tuner.session.network.folder import open_folder
from tuner.session.network.identity import NetworkFile
from tuner.session.setup import network_file
from tuner.workloads.spec import OPERATORS, parse_spec

PARSERS = (
    *("spec", "space", "target", "rpc", "input_shape", "max_memory"),
    *("tree", "records", "ansor", "metaschedule", "bundle", "results"),
    *("kernel", "launches", "network", "tasks", "model", "xgboost"),
)
# These need Ray, and the public logs.
MORE_PARSERS = ("cluster",) * bool(find_spec("ray")) + ("old_metaschedule",) * logs.PUBLIC.exists()
_TARGETS = ["cpu", "cpu:sse4", "cuda:sm_80", "rocm:gfx90a", "ascend:910B1"]
_MEMORY_BYTES = 16 << 30
_loaded_once = cache(load_model)


class Fuzzer:
    def case(self, parser, seed):
        """Whether the input was read, as opposed to refused or skipped."""
        self.rng = random.Random(f"{parser} {seed}")
        self.mutator = Mutator(self.rng)
        shutil.rmtree("case", ignore_errors=True)
        Path("case").mkdir()
        logging.disable(logging.WARNING)
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                return getattr(self, parser)() is not False
        except InputError:
            return False
        finally:
            logging.disable(logging.NOTSET)

    def spec(self, dtype="float32"):
        text = self._text(self._specs)
        if network_file(text):
            return False
        workload = parse_spec(text, dtype, _MEMORY_BYTES)
        assert parse_spec(workload.spec).spec == workload.spec
        return workload

    def space(self):
        """What is derived from a SPEC must make a record that reads back."""
        target = resolve_target(self.rng.choice(_TARGETS))
        if not (workload := self.spec(backend_of(target.kind).default_dtype)):
            return False
        space = Space.of(workload, target)
        record = record_of(space, space.default, timed(1.0))
        assert Record.of(json.loads(record.to_json())) == record
        return self._learn([record], self._pretrained(target.kind))

    def target(self):
        resolve_target(self._text(_TARGETS)).check()

    def rpc(self):
        address, key = tracker.parse(self._text(["127.0.0.1:9190/pi5", "[::1]:9190/a-b"]))
        assert tracker.parse(f"{address}/{key}") == (address, key)

    def cluster(self):
        """As text only: nothing is reached."""
        from measure.cluster.backend import _checked

        address = _checked(self._text(["ray://127.0.0.1:10001", "ray://[::1]:10001", "auto"]))
        assert address == "auto" or (urlsplit(address).hostname and urlsplit(address).port)

    def tree(self):
        tree = self.mutator.some(self.mutator.value, encode(self.rng.choice(self._records).tree))
        assert np.isfinite(self._scorer.score([tree])).all()

    def input_shape(self):
        text = self._text(["x=1,3,224,224", "x=2x3x8x8 mask=[2, 8]", "batch=1,side=128", "1,3,4,4"])
        input_shapes(
            {"x": ["batch", 3, "side", "side"], "mask": ["batch", "side"]}, parse_shapes(text)
        )

    def max_memory(self):
        given = self._text(["8MiB", "1.5 MB", "4096", ".5g"])
        assert parse_size(self.rng.choice([given] * 9 + [self.mutator.value(4096)])) > 0

    def records(self):
        sample = self.rng.choice(self._record_files)
        log = RecordLog(self._write("records.jsonl", self.mutator.lines(sample)))
        found = log.read()
        self._assert_kept(sample, log.path.read_bytes(), found)
        for record in found:
            assert Record.of(json.loads(record.to_json())) == record
            f"{record.tree} {record.workload} {record.outcome.reason}".encode()
        History(self._space, Source.MEASURED, [], found).best(4)
        store.similar(Path("case"), space_of("matmul:m=16,n=32,k=32"), Source.MEASURED)
        return self._train()

    def ansor(self):
        self._write("log.json", self.mutator.lines(self.rng.choice(self._ansor_files)))
        return self._train(logs.functions())

    def old_metaschedule(self):
        folder = logs.PUBLIC / "metaschedule" / "cpu-reduce"
        return self.metaschedule({path.name: _head(path, 2) for path in sorted(folder.iterdir())})

    def metaschedule(self, files=None):
        files = files or self._database
        name = self.rng.choice([*files])
        for each, content in (files | {name: self.mutator.lines(files[name])}).items():
            self._write(each, content)
        return self._train()

    def bundle(self):
        names = ["bundle.json"] * 3 + ["job0/job.json", "job0/arrays.npz"]
        self._run_bundle(self.mutator.zip(self._bundle, [self.rng.choice(names)]))

    def results(self):
        path = self._write("job.results.jsonl", self.mutator.lines(self._record_files[0]))
        before = len(RecordLog(path).read())
        measured = self._run_bundle(self._bundle)
        assert len(RecordLog(path).read()) >= before + measured

    def kernel(self):
        sample = SAMPLES / f"kernel-1-{self.rng.choice(['cpu', 'cpu', 'cuda', 'ascend'])}"
        manifest = Manifest.read(sample)
        shutil.copytree(sample, "case", dirs_exist_ok=True)
        self._change("kernel.json")
        kernel = tuner.load("case")
        f"{kernel} {kernel.path} {kernel.source}".encode()
        if manifest.interface:
            x, w = (np.ones(tensor.shape, tensor.dtype) for tensor in manifest.inputs)
            assert (kernel(x, w) == x @ w).all() and (kernel.prepare(w)(x) == x @ w).all()

    def launches(self):
        source = (SAMPLES / "kernel-1-cuda" / "kernel.cu").read_bytes()
        start = source.index(b"launches: ") + len("launches: ")
        end = source.index(b" */", start)
        source = source[:start] + self.mutator.document(source[start:end]) + source[end:]
        try:
            plan = plan_in(source.decode(errors="replace"))
        except ValueError:
            return False
        sizes = {each.name: each.size_bytes for each in plan.arrays}
        assert all(sizes[name] >= 0 for each in plan.calls for name, _ in each.arguments)
        assert all(0 < each.blocks < 1 << 32 > each.threads > 0 for each in plan.calls)
        return True

    def network(self):
        shutil.copytree(SAMPLES / "network-1", "case", dirs_exist_ok=True)
        self._change(self.rng.choice(["network.json"] * 8 + ["network.so", "weights.bin"]))
        network, x = tuner.load("case"), np.ones((4, 6), "float32")
        assert f"{network} {network.inputs}".encode() and network.peak_bytes > 0
        assert (network(x) == self._network(x)).all()

    def tasks(self):
        shutil.copytree(sample := SAMPLES / "network-2-tasks", "case", dirs_exist_ok=True)
        self._change("tasks.json")
        self._write("records.jsonl", b"")
        setup = SimpleNamespace(
            out=Path("case"), backend=backend_of("cuda"), store=None, bundle=None
        )
        setup.files_of_others = lambda names: []
        listed = read_listing(sample)
        file = NetworkFile(Path("net.onnx").absolute(), listed.layers, listed.origin.weights)
        open_folder(setup, [SimpleNamespace(layers=[], specs=[])], file)

    def xgboost(self):
        return self.model(SAMPLES / "model-1-xgboost.npz")

    def model(self, sample=SAMPLES / "model-1.npz"):
        path = self._write("model.npz", self.mutator.zip(sample.read_bytes()))
        return self._learn(self._records, load_model(path, 0), adapts=True)

    def _assert_kept(self, sample, damaged, found):
        """Each line that is still whole gives its record."""
        whole = set(sample.splitlines()) & set(damaged.split(b"\n"))
        assert all(Record.of(json.loads(line)) in found for line in whole)

    def _text(self, samples):
        return self.mutator.some(self.mutator.text, self.rng.choice(samples))

    def _write(self, name, content):
        (path := Path("case", name)).write_bytes(content)
        return path

    def _change(self, name):
        self._write(name, self.mutator.document(Path("case", name).read_bytes()))

    def _train(self, workloads=None):
        records = [*read_records([Path("case")], counts := RecordCounts(), workloads)]
        " ".join(counts.warnings()).encode()
        if records:
            adapts = self.rng.random() < 0.1
            self._learn(records, self._pretrained("cpu", adapts), adapts)
        return not counts.damaged

    def _learn(self, records, model, adapts=False):
        if adapts:
            learn(model, records)
        rankings = [model.ranking(model.examples(task)) for task in tasks_of(records)]
        assert all(np.isfinite(each.scores).all() for each in rankings)
        json.dumps(rankings and summary(rankings), allow_nan=False)

    def _pretrained(self, kind, fresh=False):
        return (load_model if fresh else _loaded_once)(
            PRETRAINED / f"{'cuda' if kind == 'rocm' else kind}.npz", 0
        )

    def _run_bundle(self, content):
        """Up to the device, where a candidate's faults are its outcome. Returns how many ran."""
        path, sent = self._write("job.zip", content), []

        def measure(job, sources, launches):
            assert job.resolve().is_relative_to(Path("case").resolve()), job
            sent.extend(sources)
            return [(at, timed(1.0)) for at in range(len(sources))]

        devices = Devices("python", "ascend", "Ascend910B3", 1, Source.MEASURED)
        workers = SimpleNamespace(measure=measure, close=lambda: None)
        with (
            mock.patch.object(Devices, "find", return_value=devices),
            mock.patch.object(run, "Workers", return_value=workers),
            mock.patch("tempfile.tempdir", str(Path("case").absolute())),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            run.run(path, results_path(path), "python", None, False)
        assert {each.name for each in Path("case").iterdir()} == {"job.zip", "job.results.jsonl"}
        return len(sent)

    @cached_property
    def _specs(self):
        more = ["conv2d:bias=1,act=relu,layout=nchw,dtype=fp16,groups=2", "matmul:m=1..4096"]
        return [parse_spec(name).spec for name in OPERATORS] + more

    @cached_property
    def _space(self):
        return space_of("matmul:m=32,n=32,k=32")

    @cached_property
    def _records(self):
        return some_records(4)

    @cached_property
    def _record_files(self):
        found = [(SAMPLES / "records-1.jsonl").read_bytes()]
        for space in self._space, space_of("conv2d:h=8,w=8", resolve_target("cuda")):
            records = [record_of(space, space.default, timed(9.0 + n), at=n) for n in range(4)]
            found.append("".join(f"{each.to_json()}\n" for each in records).encode())
        for name in "ascend", "cpu", "metaschedule":
            found.append(_head(max((ROOT / "datasets" / name).rglob("conv2d*d*.jsonl.gz"))))
        return found

    @cached_property
    def _ansor_files(self):
        return [
            "".join(logs.ansor_line(key, steps, seconds) for seconds in (0.001, 0.002)).encode()
            for key, steps in [*logs.ANSOR_PROGRAMS, (logs.DENSE, logs.FACTORED)]
        ]

    @cached_property
    def _database(self):
        logs.database()
        return {path.name: path.read_bytes() for path in sorted(Path("db").iterdir())}

    @cached_property
    def _scorer(self):
        return Scorer(encode(self._space.target))

    @cached_property
    def _bundle(self):
        return (SAMPLES / "bundle-1.zip").read_bytes()

    @cached_property
    def _network(self):
        return tuner.load(SAMPLES / "network-1")


def _head(path, lines=4):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return b"".join(content.splitlines(keepends=True)[:lines])
