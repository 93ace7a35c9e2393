"""Walk a graph of ATen operators, and build ours."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import fx

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.ir.index import VariesError
from nltsp.ir.sizes import Size, varies
from nltsp.runtime.ranges import NO_RANGES, Ranges
from nltsp.runtime.torch_arrays import array_of
from tuner.graph.builder import (
    AlwaysFailsError,
    GraphBuilder,
    RangeError,
    UnsupportedError,
    checked_dtype,
)
from tuner.graph.graph import Graph
from tuner.graph.ops.shapes import reshape, transpose
from tuner.graph.ops.term import Term, constant, full
from tuner.importers.aten.decompositions import decomposition, has_decomposition, operands_of
from tuner.importers.aten.operators import moving, pointwise, quantized, reducing, spatial
from tuner.importers.aten.rule import TracedOperator, name_of, rule_for, with_defaults
from tuner.importers.aten.symbols import Symbols, hinted, is_symbolic, ranges_around, symbols_in
from tuner.importers.aten.tensors import dtype_name, memory_order
from tuner.importers.original import UnreadError

_RULES = pointwise.RULES | quantized.RULES | moving.RULES | reducing.RULES | spatial.RULES
# These operators look only at their tensor's type and shape.
_BLIND = (
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
    "zero",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
    "new_empty_strided",
)
# These assert what the trace has already settled.
_SETTLED = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
_MAX_LISTED = 8
# A decomposition may call its own operator on fewer axes, or go round in a circle.
_MAX_RECURSION = 6

# A term, a constant as PyTorch has it, a number, or a list of these.
Meaning = Any


def read(
    module: fx.GraphModule,
    inputs: Mapping[str, fx.Node],
    constants: Mapping[fx.Node, torch.Tensor],
) -> Graph:
    """Our graph for a traced module, in which no operator may work in place.

    Each placeholder must be among the `inputs` or the `constants`.
    """
    return Reader().whole(module, inputs, constants)


def objection(node: fx.Node) -> str | None:
    """The reason that this call cannot be read, whatever its tensors hold, or None."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    reader = Reader(ranges_around(values))

    def given(value: Any) -> Meaning:
        if isinstance(value, list | tuple):
            return [*map(given, value)]
        if isinstance(value, torch.SymInt):
            return reader.symbols.size(value)
        if is_symbolic(value) and (scalar := reader.symbols.scalar(value)):
            return scalar
        if is_symbolic(value):
            raise UnsupportedError("a number or a shape depends on the data")
        return reader.input(value) if isinstance(value, torch.Tensor) else value

    try:
        known = {each: given(each.meta.get("val")) for each in node.all_input_nodes}
        if name_of(node.target) == "as_strided":
            base = _base(node)
            known[base] = given(base.meta["val"])
        result = reader.call(node, known, ())
        for user in node.users if isinstance(result, list) else ():
            if user.target is operator.getitem and user.users:
                _available(result[user.args[1]])
    except (UnsupportedError, VariesError) as reason:
        return str(reason)
    return None


def label_of(node: fx.Node) -> str:
    """The name of the module that a node is in, or else the node's own name."""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (modules[-1].removeprefix("whole").lstrip(".") if modules else "") or node.name


class Reader:
    """Reads one graph. Afterwards, `meanings` has what each node stands for."""

    def __init__(self, ranges: Ranges = NO_RANGES) -> None:
        self.builder, self.meanings = GraphBuilder(ranges=ranges), dict[fx.Node, Meaning]()
        self.symbols = Symbols(self.builder)
        # By a constant's identity, which the tensor itself holds on to.
        self._constants = dict[int, tuple[torch.Tensor, Term]]()

    def input(self, traced: Any, shape: Sequence[int] | None = None) -> Term:
        dtype, own = self._kind(traced)
        return reshape(Term.of(self.builder, self.builder.input(dtype, shape or own)), own)

    def whole(
        self,
        module: fx.GraphModule,
        inputs: Mapping[str, fx.Node],
        constants: Mapping[fx.Node, torch.Tensor],
        shapes: Sequence[Sequence[int]] = (),
        guards: Sequence[Any] = (),
    ) -> Graph:
        """Read the module. The other arguments are those of `begin`."""
        self.begin(inputs, constants, shapes, guards)
        known, what = self.meanings, ""
        try:
            for node in _calls(module.graph):
                self.builder.label = label_of(node)
                what = f"{node.target} at {self.builder.label!r:.200}"
                known[node] = self.call(node, known, ())
            what = "an output"
            results = _results(module.graph, known)
            return self.builder.finish([self._term(each).buffer for each in results])
        except RangeError as reason:
            raise reason.refusal(what) from None
        except VariesError as reason:
            raise UnreadError(str(RangeError(reason).refusal(what))) from None
        except UnsupportedError as reason:
            raise _refusal(reason, what, module, known) from None

    def begin(
        self,
        inputs: Mapping[str, fx.Node],
        constants: Mapping[fx.Node, torch.Tensor],
        shapes: Sequence[Sequence[int]],
        guards: Sequence[Any],
    ) -> None:
        """Take the inputs. `shapes` are theirs, unless their symbols are named as the ranges.

        A call fails at sizes that do not meet the `guards`.
        """
        known, what = self.meanings, "the traced program"
        known |= constants
        try:
            traced = [size for node in inputs.values() for size in node.meta["val"].shape]
            self.symbols.bind(zip(traced, chain.from_iterable(shapes), strict=False))
            self.builder.label = ""
            self.symbols.keep_to_trace([*filter(is_symbolic, traced)])
            for guard in guards:
                self.symbols.require(guard)
            given = iter(shapes)
            for name, node in inputs.items():
                what, self.builder.label = f"the input {name!r:.200}", name
                known[node] = self.input(node.meta["val"], next(given, None))
        except (RangeError, VariesError) as reason:
            raise RangeError(reason).refusal(what) from None
        except UnsupportedError as reason:
            raise reason.refusal(what) from None

    def call(self, node: fx.Node, known: Mapping[fx.Node, Meaning], around: Any) -> Meaning:
        """Read one node. `around` are the operators whose decompositions the node is in."""
        target: Any = node.target
        if node.op == "get_attr":
            return reduce(getattr, target.split("."), node.graph.owning_module)
        traced, name = node.meta.get("val"), name_of(target)
        if is_symbolic(traced) and self.symbols.knows(traced):
            is_whole = isinstance(traced, torch.SymInt)
            return self.symbols.size(traced) if is_whole else self.symbols.scalar(traced)
        if name == "_assert_scalar" and self.symbols.knows(holds := _traced(node.args[0])):
            return self.symbols.require(holds.node.expr) if is_symbolic(holds) else None
        given: Any = fx.map_arg((node.args, node.kwargs), lambda n: _available(known[n]))
        args, kwargs = given
        if target is operator.getitem:
            return args[0][args[1]]
        if name in _SETTLED or isinstance(traced, int):
            return traced
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UnsupportedError("it is control flow")
        is_known = not any(isinstance(each, Term | Size) for each in operands_of([args, kwargs]))
        if name in ("item", "_local_scalar_dense") and not is_known:
            raise UnsupportedError("it turns a tensor into a Python number")
        if name == "native_dropout" and args[2] is not False:
            raise UnsupportedError("dropout is random until you call eval()")
        if not isinstance(target, torch._ops.OpOverload):
            if is_known:
                return target(*args, **kwargs)
            raise UnsupportedError("it is no ATen operator")
        is_quantized = "quantiz" in target.namespace + name and not name.startswith("fake_")
        if is_quantized and not rule_for(target, _RULES):
            raise UnsupportedError("only quantizing by tensor or by channel is read, as in PT2E")
        if target._schema.is_mutable:
            raise UnsupportedError("it changes a tensor in place")
        is_random = torch.Tag.nondeterministic_seeded in target.tags
        if name in _BLIND and not symbols_in(traced) and not varies(*operands_of([args, kwargs])):
            like = _traced(node.args[0])
            layout = ([*map(hinted, sizes)] for sizes in (like.shape, like.stride()))
            args, is_known = (torch.empty_strided(*layout, dtype=like.dtype), *args[1:]), True
        if is_known and not is_random and target.namespace == "aten":
            return _eagerly(target, args, kwargs)
        kinds = [self._kind(each) for each in operands_of(traced)]
        if traced is not None and not kinds:
            raise UnsupportedError("its result is a number that depends on the data")
        if name == "as_strided":
            args, kwargs = self._on_storage(node, known, with_defaults(target, args, kwargs)[0]), {}
        if kinds and all(0 in shape for _, shape in kinds):
            results = [full(self.builder, shape, 0, dtype) for dtype, shape in kinds]
        elif rule := rule_for(target, _RULES):
            own, named = self._terms(with_defaults(target, args, kwargs))
            out = TracedOperator(self.builder, target, *(kinds[0] if kinds else ("", ())))
            try:
                results = rule(out, *own, **named)
            except VariesError as error:  # PyTorch's own formula may serve for any size.
                if target in around or not has_decomposition(target):
                    raise UnsupportedError(error) from None
                results = self._decomposed(target, args, kwargs, (*around, target), is_random)
        elif around.count(target) == _MAX_RECURSION:
            raise UnsupportedError(
                "it is random" if is_random else f"there is no kernel for {target}"
            )
        else:
            results = self._decomposed(target, args, kwargs, (*around, target), is_random)
        return self._as_traced(results if isinstance(results, list) else [results], traced)

    def _decomposed(
        self, target: Any, args: Any, kwargs: Any, around: Any, is_random: bool
    ) -> list[Meaning]:
        try:
            graph, guards = decomposition(target, args, kwargs, self.builder.ranges)
        except UnsupportedError:
            if is_random:
                raise UnsupportedError("it is random") from None
            raise
        placeholders = graph.find_nodes(op="placeholder")
        known = dict(zip(placeholders, operands_of([args, kwargs]), strict=True))
        outer, self.symbols = self.symbols, Symbols(self.builder, by_name=False)
        try:
            for node, meaning in known.items():
                traced = node.meta["val"]
                pairs = getattr(traced, "shape", [traced]), getattr(meaning, "shape", [meaning])
                self.symbols.bind(zip(*pairs, strict=True))
            self.symbols.assume(guards)
            for node in _calls(graph):
                known[node] = self.call(node, known, around)
        finally:
            self.symbols = outer
        return [known.get(each) for each in graph.output_node().args[0]]  # type: ignore[union-attr]

    def _as_traced(self, results: Sequence[Meaning], traced: Any) -> Meaning:
        def fitted(result: Meaning, like: Any) -> Meaning:
            if result is None or like is None:
                return None
            dtype, shape = self._kind(like)
            if 0 in shape:
                return full(self.builder, shape, 0, dtype)
            if isinstance(result, torch.Tensor) and not varies(*shape):
                return result.to(like.dtype).reshape(shape)
            return reshape(self._term(result).cast(dtype).stored, shape)

        if isinstance(traced, list | tuple):
            return [fitted(*pair) for pair in zip(results, traced, strict=False)]
        return fitted(results[0], traced)

    def _term(self, meaning: Meaning) -> Term:
        if isinstance(meaning, Term):
            return meaning
        if not isinstance(_available(meaning), torch.Tensor):
            raise UnsupportedError("it is not a tensor")
        if id(meaning) not in self._constants:
            self._kind(meaning)
            self._constants[id(meaning)] = meaning, constant(self.builder, array_of(meaning))
        return self._constants[id(meaning)][1]

    def _terms(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._terms(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._terms, value)]
        if isinstance(value, complex):
            raise UnsupportedError("it has a complex number")
        return self._term(value) if isinstance(value, torch.Tensor) else value

    def _on_storage(
        self, node: fx.Node, known: Mapping[fx.Node, Meaning], args: Sequence[Any]
    ) -> list[Any]:
        """The arguments of `as_strided`, with its tensor's whole storage as PyTorch lays it out."""
        base, (_, size, stride, offset) = _base(node), args
        whole, order = self._term(known[base]), memory_order(_traced(base))
        offset = (
            self.symbols.size(_traced(node.args[0]).storage_offset()) if offset is None else offset
        )
        return [reshape(transpose(whole, order), [whole.size]), size, stride, offset]

    def _kind(self, tensor: Any) -> tuple[DType, tuple[int, ...]]:
        """A traced tensor's type and shape."""
        if not isinstance(tensor, torch.Tensor):
            raise UnsupportedError("it is not a tensor")
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            raise UnsupportedError("a tensor is not a dense one on the CPU")
        if not self.symbols.knows(tensor):
            raise UnsupportedError("a shape is not fixed, or depends on the data")
        return checked_dtype(dtype_name(tensor.dtype)), tuple(map(self.symbols.size, tensor.shape))


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op not in ("placeholder", "output")]


def _results(graph: fx.Graph, known: Mapping[fx.Node, Meaning]) -> list[Meaning]:
    results = list[Meaning]()
    fx.map_arg(graph.output_node().args, lambda node: results.append(known[node]))
    return results


def _eagerly(target: Any, args: Any, kwargs: Any) -> Meaning:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise AlwaysFailsError(f"it fails on every call ({error!s:.200})") from error
    if "empty" in name_of(target):
        return result.zero_()
    return [*result] if isinstance(result, tuple) else result


def _available(meaning: Meaning) -> Meaning:
    if meaning is None:
        raise UnsupportedError("it needs a result of the operator before it that has no kernel")
    return meaning


def _traced(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, fx.Node) else node


def _base(node: fx.Node) -> fx.Node:
    """The nearest node that the first argument is a view of, and that fills its whole storage."""
    base: Any = node.args[0]
    while True:
        tensor = base.meta["val"]
        if isinstance(tensor, torch.Tensor) and _fills_its_storage(tensor):
            return base  # type: ignore[no-any-return]
        if base.target is not operator.getitem and not getattr(base.target, "is_view", False):
            raise UnsupportedError("it may read memory that lies outside its tensor")
        base = base.args[0]


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    is_whole = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    return is_whole and tensor.permute(memory_order(tensor)).is_contiguous()


def _refusal(
    reason: UnsupportedError, what: str, module: fx.GraphModule, known: Mapping[fx.Node, Meaning]
) -> InputError:
    """The error for a refused operator. It also lists later ones that would be refused."""
    varying = {node for node, meaning in known.items() if not isinstance(meaning, torch.Tensor)}
    others, is_invalid = dict[str, None](), isinstance(reason, AlwaysFailsError)
    for node in _calls(module.graph):
        if node not in known and varying.intersection(node.all_input_nodes):
            varying.add(node)
            if str(node.target) not in what and (why := objection(node)) and "shape" not in why:
                others[str(node.target)] = None
    if others:
        reason = UnsupportedError(f"{reason}. Nor are {', '.join([*others][:_MAX_LISTED])}")
    return UnreadError(f"{what} is not supported: {reason}.", is_invalid)
