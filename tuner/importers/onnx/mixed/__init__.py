"""An ONNX model of which some parts cannot be tuned, and so are left to ONNX Runtime."""
