"""The peak memory of a network's call: as TVM plans it, and as Linux counts it for any runtime."""

import ctypes
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from measure.workers.pool import Pool, WorkerSpec
from nltsp.outcome import Failure
from nltsp.runtime.arrays import Array
from tuner.importers.onnx import evaluators

PEERS = ("TVM", "ONNX Runtime")
_THREADS = 2
_TARGET = {"kind": "llvm", "host": {"kind": "llvm"}}
_PR_SET_THP_DISABLE, _MADV_POPULATE_READ = 41, 22


def tvm_planned_bytes(path: Path) -> int:
    """The lower peak of TVM's two pipelines: `tvm.compile` does not fuse, and fusing can cost."""
    return min(tvm_pipelines_bytes(path).values())


def tvm_pipelines_bytes(path: Path) -> dict[str, int]:
    """Each pipeline's peak: the most that one call needs in live storage and its own scratch."""
    return {name: _planned_bytes(module) for name, module in _lowered(path).items()}


def measured_bytes(which: str | Path, path: Path) -> int:
    """The bytes that the first call adds to the peak resident size of a fresh process.

    `which` is a peer's name, or the folder of a tuned network. The count is exact to a page if the
    call keeps its memory. If the call frees it, Linux may miss 128 KiB of the peak for each core.
    """
    limits: Any = {"memory_bytes": 1 << 34, "growth_bytes": 1 << 34}
    arguments = (which.absolute() if isinstance(which, Path) else which, path.absolute())
    # `malloc_trim` leaves the free top of any heap but the main one resident.
    one_heap = {"MALLOC_ARENA_MAX": "1"}
    spec = WorkerSpec(
        "scripts.bench.networks.memory_peers:FirstCall", arguments, environment=one_heap, **limits
    )
    with tempfile.TemporaryDirectory() as folder, closing(Pool(spec, 1, Path(folder))) as pool:
        if isinstance(result := pool.call("growth_bytes", timeout_s=1200), Failure):
            raise SystemExit(f"{which} failed: {result.reason}")
    return int(result)


def _simplify(path: Path, result: Path) -> None:
    """Inline functions and fold shapes with ONNX Runtime. Without that, TVM reads few networks."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.optimized_model_filepath = 4, str(result)
    data = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(data, f"{result.name}.data")
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _lowered(path: Path) -> dict[str, Any]:
    """The module that TVM's own front end reads, as each pipeline lowers it."""
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        _simplify(path, simple := Path(folder, "simple.onnx"))
        module = from_onnx(onnx.load(simple))
    with tvm.target.Target(_TARGET) as target:
        return {
            "unfused": tvm.relax.get_pipeline("default")(module),
            "fused": tvm.relax.get_default_pipeline(target)(module),
        }


def _planned_bytes(module: Any) -> int:
    """A module's peak. A storage counts until its last use, though TVM's pool keeps it longer."""
    import tvm

    main, scratch = module["main"], _scratch_bytes(module)
    values = {each.var: each.value for block in main.body.blocks for each in block.bindings}

    def storages(value: Any) -> Iterator[Any]:
        if isinstance(value, tvm.ir.Var) and value in values:
            yield from [value] if value in sizes else storages(values[value])
        elif isinstance(value, tvm.relax.TupleGetItem):
            whole = value.tuple_value
            while isinstance(whole, tvm.ir.Var):
                whole = values[whole]
            yield from storages(whole.fields[value.index])
        elif isinstance(value, tvm.relax.Tuple | tvm.ir.Call):
            for part in value.args if isinstance(value, tvm.ir.Call) else value.fields:
                yield from storages(part)

    sizes: dict[Any, int] = {}
    first: dict[Any, int] = {}
    last: dict[Any, int] = {}
    calls: list[int] = []
    for name, value in values.items():
        callee = value.op if isinstance(value, tvm.ir.Call) else None
        if isinstance(callee, tvm.ir.GlobalVar):
            last |= dict.fromkeys(storages(value), len(calls))
            calls.append(scratch[callee.name_hint])
        elif callee == tvm.ir.Op.get("relax.vm.alloc_storage"):
            sizes[name], first[name] = int(value.args[0].values[0]), len(calls)
    last |= dict.fromkeys(storages(main.body.body), len(calls))
    totals = np.array(calls)
    for storage, end in last.items():
        totals[first[storage] : end + 1] += sizes[storage]
    return int(totals.max())


def _scratch_bytes(module: Any) -> dict[str, int]:
    """Each kernel's scratch, after the passes that shrink its buffers and share their storage."""
    import tvm
    from tvm_ffi import structural_walk

    def allocated_bytes(kernel: Any) -> int:
        found: list[Any] = []
        structural_walk(kernel.body, (tvm.tirx.AllocBuffer, found.append))
        buffers = [each.buffer for each in found]
        return sum(math.prod(map(int, b.shape)) * tvm.DataType(b.dtype).itemsize for b in buffers)

    kernels = {n: f for n, f in module.functions_items() if isinstance(f, tvm.tirx.PrimFunc)}
    bound = tvm.tirx.transform.BindTarget(tvm.target.Target(_TARGET))(tvm.IRModule(kernels))
    lowered = tvm.tirx.get_tir_pipeline("default")[0](bound)
    return {name.name_hint: allocated_bytes(kernel) for name, kernel in lowered.functions_items()}


def _tvm(path: Path, inputs: list[Array]) -> Callable[[], Any]:
    import tvm

    module = min(_lowered(path).values(), key=_planned_bytes)
    executable = tvm.compile(module, tvm.target.Target(_TARGET), relax_pipeline=None)
    # A library holds machine code already, while the JIT would make it during the first call.
    with tempfile.TemporaryDirectory() as folder:
        executable.export_library(library := str(Path(folder, "network.so")))
        main = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    tensors = [*map(tvm.runtime.tensor, inputs)]
    return lambda: main(*tensors)


def _onnx_runtime(path: Path, inputs: list[Array]) -> Callable[[], Any]:
    model = evaluators.session(path, _THREADS)
    feed = {each.name: x for each, x in zip(model.get_inputs(), inputs, strict=True)}
    return lambda: model.run(None, feed)


class FirstCall:
    """The worker of `measured_bytes`."""

    def __init__(self, which: str | Path, path: Path) -> None:
        self._call: Callable[[], Any]
        self._libc = ctypes.CDLL(None, use_errno=True)
        # Huge pages would round the count to 2 MiB.
        self._libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        inputs = [*np.load(path.with_suffix(".npz")).values()]
        if isinstance(which, Path):
            import tuner

            network = tuner.load(which)
            self._call = lambda: network(*inputs)
        else:
            self._call = (_tvm, _onnx_runtime)[PEERS.index(which)](path, inputs)

    def growth_bytes(self) -> int:
        """Measure on a fresh thread, whose stack and workspaces hold nothing left from loading."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._growth_bytes).result()

    def _growth_bytes(self) -> int:
        self._touch_files()
        # Freed pages that stayed resident would be used again, unseen.
        self._libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status_bytes("VmRSS")
        self._result = self._call()
        return _status_bytes("VmHWM") - before

    def _touch_files(self) -> None:
        """Page in code and mapped weights now, or their first use would count as growth."""
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions, _, _, inode, *_ = line.split()
            if inode != "0" and permissions.startswith("r"):
                start, end = (int(address, 16) for address in span.split("-"))
                pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                if self._libc.madvise(*pages, _MADV_POPULATE_READ):
                    raise OSError(ctypes.get_errno(), f"cannot page in {line}. Use Linux 5.14+.")


def _status_bytes(key: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10
