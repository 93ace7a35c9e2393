"""Run each runtime in a process of its own, because its idle threads spoil the others' times."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from measure.timing import sample_us, samples_us
from measure.workers.pool import Pool, WorkerSpec
from nltsp.cpus import available_cpus
from nltsp.outcome import Failure
from nltsp.runtime.arrays import Array

PEERS = ("ONNX Runtime", "OpenVINO", "torch.compile")
# It computes in bfloat16 where the CPU can.
AS_IT_COMES = "OpenVINO as it comes"
_REST_S, _WARM_UP_S, _TURN_S, _SAMPLES = 0.15, 0.1, 0.3, 5
Run = Callable[..., Any]


def _onnx_runtime(path: Path) -> Run:
    from tuner.importers.onnx.evaluators import session

    model = session(path, available_cpus())
    names = [each.name for each in model.get_inputs()]
    return lambda *inputs: model.run(None, dict(zip(names, inputs, strict=True)))[0]


def _openvino(path: Path, in_float32: bool = True) -> Run:
    import openvino

    # By default OpenVINO leaves out a core's second thread.
    settings = {"PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {}
    settings |= {"INFERENCE_NUM_THREADS": str(available_cpus()), "ENABLE_HYPER_THREADING": "YES"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True)[0]


def _inductor(path: Path) -> Run:
    import torch

    from scripts.bench.networks.zoo import example

    torch.set_num_threads(available_cpus())
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    model = torch.compile(example(path.stem)[0])
    return lambda *inputs: model(*map(torch.from_numpy, inputs)).numpy()


class PeerRuntime:
    """A worker that runs one runtime. `which` is a peer's name, or a tuned network's folder."""

    def __init__(self, which: str | Path, path: Path) -> None:
        if isinstance(which, Path):
            import tuner

            self._run: Run = tuner.load(which)
        elif which == AS_IT_COMES:
            self._run = _openvino(path, in_float32=False)
        else:
            self._run = (_onnx_runtime, _openvino, _inductor)[PEERS.index(which)](path)

    def result(self, inputs: Sequence[Array]) -> Array:
        """Take these inputs for the turns that follow, and give the output."""
        self._call, start = partial(self._run, *inputs), time.perf_counter()
        output = np.array(self._call())
        self._first_s = time.perf_counter() - start
        return output

    def turn_us(self) -> float:
        if self._first_s > _TURN_S:
            return sample_us(self._call, 0)
        sample_us(self._call, _WARM_UP_S)
        return median(samples_us(self._call, _TURN_S, _SAMPLES))


@dataclass(frozen=True)
class Runtimes:
    pools: Mapping[str, Pool]

    def results(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {name: self._call(name, "result", inputs) for name in self.pools}

    def in_turns(
        self, inputs: Sequence[Array], turns: int, seconds: float = np.inf
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Each runtime's time in each turn, and its output. No turn starts after `seconds`."""
        outputs = self.results(inputs)
        times, end = list[list[float]](), time.monotonic() + seconds
        while len(times) < turns and time.monotonic() < end:
            times.append([self._call(name, "turn_us") for name in self.pools])
        return dict(zip(self.pools, np.array(times).T, strict=True)), outputs

    def _call(self, name: str, method: str, *arguments: Any) -> Any:
        time.sleep(_REST_S)
        if isinstance(result := self.pools[name].call(method, *arguments, timeout_s=1200), Failure):
            raise SystemExit(f"{name} failed: {result.reason}")
        return result


@contextmanager
def started(runtimes: Mapping[str, str | Path], path: Path) -> Iterator[Runtimes]:
    with ExitStack() as stack:
        pools = {}
        for name, which in runtimes.items():
            # Without its telemetry package, OpenVINO reports to nobody.
            limits: Any = {"memory_bytes": 1 << 34, "growth_bytes": 1 << 34}
            spec = WorkerSpec(
                "scripts.bench.networks.peers:PeerRuntime",
                (which, path),
                blocked=("openvino_telemetry",),
                **limits,
            )
            pools[name] = stack.enter_context(closing(Pool(spec, 1, path.parent)))
        yield Runtimes(pools)


def in_turns(
    runtimes: Mapping[str, str | Path], path: Path, turns: int
) -> tuple[dict[str, Array], dict[str, Array]]:
    """`Runtimes.in_turns`, on the examples that lie beside the network's file."""
    with started(runtimes, path) as running:
        return running.in_turns([*np.load(path.with_suffix(".npz")).values()], turns)
