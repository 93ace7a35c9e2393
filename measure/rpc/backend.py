"""The boards that `--rpc` names, as a remote backend."""

from collections.abc import Sequence
from dataclasses import dataclass

from measure.checks.verify import Problem
from measure.cpu.builders import Builders
from measure.device import DeviceSettings
from measure.rpc.boards import Boards
from measure.rpc.device import BoardDevice
from measure.rpc.run import BoardJob
from measure.rpc.tracker import parse
from nltsp.errors import InputError, byte_size


class BoardBackend:
    """Opens devices on boards.

    It holds no board or connection between rounds, so needs no closing.
    """

    cross_compiles = True

    def __init__(self, address: object, chip: str | None, threads: int | None) -> None:
        self._boards = boards = Boards(*parse(address))
        self.target = boards.hardware.machine.target(chip, threads, f"on the board {boards.key!r}")
        noun = "boards" if boards.count > 1 else "board"
        self.about = f"{boards.count} {noun}: {self.target.device}"

    def open(self, problems: Sequence[Problem], settings: DeviceSettings) -> "BoardDevices":
        boards, target, timeout_s = self._boards, self.target, settings.timeout_s
        if (size_bytes := max(problem.size_bytes for problem in problems)) > boards.free_bytes:
            raise InputError(
                f"the tensors take {byte_size(size_bytes)}, and the board has "
                f"{byte_size(boards.free_bytes)} free. Tune a smaller size."
            )
        jobs = [
            BoardJob.of(problem, target.cores, settings.seed, timeout_s) for problem in problems
        ]
        builders = Builders(target.chip, settings.folder, timeout_s, boards.agent.toolchain)
        builders.start()
        return BoardDevices(boards, builders, jobs)


@dataclass(frozen=True)
class BoardDevices:
    boards: Boards
    builders: Builders
    jobs: Sequence[BoardJob]

    def device(self, number: int) -> BoardDevice:
        return BoardDevice(self.boards, self.builders, self.jobs[number])

    def close(self) -> None:
        self.builders.close()
