"""The workers that run a network's package for its check, and time it on a device.

A worker imports the package itself, as its user will. It may run under the user's own Python, so
this module is run by its path, and keeps to numpy, torch and Python 3.10. Arrays come and go as
bytes, because that Python may have another numpy.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

Shapes = tuple[tuple[int, ...], ...]
_REPEATS, _SAMPLES = 10, 5


def handler(name: str) -> str:
    """How a pool names one of the classes here."""
    return f"{__file__}:{name}"


class PackageHost:
    """Runs a package on a device, with TF32 and its like switched off."""

    def __init__(self, number: int | None = None) -> None:
        self._torch, self._number = importlib.import_module("torch"), number
        self.network: Any = None
        self._layer: int | None = None

    def open(self, folder: str) -> None:
        """Load the package in a folder, whose name no other package has had."""
        self.network, torch = None, self._torch
        sys.path.append(str(Path(folder).parent))
        importlib.invalidate_caches()
        stem = f"{Path(folder).name}._nltsp.runtime.package"
        contents, launchers, network = (
            importlib.import_module(f"{stem}.{name}")
            for name in ("contents", "launchers", "network")
        )
        on_host = importlib.import_module(f"{stem}.kinds").is_interpreted() or self._number is None
        self.network = network.PackagedNetwork(
            contents.PackageContents.read(Path(folder)),
            "cpu" if on_host else self._number,
            launchers=self._launchers(launchers.Launchers),
        )
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        with contextlib.suppress(AttributeError):
            torch.npu.conv.allow_hf32 = torch.npu.matmul.allow_hf32 = False

    def run(self, shapes: Shapes, inputs: Sequence[bytes]) -> list[bytes] | str:
        """The outputs, or the message with which the network refuses these inputs."""
        try:
            results = self._blaming(self.network, *self._tensors(shapes, inputs))
        except ValueError as refusal:
            return str(refusal)
        return [*map(self._bytes, results if isinstance(results, tuple) else [results])]

    def run_layer(self, layer: int, shapes: Shapes, given: Mapping[str, bytes]) -> dict[str, bytes]:
        """Run one layer on the inputs, the arena and the outputs, and return all of those."""
        network = self.network
        with network.turn():
            plan = (run := network.run_for(shapes)).plan
            arrays = network.arrays_for(
                run, self._tensors(shapes, [given[t.name] for t in plan.inputs])
            )
            own = {t.name: arrays[t.name].view(-1)[: t.size] for t in plan.scratch + plan.outputs}
            for tensor in plan.scratch + plan.outputs:
                own[tensor.name].copy_(self._tensor(tensor, given[tensor.name]).view(-1))
            for launch in run.launches(arrays, layer):
                self._blaming(launch)
            return {name: self._bytes(array) for name, array in own.items()}

    def times_us(self, shapes: Shapes, inputs: Sequence[bytes], layers: Sequence[int]) -> Any:
        """The time of a call, whether that replays a graph, and the times of these layers.

        A layer is timed as it runs: in a graph if the network has one, and else with its launches.
        """
        network, tensors = self.network, self._tensors(shapes, inputs)
        whole_us = self._blaming(self._time_us, functools.partial(network, *tensors))
        device, found = network.device, []
        with network.turn():
            arrays = network.arrays_for(run := network.run_for(shapes), tensors)
            for layer in layers:
                call = functools.partial(_each, run.launches(arrays, layer) * _REPEATS)
                if network.graphs:
                    with device.module.graph(graph := device.graph_class()):
                        call()
                    call = graph.replay
                found.append(self._blaming(self._time_us, call) / _REPEATS)
        return whole_us, bool(network.graphs), found

    def _time_us(self, call: Callable[[], object]) -> float:
        times = []
        for _ in range(2 + _SAMPLES):  # The first call compiles, and the second captures.
            self.network.device.synchronize()
            start = time.perf_counter()
            call()
            self.network.device.synchronize()
            times.append(1e6 * (time.perf_counter() - start))
        return median(times[2:])

    def _launchers(self, base: Any) -> Any:
        """A class of launchers that notes the layer of each launch, for any error's message."""
        host = self

        class Noting(base):  # type: ignore[misc]
            def bound(self, call: Any, tensors: Sequence[Any]) -> Callable[[], object]:
                launch = super().bound(call, tensors)

                def noted() -> None:
                    host._layer = call.layer
                    host._before_a_launch(tensors)
                    launch()
                    host._layer = None

                return noted

        return Noting

    def _before_a_launch(self, tensors: Sequence[Any]) -> None:
        """An interpreter is told here which memory the launch may touch."""

    def _blaming(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function, and name the layer in any error that a launch raises."""
        self._layer = None
        try:
            with np.errstate(all="ignore"):
                return function(*arguments)
        except Exception as error:
            if self._layer is None:
                raise
            raise RuntimeError(f"layer {self._layer}: {error.__cause__ or error!r}") from error

    def _tensors(self, shapes: Shapes, inputs: Sequence[bytes]) -> list[Any]:
        return [*map(self._tensor, self.network.run_for(shapes).plan.inputs, inputs)]

    def _tensor(self, tensor: Any, content: bytes) -> Any:
        whole = self._torch.empty(tensor.shape, dtype=getattr(self._torch, tensor.dtype))
        if content:
            whole.view(-1).view(self._torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        return self.network.device.moved(whole)

    def _bytes(self, tensor: Any) -> bytes:
        return self._memory(tensor.cpu()).tobytes() if tensor.numel() else b""

    def _memory(self, tensor: Any) -> Any:
        return tensor.reshape(-1).view(self._torch.uint8).numpy()


class AscendInterpreterHost(PackageHost):
    """Runs a package in the vendor's interpreter, which must be first on the path."""

    def _before_a_launch(self, tensors: Sequence[Any]) -> None:
        from measure.ascend.vendor import _adapt_interpreter

        _adapt_interpreter({str(at): each.numpy() for at, each in enumerate(tensors)}, None)


class GpuStandInHost(PackageHost):
    """Runs a package's C through OpenCL, and its Triton in Triton's interpreter."""

    def __init__(self, has_c: bool, has_triton: bool) -> None:
        from measure.gpu import interpreter, opencl

        super().__init__()
        self._opencl: Any = opencl.OpenClWorker(0) if has_c else None
        self._interpreter = interpreter.TritonInterpreter() if has_triton else None
        self._header = Path(opencl.__file__).with_name("opencl.h").read_text(encoding="utf-8")

    def _before_a_launch(self, tensors: Sequence[Any]) -> None:
        if self._interpreter:
            self._interpreter._arrays = [self._memory(each) for each in tensors if each.numel()]

    def _launchers(self, base: Any) -> Any:
        host = self

        class ThroughOpenCl(base):  # type: ignore[misc]
            def compiled(self, sources: Mapping[str, str]) -> dict[str, Any]:
                return {name: host._built(source) for name, source in sources.items()}

            def in_c(self, module: Any, call: Any, tensors: Sequence[Any]) -> Callable[[], object]:
                return functools.partial(host._launch, module[call.kernel], call, tensors)

        return super()._launchers(ThroughOpenCl)

    def _built(self, source: str) -> dict[str, Any]:
        """A source's kernels by name. They are not optimised, because PoCL may get that wrong."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = self._opencl._cl.Program(self._opencl._context, self._header + source)
            program.build(self._opencl.builds[-1], cache_dir=False)
        return {kernel.function_name: kernel for kernel in program.all_kernels()}

    def _launch(self, kernel: Any, call: Any, tensors: Sequence[Any]) -> None:
        cl, queue = self._opencl._cl, self._opencl._queue
        arrays = [self._memory(x) if x.numel() else np.zeros(16, np.uint8) for x in tensors]
        buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in arrays]
        sizes = [call.blocks * call.threads], [call.threads]
        kernel(queue, *sizes, *buffers, *map(np.int32, call.sizes))
        for array, buffer in zip(arrays, buffers, strict=True):
            cl.enqueue_copy(queue, array, buffer)


def _each(launches: Sequence[Callable[[], object]]) -> None:
    for launch in launches:
        launch()
