"""A plugin for pytest that leaves only what a user of Triton has: numpy, torch and Triton."""

import sys

for name in [
    "tvm",
    "tvm_ffi",
    "scipy",
    "sklearn",
    "xgboost",
    "rich",
    "onnx",
    "onnxruntime",
    "psutil",
    "ml_dtypes",
]:
    sys.modules[name] = None
