"""The operators that ONNX Runtime adds to ONNX's, as the files of language models have them."""
