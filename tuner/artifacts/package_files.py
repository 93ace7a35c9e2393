"""A network's package for an NPU or a GPU: a folder that Python imports, with no nltsp."""

import ast
import functools
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nltsp
from nltsp.errors import InputError
from nltsp.runtime.package.contents import LAYERS, MANIFEST, WEIGHTS, PackageContents
from nltsp.runtime.package.kinds import open_device
from nltsp.runtime.package.network import PackagedNetwork
from tuner.artifacts.exports import keep_added, settled, swap_in
from tuner.artifacts.kernel import Kernel
from tuner.artifacts.network import Network
from tuner.backends.exported import MARK

PACKAGE = "tuned_network"
_RUNTIME, _ENTRY = "_nltsp", "nltsp.runtime.package.network"
_OWN = ("__init__.py", "__pycache__", _RUNTIME, MANIFEST, WEIGHTS, LAYERS, "task_[0-9]*_[0-9]*.*")
_INIT = '''"""A network for {target}, {mark}.

    network = {name}.load()
    outputs = network(*inputs)  # or by name

{about}
"""

from pathlib import Path

from .{runtime}.runtime.package.contents import PackageContents
from .{runtime}.runtime.package.network import PackagedNetwork

__all__ = ["load"]


def load(device=None, graphs=True):
    """The network, with its weights on this device, or else on torch's current one.

    With `graphs`, sizes that come again are captured as a graph, where the device can do that.
    """
    return PackagedNetwork(PackageContents.read(Path(__file__).parent), device, graphs)
'''


def write_package(folder: Path, contents: PackageContents, about: str) -> None:
    """Write the package into an empty folder. `about` is for its docstring."""
    contents.write(folder)
    target = f"{contents.manifest.kind}:{contents.manifest.chip}"
    text = _INIT.format(target=target, mark=MARK, name=PACKAGE, about=about, runtime=_RUNTIME)
    files = {Path("__init__.py"): text} | {Path(_RUNTIME, p): t for p, t in _runtime().items()}
    for path, source in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(source, encoding="utf-8")


def replace_package(out: Path, contents: PackageContents, about: str) -> None:
    """Put the package in the place of any earlier one, and keep the files that a user has added."""
    folder = out / PACKAGE
    with settled(out) as scratch:
        (draft := scratch / PACKAGE).mkdir()
        write_package(draft, contents, about)
        check_package_is_ours(out)
        keep_added(folder, draft, _OWN)
        swap_in(draft, folder)


def check_package_is_ours(out: Path) -> None:
    if (out / PACKAGE).exists() and not _is_package(out / PACKAGE):
        raise InputError(
            f"{out / PACKAGE} is not from a tuning run. Move it, or pass another --out."
        )


def package_in(folder: Path) -> Path | None:
    """The package that this folder is, or holds."""
    return next((each for each in (folder / PACKAGE, folder) if _is_package(each)), None)


def _is_package(folder: Path) -> bool:
    start = folder / "__init__.py"
    return start.is_file() and MARK.encode() in start.read_bytes()[:200]


class DeviceNetwork(Network, dict[str, Kernel]):
    """A network on an NPU or a GPU. Its first call loads it onto the device of its first input.

    From `tuner.autotune`, it is also a dict with the `Kernel` of each task that has a folder.
    """

    def __init__(self, folder: Path, kernels: Mapping[str, Kernel] | None = None) -> None:
        self._contents = contents = PackageContents.read(folder)
        self._loaded, self._lock = dict[Any, Any](), threading.Lock()
        Network.__init__(
            self, contents.plan, self._run, contents.manifest.outcome, folder.absolute()
        )
        self.update(kernels or {})

    def __bool__(self) -> bool:
        return True

    def _run(self, *inputs: Any, out: Any = None) -> Any:
        places = (x.device for x in inputs if not getattr(x, "is_cpu", True))
        device = next(places, None)
        with self._lock:
            if (network := self._loaded.get(device)) is None:
                # The current device may be one that has the weights already.
                new = open_device(self._contents.manifest.kind, device).device
                network = self._loaded.get(new) or PackagedNetwork(self._contents, new)
                self._loaded[new] = self._loaded[device] = network
        results = network(*inputs)
        return results if out is None else _copied(results, out)


def _copied(results: Any, out: Any) -> Any:
    every, places = (results, out) if isinstance(results, tuple) else ([results], [out])
    if not isinstance(places, list | tuple) or len(places) != len(every):
        raise InputError(f"out must be a list of {len(every)} arrays, one for each output.")
    for place, result in zip(places, every, strict=True):
        if any(getattr(place, name, None) != getattr(result, name) for name in ("shape", "dtype")):
            raise InputError(
                f"out must be {result.dtype} of shape {tuple(result.shape)}, as the output is."
            )
        place[...] = result
    return out


@functools.cache
def _runtime() -> dict[Path, str]:
    """The modules of nltsp that run a package, with imports that find each other inside it."""
    root, found, waiting = Path(nltsp.__file__).parent, dict[Path, str](), [_ENTRY]
    while waiting:
        path = Path(*waiting.pop().split(".")[1:]).with_suffix(".py")
        if path in found or not (root / path).is_file():
            continue
        text = (root / path).read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("nltsp."):
                waiting += [
                    str(node.module),
                    *(f"{node.module}.{each.name}" for each in node.names),
                ]
        found[path] = re.sub(r"(?m)^( *from )nltsp\.", rf"\1{'.' * len(path.parts)}", text)
        found |= {parent / "__init__.py": "" for parent in path.parents}
    return found
