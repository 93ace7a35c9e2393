"""Find the NPUs or GPUs that a Python can reach. Bundles carry this module."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from measure.carried import recipe_under
from measure.pool import Failure, Pool
from measure.routes import ROUTES
from nltsp.errors import InputError, TuningError
from nltsp.outcome import Source

if TYPE_CHECKING:
    from measure.gpu.compilers import Compiler

_PROBE_TIMEOUT_S = 300.0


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
        recipe = recipe_under(python, f"{route.probe}:Probe", code)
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
