"""Read a program that `torch.export` made. Eager PyTorch is the reference."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.ranges import NO_RANGES, Ranges
from nltsp.runtime.torch_arrays import array_of, as_pairs, tensor_of
from tuner.graph.builder import UnsupportedError, checked_dtype
from tuner.importers import aten
from tuner.importers.archive import load
from tuner.importers.aten.decompositions import quietly
from tuner.importers.aten.symbols import bounds_of, is_symbolic, only_rules_out_ones
from tuner.importers.aten.tensors import dtype_name
from tuner.importers.examples import Examples, listed_for
from tuner.importers.original import Original, UnreadError, examples_for
from tuner.importers.shapes import Shapes, axis_name, input_shapes

# A number among the outputs becomes a tensor of no dimensions, so the others keep their places.
_NUMBERS = (
    (bool | torch.SymBool, torch.bool),
    (int | torch.SymInt, torch.int64),
    (float | torch.SymFloat, torch.float64),
)


class TracedProgram(NamedTuple):
    """A functional program with its examples. The first fields are `aten.original`'s arguments.

    It takes each complex input as pairs of floats, along a last axis. Its last outputs are the new
    values of the inputs that are `changed`. Its last inputs are the `buffers` that it changes,
    which have no `examples` and no `shapes`.
    """

    module: fx.GraphModule
    inputs: Mapping[str, fx.Node]
    constants: Mapping[fx.Node, torch.Tensor]
    examples: tuple[Array, ...]
    source: "_Flat"
    ranges: Ranges
    shapes: Sequence[Sequence[int]]
    guards: Sequence[Any]
    changed: Sequence[str]
    buffers: Mapping[str, torch.Tensor]


def read(path: Path, shapes: Shapes, given: Examples, seed: int, threads: int) -> Original:
    traced = traced_program(path, shapes, given, seed)
    if traced.changed:
        what = "buffer" if traced.changed[0] in traced.buffers else "input"
        raise UnreadError(f"the network changes its {what} {traced.changed[0]!r} as it runs.")
    return aten.original(*traced[:-2])


def traced_program(path: Path, shapes: Shapes, given: Examples, seed: int) -> TracedProgram:
    program = load(path)
    with quietly():
        flat = _Flat(program)
    # The file has only PyTorch's symbols, such as s53, which mean nothing to its user.
    names = dict[str, str]()
    declared = {
        name: [
            names.setdefault(str(size), axis_name(name, axis)) if is_symbolic(size) else size
            for axis, size in enumerate(value.shape)
        ]
        for name, value in flat.inputs.items()
    }
    if "" in shapes and len(declared) == 1:
        names[""] = next(iter(declared))
    shapes = {n if n in declared else names.get(n, n): own for n, own in shapes.items()}
    for name in flat.complex_inputs.keys() & shapes.keys():
        shapes[name] = (*shapes[name], 2)
    given = listed_for([*declared], given)
    given = given and [*map(as_pairs, given)]
    sizes, ranges = input_shapes(declared, _with_own_ranges(flat, names, shapes), given or ())
    tensors = [
        Tensor(name, DType(dtype_name(value.dtype)), sizes[name])
        for name, value in flat.inputs.items()
    ]
    if ranges:
        point = example_point(tensors, ranges, given)
        examples = examples_for([tensor.at(point) for tensor in tensors], given, seed)
        # PyTorch cannot trace a loaded program again if one of its sizes follows from another.
        is_pure = all(_is_pure(node.target) for node in program.graph.nodes)
        guards = flat.guards()
        program = program if is_pure else _functional(path, program)
        return _traced(program, flat, examples, ranges, [*sizes.values()], guards)
    saved = [as_pairs(x) for x in pytree.tree_leaves(program.example_inputs) if torch.is_tensor(x)]
    drawn = examples_for(tensors, given, seed)
    if given is None and [tuple(x.shape) for x in saved] == [t.shape for t in tensors]:
        pairs = zip(saved, drawn, strict=True)
        drawn = type(drawn)(own if _is_a_blank(x) else array_of(x) for x, own in pairs)
    plain = all(isinstance(s.arg, TensorArgument) for s in program.graph_signature.output_specs)
    if not plain or any(isinstance(size, str) for sizes in declared.values() for size in sizes):
        try:
            with quietly():
                program = torch.export.export(flat, tuple(map(tensor_of, drawn)))
        except Exception as error:  # Each of its guards raises in its own way.
            raise InputError(
                f"{path} does not take these sizes: {error!s:.300}\nPass another --input-shape."
            ) from error
    return _traced(_functional(path, program), flat, drawn)


def as_users_run(
    path: Path, threads: int
) -> tuple[str, Callable[[Sequence[Any]], Callable[[], Any]]]:
    torch.set_num_threads(threads)
    with quietly():
        run = torch.no_grad()(_Flat(load(path)))
    return "PyTorch", lambda inputs: partial(run, *map(tensor_of, inputs))


def _with_own_ranges(flat: "_Flat", names: Mapping[str, str], shapes: Shapes) -> Shapes:
    """The shapes, with the file's own bounds for each dimension that has those and is not given."""
    own, taken = dict[str, tuple[range]](), {*shapes}
    for name, value in flat.inputs.items():
        for size in filter(is_symbolic, value.shape):
            low, high = bounds_of(size)
            own |= {names[str(size)]: (range(low, high + 1),)} if high and high > low else {}
            taken |= {names[str(size)]} if name in shapes else set()
    return {name: sizes for name, sizes in own.items() if name not in taken} | dict(shapes)


def _is_pure(target: Any) -> bool:
    """Whether a node's target neither writes in place, nor holds a graph that may."""
    if isinstance(target, torch._ops.OpOverload):
        return not (target._schema.is_mutable or re.search("(batch|instance)_norm", str(target)))
    return not isinstance(target, torch._ops.HigherOrderOperator)


def _functional(path: Path, program: ExportedProgram) -> ExportedProgram:
    try:
        with quietly():
            functional: ExportedProgram = program.run_decompositions({})
            return functional
    except Exception as error:  # It raises whatever the traced operators do.
        raise InputError(
            f"PyTorch cannot trace the program in {path} again: {error!s:.300}\nExport it with "
            "this version of PyTorch, or use torch.compile(backend='nltsp')."
        ) from error


def _is_a_blank(example: torch.Tensor) -> bool:
    """Whether an example's floats would prove little, being all alike or not all finite."""
    if not example.is_floating_point() or example.numel() < 2:
        return False
    return not (example.isfinite().all() and example.min() < example.max())


def _traced(
    program: ExportedProgram,
    flat: "_Flat",
    examples: tuple[Array, ...],
    ranges: Ranges = NO_RANGES,
    shapes: Sequence[Sequence[int]] = (),
    guards: Sequence[Any] = (),
) -> TracedProgram:
    signature = program.graph_signature
    nodes = program.graph.find_nodes(op="placeholder")
    changed = _changed(program)
    stored: dict[Any, Any] = {**program.state_dict, **program.constants}
    constants = {
        node: stored[spec.target] if spec.target else node.meta["val"]
        for node, spec in zip(nodes, signature.input_specs, strict=True)
        if spec.kind is not InputKind.USER_INPUT or not isinstance(spec.arg, TensorArgument)
    }
    inputs = dict(zip(flat.inputs, (n for n in nodes if n not in constants), strict=True))
    buffers = {node.name: constants.pop(node) for node in changed if node in constants}
    inputs |= {node.name: node for node in changed if node.name in buffers}
    names = {node: name for name, node in inputs.items()}
    for node in inputs.values():
        if node.meta["val"].is_complex():
            _take_pairs(node, nodes[-1])
    output = program.graph.output_node()
    with program.graph.inserting_before(output):
        results = [_as_a_node(program.graph, each) for each in pytree.tree_leaves(output.args)]
    results = results[len(changed) :] + results[: len(changed)]
    output.args = ([node for node in results if node is not None],)
    program.graph_module.recompile()
    changes = [names[node] for node in changed], buffers
    return TracedProgram(
        program.graph_module, inputs, constants, examples, flat, ranges, shapes, guards, *changes
    )


def _changed(program: ExportedProgram) -> list[fx.Node]:
    """The placeholders for which a functional program's first outputs are new values."""
    signature, nodes = program.graph_signature, program.graph.find_nodes(op="placeholder")
    pairs = [*zip(signature.input_specs, nodes, strict=True)]
    given = {spec.arg.name: node for spec, node in pairs}
    stored = {spec.target: node for spec, node in pairs if spec.target}
    found = []
    for spec in signature.output_specs:
        if spec.kind is OutputKind.USER_OUTPUT:
            continue
        name = str(spec.target)
        if name.endswith(("running_mean", "running_var", "num_batches_tracked")):
            raise InputError(
                f"the network updates {name}, as in training. Call eval() before exporting it."
            )
        node = (given if spec.kind is OutputKind.USER_INPUT_MUTATION else stored).get(name)
        if node is None or "MUTATION" not in spec.kind.name:
            raise InputError(
                "the program has side effects or gives gradients. Export the network without "
                "them, or use torch.compile(backend='nltsp')."
            )
        found.append(node)
    return found


def _take_pairs(placeholder: fx.Node, last: fx.Node) -> None:
    """Make a complex placeholder one of pairs. `last` is its graph's last placeholder."""
    with (graph := placeholder.graph).inserting_after(last):
        joined = graph.call_function(torch.ops.aten.view_as_complex.default, (placeholder,))
    placeholder.replace_all_uses_with(joined, lambda user: user is not joined)
    joined.meta["val"] = placeholder.meta["val"]
    placeholder.meta["val"] = as_pairs(joined.meta["val"])


def _type_of_number(value: Any) -> torch.dtype | None:
    return next((dtype for kinds, dtype in _NUMBERS if isinstance(value, kinds)), None)


def _as_a_node(graph: fx.Graph, result: Any) -> fx.Node | None:
    """The node that gives a result as a tensor, or None if it is no tensor and no number."""
    value = result.meta.get("val") if isinstance(result, fx.Node) else result
    if dtype := _type_of_number(value):
        node = graph.call_function(
            torch.ops.aten.scalar_tensor.default, (result,), {"dtype": dtype}
        )
        node.meta["val"] = torch.empty((), dtype=dtype)
        return node
    return result if isinstance(value, torch.Tensor) else None


def _as_a_tensor(result: Any) -> Any:
    return (
        torch.scalar_tensor(result, dtype=dtype) if (dtype := _type_of_number(result)) else result
    )


class _Flat(torch.nn.Module):
    """An exported program that takes only its tensors, by position. Other inputs are fixed."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.whole, self._structure = program.module(), program.call_spec.in_spec
        kinds = {
            node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
        }
        specs = [s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
        self._fixed = {at: arg.value for at, arg in enumerate(specs) if hasattr(arg, "value")}
        self.inputs = {a.name: kinds[a.name] for at, a in enumerate(specs) if at not in self._fixed}
        self.complex_inputs = dict[str, torch.Tensor]()
        for name, value in self.inputs.items():
            if not isinstance(value, torch.Tensor):
                raise InputError(
                    f"the input {name!r} is a number that varies. Export it as a fixed value, or "
                    "as a tensor."
                )
            if value.is_complex():
                self.complex_inputs[name], self.inputs[name] = value, as_pairs(value)
            try:
                checked_dtype(dtype_name(self.inputs[name].dtype))
            except UnsupportedError as reason:
                raise reason.refusal(f"the input {name!r}") from None

    def guards(self) -> list[Any]:
        """The conditions on the sizes that the program tests on a call, as for a branch it took."""
        sizes = [n for value in self.inputs.values() for n in value.shape if is_symbolic(n)]
        self._test([*self.inputs.values()])
        # Loading adds guards of its own against sizes of 1, which the program does not test.
        return [
            each
            for each in [guard.expr for guard in sizes[0].node.shape_env.guards]
            if not (only_rules_out_ones(each) and self._takes_ones(each.free_symbols))
        ]

    def _test(self, tensors: Sequence[torch.Tensor]) -> None:
        if test := getattr(self.whole, "_guards_fn", None):
            test(*self._leaves(tensors))

    def _takes_ones(self, symbols: Set[Any]) -> bool:
        """Whether the program's own guards pass where these sizes are 1."""

        def extent(size: Any) -> int:
            if not is_symbolic(size):
                return int(size)
            known = size.node.shape_env.backed_var_to_val | dict.fromkeys(symbols, 1)
            return int(size.node.expr.subs(known))

        try:
            shapes = [[*map(extent, value.shape)] for value in self.inputs.values()]
            self._test([torch.empty(shape, device="meta") for shape in shapes])
        except (AssertionError, RuntimeError, TypeError, ZeroDivisionError):
            return False
        return True

    def _leaves(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = (
            torch.view_as_complex(as_pairs(x).contiguous()) if name in self.complex_inputs else x
            for name, x in zip(self.inputs, tensors, strict=True)
        )
        count = len(tensors) + len(self._fixed)
        return [self._fixed[at] if at in self._fixed else next(given) for at in range(count)]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        arguments, keywords = pytree.tree_unflatten(self._leaves(tensors), self._structure)
        results = map(_as_a_tensor, pytree.tree_leaves(self.whole(*arguments, **keywords)))
        return [each for each in results if isinstance(each, torch.Tensor)]
