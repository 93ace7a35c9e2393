"""Tune under faults that are drawn from a seed, and then check that they did no harm.

    python -m scripts.soak.run [--minutes 30] [--every 7] [--seed 0]

Four tuners share one store on a small disk: two measure here, and two on a Ray cluster of two
nodes. One of each lives through the whole soak. Every few seconds a worker, a node or a tuner is
killed, the disk is filled, or a record is torn, and one kernel in 15 hangs, crashes or is wrong.
It all runs in namespaces of its own, so it needs `unshare` and `ip`. The exit status is 1 if a
record was lost or doubled, a winner was wrong, a process was left, or memory grew.
"""

import argparse
import fcntl
import json
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from nltsp.terminal import new_parser
from scripts.soak.audit import audit
from scripts.soak.local_cluster import ADDRESS, LocalCluster, isolate
from scripts.soak.tuners import Planter, TunerSettings, work

_PLACES = [(), ("--cluster", ADDRESS), (), ("--cluster", "auto")]
_LASTING = 2
_EPOCH_S, _FULL_S, _DOWN_S, _LEAVING_S, _ENDING_S = 150, 1.5, 2.0, 20.0, 150.0
# Memory counts as level if a long soak's last third is within this factor of its second.
_LEVEL, _LONG_S = 1.1, 600
_WATCHED = ("local tuner", "cluster tuner", "head")
_START_S = 300.0


class Soak:
    def __init__(self, folder: Path, planter: Planter, trials: int, cluster: LocalCluster) -> None:
        self.disk, self.notes, self._cluster = folder / "disk", folder / "notes", cluster
        self._rng, self._planter, self._trials = random.Random(planter.seed), planter, trials
        self._start, self._runs = time.monotonic(), 0
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "tuner.session.command", "ray"])
        self._tuners: dict[int, Any] = {}
        self._orphans: list[tuple[float, psutil.Process]] = []
        self.done, self.problems = Counter[str](), list[str]()
        self.memory: list[list[int]] = []

    def run(self, seconds: float, every_s: float) -> None:
        kinds: dict[str, tuple[Callable[[], bool], int]] = {
            "a killed worker": (self._kill_worker, 6),
            "a killed agent or lease": (self._kill_agent, 2),
            "a killed node": (self._kill_node, 1),
            "a killed tuner": (lambda: self._signal_tuner(signal.SIGKILL), 2),
            "an interrupted tuner": (lambda: self._signal_tuner(signal.SIGINT), 1),
            "a full disk": (self._fill_disk, 1),
            "a torn record": (self._tear_record, 4),
        }
        while not any(path.stat().st_size for path in self.disk.glob("store/*.jsonl")):
            self._pass(1)
            if time.monotonic() > self._start + _START_S:
                raise SystemExit(f"No tuner has written a record in {_START_S:g} s.")
        start, deck = time.monotonic(), list[str]()
        while time.monotonic() < start + seconds or len(self.done) < len(kinds):
            if time.monotonic() > start + seconds + _START_S:
                raise SystemExit(f"Only these faults could be injected: {dict(self.done)}")
            if not deck:
                deck = [
                    kind for kind, (_, n) in kinds.items() for _ in range(n if self.done else 1)
                ]
                self._rng.shuffle(deck)
            if kinds[kind := deck.pop(0)][0]():
                self.done[kind] += 1
                print(f"{time.monotonic() - start:5.0f} s: {kind}", file=sys.stderr)
            else:
                deck.append(kind)
            self._pass(max(start + self.done.total() * every_s - time.monotonic(), 0.2))
            watched = [[self._tuners[slot].pid] for slot in range(_LASTING)] + [self._of_ray()]
            self.memory.append([*map(_resident, watched)])

    def finish(self) -> None:
        """Let each tuner end its run, and check that only Ray's own processes are left."""
        (self.notes / "stop").touch()
        end = time.monotonic() + _ENDING_S
        for slot, process in self._tuners.items():
            process.join(max(end - time.monotonic(), 0))
            if process.is_alive():
                self.problems.append(f"tuner {slot} does not end")
        end = time.monotonic() + _LEAVING_S
        while (
            left := _named("serve.py", "ray::NodeAgent", "ray::_lease")
        ) and time.monotonic() < end:
            time.sleep(0.2)
        self.problems += [f"a process is left: {' '.join(each.info['cmdline'])}" for each in left]

    def _pass(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for slot in range(len(_PLACES)):
                if slot not in self._tuners or not self._tuners[slot].is_alive():
                    self._start_tuner(slot)
            now, self._orphans = time.monotonic(), [o for o in self._orphans if o[1].is_running()]
            for due, orphan in [each for each in self._orphans if each[0] < now]:
                self._orphans.remove((due, orphan))
                self.problems.append(f"a process outlives its tuner: {orphan}")
            time.sleep(0.1)

    def _start_tuner(self, slot: int) -> None:
        """Start a tuner. All tuners work on one workload for a while, each in its own folder."""
        if (ended := self._tuners.get(slot)) and (
            slot < _LASTING or ended.exitcode not in (0, -signal.SIGKILL)
        ):
            self.problems.append(f"tuner {slot} died with the status {ended.exitcode}")
        self._runs += 1
        arguments = (*f"--json --threads 1 --timeout 2 --trials {self._trials}".split(),)
        arguments += (
            "--store",
            str(self.disk / "store"),
            "--seed",
            str(self._runs),
            *_PLACES[slot],
        )
        plan = TunerSettings(
            self.disk / str(slot), self.notes, arguments, self._planter, self._start, _EPOCH_S
        )
        self._tuners[slot] = self._context.Process(
            target=work, args=(plan, slot < _LASTING), daemon=True
        )
        self._tuners[slot].start()

    def _of_ray(self) -> list[int]:
        """The head's lasting processes."""
        return [each.pid for each in self._cluster.nodes[0].children()]

    def _kill_worker(self) -> bool:
        return self._kill_one(_named("serve.py"))

    def _kill_agent(self) -> bool:
        return self._kill_one(_named("ray::NodeAgent", "ray::_lease"))

    def _kill_one(self, processes: list[psutil.Process]) -> bool:
        with suppress(IndexError, psutil.NoSuchProcess):
            self._rng.choice(processes).kill()
            return True
        return False

    def _kill_node(self) -> bool:
        self._cluster.kill(self._cluster.nodes[-1])
        self._pass(_DOWN_S)
        self._cluster.start(core=1)
        return True

    def _signal_tuner(self, number: signal.Signals) -> bool:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._tuners[self._rng.randrange(_LASTING, len(_PLACES))].pid)
            if (self.notes / f"{process.pid}.err").exists():
                due = time.monotonic() + (_LEAVING_S if number == signal.SIGKILL else _ENDING_S)
                self._orphans += [(due, child) for child in process.children(recursive=True)]
                process.send_signal(number)
                return True
        return False

    def _fill_disk(self) -> bool:
        with (filler := self.disk / "filler").open("wb", buffering=0) as file, suppress(OSError):
            while file.write(bytes(1 << 20)):
                pass
        self._pass(_FULL_S)
        filler.unlink()
        return True

    def _tear_record(self) -> bool:
        """Append part of a record, as a writer does that dies while it holds the lock."""
        logs = sorted(self.disk.rglob("*.jsonl"), key=lambda path: path.stat().st_mtime)
        with self._rng.choice(logs[-5:]).open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if len(line := file.readline()) < 100:
                return False
            file.write(
                line[: self._rng.randrange(1, len(line) - 2)] + b"\xff" * self._rng.randrange(2)
            )
        return True


def _named(*words: str) -> list[psutil.Process]:
    """The processes whose command has one of the words. All in this namespace are the soak's."""
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if any(word in " ".join(each.info["cmdline"] or []) for word in words)
    ]


def _resident(pids: list[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            total += psutil.Process(pid).memory_info().rss
    return total


@contextmanager
def _small(disk: Path) -> Iterator[None]:
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "soak", disk], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def soak(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    disk, planter = folder / "disk", Planter(arguments.seed, arguments.rarity)
    (folder / "notes").mkdir()
    (disk / "tmp").mkdir()
    with closing(LocalCluster()) as cluster:
        os.environ.update(cluster.environment, TMPDIR=str(disk / "tmp"))
        for core in range(2):
            cluster.start(core=core)
        run = Soak(folder, planter, arguments.trials, cluster)
        start = time.monotonic()
        run.run(60 * arguments.minutes, arguments.every)
        run.finish()
    found, third = audit(run.notes, disk, planter), len(run.memory) // 3
    memory = {
        name: [round(median(column[at * third :][:third]) / 2**20) for at in range(3)]
        for name, column in zip(_WATCHED, zip(*run.memory, strict=True), strict=True)
    }
    problems = run.problems + found.problems
    if 60 * arguments.minutes >= _LONG_S:
        grown = [name for name, (_, second, last) in memory.items() if last > _LEVEL * second]
        problems += [f"the {name}'s memory grows" for name in grown]
    return {
        "seconds": round(time.monotonic() - start),
        "faults": run.done + found.planted,
        "exit statuses": found.ends,
        "runs that ended well": found.runs,
        "sound kernels that failed": found.wronged,
        "finished records": found.records,
        "winners checked": found.winners,
        "MiB in each third": memory,
        "problems": problems,
    }


def main() -> None:
    parser = new_parser("scripts.soak.run", __doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--every", type=float, default=7, help="seconds between faults")
    parser.add_argument("--trials", type=int, default=40, help="the trials of each run")
    parser.add_argument("--rarity", type=int, default=15, help="one kernel in so many is faulty")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    isolate()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, _small(Path(folder, "disk")):
        report = soak(arguments, Path(folder))
    print(json.dumps(report, indent=1))
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
