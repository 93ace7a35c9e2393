"""The backend of each kind of target: ours, and those that installed packages declare."""

import functools
import pkgutil

from nltsp.errors import InputError, unknown
from tuner.backends.backend import Backend

ENTRY_POINTS = "nltsp.backends"
# Each is imported when it is first asked for.
_BUILT_IN = {
    "cpu": "tuner.backends.cpu.backend:CpuBackend",
    "cuda": "tuner.backends.gpu.backend:GpuBackend",
    "rocm": "tuner.backends.gpu.backend:GpuBackend",
    "ascend": "tuner.backends.ascend.backend:AscendBackend",
}
_TVM_NAMES = {"llvm": "cpu"}


@functools.cache
def backend_of(name: str) -> Backend:
    """The backend of a kind of target, which may be given by TVM's name for it."""
    kind = _TVM_NAMES.get(name, name)
    homes = _BUILT_IN if kind in _BUILT_IN else _BUILT_IN | _installed()
    if kind not in homes:
        raise unknown("target", kind, homes)
    try:
        backend_class: type[Backend] = pkgutil.resolve_name(homes[kind])
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"the backend of {kind}, {homes[kind]}, cannot be imported: {error}. "
            "Reinstall the package that declares it."
        ) from error
    return backend_class(kind)


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
