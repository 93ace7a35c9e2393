"""Read an ONNX graph as stages. An operator means what the specification says at the file's opset.

`reader` walks the nodes. The other modules each have a table of `READERS`, by operator type. An
operator that has none is read from the function that defines it, if there is one.
"""
