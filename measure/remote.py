"""Workers under another Python, one for each device. They see only the code that is carried.

A worker's module has a `Probe` that finds the devices, and a `Worker` that measures source code.
Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import logging
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from measure.cpus import available_cpus
from measure.pool import Failure, Pool, Recipe
from measure.routes import ROUTES
from nltsp.codec import decode
from nltsp.errors import InputError, TuningError
from nltsp.files import user_path
from nltsp.outcome import Outcome, Source

if TYPE_CHECKING:
    from measure.gpu.compilers import Compiler

logger = logging.getLogger(__name__)

_CARRIED = {
    "nltsp": "__init__ codec errors files index lines outcome terminal value",
    "measure": "__init__ arrays bundle compare cpus inputs job pool remote routes run scratch "
    "serve verify",
    "measure/ascend": "__init__ events npu",
    "measure/gpu": "__init__ checking compilers driver launches opencl opencl.h worker",
}
# GPU kernels are compiled into this folder of the carried code, where the workers find them.
BUILT = "built"
# The first launch of all also builds the vendor's launcher with a C++ compiler.
TIMEOUT_S = 120.0
MAX_COMPILERS = 32
# How many launches of a candidate are checked. A race may show in only one launch of ten.
FEW_LAUNCHES, MANY_LAUNCHES = 2, 64
_PROBE_TIMEOUT_S = 300.0


def carry_code(folder: Path) -> None:
    """Copy what workers and a bundle's runner need. Our own packages must not hide the user's."""
    root = Path(__file__).parents[1]
    for package, modules in _CARRIED.items():
        (folder / package).mkdir(parents=True, exist_ok=True)
        for path in (
            Path(package, name if "." in name else f"{name}.py") for name in modules.split()
        ):
            shutil.copyfile(root / path, folder / path)


def _recipe(python: str, handler: str, code: Path) -> Recipe:
    """A worker starts in a folder of its own, so a relative path to its Python would be lost."""
    found = str(user_path(shutil.which(python) or python).absolute())
    # The vendor's runtime maps the device's memory, so a process's size says nothing.
    return Recipe(
        handler,
        memory_bytes=1 << 62,
        python=(found,),
        path=(str(code),),
        program=code / "measure" / "serve.py",
    )


@dataclass(frozen=True)
class Devices:
    """The devices that a Python can reach, all of one `name`. GPUs tell their chip and cores."""

    python: str
    kind: str
    name: str
    count: int
    source: Source
    chip: str = ""
    cores: int = 0

    @staticmethod
    def find(python: str, kind: str, code: Path) -> Devices:
        """`code` holds the carried code."""
        route = ROUTES[kind]
        recipe = _recipe(python, f"{route.module}:Probe", code)
        try:
            with closing(Pool(recipe, 1, code)) as pool:
                found = pool.call("devices", *route.probe_arguments, timeout_s=_PROBE_TIMEOUT_S)
        except (OSError, TuningError) as error:
            raise InputError(
                f"{python} cannot run a worker: {error}. Name a Python 3.10 or later with numpy."
            ) from error
        if isinstance(found, Failure):
            reason = found.reason.removeprefix("TuningError: ")
            raise InputError(
                f"{python} can reach no {route.noun}: {reason}. It needs {route.needs}."
            )
        names, source, *figures = found
        if len(set(names)) != 1:
            raise InputError(
                f"{python} sees {' and '.join(sorted(set(names))) or 'no ' + route.noun}, and "
                f"needs {route.noun}s of one kind. {route.choosing}"
            )
        return Devices(python, kind, names[0], len(names), Source(source), *figures)

    def compiler(self) -> Compiler | None:
        """The one that a GPU's source needs. Other workers compile for themselves."""
        if not self.chip:
            return None
        # It needs numpy, and an NPU's bundle runs without that.
        from measure.gpu.compilers import Compiler, CompilerMissingError

        try:
            return Compiler.find(self.chip, links=True)
        except CompilerMissingError as error:
            raise InputError(str(error)) from error


class Workers:
    """One on each device, or on each that is `visible`. One that hangs or faults is replaced."""

    def __init__(
        self, devices: Devices, code: Path, timeout_s: float | None, visible: str = ""
    ) -> None:
        self.devices, self._timeout_s = devices, timeout_s or TIMEOUT_S
        self._compiler, self._built = devices.compiler(), code / BUILT
        self._at_once = min(available_cpus(), MAX_COMPILERS)
        self.batch_size = max(6, 2 * devices.count, self._at_once * bool(self._compiler))
        recipe = _recipe(devices.python, f"{ROUTES[devices.kind].module}:Worker", code)
        chosen = {ROUTES[devices.kind].variable: visible} if visible else {}
        self._pool = Pool(replace(recipe, device=True, environment=chosen), devices.count, code)

    def measure(
        self,
        job: Path,
        sources: Sequence[str],
        samples: int = 5,
        deadline: float = math.inf,
        launches: int = FEW_LAUNCHES,
    ) -> Iterator[tuple[int, Outcome]]:
        """None starts after the deadline, and one that has started is let finish."""
        for at, result in self._results(job, sources, samples, deadline, launches):
            if isinstance(result, Failure):
                yield at, Outcome(result.status, self.devices.source, reason=result.reason)
            else:
                yield at, decode(Outcome, result)

    @contextmanager
    def adopted(self, parcels: Sequence[tuple[str, dict[str, bytes]]]) -> Iterator[None]:
        """Meanwhile these sources need no compiling: each comes with what `Compiler.taken` gave."""
        for source, files in parcels:
            assert self._compiler
            self._compiler.put(source, files, self._built)
        yield
        shutil.rmtree(self._built, ignore_errors=True)

    def peer_us(self, job: Path, operators: Sequence[str], samples: int) -> float | None:
        result = self._pool.call("peer", str(job), operators, samples, timeout_s=self._timeout_s)
        if isinstance(result, Failure):
            logger.warning("PyTorch's operator could not be timed: %s", result.reason)
            return None
        return float(result)

    def trials(self, packages: Sequence[Path], function: str) -> Iterator[tuple[int, Any]]:
        """On NPUs: each one's position, and the result or `Failure` of its `trial.function`."""
        return self._pool.map(
            "trial", [(str(each), function) for each in packages], self._timeout_s
        )

    def close(self) -> None:
        self._pool.close()

    def _results(
        self, job: Path, sources: Sequence[str], samples: int, deadline: float, launches: int
    ) -> Iterator[tuple[int, Any]]:
        """Compiling takes far longer than measuring, so all that is compiled is measured."""
        calls = [(str(job), source, samples, launches) for source in sources]
        if not self._compiler:
            yield from self._pool.map("measure", calls, self._timeout_s, deadline)
            return
        for start in range(0, len(sources), self._at_once):
            if time.monotonic() >= deadline:
                return
            wave = self._compiler.build_all(sources[start : start + self._at_once], self._built)
            built = dict(enumerate(wave, start))
            yield from ((at, each) for at, each in built.items() if isinstance(each, Failure))
            ready = [at for at, each in built.items() if not isinstance(each, Failure)]
            measured = self._pool.map("measure", [calls[at] for at in ready], self._timeout_s)
            yield from ((ready[number], result) for number, result in measured)
