"""`TunePass`: tune a Relax module, and put the kernels in it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import relax

from nltsp.codegen.tir_nodes import Tir
from tuner.backends.kinds import backend_of
from tuner.backends.targets import parse_target
from tuner.graph.builder import UnsupportedError
from tuner.importers.relax.bindings import original_of
from tuner.importers.relax.lowering import Lowering, bindings_of
from tuner.importers.relax.symbols import SymbolRanges, given_ranges
from tuner.importers.shapes import parse_shapes
from tuner.integrations.relax.calls import Emitter, Stretch
from tuner.integrations.relax.tunings import tuning_for
from tuner.session.network.part import Subgraph
from tuner.session.options import Caller, from_keywords, takes_options
from tuner.session.setup import Setup, budget_of

logger = logging.getLogger(__name__)


@tvm.transform.module_pass(opt_level=0, name="nltsp.TunePass")
class TunePass:
    """A module pass. The arguments are those of `tuner.autotune`, for a CPU or for CUDA.

    With `trials=0` it searches nothing, and applies the records of `out` and `store`. Functions
    keep their signatures. After a call, `skipped` lists what was not tuned, and why. With a goal
    for memory, `peak_bytes` is the most that any tuned stretch of calls needs.

    A symbolic size is tuned for its range in `input_shape`, as in `"n=1..512"`, or else up to its
    function's `tir_var_upper_bound`.
    """

    @takes_options(Caller.TUNE_PASS)
    def __init__(self, target: Any = "cpu", **keywords: Any) -> None:
        options = from_keywords(Caller.TUNE_PASS, keywords | {"target": target})
        self._tuning = tuning_for(backend_of(parse_target(target)[0]))
        self._setup, self._shapes = Setup.of(options), parse_shapes(options.input_shape)
        self.skipped: list[str] = []
        self.peak_bytes = 0

    def transform_module(self, module: Tir, context: Tir) -> Tir:
        budget, skipped = budget_of(self._setup.options, is_network=True), list[str]()
        functions = {
            name: function
            for name, function in module.functions_items()
            if isinstance(function, relax.Function) and not _is_a_kernel(function)
        }
        given = given_ranges([*functions.values()], self._shapes)
        stretches = {
            name: [*self._stretches(module, name.name_hint, SymbolRanges(function, given), skipped)]
            for name, function in functions.items()
        }
        self.skipped, self.peak_bytes = skipped, 0
        if parts := [each.part for found in stretches.values() for each in found]:
            tuned = self._tuning.tune(module, parts, self._setup, budget, skipped)
            emitter, self.peak_bytes = tuned.emitter, tuned.peak_bytes
            self.skipped = [*skipped, *tuned.untuned]
            for name, function in functions.items():
                own = [each for each in stretches[name] if each.part in tuned.parts]
                emitter.builder.update_func(name, _rewritten(function, own, emitter))
            module = relax.transform.DeadCodeElimination()(emitter.builder.finalize())
        for line in self.skipped:
            logger.warning("not tuned: %s", line)
        return module

    def _stretches(
        self, module: Tir, name: str, ranges: SymbolRanges, skipped: list[str]
    ) -> Iterator[Stretch]:
        """A function's stretches that can be tuned. No stretch crosses the end of a block."""
        function = module[name]
        for block in function.body.blocks:
            lowering, taken = Lowering(module, ranges), list[Tir]()
            for binding in [*block.bindings, None]:
                before, first = _state(lowering), len(lowering.builder.nodes)
                if binding is not None:
                    try:
                        lowering.bind(binding)
                        self._tuning.require(lowering.builder, first)
                        taken.append(binding)
                        continue
                    except UnsupportedError as reason:
                        if isinstance(binding.value, tvm.ir.Call | relax.If):
                            what = getattr(getattr(binding.value, "op", None), "name", "a call")
                            skipped.append(f"{binding.var.name} in {name} ({what}): {reason}")
                if any(isinstance(each.value, tvm.ir.Call) for each in taken):
                    if _state(lowering) != before:  # What was refused must leave no trace.
                        lowering = Lowering(module, ranges)
                        for each in taken:
                            lowering.bind(each)
                    yield from _finished(module, function, lowering, taken, self._setup)
                lowering, taken = Lowering(module, ranges), []


def _state(lowering: Lowering) -> object:
    """What a binding may have changed, though it was refused."""
    return lowering.builder.ranges, lowering.builder.has_checks, len(lowering.inputs)


def _is_a_kernel(function: Tir) -> bool:
    """Whether a function is fused or left to other code, and so is read where it is called."""
    return any(key in (function.attrs or {}) for key in ("Primitive", "Codegen", "Composite"))


def _finished(
    module: Tir, function: Tir, lowering: Lowering, taken: list[Tir], setup: Setup
) -> Iterator[Stretch]:
    own = {binding.var for binding in taken}
    later = [b.value for b in bindings_of(function) if b.var not in own] + [function.body.body]
    used = {variable for value in later for variable in relax.analysis.free_vars(value)}
    if outputs := [binding.var for binding in taken if binding.var in used]:
        part = Subgraph.of(
            original_of(module, lowering, taken, outputs, setup.seed), precision=setup.precision
        )
        yield Stretch(taken, lowering.inputs, outputs, lowering.symbols, part)


def _rewritten(function: Tir, stretches: Sequence[Stretch], emitter: Emitter) -> Tir:
    """The function with its stretches replaced. Variables that are used later are bound again."""
    last = {each.bindings[-1].var: each for each in stretches}
    replaced = {binding.var for each in stretches for binding in each.bindings}
    blocks = []
    for block in function.body.blocks:
        bindings, local = [], isinstance(block, relax.DataflowBlock)
        for binding in block.bindings:
            if stretch := last.get(binding.var):
                bindings += emitter.bindings(stretch, local)
            elif binding.var not in replaced:
                bindings.append(binding)
        blocks.append(type(block)(bindings))
    body = relax.SeqExpr(blocks, function.body.body)
    same = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    return emitter.builder.normalize(same)
