"""Read an ONNX graph as stages. An operator means what the specification says at the file's opset.

`reader` walks the nodes, and `operators` has the rule for each. An operator that has no rule is
read from the function that defines it, if there is one.
"""
