"""Turn a call into a function that launches it: in Triton, through a GPU's driver, or in torch."""

from __future__ import annotations

import functools
import hashlib
import linecache
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from nltsp.cpus import available_cpus
from nltsp.errors import NltspError
from nltsp.files import cache_folder
from nltsp.outcome import Failure
from nltsp.runtime.gpu import compilers
from nltsp.runtime.gpu.driver import Module, chip_of
from nltsp.runtime.gpu.launches import plan_in
from nltsp.runtime.package.contents import LAYERS, PackageContents, file_of, function_of
from nltsp.runtime.package.kinds import TorchDevice, is_interpreted
from nltsp.runtime.plan import Call, Place

Launch = Callable[[], object]


class Launchers:
    """A package's sources, loaded for one device, which must be torch's current one."""

    def __init__(self, contents: PackageContents, device: TorchDevice) -> None:
        self._device, self._chip = device, contents.manifest.chip
        in_python = {name: text for name, text in contents.sources.items() if name.endswith(".py")}
        if device.module is None and not is_interpreted() and in_python.keys() - {LAYERS}:
            raise NltspError("Triton's kernels run on the CPU only with TRITON_INTERPRET=1 set.")
        self._scopes = {name: _imported(name, text) for name, text in in_python.items()}
        in_c = {name: text for name, text in contents.sources.items() if name not in in_python}
        self._modules = self.compiled(in_c) if in_c else {}

    def bound(self, call: Call, tensors: Sequence[Any]) -> Launch:
        """The launch of a call whose sizes are filled in, on the tensors of its `views`."""
        if (scope := self._scopes.get(name := file_of(call))) is None:
            own = replace(call, kernel=function_of(call))
            return self.in_c(self._modules[name], own, tensors)
        function, arguments = scope[function_of(call)], (*tensors, *call.sizes)
        if name == LAYERS:
            return functools.partial(function, *arguments)
        return functools.partial(
            scope["start"], function, call.blocks, *arguments, **dict(call.options)
        )

    def compiled(self, sources: Mapping[str, str]) -> dict[str, Any]:
        """Each source of C, compiled into the user's cache, and loaded."""
        if (cuda := self._device.module) is None:
            raise NltspError(f"these kernels are for an {self._chip} GPU. Load the network on one.")
        if (chip := chip_of(cuda.get_device_properties(self._device.device.index))) != self._chip:
            raise NltspError(
                f"this network is for an {self._chip}, and the GPU is an {chip}. "
                f"Tune again for the {chip}."
            )
        build = functools.partial(compilers.for_the_device, folder=cache_folder() / "gpu")
        with ThreadPoolExecutor(available_cpus()) as pool:
            binaries = [*pool.map(build, sources.values())]
        cuda.synchronize()  # This makes the GPU's context the thread's own.
        modules = {}
        for (name, source), built in zip(sources.items(), binaries, strict=True):
            if isinstance(built, Failure):
                raise NltspError(f"{name} does not compile here: {built.reason}")
            modules[name] = Module(plan_in(source), self._chip, built.binary)
        return modules

    def in_c(self, module: Any, call: Call, tensors: Sequence[Any]) -> Launch:
        addresses = {str(at): tensor.data_ptr() for at, tensor in enumerate(tensors)}
        calls = [replace(call, arguments=tuple(map(Place, addresses)))]
        # A graph is captured on a stream of its own.
        on_stream = functools.lru_cache(4)(lambda stream: module.bound(addresses, stream, calls))
        return lambda: on_stream(self._device.stream().cuda_stream)()


def _imported(name: str, text: str) -> dict[str, Any]:
    """Run a source as a module. Triton reads its kernels' text back, so that is kept for it.

    It is kept in memory, because a later run may replace the package's files.
    """
    stem = f"_tuned_network_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    if stem not in sys.modules:
        module, path = types.ModuleType(stem), f"{stem}/{name}"
        linecache.cache[path] = len(text), None, text.splitlines(True), path
        try:
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        except ImportError as error:
            raise NltspError(f"{name} cannot be loaded: {error}. Install that package.") from error
        sys.modules[stem] = module
    return vars(sys.modules[stem])
