"""`Backend`: all that the tuner needs to know of one kind of target.

`tuner.load` imports this and one backend's own module, and must stay quick. So those modules import
their rules and their devices only in the methods that use them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nltsp.errors import InputError
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Verified
from nltsp.records.record import Record
from tuner.backends.exported import Built, Export, LoadedKernel, StoredKernel, Winners

if TYPE_CHECKING:
    from measure.checks.verify import Problem
    from measure.device import Device, DeviceGroup, DeviceSettings, RemoteBackend
    from measure.device_kind import Accelerator
    from nltsp.ir.algorithm import Algorithm
    from nltsp.schedule.sketch import Sketch
    from tuner.backends.roles import Formulas, Installer, Linker, Packager, Peer
    from tuner.backends.sketches import Recipe
    from tuner.workloads.workload import Irregular

_CHECKS = {
    Verified.DEVICE: "checked on the device",
    Verified.INTERPRETER: "checked in the vendor's interpreter",
    Verified.COMPILED: "compiled, but not checked",
    Verified.NO: "neither compiled nor checked",
}


class RuleOptions(NamedTuple):
    """Whether rules may sum by `winograd`, and whether candidates will be timed `on_device`.

    Nothing of the algorithms that are `barred` will be derived, so none of them need be listed.
    """

    winograd: bool
    on_device: bool
    barred: frozenset[str] = frozenset()


class Backend(ABC):
    """One kind of target. A new one sets `kernel_files`, and writes the five abstract methods.

    It keeps no state. Its prior is looked up by `nltsp.cost.priors.kinds`, which has a default.
    """

    # The names of the winner's file, and of as many runners-up as are worth exporting.
    kernel_files: tuple[str, ...]
    # The names of all other files that an export may have.
    other_files: tuple[str, ...] = ()
    default_dtype = "float32"
    # Whether a kernel runs on this process's threads, of which a target has `cores`.
    has_threads = False
    # Whether TVM can compile a kernel's source into a module of its own.
    has_source_for_tvm = False
    # What a user should know when the pretrained model alone has chosen a kernel.
    model_note = ""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @abstractmethod
    def target(self, chip: str | None, threads: int | None) -> Target:
        """The target of the chip that a user has typed, or of the default one."""

    @abstractmethod
    def sketches(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Sketch]:
        """Apply the rules. The first sketch's default is the schedule that tuning has to beat."""

    @abstractmethod
    def devices(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        """What builds, checks and times the programs of a run's problems. The caller closes it."""

    @abstractmethod
    def export(self, winners: Winners) -> Export:
        """Generate the files that the session writes to the run's folder."""

    @abstractmethod
    def load(self, stored: StoredKernel) -> LoadedKernel:
        """Make an export callable. What needs a device should wait for the first call."""

    def fleet(self, chips: str | None, threads: int | None) -> list[Target]:
        """The targets of one export, best first. Only the CPU's can be for several chips."""
        return [self.target(chips, threads)]

    def recipes(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Recipe]:
        """The `sketches`, of which a network derives only those that it has a use for."""
        from tuner.backends.sketches import Recipe

        return map(Recipe.of, self.sketches(algorithm, problem, target, options))

    @property
    def accelerator(self) -> Accelerator | None:
        """The way to devices under another Python, and through bundles."""
        return None

    @property
    def formulas(self) -> Formulas | None:
        return None

    @property
    def peer(self) -> Peer | None:
        return None

    @property
    def installer(self) -> Installer | None:
        return None

    @property
    def linker(self) -> Linker | None:
        """Without one, each of a network's tasks gets a kernel of its own."""
        return None

    @property
    def packager(self) -> Packager | None:
        """With one, and no linker, the tasks' kernels are also joined into a Python package."""
        return None

    def intrinsics(self, target: Target) -> tuple[str, ...]:
        """The names of the instructions that multiply a whole block, which rules may use here."""
        return ()

    def irregular_sketches(
        self, function: Irregular, problem: Problem, target: Target
    ) -> Iterable[Sketch]:
        """The sketches of a `PrimFunc` that cannot be read as an `Algorithm`."""
        raise InputError(
            f"this PrimFunc cannot be tuned for {self.kind}: {function.reason}. Use the CPU."
        )

    def from_tvm(self, target: Any) -> tuple[str | None, int | None]:
        """The chip and the threads that a `tvm.target.Target` names."""
        return str(target.attrs.get("arch", target.attrs.get("mcpu", ""))).lower() or None, None

    def boards(self, address: object, chip: str | None, threads: int | None) -> RemoteBackend:
        """The boards behind a TVM RPC tracker."""
        raise InputError(
            f"--rpc tunes a board's CPU, and does not go with --target {self.kind}. Leave it out."
        )

    def stands_alone(self, sketch: Sketch) -> bool:
        """Whether a winner of this sketch can be exported with no plain kernel beside it."""
        return True

    def built(self, device: Device[Any], program: Program) -> Built | None:
        """What `export` needs of the device that has chosen a program, before that is closed."""
        return None

    def is_checked_as_float32(self, problem: Problem, outcome: Outcome) -> bool:
        """Whether the check ran a twin of the kernel in float32, and not the kernel itself."""
        return False

    def checks(self, problem: Problem, target: Target, outcome: Outcome) -> str:
        """How far a kernel was verified, in words."""
        twin = ", as a float32 twin" if self.is_checked_as_float32(problem, outcome) else ""
        return _CHECKS[outcome.verified] + twin

    def about(self, problem: Problem, record: Record) -> list[str]:
        """Lines on a kernel, for a comment at the top of its source."""
        outcome = record.outcome
        time = f"{outcome.latency_us:.4g} us, " if outcome.latency_us else ""
        time += f"{outcome.wall_us:.4g} us for a call from Python, " if outcome.wall_us else ""
        checks = self.checks(problem, record.target, outcome)
        return [record.workload, f"    {record.sketch}: {time}{outcome.source}; {checks}"]

    def how_to_load(self, folder: Path, kernel: Path) -> str:
        """A line of Python for the summary."""
        return f"kernel = tuner.load({str(folder)!r})"


class AcceleratorBackend(Backend):
    """A backend whose targets and devices come from one of `measure.kinds.ACCELERATORS`."""

    @property
    def accelerator(self) -> Accelerator:
        from measure.kinds import accelerator_of

        return accelerator_of(self.kind)

    @property
    def packager(self) -> Packager | None:
        from tuner.backends.packaging.kinds import PACKAGERS

        return PACKAGERS.get(self.kind)

    def target(self, chip: str | None, threads: int | None) -> Target:
        return self.accelerator.named_target(chip)

    def devices(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        return self.accelerator.without_devices(problems, target, settings)
