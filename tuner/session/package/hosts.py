"""Where a package runs before it is written: in this process, or in a worker."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from measure.workers.carried import carry_code, spec_under
from measure.workers.discovery import Devices
from measure.workers.pool import Pool, WorkerSpec
from nltsp.errors import InputError, TuningError
from nltsp.ir.sizes import Point
from nltsp.outcome import Failure, Status
from nltsp.runtime.arrays import Array
from nltsp.runtime.package.network import PackagedNetwork
from nltsp.scratch import scratch_folder
from tuner.artifacts.package_files import write_package
from tuner.backends.packaging.workers import PackageHost, handler
from tuner.session.package.building import BuiltPackage

# Calls a method of a `PackageHost`, by its name.
Host = Callable[..., Any]
# A device first compiles every kernel.
_ON_A_DEVICE_S = 1800.0

_PRODUCTS = {
    getattr(torch.ops.aten, name).default
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")
}


class HostError(TuningError):
    """A package did not run. `layer` is the position of the one whose launch raised, if any did."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(
            f"the network's package fails: {failure.reason:.500}\nThis is a fault in nltsp or in "
            "the device's libraries: please report it, and run the original meanwhile."
        )
        self.failure, found = failure, re.match(r"RuntimeError: layer (\d+): ", failure.reason)
        self.layer = int(found[1]) if found else None


class WideProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Multiplies half precision on the CPU by way of float32, in which torch sums it anyway.

    Most CPUs have no instructions for half precision, and there torch's own loops are 50 times
    slower.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if func in _PRODUCTS else None
        if first is None or not first.is_cpu or first.dtype not in (torch.half, torch.bfloat16):
            return func(*args, **kwargs or {})
        wide = (each.float() if isinstance(each, torch.Tensor) else each for each in args)
        return func(*wide, **kwargs or {}).to(first.dtype)


def in_this_process(package: BuiltPackage) -> Host:
    """A host for a package that has no kernels, and so runs on the CPU."""
    host = PackageHost()
    host.network = PackagedNetwork(package.contents, "cpu")

    def call(method: str, *arguments: Any) -> Any:
        try:
            return getattr(host, method)(*arguments)
        except (
            RuntimeError,
            IndexError,
            TypeError,
        ) as error:  # torch lacks an operator for a type.
            raise HostError(Failure(Status.RUN_ERROR, f"in torch, {error}")) from error

    return call


@contextmanager
def in_a_worker(
    where: Devices | WorkerSpec, timeout_s: float = _ON_A_DEVICE_S
) -> Iterator[Callable[[BuiltPackage], Host]]:
    """A function that loads a package into a worker, in the place of the last one."""
    with scratch_folder() as folder:
        if isinstance(where, Devices):
            carry_code(folder)
            spec = replace(spec_under(where.python, handler("PackageHost"), folder), device=True)
        else:
            spec = replace(where, memory_bytes=1 << 62)
        # A worker that was replaced for its growth would have lost the package.
        with closing(Pool(replace(spec, growth_bytes=1 << 62), 1, folder)) as pool:
            numbers = count()

            def call(method: str, *arguments: Any) -> Any:
                if isinstance(
                    result := pool.call(method, *arguments, timeout_s=timeout_s), Failure
                ):
                    raise HostError(result)
                return result

            def opened(package: BuiltPackage) -> Host:
                (own := Path(folder, "packages", f"package_{next(numbers)}")).mkdir(parents=True)
                write_package(own, package.contents, "")
                call("open", str(own))
                return call

            yield opened


class HostedNetwork:
    """A package in a host, at one size, in the form that a network's check takes."""

    def __init__(self, package: BuiltPackage, host: Host, point: Point) -> None:
        self._host, self._plan = host, package.contents.plan.at(point)
        self.layout = package.layout.at(point)
        self._shapes = tuple(tensor.shape for tensor in self._plan.inputs)

    def __call__(self, *inputs: Array) -> list[Array]:
        if isinstance(found := self._host("run", self._shapes, _contents(inputs)), str):
            raise InputError(found)
        pairs = zip(self._plan.outputs, found, strict=True)
        return [np.frombuffer(raw, t.dtype.numpy).reshape(t.shape) for t, raw in pairs]

    def blocks(self, inputs: Sequence[Array]) -> dict[str, Array]:
        given = {tensor.name: x for tensor, x in zip(self._plan.inputs, inputs, strict=True)}
        return given | {t.name: t.empty() for t in self._plan.scratch + self._plan.outputs}

    def run_layer(self, position: int, blocks: Mapping[str, Array]) -> None:
        given = dict(zip(blocks, _contents([*blocks.values()]), strict=True))
        for name, raw in self._host("run_layer", position, self._shapes, given).items():
            blocks[name][...] = np.frombuffer(raw, blocks[name].dtype).reshape(blocks[name].shape)

    def times_us(
        self, inputs: Sequence[Array], layers: Sequence[int]
    ) -> tuple[float, bool, list[float]]:
        """The time of a call, whether that replays a graph, and the times of these layers."""
        whole_us, is_graph, each_us = self._host(
            "times_us", self._shapes, _contents(inputs), layers
        )
        return whole_us, is_graph, each_us


def _contents(arrays: Sequence[Array]) -> list[bytes]:
    return [array.tobytes() for array in arrays]
