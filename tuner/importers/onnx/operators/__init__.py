"""ONNX's operators. Each module has a table of `READERS`, by operator type."""
