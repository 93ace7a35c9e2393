"""ONNX Runtime and ONNX's own evaluator, which are what an ONNX file is compared with."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from measure.arrays import Array

# It takes the inputs by name, and gives all the outputs.
Engine = Callable[[Mapping[str, Array]], Sequence[Array]]


def _runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it reports to its maker.
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)  # Some kernels warn past a session's own logger.

    return onnxruntime


def _options(threads: int) -> Any:
    options = _runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    return options


def _session(path: Path, options: Any) -> Any:
    # Its fallback would print a banner, and try the same provider again.
    return _runtime().InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)


def session(path: Path, threads: int) -> Any:
    """As users run it, with all its rewrites of the graph."""
    return _session(path, _options(threads))


def literal(path: Path, threads: int) -> Engine | None:
    """ONNX Runtime with no rewrites, so that each node runs as written. None if it cannot."""
    options = _options(threads)
    options.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        loaded = _session(path, options)
    except Exception:  # Its errors have no common base.
        return None
    if any("bfloat16" in each.type for each in (*loaded.get_inputs(), *loaded.get_outputs())):
        return None  # It cannot exchange those with numpy.
    return lambda feeds: list(loaded.run(None, feeds))


def evaluator(model: onnx.ModelProto) -> Engine:
    """It has every operator and type, and is slow."""
    from onnx.reference import ReferenceEvaluator  # It is slow to import, and seldom needed.

    with warnings.catch_warnings(action="ignore"):
        loaded = ReferenceEvaluator(model)

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return [*map(np.asarray, loaded.run(None, dict(feeds)))]

    return run


def node_results(node: onnx.NodeProto, opset: int, inputs: Mapping[str, Array]) -> list[Array]:
    """By the evaluator, or none if that fails."""
    given, wanted = (
        [onnx.ValueInfoProto(name=n) for n in names] for names in (inputs, node.output)
    )
    graph = onnx.helper.make_graph([node], "node", given, wanted)
    try:
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return [*evaluator(model)(inputs)]
    except Exception:  # It raises whatever comes.
        return []
