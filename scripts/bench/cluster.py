"""A SIMULATION: how busy one tuner keeps many devices, which here only sleep.

    python -m scripts.bench.cluster [--devices 64] [--trial-seconds 2 1 0.5] [--seconds 45]

All else is real: a Ray cluster of two nodes on this machine, its leases, the search with its model,
and the records. A device sleeps for a trial's time, and makes up a latency. Nothing is built.
The clock starts once every device has had a trial, because Ray starts a process for each lease.
It runs in namespaces of its own, so it needs `unshare` and `ip`.
"""

import os
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from measure.cluster.agent import NodeAgent
from measure.cluster.hardware import HardwareRequest, NodeHardware, release
from measure.device import DeviceSettings
from measure.node_worker import NodeWorker, RunSpec
from nltsp.ir.chips.gpu import gpu_target
from nltsp.outcome import Outcome, Source, Status
from nltsp.terminal import new_parser
from scripts.bench.tables import header, row
from scripts.soak.local_cluster import ADDRESS, LocalCluster, isolate

_TARGET = gpu_target("cuda", "sm_90", "a simulation")
_SPEC = "conv2d:n=8,h=28,w=28,ci=128,co=128,dtype=float16"
_PATIENCE_S = 600.0


class Sleeping(NodeWorker):
    """A simulated device. It logs the times at which it slept, in a file of its own."""

    def __init__(self, spec: RunSpec, device: str) -> None:
        self._seconds = spec.timeout_s or 0
        self._log = Path(os.environ["SLEEP_LOGS"], f"{os.getpid()}-{device}").open("a", 1)  # noqa: SIM115

    def measure(self, number: int, programs: Sequence[Any], *rest: Any) -> list[Outcome]:
        start = time.time()
        time.sleep(seconds := sum(self._seconds * random.uniform(0.5, 1.5) for _ in programs))
        self._log.write(f"{start} {start + seconds}\n")
        return [Outcome(Status.OK, Source.MEASURED, (random.uniform(20, 99),)) for _ in programs]


class SleepingAgent(NodeAgent):
    def survey(self, request: HardwareRequest, count: int) -> NodeHardware:
        return NodeHardware("here", release(), "", frozenset(), _TARGET, count)

    def take(self, spec: RunSpec, times: bool) -> bool:
        super().take(spec, times)
        return False

    def node_worker(self, spec: RunSpec, folder: Path, device: str) -> NodeWorker:
        return Sleeping(spec, device)


def simulate(address: str, devices: int, trial_s: float, seconds: float, sleep_logs: Path) -> None:
    from measure.cluster.backend import open_cluster
    from nltsp.cost.models.files import open_model
    from nltsp.records.log import RecordLog
    from tuner.backends.space import Space
    from tuner.search.budget import Budget
    from tuner.search.history import History
    from tuner.search.ranking import Ranker
    from tuner.search.search import Search
    from tuner.workloads.spec import parse_spec

    space, own = Space.of(parse_spec(_SPEC), _TARGET), psutil.Process()
    ranker = Ranker(open_model("pretrained", _TARGET, 0), _TARGET)
    with (
        tempfile.TemporaryDirectory() as folder,
        open_cluster(address, HardwareRequest("cuda"), SleepingAgent) as remote,
    ):
        logs = [RecordLog(Path(folder, name)) for name in ("records.jsonl", "store.jsonl")]
        with closing(
            remote.open([space.workload.problem], DeviceSettings(Path(folder), 0, trial_s))
        ) as group:
            history, budget = History(space, Source.MEASURED, logs), Budget(_PATIENCE_S)
            opened, marks = time.time(), list[tuple[float, float, int]]()

            def on_trial() -> None:
                if marks or sum(bool(p.stat().st_size) for p in sleep_logs.iterdir()) == devices:
                    if not marks:
                        budget.start, budget.seconds = time.monotonic(), seconds
                    marks.append((time.time(), time.process_time(), own.memory_info().rss))

            stopped = Search(space, ranker, group.device(0), history, budget, 0, on_trial).run()
    if not marks or stopped != "the time is up":
        raise SystemExit(f"Not every device worked to the end: {stopped}")
    (start, cpu_s, size), end = marks[0], marks[0][0] + seconds
    naps = [
        [*map(float, line.split())]
        for p in sleep_logs.iterdir()
        for line in p.read_text().splitlines()
    ]
    for path in sleep_logs.iterdir():
        path.unlink()
    busy = sum(max(min(to, end) - max(at, start), 0) for at, to in naps) / devices / seconds
    costs = 1e3 * (marks[-1][1] - cpu_s), (marks[-1][2] - size) / 1024
    figures = start - opened, busy * devices / trial_s, *(each / len(marks) for each in costs)
    row(address, trial_s, f"{busy:.0%}", *(f"{each:.0f}" for each in figures))


def main() -> None:
    parser = new_parser("scripts.bench.cluster", __doc__)
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--trial-seconds", type=float, nargs="+", default=[2, 1, 0.5])
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument(
        "--cluster", nargs="+", default=["auto", ADDRESS], choices=["auto", ADDRESS]
    )
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as sleep_logs, closing(LocalCluster()) as cluster:
        os.environ.update(cluster.environment, SLEEP_LOGS=sleep_logs)
        for share in (half := arguments.devices // 2, arguments.devices - half):
            cluster.start(gpus=share)
        print(f"A simulation, with {arguments.devices} devices that sleep\n")
        costs = "tuner's CPU, ms a trial", "its growth, KiB a trial"
        header("through", "a trial, s", "busy", "start, s", "trials a second", *costs)
        for address in arguments.cluster:
            for trial_s in arguments.trial_seconds:
                simulate(address, arguments.devices, trial_s, arguments.seconds, Path(sleep_logs))


if __name__ == "__main__":
    main()
