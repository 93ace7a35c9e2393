"""Walk a model's nodes, and those of its functions and of the branches that it takes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from mmap import mmap

import numpy as np
import onnx

from nltsp.ir.dtype import KERNEL_TYPES
from nltsp.ir.index import VariesError
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.ranges import Ranges
from tuner.graph.builder import (
    AlwaysFailsError,
    GraphBuilder,
    RangeError,
    UnsupportedError,
    checked_dtype,
)
from tuner.graph.ops.term import Term, constant
from tuner.importers.onnx import definitions, evaluators
from tuner.importers.onnx.definitions import (
    Attributes,
    opset_of,
    plain,
    schema_of,
    with_nested,
)
from tuner.importers.onnx.node import OnnxNode, Value
from tuner.importers.onnx.operators import (
    elementwise,
    lookups,
    products,
    quantized,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    windows,
)
from tuner.importers.onnx.operators.runtime import blocks, transformers
from tuner.importers.onnx.refusals import Refusal, RefusalCause, Unread, is_random, reason_for
from tuner.importers.original import Reading

_READERS = ChainMap(
    *(m.READERS for m in (elementwise, lookups, products, quantized, reductions)),
    *(m.READERS for m in (resize, sampling, sequences, shapes, windows)),
)
# The operators that have no schema here, by domain and name.
_OTHERS = {
    ("com.microsoft", name): reader
    for name, reader in ChainMap(quantized.OTHERS, blocks.READERS, transformers.READERS).items()
} | {("", "SimplifiedLayerNormalization"): transformers.rms_norm}
# Exporters repeat small constants, and nodes on equal ones are to be known as equal.
_MAX_SHARED_SIZE = 16
_MAX_DEPTH = 50
# What reading raises where a file breaks the specification.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_INVALID = RefusalCause.INVALID
_CAUSES = {RangeError: RefusalCause.RANGES, AlwaysFailsError: _INVALID}


@dataclass(frozen=True)
class OnnxScope:
    """The values that are visible in a graph, a branch or a function's body.

    `attributes` are those of the enclosing function, and `depth` counts the calls. A constant of a
    type that stages lack is an array among the `values`, until it is converted.
    """

    values: ChainMap[str, Value]
    opset: int
    attributes: Attributes
    depth: int = 0


def read_graph(
    model: onnx.ModelProto, inputs: Sequence[Tensor], ranges: Ranges, weights: mmap
) -> Reading | Unread:
    """Read a model, whose external data is all among the `weights`."""
    builder = GraphBuilder(ranges=ranges)
    terms = {t.name: Term.of(builder, builder.input(t.dtype, t.shape)) for t in inputs}
    scope = OnnxScope(ChainMap({}, terms), opset_of(model.opset_import), {})
    with np.errstate(all="ignore"):
        results = OnnxReader(builder, model.functions, weights).graph(model.graph, scope)
    pairs = zip(results, model.graph.output, strict=True)
    if unread := Unread.among(_output(value, output.name) for value, output in pairs):
        return unread
    graph = builder.finish(result.buffer for result in results)
    values = scope.values.maps[0].items()
    held = {name: x.buffer for name, x in values if isinstance(x, Term) and x.array is None}
    return Reading(graph, held, frozenset(builder.table_sizes))


def _output(value: Value, name: str) -> Value:
    if isinstance(value, Unread) or (isinstance(value, Term) and value.size):
        return value
    reason = "it is an empty tensor" if isinstance(value, Term) else "it is not a tensor"
    if isinstance(value, np.ndarray):
        reason = f"its type is {value.dtype.name}"
    return Unread((Refusal("the output", name, reason),))


class OnnxReader:
    """Writes the stages of nodes into a `builder`."""

    def __init__(
        self, builder: GraphBuilder, functions: Iterable[onnx.FunctionProto], weights: mmap
    ) -> None:
        self._builder, self._weights = builder, weights
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._done = dict[Hashable, tuple[Sequence[Value], Sequence[Value]]]()

    def graph(self, graph: onnx.GraphProto, scope: OnnxScope) -> list[Value]:
        self.take_weights(graph, scope)
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def take_weights(self, graph: onnx.GraphProto, scope: OnnxScope) -> None:
        for name, tensor in definitions.weights_of(graph).items():
            try:
                scope.values[name] = self._constant(definitions.weight_of(tensor, self._weights))
            except _MALFORMED:
                scope.values[name] = Unread(
                    (Refusal("the weight", name, "its data is damaged", _INVALID),)
                )

    def _constant(self, array: Array) -> Value:
        return constant(self._builder, array) if array.dtype.name in KERNEL_TYPES else array

    def _nodes(
        self, nodes: Iterable[onnx.NodeProto], outputs: Iterable[str], scope: OnnxScope
    ) -> list[Value]:
        for node in nodes:
            if not scope.depth:
                self._builder.label = node.name or next(iter(node.output), "")
            pairs = zip(node.output, self.node(_resolved(node, scope), scope), strict=False)
            scope.values.update((name, value) for name, value in pairs if name)
        return [_value(name, scope) for name in outputs]

    def node(self, node: onnx.NodeProto, scope: OnnxScope) -> Sequence[Value]:
        """A node's results, which are `Unread` if it cannot be read.

        Reading goes on after such a node, so that one message can list them all.
        """
        inputs = [_value(name, scope) if name else None for name in node.input]
        unread, cause = Unread.among(inputs), RefusalCause.UNSUPPORTED
        try:
            if unread and (self._is_known(node, scope) or node.op_type == "If"):
                return [unread] * len(node.output)
            return self._shared(node, inputs, scope)
        except UnsupportedError as error:
            if not isinstance(error, AlwaysFailsError) and (folded := self._folded(node, scope)):
                return folded
            reason, cause = str(error), _CAUSES.get(type(error), cause)
        except VariesError as error:
            reason = str(error)
        except MemoryError:
            reason = "its result does not fit in memory"
        except _MALFORMED as error:
            reason, cause = f"its inputs or attributes are not valid ({error!s:.100})", _INVALID
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        own = Unread((Refusal(name, self._builder.label, reason, cause),))
        return [Unread.among([unread, own])] * len(node.output)

    def _is_known(self, node: onnx.NodeProto, scope: OnnxScope) -> bool:
        if (node.domain, node.op_type, node.overload) in self._functions:
            return True
        if (node.domain, node.op_type) in _OTHERS:
            return True
        schema = schema_of(node, scope.opset)
        return schema is not None and (node.op_type in _READERS or _expands(schema))

    def _shared(
        self, node: onnx.NodeProto, inputs: list[Value], scope: OnnxScope
    ) -> Sequence[Value]:
        """A node's results, reused from an earlier node if that one computes the same."""
        if any(a.type in (a.GRAPH, a.TENSOR) for a in node.attribute):
            return self._read(node, inputs, scope)
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        operator = node.domain, node.op_type, node.overload, scope.opset, attributes
        key = operator, tuple(map(bool, node.output)), *map(self._identity, inputs)
        if key not in self._done:
            self._done[key] = self._read(node, inputs, scope), inputs
        return self._done[key][0]

    def _identity(self, value: Value) -> Hashable:
        if not isinstance(value, Term):
            return id(value)
        is_small = not varies(value.size) and value.size <= _MAX_SHARED_SIZE
        if is_small and (array := value.known) is not None:
            return (
                value.dtype,
                value.shape,
                (*array.flat,) if array.dtype == object else array.tobytes(),
            )
        return value.buffer

    def _read(self, node: onnx.NodeProto, inputs: list[Value], scope: OnnxScope) -> Sequence[Value]:
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, node, inputs, defaults, scope)
        schema = schema_of(node, scope.opset)
        if schema and node.op_type == "Constant":
            return [self._constant(definitions.constant_of(node.attribute[0]))]
        if not (self._is_known(node, scope) or (schema and node.op_type == "If")):
            raise UnsupportedError(reason_for(node, scope.opset))
        if node.op_type == "GatherBlockQuantized":
            inputs = [*map(self._in_bytes, inputs)]
        for value in (value for value in inputs if isinstance(value, np.ndarray)):
            checked_dtype("string" if value.dtype.kind == "O" else value.dtype.name)
        if not schema:
            return self._other(node, inputs)
        defaults = definitions.defaults_of(schema)
        attributes = defaults | {attribute.name: attribute for attribute in node.attribute}
        named = {name: plain(attribute) for name, attribute in attributes.items()}
        named |= {formal.name: x for formal, x in zip(schema.inputs, inputs, strict=False)}
        count = max((at + 1 for at, name in enumerate(node.output) if name), default=1)
        call = OnnxNode(self._builder, schema.since_version, inputs, named, count)
        if node.op_type == "If":
            (holds,) = call.sizes("cond")
            branch = call["then_branch" if self._builder.holds(holds - 1) else "else_branch"]
            return self.graph(branch, replace(scope, values=scope.values.new_child()))
        if node.op_type not in _READERS:
            body = definitions.body_of(schema, scope.opset, node, inputs)
            results = self._call(body, node, inputs, defaults, scope)
            if (unread := Unread.among(results)) and unread.faults:
                raise UnsupportedError(unread.faults[0].reason)
            return results
        given = _READERS[node.op_type](call)
        results = given if isinstance(given, list) else [given]
        if len(results) < count:
            raise UnsupportedError(f"only {len(results)} of its outputs can be computed")
        typed = zip(results, definitions.result_dtypes(schema, inputs, count), strict=False)
        return [x.cast(dtype or x.dtype).stored if isinstance(x, Term) else x for x, dtype in typed]

    def _in_bytes(self, value: Value) -> Value:
        is_narrow = isinstance(value, np.ndarray) and value.dtype.name in ("int4", "uint4")
        return self._constant(value.astype(np.int8)) if is_narrow else value

    def _other(self, node: onnx.NodeProto, inputs: list[Value]) -> Sequence[Value]:
        named = {attribute.name: plain(attribute) for attribute in node.attribute}
        call = OnnxNode(self._builder, 1, inputs, named, len(node.output))
        given = _OTHERS[node.domain, node.op_type](call)
        results = dict(enumerate(given if isinstance(given, list) else [given]))
        for at in (at for at, name in enumerate(node.output) if name and not results.get(at)):
            raise UnsupportedError(f"its output {at} cannot be computed")
        return [results[at].stored if name else None for at, name in enumerate(node.output)]

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[Value],
        defaults: Attributes,
        scope: OnnxScope,
    ) -> list[Value]:
        if scope.depth > _MAX_DEPTH:
            raise UnsupportedError("its function calls itself")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {**defaults, **{attribute.name: attribute for attribute in node.attribute}}
        opset = opset_of(function.opset_import, scope.opset)
        inner = OnnxScope(ChainMap(values), opset, attributes, scope.depth + 1)
        pairs = zip(function.output, node.output, strict=False)
        return self._nodes(function.node, [own if name else "" for own, name in pairs], inner)

    def _folded(self, node: onnx.NodeProto, scope: OnnxScope) -> list[Value]:
        """The results of any standard operator on constants, computed by ONNX's engines, or []."""
        names = {name for each in with_nested(node) for name in each.input if name in scope.values}
        values = {name: scope.values[name] for name in names}
        arrays: dict[str, Value] = {
            name: x.array if isinstance(x, Term) else x for name, x in values.items()
        }
        schemas = [schema_of(each, scope.opset) for each in with_nested(node)]
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            return []
        if not all(schema and not is_random(schema.name) for schema in schemas):
            return []
        results = evaluators.node_results(node, scope.opset, arrays)
        return [*map(self._constant, results)]


def _expands(schema: onnx.defs.OpSchema) -> bool:
    return definitions.has_body(schema) and not is_random(schema.name)


def _value(name: str, scope: OnnxScope) -> Value:
    if name and name not in scope.values:
        return Unread((Refusal("the value", name, "no node computes it", _INVALID),))
    return scope.values.get(name)


def _resolved(node: onnx.NodeProto, scope: OnnxScope) -> onnx.NodeProto:
    """A node of a function, with the attributes and the optional inputs that this call gives it."""
    if not scope.depth:
        return node
    own = onnx.NodeProto()
    own.CopyFrom(node)
    own.input[:] = [name if _value(name, scope) is not None else "" for name in node.input]
    del own.attribute[:]
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if source := scope.attributes.get(reference) if reference else attribute:
            own.attribute.append(source)
            own.attribute[-1].name = attribute.name
    return own
