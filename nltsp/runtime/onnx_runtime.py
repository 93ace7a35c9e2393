"""Open sessions of ONNX Runtime that print nothing and report nothing."""

import os
import re
from pathlib import Path
from typing import Any

# The name by which an exported part of a model refers to its weights, whatever their file's is.
LEFT_DATA = "left.bin"


def runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Its telemetry is on by default.
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)  # Some kernels warn past a session's own logger.
    return onnxruntime


def options_for(threads: int) -> Any:
    options = runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    return options


def session_of(model: Path | bytes, options: Any) -> Any:
    # Its fallback would print a banner, and try the same provider again.
    return runtime().InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def numpy_type(spelt: str) -> str | None:
    """numpy's name for a type such as `tensor(float)`, if the runtime exchanges it with numpy."""
    found = re.fullmatch(r"tensor\((bool|float|float16|double|u?int(?:8|16|32|64))\)", spelt)
    return found and {"float": "float32", "double": "float64"}.get(found[1], found[1])
