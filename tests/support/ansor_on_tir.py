"""Ansor's steps on TVM's own `Schedule`, as a second opinion on the trees that we derive."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import prod

from tvm import s_tir, te

from nltsp.cost.tir_reader import read_tree

MARKS = {1: "unroll", 2: "vectorize", 3: "parallel"}
AXES = {4: "vthread.x", 5: "blockIdx.x", 6: "threadIdx.x"}


@dataclass(eq=False)
class Stage:
    block: object = None
    buffer: object = None
    steps: list = field(default_factory=list)
    parent: object = None
    loop: object = None
    inlined: bool = False


def in_order(op, found):
    for tensor in op.input_tensors:
        in_order(tensor.op, found)
    found.setdefault(op, Stage())
    return found


def replayed(tensors, steps):
    """`compute_at` makes a stage's loops anew, so each is placed before its own steps apply."""
    schedule = s_tir.Schedule(func := te.create_prim_func(tensors))
    params = {tensor.op: param for tensor, param in zip(tensors, func.params, strict=True)}
    by_op = in_order(tensors[-1].op, {})
    for op, stage in by_op.items():
        stage.block = schedule.get_sblock(op.name) if op.input_tensors else None
        stage.buffer = (
            params[op] if stage.block is None else schedule.get(stage.block).writes[0].source
        )
    stages = list(by_op.values())
    for kind, at, *rest in steps:
        stage = stages[at]
        if kind == "CHW":
            stages.insert(at, Stage(stage.block))
            stage.block = schedule.cache_write(stage.block, 0, rest[0])
        elif kind == "CHR":
            reader = stages[rest[1][0]].block
            place = [r.source.same_as(stage.buffer) for r in schedule.get(reader).reads].index(True)
            stages.insert(at + 1, Stage(schedule.cache_read(reader, place, rest[0])))
        elif kind in ("CA", "CR", "CI"):
            stage.parent, stage.inlined = stages[rest[0]] if rest else None, kind == "CI"
            if rest:
                stage.parent.steps.append(("holds", rest[1], stage))
        else:
            stage.steps.append((kind, *rest))
    for stage in (stage for stage in stages if stage.inlined):
        schedule.compute_inline(stage.block)
    for stage in (s for s in reversed(stages) if s.block is not None and not s.inlined):
        count = len(schedule.get_loops(stage.block))
        if stage.parent:
            schedule.compute_at(stage.block, stage.loop, preserve_unit_loops=True)
        arrange(schedule, stage, list(schedule.get_loops(stage.block))[-count:], steps)
    return read_tree(schedule.mod)


def arrange(schedule, stage, loops, steps):
    held = {}

    def swap(at, count, new):
        old, loops[at : at + count] = loops[at : at + count], new
        held.update({k: new[-1] for k, loop in held.items() if any(map(loop.same_as, old))})

    for kind, at, *rest in stage.steps:
        if kind in ("SP", "FSP"):
            lengths = rest[1] if kind == "SP" else steps[rest[0]][4]
            count = len(lengths) if kind == "SP" else rest[1]
            for length in reversed([*lengths[: count - 1], prod(lengths[count - 1 :])]):
                length = min(length, int(schedule.get(loops[at]).extent))
                swap(at, 1, schedule.split(loops[at], [None, length]))
        elif kind == "FFSP":
            length = prod(steps[source][4][rest[1]] for source in rest[0])
            swap(at, 1, schedule.split(loops[at], [None, length]))
        elif kind == "FU":
            swap(at[0], len(at), [schedule.fuse(*(loops[each] for each in at))])
        elif kind == "RE":
            loops[:] = [loops[each] for each in at]
            schedule.reorder(*loops)
        elif kind == "AN" and rest[0] in AXES:
            schedule.bind(loops[at], AXES[rest[0]])
        elif kind == "AN":
            getattr(schedule, MARKS[rest[0]])(loops[at])
        elif kind == "PR":
            schedule.annotate(loops[at], "pragma_auto_unroll_max_step", int(rest[0].split("$")[1]))
        elif rest[0].parent is stage:
            held[rest[0]] = loops[at]
    for child, loop in held.items():
        child.loop = loop


def statements(tree):
    """Without names, and in no order: the two replays differ in those."""
    return Counter(
        (
            tuple(tree.loops[at] for at in statement.path),
            tuple(replace(access, buffer="") for access in statement.accesses),
            statement.arithmetic,
            statement.guarded,
        )
        for statement in tree.statements
    )
