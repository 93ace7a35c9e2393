"""ONNX Runtime, which is the reference for an ONNX file and folds its arithmetic on shapes."""

import os
from pathlib import Path
from typing import Any


def _runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it reports to its maker.
    import onnxruntime

    return onnxruntime


def _options(threads: int) -> Any:
    options = _runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    return options


def session(path: Path, threads: int) -> Any:
    return _runtime().InferenceSession(path, _options(threads), ["CPUExecutionProvider"])


def simplify(path: Path, result: Path) -> None:
    """Inline functions and fold constants. The basic level keeps to standard operators."""
    options = _options(1)
    options.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(result)
    for key, value in (
        ("session.disable_prepacking", "1"),
        ("session.optimized_model_external_initializers_file_name", f"{result.name}.data"),
    ):
        options.add_session_config_entry(key, value)
    _runtime().InferenceSession(path, options, ["CPUExecutionProvider"])
