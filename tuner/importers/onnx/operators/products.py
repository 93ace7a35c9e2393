"""Products of matrices, and Einsum."""

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.products import einsum, matmul
from tuner.graph.ops.shapes import transpose
from tuner.graph.ops.term import Term
from tuner.importers.onnx.node import OnnxNode, Reader


def _turned(x: Term, turns: int) -> Term:
    return transpose(x, [*range(x.rank - 2), -1, -2]) if turns and x.rank > 1 else x


def _gemm(node: OnnxNode) -> Term:
    alpha, beta, bias = node["alpha"], node["beta"], node.optional(2)
    a, b = _turned(node.x, node["transA"]), node.tensor(1)
    is_weights = b.dtype is DType.FLOAT32 and b.array is not None
    if is_weights and node["transB"] and a.rank == b.rank == 2 and a.shape[1] == b.shape[1]:
        y = einsum([(a, "mk"), (b, "nk")], "mn")  # The graph then keeps no copy of the weights.
    else:
        y = matmul(a, _turned(b, node["transB"]))
    if not y.is_float and (alpha % 1 or beta % 1):
        y = y.cast(DType.FLOAT64)
    y = y * alpha if alpha != 1 else y
    if bias is None or not beta:
        return y
    bias = bias.cast(y.dtype).broadcast(y.shape)
    return y + (bias * beta if beta != 1 else bias)


def _einsum(node: OnnxNode) -> Term:
    """Read Einsum. The axes of an ellipsis are labelled by number, counted from its end."""
    given, arrow, result = node["equation"].replace(" ", "").replace("...", ".").partition("->")

    def labels(text: str, unnamed: int) -> list[str]:
        before, dot, after = text.partition(".")
        return [*before, *(map(str, range(-unnamed, 0)) if dot else ()), *after]

    pairs = [*zip(given.split(","), node.inputs, strict=True)]
    operands = [(x, labels(text, x.rank - len(text) + 1)) for text, x in pairs]
    if any(x.rank != len(own) for x, own in operands):
        raise UnsupportedError("its equation does not fit its inputs")
    if not arrow:
        result = "." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    unnamed = max(x.rank - len(text) + 1 if "." in text else 0 for text, x in pairs)
    return einsum(operands, labels(result, unnamed))


READERS: dict[str, Reader] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": lambda n: matmul(n.x, n.tensor(1)),
}
