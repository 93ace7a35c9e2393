"""Tensor operators, written as stages. The readers of ATen and of ONNX are made of these.

They follow numpy where frameworks agree, and take an argument where they differ. None promotes
types. Those that sum give float32 for half precision, so that a reader rounds only once.
"""
