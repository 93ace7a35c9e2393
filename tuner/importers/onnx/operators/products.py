"""Products of matrices, Einsum, and recurrent layers."""

from functools import partial
from itertools import cycle

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.products import einsum, matmul
from tuner.graph.ops.shapes import transpose
from tuner.graph.ops.term import Term
from tuner.graph.recurrent.cells import GRU, LSTM, RNN, Cell
from tuner.graph.recurrent.layer import RecurrentWeights, recurrent
from tuner.importers.onnx.node import OnnxNode, Reader

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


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


def _recurrent(cell: Cell, activations: tuple[str, ...], node: OnnxNode) -> list[Term]:
    direction = node.choice("direction", *_BACKWARD)
    given = [bytes(each).decode(errors="replace") for each in node.get("activations", [])]
    odd = [name for name in ("clip", "input_forget", "layout") if node.get(name)]
    odd += [name for name in ("sequence_lens", "P") if node.named.get(name) is not None]
    if any(name != usual for name, usual in zip(given, cycle(activations))):
        odd.append("activations")
    if cell is GRU and not node.get("linear_before_reset"):
        odd.append("linear_before_reset")
    if odd:
        raise UnsupportedError(f"it is a recurrent layer with unusual {' and '.join(odd)}")
    inward, around = (_weights(node, name) for name in "WR")
    biases = np.zeros((len(inward), 2 * inward.shape[1]), np.float32)
    biases = biases if node.named.get("B") is None else _weights(node, "B")
    starts = [node.named.get(name) for name in ("initial_h", "initial_c")[: cell.states]]
    weights = RecurrentWeights(inward, around, *np.split(biases, 2, axis=1))
    return recurrent(cell, node.x, weights, starts, _BACKWARD[direction])


def _weights(node: OnnxNode, name: str) -> Array:
    if (array := node.named[name].array) is None or array.dtype != np.float32:
        raise UnsupportedError(f"it is a recurrent layer whose {name} is no constant of float32")
    return np.asarray(array)


READERS: dict[str, Reader] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GRU": partial(_recurrent, GRU, ("Sigmoid", "Tanh")),
    "LSTM": partial(_recurrent, LSTM, ("Sigmoid", "Tanh", "Tanh")),
    "MatMul": lambda n: matmul(n.x, n.tensor(1)),
    "RNN": partial(_recurrent, RNN, ("Tanh",)),
}
