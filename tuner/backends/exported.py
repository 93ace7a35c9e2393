"""The plain data that passes between a backend and a run's folder, and the calls on a kernel.

`tuner.load` imports this, so it needs only numpy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from nltsp.errors import InputError
from nltsp.ir.program import Program
from nltsp.ir.sizes import condition_of
from nltsp.ir.target import Target
from nltsp.records.record import Record
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.linking import RUN, SETUP
from nltsp.runtime.plan import Call, Plan, arrays_of, stray_checks
from nltsp.runtime.stored import NamedPlan

if TYPE_CHECKING:
    from tuner.workloads.workload import Workload

# A generated source has this in its first 200 bytes, so that a later run may safely replace it.
MARK = "written by nltsp"
LIBRARY, WINOGRAD_LIBRARY = "kernel.so", "kernel_winograd.so"

KernelCall = Callable[..., Any]


class Built(NamedTuple):
    """What a device has built of a program: a library with its `plan`, or assembly with none."""

    content: bytes
    plan: Plan | None = None


class Finalist(NamedTuple):
    """A program to export, and the record of its last check."""

    program: Program
    record: Record
    built: Built | None = None


class Schedule(NamedTuple):
    """The finalists, best first, for the sizes at which none of `when` is negative."""

    finalists: Sequence[Finalist]
    when: tuple[int, ...] = ()

    @property
    def condition(self) -> str:
        return condition_of(self.when)


class Winners(NamedTuple):
    """A workload's schedules, of which exactly one holds at any size. A fixed size has one.

    If any of them sums by Winograd, or is a GPU's Triton, `plain` is the fastest kernel that does
    neither. With ranges, a backend that has a linker gets the library of all the schedules as
    `linked`.
    """

    workload: Workload
    target: Target
    schedules: Sequence[Schedule]
    plain: Finalist | None = None
    linked: Built | None = None

    @property
    def best(self) -> Finalist:
        return self.schedules[-1].finalists[0]

    def ranked(self, rank: int) -> list[tuple[Finalist, tuple[int, ...]]]:
        """Each schedule's finalist of this rank, or its last if it has fewer, with its margins."""
        return [(finalists[: rank + 1][-1], when) for finalists, when in self.schedules]


@dataclass(frozen=True)
class Interface:
    """A library's plan as `kernel.json` stores it: the arguments of its two C functions.

    A library for a range of sizes has more functions than that, and so only its whole plan.
    """

    setup: tuple[str, ...]
    run: tuple[str, ...]
    packed: tuple[Tensor, ...]
    scratch: tuple[Tensor, ...]
    stack_bytes: int = 0
    ranged: NamedPlan | None = None

    @staticmethod
    def of(plan: Plan) -> Interface:
        if plan.ranges:
            return Interface((), (), (), (), ranged=NamedPlan.of(plan))
        setup, run = arrays_of(plan.setup), arrays_of(plan.calls)
        return Interface(setup, run, plan.weights, plan.scratch, plan.stack_bytes)

    def plan(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Plan:
        if self.ranged:
            return self.ranged.plan()
        setup = (Call.on(f"{SETUP}_0", self.setup),) if self.setup else ()
        calls, checks = (Call.on(f"{RUN}_0", self.run),), stray_checks(self.scratch)
        return Plan(
            inputs, outputs, calls, self.packed, setup, self.scratch, checks, self.stack_bytes
        )


@dataclass(frozen=True)
class Filters:
    """A convolution's filters as a strided view of an `input`, and the type of their sums.

    The offset and the strides count elements. The dimensions are the window's, then those of
    `depth` input channels, then those of the output channels.
    """

    input: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    depth: int
    dtype: str
    window_stride: int = 1


@dataclass(frozen=True)
class Winograd:
    """The library of a winner that sums by Winograd. `plain` is the record of `kernel.so`.

    A library for a range of sizes names all the `algorithms` of Winograd's that it has.
    """

    sha256: str
    interface: Interface
    filters: Filters
    plain: Record
    algorithms: tuple[str, ...] = ()


class Export(NamedTuple):
    """A kernel's files by name, with the main file first, and what the manifest keeps of them."""

    files: Mapping[str, bytes]
    interface: Interface | None = None
    winograd: Winograd | None = None


class StoredKernel(NamedTuple):
    """An export as it is read back.

    `contents` has its files by name, and `file` names the winner's. `locate` gives that file's
    present path, which changes when an export that was under way is finished. `constants` names
    the inputs that are weights. `threads` is what the user asked to run on.
    """

    record: Record
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: tuple[str, ...]
    folder: Path
    file: str
    locate: Callable[[], Path]
    contents: Mapping[str, bytes]
    interface: Interface | None
    winograd: Winograd | None
    threads: int | None

    @property
    def source(self) -> str:
        """The text of the winner's file."""
        return self.contents[self.file].decode(errors="replace")


class LoadedKernel(Protocol):
    """A kernel that is ready to run. Its calls take the inputs in order, and the keyword `out`."""

    def unbound(self) -> KernelCall:
        """A call on all the inputs."""

    def bind(self, values: dict[str, Any]) -> KernelCall:
        """A call on the other inputs, with these fixed by name."""


class SourceKernel(ABC):
    """A loaded kernel that is one function of all its inputs. A subclass needs only `run`."""

    def __init__(self, stored: StoredKernel) -> None:
        self.stored, self._names = stored, [tensor.name for tensor in stored.inputs]

    @abstractmethod
    def run(self, inputs: Sequence[Any], out: Any) -> Any:
        """The result, which is written into `out` unless that is None."""

    def kept(self, tensor: Tensor, value: Any) -> Any:
        """Convert a fixed input once, to the form that `run` takes fastest."""
        return value

    def unbound(self) -> KernelCall:
        def call(*inputs: Any, out: Any = None) -> Any:
            by_name("the kernel", self._names, inputs)
            return self.run(inputs, out)

        return call

    def bind(self, values: dict[str, Any]) -> KernelCall:
        given = (tensor for tensor in self.stored.inputs if tensor.name in values)
        fixed = {tensor.name: self.kept(tensor, values[tensor.name]) for tensor in given}
        free = [name for name in self._names if name not in fixed]

        def call(*inputs: Any, out: Any = None) -> Any:
            every = fixed | by_name("this call", free, inputs)
            return self.run([every[name] for name in self._names], out)

        return call


def by_name(what: str, names: list[str], values: tuple[Any, ...]) -> dict[str, Any]:
    """Name the values that a user passed to `what`. Raises `InputError` if the count is wrong."""
    if len(values) != len(names):
        raise InputError(
            f"{what} takes {len(names)} inputs ({', '.join(names)}), not {len(values)}."
        )
    return dict(zip(names, values, strict=True))
