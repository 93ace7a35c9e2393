"""Follow a trace's instructions. Those that change formulas go to TVM, once for many traces."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from tvm import s_tir

from nltsp.codegen.tir_nodes import Tir
from nltsp.cost.tir_reader import PACKS_WEIGHTS, UNROLL_ANNOTATION
from nltsp.ir.nest import LoopKind
from nltsp.records.logs.foreign import attempt
from nltsp.records.logs.traces.blocks import BlockFormula, formulas_of, require
from nltsp.records.logs.traces.loops import DirectLoop, DirectProgram
from nltsp.schedule.tree import Tree

# A kind, inputs, attributes and the names of the outputs.
_Instruction = Sequence[Any]
# The blocks that a trace leaves, and the name of the block that each of some outputs stands for.
_Blocks = tuple[list[BlockFormula], dict[str, str]]

_CACHES = ("CacheRead", "CacheWrite")
_MOVES = ("ComputeAt", "ReverseComputeAt")
# What these do to the formulas does not depend on the loops.
_FOR_TVM = {
    *_CACHES,
    *("ComputeInline", "ReverseComputeInline", "SetScope", "GetProducers", "GetConsumers"),
}
_KINDS = {"Parallel": LoopKind.PARALLEL, "Vectorize": LoopKind.VECTOR, "Unroll": LoopKind.UNROLL}
_DECOMPOSE = "DecomposeReduction"
_KNOWN = {
    *(*_FOR_TVM, *_MOVES, *_KINDS, _DECOMPOSE, "Split", "Fuse", "Reorder", "Bind"),
    *("GetSBlock", "GetChildBlocks", "GetLoops", "SamplePerfectTile", "SampleCategorical"),
    *("Annotate", "Unannotate", "EnterPostproc"),
}
# The annotations that a tree does not show.
_UNSEEN = ("meta_schedule.", "software_pipeline_", "pragma_unroll_explicit", "schedule_rule")


class TraceReader:
    """Reads the traces of one workload."""

    def __init__(self, module: Tir) -> None:
        self._module = module
        self._known: dict[str, _Blocks | Exception] = {}

    def tree(self, instructions: Sequence[_Instruction], decisions: Mapping[int, Any]) -> Tree:
        """The tree of a trace. It raises an error, of any class, if the trace must be replayed."""
        kinds = [kind for kind, *_ in instructions]
        require(_KNOWN.issuperset(kinds), "its instructions are known")
        # A tree leaves initialisation out, so it does not show where a reduction is decomposed.
        end = kinds.index(_DECOMPOSE) if _DECOMPOSE in kinds else len(kinds)
        require({*kinds[end:]} <= {_DECOMPOSE, "GetSBlock", "GetLoops"}, "it decomposes last")
        formulas, names = self._blocks(instructions)
        program, values = DirectProgram(formulas), dict[str, Any]({"None": None, **names})
        for at, (kind, inputs, attrs, outputs) in enumerate(instructions[:end]):
            if kind in _CACHES:
                move, (moved, *_), *_ = instructions[at + 1]
                require(move in _MOVES and [moved] == outputs, "a cache is moved at once")
            elif kind in _FOR_TVM:
                require(kind != "SetScope" or attrs[1] == "local", "scopes are set to local")
            else:
                is_early = kind == "GetChildBlocks" and not _FOR_TVM.isdisjoint(kinds[at:])
                require(not is_early, "blocks are listed once none is to come or go")
                given = [values.get(x, x) if isinstance(x, str) else x for x in inputs]
                found = _apply(program, kind, given, attrs, decisions.get(at))
                values.update(zip(outputs, found, strict=True))
        return program.tree()

    def _blocks(self, instructions: Sequence[_Instruction]) -> _Blocks:
        for_tvm = [each for each in instructions if each[0] in _FOR_TVM or each[0] == "GetSBlock"]
        while for_tvm and for_tvm[-1][0] == "GetSBlock":
            for_tvm.pop()
        if (key := json.dumps(for_tvm)) not in self._known:
            self._known[key] = attempt(self._replay, for_tvm)
        if isinstance(known := self._known[key], Exception):
            raise ValueError(str(known))
        return known

    def _replay(self, instructions: list[_Instruction]) -> _Blocks:
        schedule, names = s_tir.Schedule(self._module, error_render_level="fast"), {}
        s_tir.Trace.apply_json_to_schedule([instructions, []], schedule)
        for (*_, outputs), applied in zip(instructions, schedule.trace.insts, strict=True):
            for output, block in zip(outputs, applied.outputs, strict=True):
                with suppress(ValueError):  # The block has been inlined.
                    names[output] = schedule.get(block).name_hint
        return formulas_of(schedule.mod["main"]), names


def _apply(
    program: DirectProgram, kind: str, inputs: list[Any], attrs: list[Any], decision: Any
) -> Sequence[Any]:
    """Apply one instruction, and return its outputs. A block's value is its name."""
    match kind, inputs, attrs:
        case "GetLoops", [name], []:
            return program.named(name).path
        case "SamplePerfectTile", [loop], _ if prod(decision) == loop.extent:
            return list(decision)
        case "SampleCategorical", [], [candidates, _] if decision >= 0:
            return [candidates[decision]]
        case "Split", [loop, *factors], [1, 0]:
            return program.split(loop, factors)
        case "Fuse", loops, [1]:
            return [program.fuse(loops)]
        case "GetSBlock", [], [name, "main"]:
            return [name]
        case "GetChildBlocks", ["root"], []:
            return [block.formula.name for block in program.blocks]
        case "Reorder", loops, []:
            program.reorder(loops)
        case "ComputeAt" | "ReverseComputeAt", [name, loop], [1, -1]:
            program.move(program.named(name), loop, to_reader=kind == "ComputeAt")
        case "Bind", [loop], [str(thread)]:
            loop.kind, loop.binding = LoopKind.THREAD, thread
        case _, [loop], [] if kind in _KINDS:
            loop.kind, loop.binding = _KINDS[kind], ""
        case "Annotate", [DirectLoop() as loop, int(limit)], [key] if key == UNROLL_ANNOTATION:
            loop.unroll = limit
        case "Annotate" | "Unannotate", _, [key] if key.startswith(_UNSEEN):
            require(key != PACKS_WEIGHTS, "no block packs weights")
        case _:
            require(kind == "EnterPostproc", f"its {kind} is a usual one")
    return []
