"""A package's network on one device, as a function of tensors."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import InputSizes, Shape, in_order, shape_of
from nltsp.runtime.package.contents import PackageContents
from nltsp.runtime.package.kinds import TorchDevice, open_device
from nltsp.runtime.package.launchers import Launchers
from nltsp.runtime.package.runs import CapturedRun, DeviceRun

_MAX_RUNS, MAX_GRAPHS = 128, 16
# Sizes get a graph on their second call, since the first compiles. Once there are `MAX_GRAPHS`,
# they must have come so often to take another's place, because a capture costs many calls.
_CALLS_TO_REPLACE = 32
_FLAG = Tensor("flag", DType.INT32, (1,))


class PackagedNetwork:
    """A tuned network. `network(*inputs)` gives a fresh output, or a tuple if there are several.

    Inputs go by place or by name. The results are tensors on the device, tensors on the host or
    numpy arrays, as the first input is, and have no gradient. Threads take turns.

    With `graphs`, sizes that come again are captured as a graph, where the device can do that.
    The `resident` inputs, such as weights, keep their addresses, so a graph needs no copy of them.
    """

    def __init__(
        self,
        contents: PackageContents,
        device: Any = None,
        graphs: bool = True,
        resident: Collection[str] = (),
        launchers: Callable[[PackageContents, TorchDevice], Launchers] = Launchers,
    ) -> None:
        self.plan = plan = contents.plan
        self.device = own = open_device(contents.manifest.kind, device)
        self._names, self._resident = [tensor.name for tensor in plan.inputs], frozenset(resident)
        self._sizes = InputSizes(plan.inputs, plan.ranges) if plan.ranges else None
        self._lock, self._stream = threading.RLock(), None
        self._runs = OrderedDict[tuple[Shape, ...], DeviceRun]()
        self._graphs, self._pool = OrderedDict[object, CapturedRun](), None
        # A replay copies the inputs and the outputs, so with fewer layers it would save nothing.
        copies = len(plan.inputs + plan.outputs) - len(self._resident)
        layers = len({call.layer for call in plan.calls})
        self._captures = graphs and bool(own.graph_class) and layers > copies
        with self.turn():
            self._launchers = launchers(contents, own)
            weights = own.plain(own.moved(own.torch.from_numpy(contents.weights)))
            self._blocks = {plan.weights[0].name: weights, plan.scratch[0].name: weights[:0]}

    @property
    def graphs(self) -> int:
        """How many graphs it holds."""
        return len(self._graphs)

    def __call__(self, /, *inputs: Any, **feeds: Any) -> Any:
        given = in_order(self._names, inputs, feeds) if feeds else inputs
        if len(given) != len(self._names):
            names = ", ".join(self._names)
            raise InputError(
                f"this call takes {len(self._names)} inputs ({names}), not {len(given)}."
            )
        results = self.results(given)
        if given and not (self._is_tensor(given[0]) and self.device.holds(given[0])):
            with self.device.torch.inference_mode(False):
                results = [each.cpu() for each in results]
            results = results if self._is_tensor(given[0]) else [*map(self._as_array, results)]
        return results[0] if len(results) == 1 else tuple(results)

    def results(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs on the device, for all the inputs in their order."""
        with self.turn():
            run = self.run_for(tuple(map(shape_of, inputs)))
            results, blocks = self._launched(run, [*map(self.on_device, run.plan.inputs, inputs)])
            self._check(run, blocks)
        return results

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A block that has the arena to itself, and in which none of the caller's modes are on."""
        device, torch = self.device, self.device.torch
        is_mixed = torch.is_autocast_enabled(device.device.type)
        exact = torch.autocast(device.device.type, enabled=False) if is_mixed else nullcontext()
        with self._lock, device.current(), torch.inference_mode(False), torch.no_grad(), exact:
            if (stream := device.stream()) != self._stream and not device.is_capturing():
                if self._stream is not None:
                    stream.wait_stream(self._stream)
                self._stream = stream
            yield

    def run_for(self, shapes: tuple[Shape, ...]) -> DeviceRun:
        """The run for inputs of these shapes."""
        key = shapes if self._sizes else ()
        if (run := self._runs.get(key)) is None:
            point = self._sizes.point(self._sizes.of(shapes)) if self._sizes else {}
            run = self._runs[key] = DeviceRun(self.plan.at(point), self.device, self._launchers)
            if len(self._runs) > _MAX_RUNS:
                self._runs.popitem(last=False)
        self._runs.move_to_end(key)
        return run

    def on_device(self, tensor: Tensor, value: Any) -> Any:
        """An input as the kernels take it."""
        torch, value = self.device.torch, value if self._is_tensor(value) else np.asarray(value)
        dtype, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
        if (dtype, shape) != (tensor.dtype, tensor.shape):
            raise InputError(
                f"{tensor.name} is {dtype} of shape {shape}, but the network is for {tensor.dtype} "
                f"of shape {tensor.shape}. Convert it, or tune for what you have."
            )
        if not self._is_tensor(value):  # torch does not take numpy's bfloat16.
            bits = np.array(value, order="C").view("int16" if dtype == "bfloat16" else value.dtype)
            value = torch.from_numpy(bits).view(getattr(torch, dtype))
        elif value.layout is not torch.strided or not (self.device.holds(value) or value.is_cpu):
            raise InputError(
                f"{tensor.name} is on {value.device} with the layout {value.layout}, and the "
                f"network takes dense tensors on {self.device.device}. Move it there."
            )
        return self.device.plain(
            value.detach() if self.device.holds(value) else self.device.moved(value)
        )

    def arrays_for(self, run: DeviceRun, inputs: Sequence[Any]) -> dict[str, Any]:
        """By name, the arrays of one run, with fresh outputs."""
        (arena,), device = run.plan.scratch, self.device
        if self._blocks[arena.name].numel() < arena.size and not device.is_capturing():
            device.synchronize()
            # Whatever knows an address in the old arena goes with it. Growth is in large steps.
            size = max(arena.size, self._blocks[arena.name].numel() * 3 // 2)
            self._forget_graphs()
            for each in (run, *self._runs.values()):
                each.unbind()
            self._blocks[arena.name] = device.empty((0,), arena.dtype)
            self._blocks[arena.name] = device.empty((size,), arena.dtype)
        outputs = {t.name: device.empty(t.shape, t.dtype) for t in run.plan.outputs}
        return {**self._blocks, **dict(zip(self._names, inputs, strict=True)), **outputs}

    def _launched(
        self, run: DeviceRun, inputs: Sequence[Any]
    ) -> tuple[list[Any], Mapping[str, Any]]:
        """The outputs, and the arrays that have the flags of the checks."""
        if self.device.is_capturing():  # The caller's own graph needs an arena that stays its own.
            run, (arena,) = DeviceRun(run.plan, self.device, self._launchers), run.plan.scratch
            arrays = self.arrays_for(run, inputs)
            arrays[arena.name] = self.device.empty(arena.shape, arena.dtype)
        elif self._captures and (graph := self._graph_for(run, inputs)):
            return graph(inputs), self._blocks
        else:
            arrays = self.arrays_for(run, inputs)
        run.launch(arrays)
        run.calls += 1
        return [arrays[tensor.name] for tensor in run.plan.outputs], arrays

    def _graph_for(self, run: DeviceRun, inputs: Sequence[Any]) -> CapturedRun | None:
        pairs = zip(self._names, inputs, strict=True)
        addresses = tuple(x.data_ptr() for name, x in pairs if name in self._resident)
        # A graph has the precision of products that torch's settings gave when it was captured.
        key = run.plan.inputs, addresses, self.device.settings()
        if key in self._graphs:
            self._graphs.move_to_end(key)
            return self._graphs[key]
        if run.calls < (1 if len(self._graphs) < MAX_GRAPHS else _CALLS_TO_REPLACE):
            return None
        arrays, run.calls = self.arrays_for(run, inputs), 0
        if len(self._graphs) == MAX_GRAPHS:
            self.device.synchronize()
            self._graphs.popitem(last=False)
        try:
            self._pool = self._pool or self.device.module.graph_pool_handle()
            self._graphs[key] = CapturedRun(run, self.device, arrays, self._resident, self._pool)
        except Exception as error:  # It raises whatever the device's libraries do.
            self._captures = False
            self._forget_graphs()
            message = f"The network runs with no graph, because a capture failed: {error!s:.300}"
            warnings.warn(message, stacklevel=4)
        return self._graphs.get(key)

    def _forget_graphs(self) -> None:
        """Drop the captured graphs, and their memory pool, which ends with the last graph."""
        self._graphs.clear()
        self._pool = None

    def _check(self, run: DeviceRun, arrays: Mapping[str, Any]) -> None:
        """Raise for a stray index. Only a network that has checks waits for the device."""
        if checks := run.plan.checks:
            flags = self.device.torch.cat([run.view(arrays, each.place, _FLAG) for each in checks])
            for check, is_set in zip(checks, flags.tolist(), strict=True):
                if is_set:
                    raise InputError(check.message)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, self.device.torch.Tensor)

    def _as_array(self, tensor: Any) -> Any:
        if (torch := self.device.torch).bfloat16 is tensor.dtype:
            return tensor.view(torch.int16).numpy().view(DType.BFLOAT16.numpy)
        return tensor.numpy()
