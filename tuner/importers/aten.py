"""TVM's importer of PyTorch's operators, with what it gets wrong put right."""

from typing import Any

import torch
import tvm
from torch.fx import Node
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from nltsp.errors import InputError

# TVM would turn them into constants, or into nothing.
_RANDOM = ("rand", "bernoulli", "exponential", "native_dropout", "empty")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The position of an argument that is a mask, and so is not promoted.
_MASKS = {"where": 0, "masked_fill": 1}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Importer(ExportedProgramImporter):  # type: ignore[misc]
    """Its results have PyTorch's types. It keeps modules' names, and names a node that fails."""

    convert_map: dict[str, Any]
    env: dict[Node, Any]

    def __init__(self) -> None:
        super().__init__()
        self.labels: dict[str, str] = {}
        self.convert_map |= {
            "_safe_softmax.default": self._safe_softmax,
            "amax.default": lambda node: self._extreme(relax.op.max, node),
            "amin.default": lambda node: self._extreme(relax.op.min, node),
            # TVM's own give float32, whatever they are given.
            "mm.default": lambda node: relax.op.matmul(*self.retrieve_args(node)),
            "bmm.default": lambda node: relax.op.matmul(*self.retrieve_args(node)),
            "addmm.default": self._product_and_sum,
            "convolution.default": self._any_convolution,
            "index.Tensor": self._index,
        }
        self.convert_map = {name: self._labelled(f) for name, f in self.convert_map.items()}

    def knows(self, node: Node) -> bool:
        name = getattr(node.target, "__name__", "")
        return node.op != "call_function" or (
            name in self.convert_map and not name.startswith(_RANDOM)
        )

    def _labelled(self, convert: Any) -> Any:
        def labelled(node: Node) -> Any:
            modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            label = (modules[-1].removeprefix("whole").lstrip(".") if modules else "") or node.name
            given = {each: self.env[each] for each in node.all_input_nodes}
            try:
                self.env |= self._promoted(node)
                result = self._as_traced(convert(node), node.meta.get("val"))
            except Exception as error:  # Its converters raise whatever comes.
                raise InputError(
                    f"{node.target} at {label!r:.200} is not supported as it is used there: "
                    f"{error!s:.300}\nExport the network without it."
                ) from error
            self.env |= given
            if isinstance(result, tvm.ir.Var):
                self.labels.setdefault(result.name, label)
            return result

        return labelled

    def _promoted(self, node: Node) -> dict[Node, Any]:
        """TVM would round the 0.5 of `integers * 0.5`."""
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return {}
        dtype = getattr(node.meta["val"], "dtype", torch.bool)
        if name in _COMPARISONS:
            operands: Any = torch.fx.map_arg(node.args, lambda each: each.meta["val"])
            dtype = torch.result_type(*operands)
        return {
            each: self._typed(self.env[each], dtype)
            for at, each in enumerate(node.args)
            if isinstance(each, Node) and dtype is not torch.bool and at != _MASKS.get(name)
        }

    def _typed(self, value: Any, dtype: torch.dtype) -> Any:
        same = str(value.ty.dtype.dtype) == dtype_name(dtype)
        return value if same else self.block_builder.emit(relax.op.astype(value, dtype_name(dtype)))

    def _as_traced(self, result: Any, traced: Any) -> Any:
        result = self.block_builder.emit(result) if isinstance(result, tvm.ir.Call) else result
        kind = getattr(result, "ty", None)
        if isinstance(traced, torch.Tensor) and isinstance(kind, relax.TensorType):
            return self._typed(result, traced.dtype)
        return result

    def _product_and_sum(self, node: Node) -> Any:
        def times(value: Any, key: str) -> Any:
            factor = relax.const(node.kwargs.get(key, 1), dtype_name(node.meta["val"].dtype))
            return relax.op.multiply(value, factor) if key in node.kwargs else value

        term, a, b = self.retrieve_args(node)
        product = times(relax.op.matmul(a, b), "alpha")
        return product if node.kwargs.get("beta") == 0 else product + times(term, "beta")

    def _any_convolution(self, node: Node) -> Any:
        x, weights, bias, *sizes, transposed, more, groups = self.retrieve_args(node)
        rank = x.ty.ndim - 2
        strides, padding, dilation, more = (
            [*each] * (rank // len(each)) for each in (*sizes, more)
        )
        convolve = getattr(relax.op.nn, f"conv{rank}d" + "_transpose" * transposed)
        own = {"output_padding": more} if transposed else {}
        y = convolve(x, weights, strides, padding, dilation=dilation, groups=groups, **own)
        return y if bias is None else y + relax.op.reshape(bias, (-1, *[1] * rank))

    def _index(self, node: Node) -> Any:
        """A negative index counts from the end."""
        x, indices = self.retrieve_args(node)
        (axis, at), *others = ((axis, at) for axis, at in enumerate(indices) if at is not None)
        if not others:
            zero, size = (relax.const(int(n), at.ty.dtype) for n in (0, self.shape_of(x)[axis]))
            return relax.op.take(x, relax.op.where(relax.op.less(at, zero), at + size, at), axis)
        result = self._index_tensor(node)
        if [*map(int, self.shape_of(result))] != [*node.meta["val"].shape]:
            raise ValueError("it has several indices after a slice")
        return result

    def _extreme(self, reduce: Any, node: Node) -> Any:
        x, *rest = self.retrieve_args(node)
        return reduce(x, (rest[0] or None) if rest else None, bool(rest[1:] and rest[1]))

    def _safe_softmax(self, node: Node) -> Any:
        """A row that is masked whole gives zeros."""
        (x, axis), op, emit = self.retrieve_args(node)[:2], relax.op, self.block_builder.emit
        limits, dtype = torch.finfo(node.meta["val"].dtype), dtype_name(node.meta["val"].dtype)
        peak = op.maximum(op.max(x, axis, keepdims=True), relax.const(limits.min, dtype))
        power = emit(op.exp(op.subtract(x, peak)))
        total = op.maximum(op.sum(power, axis, keepdims=True), relax.const(limits.tiny, dtype))
        return op.multiply(power, op.divide(relax.const(1, dtype), total))
