"""The two sets that models are compared on, and their folds."""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from sklearn.model_selection import GroupKFold
from tvm import s_tir

from nltsp.codegen.cpu.tir import module
from nltsp.cost.features import Features
from nltsp.cost.tasks import TimedTrees
from nltsp.cost.tvm_target import times_us
from nltsp.ir.nest import Nest
from nltsp.lines import Line, lines_of
from nltsp.records.logs.metaschedule import Database
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from nltsp.records.tasks import tasks_of
from scripts.bench.metaschedule import peer
from scripts.bench.model import per_store
from scripts.collect import DATASETS, HALVES
from scripts.data import public_logs
from tuner.backends.space import Space
from tuner.workloads.spec import parse_spec


@dataclass(frozen=True, eq=False)
class Sample:
    """One task of a set. Tasks of one `group` stay in one fold. The first `drawn` are random."""

    task: TimedTrees
    group: str
    stores: Callable[[], Features]
    drawn: int = 0
    machine: str = ""


# What is trained on, and what is held out.
Fold = tuple[list[Sample], list[Sample]]


def cpu(keep: Path, split: str, name: str = "cpu") -> list[Sample]:
    samples = []
    for path in sorted((DATASETS / name / split).glob(f"*/*/*.{HALVES[0]}.jsonl.gz")):
        machine, network = path.parts[-3:-1]
        paths = [path.with_name(path.name.replace(HALVES[0], half)) for half in HALVES]
        drawn, searched = ([*read_records([each], RecordCounts())] for each in paths)
        stores = functools.partial(
            per_store.features,
            functools.partial(_schedules, paths),
            peer.target(),
            keep / "stores" / f"{machine}-{path.name}.npz",
        )
        (task,) = tasks_of(drawn + searched)
        samples.append(Sample(task, network, functools.cache(stores), len(drawn), machine))
    return samples


def _schedules(paths: list[Path]) -> Iterator[Any]:
    """The records' programs as TVM schedules, without the untimed packing of weights."""
    records: list[Record] = [*read_records(paths, RecordCounts())]
    space = Space.of(parse_spec(records[0].workload), records[0].target)
    for candidate in map(space.rebuild, records):
        if not (candidate and isinstance(nest := candidate.program, Nest)):
            raise SystemExit(f"The rules have changed since {paths[0]}. Collect the set again.")
        shapes = [tuple(map(int, buffer.shape)) for buffer in nest.inputs + nest.outputs]
        yield s_tir.Schedule(module(Nest(nest.inputs, nest.outputs, (), nest.body), shapes))


def a100(arguments: argparse.Namespace) -> list[Sample]:
    """The A100 set. Tasks with the same shapes of input, weights and output are in one group."""
    folder, valid = arguments.public_logs / public_logs.A100, dict[int, list[Any]]()
    tasks = public_logs.tasks(arguments, public_logs.A100)
    database = Database(_lines(folder / "database_workload.json.gz"))
    for line in _lines(folder / "database_tuning_record.json.gz"):
        number, (trace, seconds, _, tensors) = line.value()
        if times_us(seconds):
            valid.setdefault(number, []).append((trace, tensors))
    target, samples = tvm.target.Target("nvidia/nvidia-a100"), []
    for task, (number, records) in zip(tasks, valid.items(), strict=True):
        assert len(task) == len(records)
        traces, tensors = [trace for trace, _ in records], records[0][1]
        schedules = functools.partial(map, functools.partial(database.replay, number), traces)
        path = arguments.keep / "stores" / f"a100-{number}.npz"
        stores = functools.partial(per_store.features, schedules, target, path)
        samples.append(Sample(task, str([*tensors[:2], tensors[-1]]), functools.cache(stores)))
    return samples


def _lines(path: Path) -> list[Line]:
    with path.open("rb") as file:
        return [*lines_of(file, 1 << 30)]


def folds(samples: list[Sample], count: int, seed: int) -> list[Fold]:
    splitter = GroupKFold(count, shuffle=True, random_state=seed)
    places = splitter.split(samples, groups=[sample.group for sample in samples])
    return [([samples[at] for at in kept], [samples[at] for at in held]) for kept, held in places]
