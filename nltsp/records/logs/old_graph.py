"""Rebuild TIR that TVM 0.16 or 0.17 saved as a graph of nodes, which today's TVM cannot load.

A node refers to another by its position, and position 0 is null.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx

from nltsp.codegen.tir_nodes import Tir

# Nodes whose constructor takes just their children, in this order.
_PLAIN: dict[str, tuple[Callable[..., Tir], str]] = {
    **{
        name: (getattr(tirx, name), "a b")
        for group in ("Add Sub Mul Div Mod FloorDiv FloorMod", "Min Max EQ NE LT LE GT GE And Or")
        for name in group.split()
    },
    "Not": (tirx.Not, "a"),
    "Select": (tirx.Select, "condition true_value false_value"),
    "Let": (tirx.Let, "var value body"),
    "Range": (tvm.ir.Range.from_min_extent, "min extent"),
    "BufferRegion": (tirx.BufferRegion, "buffer region"),
    "BufferLoad": (tirx.BufferLoad, "buffer indices"),
    "BufferStore": (tirx.BufferStore, "buffer value indices"),
    "IfThenElse": (tirx.IfThenElse, "condition then_case else_case"),
    "Evaluate": (tirx.Evaluate, "value"),
    "BlockRealize": (s_tir.SBlockRealize, "iter_values predicate block"),
    "IndexMap": (tirx.IndexMap, "initial_indices final_indices inverse_index_map"),
}
_FUNCTIONS = {
    name: getattr(tirx, "abs" if name == "fabs" else name)
    for group in (
        "if_then_else likely fabs floor ceil round trunc nearbyint fmod pow sqrt rsqrt",
        "exp exp2 log log2 log10 log1p erf sigmoid sin cos tan sinh cosh tanh asin acos atan isnan",
        "shift_left shift_right bitwise_and bitwise_or bitwise_xor bitwise_not q_multiply_shift",
    )
    for name in group.split()
}


def is_old(graph: dict[str, Any]) -> bool:
    return "type_key" in graph["nodes"][0]


def load(graph: dict[str, Any]) -> Tir:
    return _SavedNodes(graph["nodes"]).node(graph["root"])


class _SavedNodes:
    """A saved graph. Each node is built once, because variables and buffers compare by identity."""

    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self._nodes, self._built = nodes, dict[int, Tir]({0: None})

    def node(self, position: int | str) -> Tir:
        if (at := int(position)) not in self._built:
            self._built[at] = self._build(self._nodes[at])
        return self._built[at]

    def _fields(self, position: int | str) -> dict[str, str]:
        return dict(self._nodes[int(position)]["attrs"])

    def _pairs(self, position: int | str) -> dict[int, int]:
        """The positions of the keys and values of a map whose keys are nodes."""
        data = self._nodes[int(position)].get("data", [])
        return dict(zip(data[::2], data[1::2], strict=True))

    def _build(self, node: dict[str, Any]) -> Tir:
        kind, fields = node["type_key"].rpartition(".")[2], node.get("attrs", {})

        def children(names: str) -> list[Tir]:
            return [self.node(fields[name]) for name in names.split()]

        match kind:
            case _ if kind in _PLAIN:
                return _PLAIN[kind][0](*children(_PLAIN[kind][1]))
            case "String" | "Op":
                return node.get("repr_str", "")
            case "Array":
                return [self.node(item) for item in node.get("data", [])]
            case "IntImm":
                return tirx.IntImm(fields["dtype"], int(fields["value"]))
            case "FloatImm":
                return tirx.FloatImm(fields["dtype"], float(fields["value"]))
            case "Var" | "SizeVar":
                return tirx.Var(self.node(fields["name"]), fields["dtype"])
            case "Cast":
                return tirx.Cast(fields["dtype"], self.node(fields["value"]))
            case "Call" if (name := self.node(fields["op"]).removeprefix("tir.")) in _FUNCTIONS:
                return _FUNCTIONS[name](*self.node(fields["args"]))
            case "IterVar":
                domain, var, tag = children("dom var thread_tag")
                return tirx.IterVar(domain, var, int(fields["iter_type"]), tag)
            case "Buffer":
                pointer = self._fields(self._fields(fields["data"])["type_annotation"])
                scope = self.node(pointer["storage_scope"]) or "global"
                shape, name = children("shape name")
                return tirx.decl_buffer(shape, fields["dtype"], name, scope=scope, layout=None)
            case "SeqStmt":
                return _sequence(self.node(fields["seq"]))
            case "LetStmt":
                return _sequence([tirx.Bind(*children("var value")), self.node(fields["body"])])
            case "For":
                loop, rest = children("loop_var min extent"), children("body thread_binding")
                return tirx.For(*loop, int(fields["kind"]), *rest, self._annotations(fields))
            case "Block":
                names = "iter_vars reads writes name_hint body init alloc_buffers match_buffers"
                return s_tir.SBlock(*children(names), self._annotations(fields))
            case "PrimFunc":
                # Today the buffers themselves are the parameters.
                buffers, handles = self._pairs(fields["buffer_map"]), int(fields["params"])
                params = [self.node(buffers.get(at, at)) for at in self._nodes[handles]["data"]]
                func = tirx.PrimFunc(params, self.node(fields["body"]))
                return func.with_attr({"global_symbol": "main", "tirx.noalias": True})
            case "IRModule":
                (function,) = self._pairs(fields["functions"]).values()
                return tvm.IRModule({"main": self.node(function)})
        what = f"a call to {self.node(fields['op'])}" if kind == "Call" else f"a {kind}"
        raise ValueError(f"it has {what}, which is not read from databases of this age")

    def _annotations(self, fields: dict[str, str]) -> dict[str, Tir]:
        """The string and integer annotations, which a trace may remove. Others change no loop."""
        node = self._nodes[int(fields["annotations"])]
        return {
            key: self.node(at)
            for key, at in zip(node.get("keys", []), node.get("data", []), strict=False)
            if self._nodes[at]["type_key"] in ("runtime.String", "IntImm")
        }


def _sequence(statements: list[Tir]) -> Tir:
    nested = (each.seq if isinstance(each, tirx.SeqStmt) else [each] for each in statements)
    return tirx.SeqStmt([statement for group in nested for statement in group])
