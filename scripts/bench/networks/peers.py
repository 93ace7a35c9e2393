"""Run each runtime in a process of its own, because its idle threads spoil the others' times."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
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
_REST_S, _WARM_UP_S, _TURN_S, _SAMPLES = 0.15, 0.1, 0.3, 5


def _onnx_runtime(path: Path, inputs: list[Array]) -> Callable[[], Any]:
    from tuner.importers.onnx.evaluators import session

    model = session(path, available_cpus())
    feed = {each.name: x for each, x in zip(model.get_inputs(), inputs, strict=True)}
    return lambda: model.run(None, feed)[0]


def _openvino(path: Path, inputs: list[Array]) -> Callable[[], Any]:
    import openvino

    # By default OpenVINO computes in bfloat16 where the CPU can, and leaves out a core's second
    # thread.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"INFERENCE_NUM_THREADS": str(available_cpus()), "ENABLE_HYPER_THREADING": "YES"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)[0]


def _inductor(path: Path, inputs: list[Array]) -> Callable[[], Any]:
    import torch

    from scripts.bench.networks.zoo import example

    torch.set_num_threads(available_cpus())
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    model, tensors = torch.compile(example(path.stem)[0]), [*map(torch.from_numpy, inputs)]
    return lambda: model(*tensors).numpy()


class PeerRuntime:
    """A worker that runs one runtime. `which` is a peer's name, or a tuned network's folder."""

    def __init__(self, which: str | Path, path: Path) -> None:
        inputs = [*np.load(path.with_suffix(".npz")).values()]
        if isinstance(which, Path):
            import tuner

            network = tuner.load(which)
            self.result = lambda: network(*inputs)
        else:
            self.result = (_onnx_runtime, _openvino, _inductor)[PEERS.index(which)](path, inputs)

    def turn_us(self) -> float:
        sample_us(self.result, _WARM_UP_S)
        return median(samples_us(self.result, _TURN_S, _SAMPLES))


def in_turns(
    runtimes: Mapping[str, str | Path], path: Path, turns: int
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Each runtime's time in each turn, and its output."""

    def call(name: str, method: str) -> Any:
        time.sleep(_REST_S)
        if isinstance(result := pools[name].call(method, timeout_s=1200), Failure):
            raise SystemExit(f"{name} failed: {result.reason}")
        return result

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
        outputs = {name: call(name, "result") for name in runtimes}
        times = np.array([[call(name, "turn_us") for name in runtimes] for _ in range(turns)])
    return dict(zip(runtimes, times.T, strict=True)), outputs
