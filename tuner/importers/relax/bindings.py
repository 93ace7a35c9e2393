"""A stretch of Relax as an original, whose reference is what TVM builds from it untuned."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import structural_map

from nltsp.codegen.tir_nodes import Tir
from nltsp.errors import InputError
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.input_sizes import example_point
from tuner.importers.original import Original, examples_for
from tuner.importers.relax.lowering import Lowering, array_of

_HALVES = {"float16": "float32", "bfloat16": "float32"}
# TVM's group norm takes a variance as a difference of two long sums, which cancel in float32.
_SINGLES = {"float32": "float64"}


def original_of(
    module: Tir,
    lowering: Lowering,
    bindings: Sequence[Tir],
    outputs: Sequence[Tir],
    seed: int,
) -> Original:
    """The original of some `bindings`, which `lowering` has read already."""
    (graph, inputs), names = lowering.finish(outputs), dict[str, Tir]()
    for binding in bindings:
        if isinstance(meaning := lowering.meanings[binding.var], Buffer):
            names.setdefault(meaning.name, binding.var)
    has_halves = any("float16" in str(each.ty) for each in (*inputs, *names.values()))
    run, steps = (_Untuned(module, bindings, inputs, r, {}) for r in (outputs, [*names.values()]))
    wide = _Untuned(module, bindings, inputs, outputs, _HALVES if has_halves else _SINGLES)

    def inner(*arrays: Array) -> dict[str, Array]:
        return dict(zip(names, steps(*arrays), strict=True))

    own = [tuple(buffer.name for buffer in each) for each in (graph.inputs, graph.outputs)]
    point = example_point((), graph.ranges, None)
    examples = examples_for([Tensor.of(each).at(point) for each in graph.inputs], None, seed)
    # TVM's loops test no index, and only 0 is within a table at every size.
    indexing = {
        name for n in replace(graph, outputs=()).having(graph.nodes).nodes for name in n.reads
    }
    for buffer, example in zip(graph.inputs, examples, strict=True):
        if graph.ranges and buffer.dtype.is_integer and buffer.name in indexing:
            example.fill(0)
    sizes = frozenset(lowering.builder.table_sizes)
    return Original(graph, own[0], own[1], examples, run, "", inner, wide, sizes, point=point)


class _Untuned:
    """Relax bindings as TVM builds them, on first call. `wider` maps types to their stand-ins."""

    def __init__(
        self,
        module: Tir,
        bindings: Sequence[Tir],
        inputs: Sequence[Tir],
        results: Sequence[Tir],
        wider: Mapping[str, str],
    ) -> None:
        self._module, self._bindings, self._inputs = module, bindings, inputs
        self._results, self._wider = results, wider

    def __call__(self, *arrays: Array) -> list[Array]:
        function, constants = self._built
        given = (
            x.astype(self._wider[x.dtype.name]) if x.dtype.name in self._wider else x
            for x in (*arrays, *constants)
        )
        return _arrays(function(*map(tvm.runtime.tensor, given)))

    @cached_property
    def _built(self) -> tuple[Tir, list[Array]]:
        """The built function, and the constants to pass to it.

        To widen them, constants become parameters, whose type is only a word to replace.
        """
        fresh = {variable: relax.Var("x", variable.ty) for variable in self._inputs}
        params, constants, body = [*fresh.values()], list[Array](), []

        def parameter(constant: Tir) -> Tir:
            if not any(name in str(constant.ty) for name in self._wider):
                return constant
            constants.append(array_of(constant.value))
            params.append(relax.Var("w", constant.ty))
            return params[-1]

        for binding in self._bindings:
            changes = [(tvm.ir.Var, lambda v: fresh.get(v, v)), (tvm.ir.GenericConst, parameter)]
            value = structural_map(binding.value, changes)
            fresh[binding.var] = relax.Var("t", binding.var.ty)
            body.append(relax.VarBinding(fresh[binding.var], value))
        results = relax.Tuple([fresh[variable] for variable in self._results])
        whole = relax.SeqExpr([relax.BindingBlock(body)], results)
        function = relax.Function(params, whole, relax.TupleType([v.ty for v in self._results]))
        try:
            module = tvm.IRModule(
                {v: f.without_attr("global_symbol") for v, f in self._module.functions_items()}
            )
            module["nltsp_untuned"] = function.with_attr("global_symbol", "nltsp_untuned")
            module = relax.transform.DeadCodeElimination()(relax.transform.Normalize()(module))
            if self._wider is _SINGLES:
                # TVM's norms refuse float64, but their loops take it.
                module = relax.transform.LegalizeOps()(module)
            for narrow, wide in self._wider.items():
                text = tvm.ir.save_json(module)
                module = tvm.ir.load_json(re.sub(rf'(": ?"){narrow}"', rf'\1{wide}"', text))
            built = tvm.compile(module, "llvm")
        except (RuntimeError, ValueError, TypeError) as error:
            raise InputError(
                f"TVM cannot build the module as it is, which the tuned one is checked against: "
                f"{error!s:.300}\nPass a module that tvm.compile takes."
            ) from error
        return relax.VirtualMachine(built, tvm.cpu())["nltsp_untuned"], constants


def _arrays(results: Tir) -> list[Array]:
    if isinstance(results, tvm.runtime.Tensor):
        return [np.array(array_of(results))]
    return [array for each in results for array in _arrays(each)]
