"""What the readers and the writer of TIR share: its operations, and the operands of its nodes."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx
from tvm_ffi import structural_walk

from nltsp.ir.dtype import KERNEL_TYPES, DType

# A node of TIR. TVM ships no types that a checker can use.
Tir = Any

# Marks a serial loop of TIR as one dimension of a block instruction.
TENSOR_ANNOTATION = "nltsp.tensor"
# Marks a serial loop as one that a GPU's blocks or threads share out, and says which.
BINDING_ANNOTATION = "nltsp.binding"


def operation(node: Tir) -> str:
    """A node's operation, such as `add` or `exp`: its class's name, or the function it calls."""
    if not isinstance(node, tvm.ir.Call):
        return type(node).__name__.lower()
    name: str = getattr(node.op, "name", "call").rpartition(".")[2]
    return "select" if name == "if_then_else" else name


def operands(node: Tir) -> list[Tir]:
    """The sub-expressions of a node, apart from a load's indices."""
    if isinstance(node, tvm.ir.Call):
        return list(node.args)
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    if isinstance(node, tirx.Cast | tirx.Broadcast):
        return [node.value]
    if isinstance(node, tirx.Let):
        return [node.value, node.body]
    return [getattr(node, side) for side in ("a", "b") if hasattr(type(node), side)]


def dtype_of(node: Tir) -> DType | None:
    """The type of an expression, or None if it is one that no kernel of ours has."""
    return KERNEL_TYPES.get(str(getattr(node.ty, "dtype", "")))


def is_float(node: Tir) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_float


def is_integer(node: Tir) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_integer


def truncates(root: Tir) -> bool:
    """Whether a float is cast to an integer anywhere in `root`."""
    return any(is_float(cast.value) and is_integer(cast) for cast in find(root, tirx.Cast))


def is_load(node: Tir) -> bool:
    return isinstance(node, tvm.ir.TensorLoad)


def is_number(node: Tir) -> bool:
    return isinstance(node, tirx.IntImm | tirx.FloatImm)


def is_symbol(node: Tir) -> bool:
    """Whether a node is a variable that holds one number."""
    return isinstance(node, tvm.ir.Var) and isinstance(node.ty, tvm.ir.PrimType)


def descendants(node: Tir) -> Iterator[Tir]:
    yield node
    for operand in operands(node):
        yield from descendants(operand)


def reads_data(node: Tir) -> bool:
    return any(map(is_load, descendants(node)))


def raising_unless(condition: Tir, exception: str, message: str) -> Tir:
    """An assertion. TVM's constructor takes the condition first, whatever its signature says."""
    return tirx.AssertStmt(condition, tvm.ir.StringImm(exception), [tvm.ir.StringImm(message)])


def find(root: Tir, *kinds: type) -> list[Tir]:
    """Every node of these classes in a statement, an expression or a list, children first."""
    found: list[Tir] = []
    structural_walk(root, (kinds, found.append))
    return found
