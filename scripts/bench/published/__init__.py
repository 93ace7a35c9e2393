"""Published models as they come, on real inputs, beside ONNX Runtime."""
