"""The launches of a plan at one set of sizes, made one by one or replayed as a graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nltsp.errors import InputError
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.package.contents import LAYERS, file_of
from nltsp.runtime.package.kinds import TorchDevice
from nltsp.runtime.package.launchers import Launch, Launchers
from nltsp.runtime.plan import Call, Place, Plan


class DeviceRun:
    """A `plan` whose sizes are filled in. `calls` counts how often it has run without a graph."""

    def __init__(self, plan: Plan, device: TorchDevice, launchers: Launchers) -> None:
        self.plan, self._device, self._launchers = plan, device, launchers
        self.calls = 0
        self._bound = dict[int, Launch]()
        self._ends = {tensor.name for tensor in plan.inputs + plan.outputs}
        for call in (call for call in plan.calls if file_of(call) != LAYERS):
            if (size := max(view.size for view in call.views)) > device.most_elements:
                raise InputError(
                    f"at these sizes the layer {call.label!r:.200} has an array of {size} "
                    "elements, which is more than its kernel can address. Give smaller inputs, "
                    "such as a part of the batch."
                )

    def launch(self, arrays: Mapping[str, Any]) -> None:
        for launch in self.launches(arrays):
            launch()

    def launches(self, arrays: Mapping[str, Any], layer: int | None = None) -> list[Launch]:
        """The launches of all the calls, or of one layer's. `arrays` has every array of the plan.

        The weights and the arena must stay the same until `unbind`.
        """
        found = []
        for at, call in enumerate(self.plan.calls):
            if call.blocks < 1 or layer not in (None, call.layer):
                continue
            if (launch := self._bound.get(at)) is None:
                tensors = [
                    self.view(arrays, *pair)
                    for pair in zip(call.arguments, call.views, strict=True)
                ]
                launch = self._launchers.bound(call, tensors)
                if self._is_inner(call):
                    self._bound[at] = launch
            found.append(launch)
        return found

    def unbind(self) -> None:
        self._bound.clear()

    def view(self, arrays: Mapping[str, Any], place: Place, tensor: Tensor) -> Any:
        """The tensor that lies at a place."""
        array, dtype = arrays[place.array], getattr(self._device.torch, tensor.dtype)
        if not tensor.size:
            return self._device.empty(tensor.shape, tensor.dtype)
        start, count = (
            place.offset // array.element_size(),
            tensor.size_bytes // array.element_size(),
        )
        part = array if count == array.numel() else array.view(-1).narrow(0, start, count)
        return (part if part.dtype is dtype else part.view(-1).view(dtype)).view(tensor.shape)

    def _is_inner(self, call: Call) -> bool:
        return self._ends.isdisjoint(place.array for place in call.arguments)


class CapturedRun:
    """A run as a graph of the device's, which always reads and writes the same memory.

    So it has inputs and outputs of its own, but reads the `resident` inputs where they lie.
    """

    def __init__(
        self,
        run: DeviceRun,
        device: TorchDevice,
        arrays: Mapping[str, Any],
        resident: Collection[str],
        pool: Any,
    ) -> None:
        plan = run.plan
        own = {
            tensor.name: device.empty(tensor.shape, tensor.dtype)
            for tensor in plan.inputs + plan.outputs
            if tensor.name not in resident
        }
        self._inputs = [own.get(tensor.name) for tensor in plan.inputs]
        self._outputs = [own[tensor.name] for tensor in plan.outputs]
        self._graph, stream = device.graph_class(), device.stream()
        try:
            # Other threads may go on using the device meanwhile.
            with device.module.graph(self._graph, pool=pool, capture_error_mode="thread_local"):
                run.launch({**arrays, **own})
        finally:
            device.module.set_stream(stream)  # A capture that fails leaves its own stream current.

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        for own, given in zip(self._inputs, inputs, strict=True):
            if own is not None:
                own.copy_(given)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
