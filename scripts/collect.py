"""Collect the datasets. Run it again, and it goes on where it stopped.

    python scripts/collect.py cpu --machine NAME [--chip avx512] [--minutes 20] [NETWORK ...]
    python scripts/collect.py layers --machine NAME [--chip avx2] [--minutes 20] [NETWORK ...]
    python scripts/collect.py repeat --machine NAME
    python scripts/collect.py metaschedule --machine NAME
    python scripts/collect.py ascend
    python scripts/collect.py cpu --machine NAME --cluster auto [--cluster-device TEXT]

Half of a task's candidates are drawn at random, and half are what a search from an untrained model
tries. On the CPU they are then all timed again together, so run nothing else meanwhile. Tasks take
the machine's vector widths in turn, the widest twice as often, unless --chip names one. `repeat`
builds and times the machine's held-out records once more, which shows the noise. `metaschedule`
times programs of MetaSchedule's own space, which is what the plug-in must rank. On a cluster, one
vector width is used, and each task's last timing is on a single node. `layers` takes the tasks of
whole networks, with cold weights, and searches with the pretrained model. It needs the extra
`bench`.
"""

import argparse
import itertools
import json
import math
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # It is run by its path.

from measure.ascend import tools
from measure.cluster.device import CpuClusterDevice
from measure.cpu.device import CpuDevice, CpuDevices
from measure.cpu.workers import CpuWorkers
from measure.device import Device, DeviceSettings, RemoteBackend
from nltsp.cost.models.files import open_model
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import CHIPS, runnable_chips
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from nltsp.scratch import scratch_folder
from nltsp.terminal import carry_out
from scripts.bench.metaschedule import peer
from scripts.data import metaschedule_survey, networks
from scripts.data.sampling import drawn, write
from tuner.backends.kinds import backend_of
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search
from tuner.session.network.linked import MAX_COLD_BYTES
from tuner.session.options import Options
from tuner.session.setup import open_remote
from tuner.session.winograd.repair import with_a_repair
from tuner.workloads.spec import parse_spec

DATASETS = Path(__file__).parents[1] / "datasets"
HALVES = ("random", "searched")
_EACH_HALF = {"cpu": 104, "ascend": 64}
_ROUNDS = 12
# A network's layer has fewer records, and most are a search's, so that there can be more layers.
_OF_A_LAYER, _ROUNDS_OF_A_LAYER = (12, 42), 9

Halves = tuple[list[Record], list[Record]]


def collect(space: Space, remote: RemoteBackend | None = None) -> Halves:
    target, problem = space.target, space.workload.problem
    with scratch_folder() as folder, ExitStack() as stack:
        if remote:
            devices = remote.open([problem], DeviceSettings(folder))
        else:
            devices = backend_of(target.kind).devices([problem], target, DeviceSettings(folder))
        device, count = stack.enter_context(closing(devices)).device(0), _EACH_HALF[target.kind]
        return _halves(space, device, "untrained", (count, count), _ROUNDS)


def _halves(
    space: Space, device: Device[Any], model: str, counts: tuple[int, int], rounds: int
) -> Halves:
    """The records of so many random candidates, and of so many that a search tries."""
    (to_draw, to_search), seed = counts, zlib.crc32(space.workload.spec.encode())
    history = History(space, device.source, [])
    ranker = Ranker(open_model(model, space.target, seed), space.target)
    Search(space, ranker, device, history, Budget(trials=to_search), seed).run()
    lots = drawn(space, 2 * to_draw, np.random.default_rng(seed))
    lots = [each for each in lots if each.key not in history.tried][:to_draw]
    if isinstance(device, CpuDevice | CpuClusterDevice):
        again = [*history.best(to_search), *lots]
        outcomes = device.survey([each.program for each in again], rounds, seed)
        records = list(map(history.record, again, outcomes))
        return records[len(again) - len(lots) :], records[: len(again) - len(lots)]
    found = device.measure([each.program for each in lots], history.best_us, math.inf)
    return [history.record(lots[at], outcome) for at, outcome in found], history.records


def collect_layers(arguments: argparse.Namespace) -> None:
    """Time layers of whole networks, with their weights as cold as they are there."""
    from scripts.data import layers as of_networks  # It imports transformers.

    target, waiting = resolve_target(f"cpu:{arguments.chip or ''}"), []
    for layer in of_networks.layers(arguments.keep, target):
        folder = DATASETS / "layers" / layer.split / arguments.machine / layer.network
        name = re.sub(r"\W+", "-", layer.workload.label.replace("×", "x"))
        paths = [folder / f"{name}.{half}.jsonl.gz" for half in HALVES]
        if not paths[-1].exists() and layer.network in (arguments.networks or [layer.network]):
            waiting.append((layer.workload, paths))
    problems, end = [w.problem for w, _ in waiting], time.monotonic() + 60 * arguments.minutes
    with scratch_folder() as scratch:
        settings = DeviceSettings(scratch, cold_bytes=MAX_COLD_BYTES)
        with closing(CpuDevices(CpuWorkers(problems, target, settings))) as devices:
            for at, (workload, paths) in enumerate(waiting):
                if (start := time.monotonic()) > end:
                    break
                space, device = with_a_repair(Space.of(workload, target)), devices.device(at)
                found = _halves(space, device, "pretrained", _OF_A_LAYER, _ROUNDS_OF_A_LAYER)
                _keep(found, paths, start)
                device.forget()


def _keep(found: Sequence[list[Record]], paths: Sequence[Path], start: float) -> None:
    for records, path in zip(found, paths, strict=True):
        if records:  # A search may use up a small space.
            write(records, path)
    valid = sum(bool(record.latency_us) for records in found for record in records)
    name = f"{paths[0].parent.name} {paths[0].name.partition('.')[0]}"
    print(f"{name}: {valid} in {time.monotonic() - start:.0f} s", flush=True)


def repeat_path(machine: str) -> Path:
    return DATASETS / "cpu" / f"repeat-{machine}.times"


def repeat(machine: str) -> None:
    path = repeat_path(machine)
    known = json.loads(path.read_text()) if path.exists() else {}
    for searched in sorted(DATASETS.glob(f"cpu/held-out/{machine}/*/*.searched.jsonl.gz")):
        paths = [searched.with_name(searched.name.replace(HALVES[1], half)) for half in HALVES]
        records = [*read_records(paths, RecordCounts())]
        workload, target = parse_spec(records[0].workload), records[0].target
        if workload.spec in known:
            continue
        candidates = [*map(Space.of(workload, target).rebuild, records)]
        programs = [candidate.program for candidate in candidates if candidate]
        if target.identity != resolve_target(str(target)).identity or None in candidates:
            raise SystemExit(f"{searched} is of another machine, or of other rules.")
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(
                CpuDevice(CpuWorkers([workload.problem], target, DeviceSettings(Path(folder), 1)))
            ) as device,
        ):
            outcomes = device.survey(programs, _ROUNDS, seed=1)
        known[workload.spec] = [outcome.latency_us for outcome in outcomes]
        path.write_text(json.dumps(known, separators=(",", ":")) + "\n")


def layers(kind: str, machine: str) -> Iterator[tuple[str, Path, str]]:
    """Each layer's network, folder and SPEC. Networks alternate, so any prefix is a fair sample."""
    columns = [
        [(name, DATASETS / kind / split / machine / name, spec) for spec in specs]
        for split, group in (("held-out", networks.HELD_OUT), ("training", networks.TRAINING))
        for name, specs in group.items()
    ]
    found = [each for row in itertools.zip_longest(*columns) for each in row if each]
    if kind == "metaschedule":
        found = [e for e in found if e[2].partition(":")[0] in peer.OPERATORS]
    yield from found if kind != "ascend" else [e for e in found if "transpose" not in e[2]]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python scripts/collect.py",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("kind", choices=[*_EACH_HALF, "layers", "metaschedule", "repeat"])
    parser.add_argument("networks", nargs="*", metavar="NETWORK")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="start no task after this many minutes"
    )
    parser.add_argument("--machine", default="", help="a name for this CPU, such as zen3")
    parser.add_argument("--chip", choices=CHIPS, help="the one vector width to use")
    parser.add_argument(
        "--keep", type=Path, default=Path("runs/networks"), help="where to keep networks' files"
    )
    parser.add_argument("--cluster", metavar="ray://HOST:PORT|auto")
    parser.add_argument("--cluster-device", metavar="TEXT")
    sys.exit(carry_out(parser, None, run))


def run(arguments: argparse.Namespace) -> int:
    if (arguments.kind == "ascend") == bool(arguments.machine):
        raise InputError("give --machine for the CPU, and only for the CPU.")
    if arguments.cluster and arguments.kind != "cpu":
        raise InputError(f"--cluster collects for cpu only. Leave it out for {arguments.kind}.")
    if arguments.kind == "repeat":
        repeat(arguments.machine)
        return 0
    if arguments.kind == "layers":
        collect_layers(arguments)
        return 0
    target = f"cpu:{arguments.chip or ''}"
    options = Options(target, cluster=arguments.cluster, cluster_device=arguments.cluster_device)
    with open_remote(options) as remote:
        collect_all(arguments, remote)
    return 0


def collect_all(arguments: argparse.Namespace, remote: RemoteBackend | None) -> None:
    kind, end = arguments.kind, time.monotonic() + 60 * arguments.minutes
    if kind == "ascend":
        tools.find()
    chips = [arguments.chip] if arguments.chip else runnable_chips()
    targets = [f"cpu:{chip}" for chip in chips] if kind != "ascend" else [kind]
    turns = itertools.cycle([targets[0], *targets])
    for (network, folder, spec), target in zip(
        layers(kind, arguments.machine), turns, strict=False
    ):
        workload, start = (
            parse_spec(spec, backend_of(target.partition(":")[0]).default_dtype),
            time.monotonic(),
        )
        parts = [kind] if kind == "metaschedule" else HALVES
        paths = [folder / f"{workload.label}.{part}.jsonl.gz" for part in parts]
        if paths[-1].exists() or network not in (arguments.networks or [network]) or start > end:
            continue
        if kind == "metaschedule":
            found = [metaschedule_survey.survey(workload, zlib.crc32(workload.spec.encode()))]
        else:
            machine = remote.target if remote else resolve_target(target)
            found = [*collect(Space.of(workload, machine, on_device=False), remote)]
        _keep(found, paths, start)


if __name__ == "__main__":
    main()
