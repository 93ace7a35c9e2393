"""Read users' networks from ONNX, ATen and Relax."""
