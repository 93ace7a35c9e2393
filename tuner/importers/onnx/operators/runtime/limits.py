"""Refuse the parts of an operator that its reader does not know. Each release adds some."""

from collections.abc import Container

from tuner.graph.builder import UnsupportedError
from tuner.importers.onnx.node import OnnxNode


def knowing(node: OnnxNode, attributes: str, inputs: Container[int], **defaults: object) -> None:
    """Raise unless the node has only these attributes and inputs, or others at their `defaults`."""
    for name, value in node.named.items():
        if name not in attributes.split() and (name not in defaults or value != defaults[name]):
            raise UnsupportedError(f"it has the attribute {name!r:.40}")
    for at, value in enumerate(node.inputs):
        if value is not None and at not in inputs:
            raise UnsupportedError(f"it has its optional input {at}")
