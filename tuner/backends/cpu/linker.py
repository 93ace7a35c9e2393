"""The workers that tune a whole network for the CPU."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from measure.checks.verify import Problem
from measure.cpu.device import CpuDevice
from measure.cpu.workers import Builders, CpuWorkers
from measure.device import RemoteBackend
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import is_here
from nltsp.ir.target import Target
from nltsp.scratch import scratch_folder
from tuner.backends.roles import Harness


class CpuLinker:
    def check_runs_here(self, target: Target) -> None:
        if not is_here(target):
            raise InputError(
                "a network's layers are chosen, and the whole is checked, on this machine, which "
                f"is unlike those that measure ({target.device}). Run this on one of them."
            )

    @contextmanager
    def harness(
        self,
        problems: Sequence[Problem],
        target: Target,
        site: RemoteBackend | None,
        seed: int,
        timeout_s: float | None,
        cold_bytes: int,
    ) -> Iterator[Harness]:
        with scratch_folder() as scratch:
            settings = scratch, seed, timeout_s, cold_bytes
            if site is None:
                with closing(CpuWorkers(problems, target, *settings)) as workers:
                    yield functools.partial(CpuDevice, workers), workers.builders
                return
            (home := scratch / "here").mkdir()
            with (
                closing(site.open(problems, *settings)) as group,
                closing(Builders(target.chip, home, timeout_s)) as builders,
            ):
                yield group.device, builders
