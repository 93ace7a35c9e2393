"""MetaSchedule's space, for a function that no rule of ours applies to.

Each of its design spaces is a sketch, whose holes are the trace's sampling instructions. The search
and the model are ours as ever, but a tree has to be read from the replayed schedule.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import gcd, prod

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule

from nltsp.codegen.tir_nodes import Tir, find
from nltsp.cost.tir_reader import read_tree
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import CHIPS
from nltsp.ir.fingerprint import of_data
from nltsp.ir.program import TirProgram
from nltsp.ir.target import Target
from nltsp.schedule.batch import Ints, TreeList
from nltsp.schedule.draft import divisors
from nltsp.schedule.sketch import Candidate, Hole, Sketch
from nltsp.schedule.tree import Tree
from tuner.workloads.workload import Irregular

_MAX_SKETCHES = 6
_INSTRUCTIONS_IN_GENERATION = 375
# Design spaces multiply with every reduction. Past this many reductions, each has one tiling.
_MAX_REDUCTIONS = 3
# A function with fewer operations than this runs quickly even with no schedule.
_QUICK_FLOPS = 10**8
_MAX_FACTOR = 1 << 12
# A stage is inlined at -2, at the root at -1, and otherwise under that many loops of its reader.
_FIRST_LOCATION, _LOCATIONS = -2, 10


def sketches(function: Irregular, flops: int, target: Target) -> list[Sketch]:
    """The function's sketches. The default is the function as written, unless that is slow."""
    rewrites = (
        meta_schedule.postproc.RewriteParallelVectorizeUnroll(),
        meta_schedule.postproc.RewriteReductionBlock(),
    )
    found = [
        TraceSketch(f"metaschedule{at}", _holes(trace), function, trace, rewrites)
        for at, trace in enumerate(_design_spaces(function.func, target, rewrites))
    ]
    plain = TraceSketch("unscheduled", (), function, s_tir.schedule.Trace([], {}), ())
    scheduled = any(loop.kind != tirx.ForKind.SERIAL for loop in find(function.func.body, tirx.For))
    ordered = [plain, *found] if scheduled or flops < _QUICK_FLOPS else [*found, plain]
    return sorted(ordered, key=lambda sketch: bool(sketch.default.excess()))


def _rules(func: Tir) -> list[Tir]:
    """MetaSchedule's rules for a CPU, without the one that warns of missing custom rules."""
    kinds = meta_schedule.schedule_rule
    rules = [
        r for r in kinds.ScheduleRule.create("llvm") if not isinstance(r, kinds.ApplyCustomRule)
    ]
    if sum(block.init is not None for block in find(func.body, s_tir.SBlock)) <= _MAX_REDUCTIONS:
        return rules
    cached = kinds.ReuseType("must", [2], "global")
    one_way = kinds.MultiLevelTiling("SSRSRS", max_innermost_factor=64, reuse_write=cached)
    return [
        one_way if isinstance(rule, kinds.MultiLevelTiling) else rule
        for rule in rules
        if not isinstance(rule, kinds.AddRFactor)
    ]


def _design_spaces(func: Tir, target: Target, rewrites: Sequence[Tir]) -> list[Tir]:
    generator = meta_schedule.space_generator.PostOrderApply(
        sch_rules=_rules(func), postprocs=rewrites, mutator_probs={}
    )
    machine = {"kind": "llvm", "mcpu": CHIPS[target.chip].llvm_cpu, "num-cores": target.cores}
    # The public constructor first imports every tensor intrinsic, which takes a minute.
    private = meta_schedule._ffi_api
    module, threads, seed = tvm.IRModule({"main": func}), 1, 1
    context = private.TuneContext(
        module, tvm.target.Target(machine), generator, None, "main", threads, seed, None
    )
    private.TuneContextInitialize(context)
    try:
        spaces = context.generate_design_space()
    except (RuntimeError, ValueError):
        return []  # MetaSchedule takes only functions that are made of blocks.
    # The count doubles with every stage that has a choice. An even spread of them is kept.
    kept = list(spaces)[:: -(-len(spaces) // _MAX_SKETCHES)]
    return [space.trace.simplified(remove_postproc=True) for space in kept]


def _holes(trace: Tir) -> tuple[Hole, ...]:
    """The trace's decisions as holes, each named after its instruction's position.

    The defaults are MetaSchedule's own draw.
    """
    holes = []
    for at, instruction in enumerate(trace.insts):
        drawn = trace.get_decision(instruction)
        match instruction.kind.name:
            case "SamplePerfectTile" if min(drawn := [*map(int, drawn)]) > 0:
                for level, size in list(enumerate(drawn))[1:]:
                    most = int(instruction.attrs[1]) if level == len(drawn) - 1 else _MAX_FACTOR
                    choices = {size, *divisors(prod(drawn), most if most > 0 else _MAX_FACTOR)}
                    holes.append(Hole(f"tile{at}.{level}", tuple(sorted(choices)), size))
            case "SampleCategorical":
                count = len(instruction.attrs[0])
                holes.append(Hole(f"choice{at}", tuple(range(1, count + 1)), drawn + 1))
            case "SampleComputeLocation":
                place = min(drawn - _FIRST_LOCATION + 1, _LOCATIONS)
                holes.append(Hole(f"place{at}", tuple(range(1, _LOCATIONS + 1)), place))
    return tuple(holes)


@dataclass(frozen=True, eq=False)
class TraceSketch(Sketch):
    """One of MetaSchedule's design spaces. A candidate is a replay of its trace."""

    function: Irregular
    trace: Tir
    rewrites: Sequence[Tir]
    _read: dict[tuple[int, ...], Tree | None] = field(default_factory=dict)

    @property
    def generation(self) -> int:
        """A small number, because a replay is at least 1,000 times slower than our own trees."""
        return min(max(_INSTRUCTIONS_IN_GENERATION // (len(self.trace.insts) + 1), 1), 12)

    @property
    def sweep(self) -> int:
        return 3 * self.generation

    def _fingerprint(self) -> str:
        return of_data([tvm.__version__, str(self.trace.as_json()[0])])

    def legal(self, population: Ints) -> NDArray[np.bool_]:
        return np.array([self._tree(tuple(row)) is not None for row in population.tolist()], bool)

    def trees(self, population: Ints) -> TreeList:
        return TreeList(tuple(filter(None, map(self._tree, map(tuple, population.tolist())))))

    def program(self, candidate: Candidate) -> TirProgram:
        return TirProgram(self.function.signature, tvm.ir.save_json(self._replay(candidate.values)))

    def excess(self, candidate: Candidate) -> str | None:
        return None if self._tree(candidate.values) else "TVM cannot apply its schedule"

    def _tree(self, values: tuple[int, ...]) -> Tree | None:
        if values not in self._read:
            self._read[values] = None
            with contextlib.suppress(RuntimeError, ValueError, InputError):
                self._read[values] = read_tree(self._replay(values))
        return self._read[values]

    def _replay(self, values: tuple[int, ...]) -> Tir:
        if not self.trace.insts:
            return self.function.func
        decisions, chosen = Candidate(self, values).decisions, dict[Tir, int | list[int]]()
        for at, instruction in enumerate(self.trace.insts):
            drawn = self.trace.get_decision(instruction)
            if f"tile{at}.1" in decisions:
                wanted = [decisions[f"tile{at}.{level}"] for level in range(1, len(drawn))]
                chosen[instruction] = _perfect_tile(prod(map(int, drawn)), wanted)
            elif f"choice{at}" in decisions:
                chosen[instruction] = decisions[f"choice{at}"] - 1
            elif f"place{at}" in decisions:
                chosen[instruction] = decisions[f"place{at}"] - 1 + _FIRST_LOCATION
        schedule = s_tir.Schedule(self.function.func, seed=1, error_render_level="none")
        s_tir.schedule.Trace(self.trace.insts, chosen).apply_to_schedule(schedule, True)
        if not all(rewrite.apply(schedule) for rewrite in self.rewrites):
            raise ValueError("the schedule cannot be completed")
        return schedule.mod["main"]


def _perfect_tile(extent: int, wanted: list[int]) -> list[int]:
    """Factors of the extent, outermost first. The inner ones come as near `wanted` as they can."""
    factors = [extent]
    for size in reversed(wanted):
        factor = gcd(size, factors[0])
        factors[:1] = [factors[0] // factor, factor]
    return factors
