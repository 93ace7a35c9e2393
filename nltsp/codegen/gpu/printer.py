"""Print a program as GPU source: a kernel for each top-level stage, and a table of launches.

The kernels are the same text for CUDA, HIP and OpenCL. Each of those has a header of macros.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from math import prod

from nltsp.codegen.gpu.headers import headers
from nltsp.codegen.gpu.statements import Lines, Statements, block, repeated, when
from nltsp.codegen.gpu.values import (
    ARRAY_TYPES,
    Scope,
    c_name,
    counter,
    size_text,
    unsigned,
)
from nltsp.ir.chips.gpu import GpuChip, figures_of
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import (
    BLOCKS,
    THREADS,
    For,
    LoopKind,
    Nest,
    Node,
    Store,
    Until,
    adjacent,
    regions,
    stores,
    touched,
)
from nltsp.ir.sizes import size_name, size_of
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer, IndexValue
from nltsp.ir.values.queries import loads
from nltsp.runtime.gpu.launches import comment_of
from nltsp.runtime.plan import Call, Plan
from nltsp.runtime.planning import arguments, branching, plan_of

_ALIGNMENT = 128
_EXCHANGE_BYTES = 128
# Each addition in float32 may lose this share of the sum. With equal terms, the losses add up.
_ROUNDING = 2**-24
# A statement's own loops, with the scope that has its threads.
Chain = tuple[Scope, list[For], Store]


def module_text(
    branches: Sequence[tuple[Nest, tuple[int, ...]]],
    as_called: Callable[[Plan], Plan],
    target: Target,
    tolerance: float,
    about: Sequence[str] = (),
) -> str:
    """The source of programs, each of which runs where none of its margins is negative.

    `as_called` gives their plan the caller's arrays and sizes. Long sums keep their error within
    `tolerance`.
    """
    chip, plain_terms = figures_of(target.chip), int(tolerance / _ROUNDING)
    plans, printed = dict[Nest, Plan](), list[tuple[Call, Lines]]()
    for program in dict.fromkeys(program for program, _ in branches):
        options, first = dict(program.options), len(printed)
        for region, call in zip(
            regions(program.body), (plan := plan_of(program)).calls, strict=True
        ):
            named = replace(call, kernel=f"nltsp_{len(printed)}")
            printed.append(_Kernel(region, chip, options, plain_terms).printed(named))
        plans[program] = replace(plan, calls=tuple(call for call, _ in printed[first:]))
    plan = as_called(branching(branches, plans))
    own, common = headers(chip.kind)
    parts = [*(f"// {line}".rstrip() for line in about), comment_of(plan, target.chip), ""]
    parts += ["#ifndef __OPENCL_VERSION__", f"{own}#endif", common]
    return "\n".join(parts + [line for _, lines in printed for line in (*lines, "")])


class _Kernel:
    def __init__(
        self, nodes: tuple[Node, ...], chip: GpuChip, options: Mapping[str, Index], plain_terms: int
    ) -> None:
        self._nodes, self._options = nodes, options
        self._statements = Statements(chip.halves, chip.lanes, plain_terms)
        # What each thread works out once, at the start: names by their definitions.
        self._places: dict[tuple[str, str], str] = {}

    def printed(self, call: Call) -> tuple[Call, Lines]:
        """The plan's call with how it is launched, and the kernel's text."""
        found = list(stores(self._nodes))
        blocks, threads = ([f for f in found[0][0] if f.binding == b] for b in (BLOCKS, THREADS))
        body = self._nodes
        for loop in blocks:
            assert isinstance(body[0], For) and body[0].var == loop.var
            body = body[0].body
        lines = self._body(self._bound(Scope((), {}), blocks, "BLOCK"), body)
        buffers, head, size = touched(self._nodes).values(), Lines(), 0
        shared = [
            (c_name(b.name), b.dtype, int(b.size_bytes)) for b in buffers if b.scope == "shared"
        ]
        if self._statements.exchanges:
            shared.append(("exchange", DType.FLOAT32, _EXCHANGE_BYTES))
        for each, dtype, size_bytes in shared:
            kind = f"SHARED {ARRAY_TYPES[dtype]} *"
            head.append(f"{kind}const {each} = ({kind})(shared + {size});")
            size += size_bytes + -size_bytes % _ALIGNMENT
        head += [f"const int {each} = {text};" for (_, text), each in self._places.items()]
        written = {write.buffer for _, store in found for write in store.writes}
        parameters = ", ".join(
            f"GLOBAL {'' if b in written else 'const '}{ARRAY_TYPES[b.dtype]} "
            f"*__restrict {c_name(b.name)}"
            for b in arguments(self._nodes)
        )
        parameters += "".join(f", const int {size_name(str(size))}" for size in call.sizes)
        grid, team = (prod(size_of(loop.extent) for loop in loops) for loops in (blocks, threads))
        lines = [f"BEGIN({team}, {size});", *head, *self._statements.declarations(), *lines]
        launch = replace(call, blocks=grid, threads=team, shared_bytes=size)
        return launch, block(f"KERNEL({team}) {call.kernel}({parameters})", lines)

    def _bound(self, scope: Scope, loops: list[For], number: str) -> Scope:
        for at, loop in enumerate(loops):
            inner = product(each.extent for each in loops[at + 1 :])
            text = number if inner == Index.of(1) else f"{number} / {unsigned(inner)}"
            if at > 0:
                text += f" % {unsigned(loop.extent)}"
            name = counter(loop)
            name += "x" * sum(taken == name for taken, _ in self._places)
            scope = scope.inside(loop, self._places.setdefault((counter(loop), text), name))
        return scope

    def _chain(self, scope: Scope, node: Node) -> Chain | None:
        loops, (store, *others) = adjacent((node,), *LoopKind)
        if others or not isinstance(store, Store) or any(isinstance(f, Until) for f in loops):
            return None
        scope = self._bound(scope, [loop for loop in loops if loop.binding], "THREAD")
        return scope, [loop for loop in loops if not loop.binding], store

    def _body(self, scope: Scope, nodes: tuple[Node, ...], unrolling: str = "UNROLL") -> Lines:
        lines = Lines()
        for at, node in enumerate(nodes):
            if chain := self._chain(scope, node):
                lines += self._statements.of(*chain)
                if _fills(node) and not _fills(nodes[at + 1]):
                    lines.append("BARRIER();")
                continue
            assert isinstance(node, For)
            if isinstance(node, Until) and node.extent == Index.of(1):
                body = [
                    f"const int {counter(node)} = 0;",
                    *self._body(scope.inside(node), node.body),
                ]
                lines += when(f"{_turns(scope, node)} > 0", body)
            elif _fills(node.body[0]):
                lines += self._pipeline(scope.inside(node), node)
            else:
                assert not isinstance(node, Until), "only a pipeline or a condition ends early"
                hint = "UNROLL" if _chooses_registers(node) else unrolling
                lines += repeated(node, self._body(scope.inside(node), node.body), hint)
        return lines

    def _pipeline(self, scope: Scope, loop: For) -> Lines:
        """A software-pipelined loop, which fetches its tiles some iterations before their use."""
        fetch, put, copies = Lines(), Lines(), False
        fills, turns = [*takewhile(_fills, loop.body)], _turns(scope, loop)
        for chain in filter(None, (self._chain(scope, node) for node in fills)):
            if int(self._options["copies"]) and self._statements.can_copy(*chain):
                fetch, copies = fetch + self._statements.of(*chain, copies=True), True
                continue
            inside, loops, store = chain
            shape = Index.of(1), product(each.extent for each in loops)
            at = Index()
            for each in loops:
                at = at * each.extent + Index.of(each.var)
            held = Buffer(f"{store.write.buffer.name}_next", store.write.dtype, shape, "local").at(
                0, at
            )
            fetch += self._statements.of(inside, loops, replace(store, write=held))
            put += self._statements.of(inside, loops, replace(store, value=held))
        work = self._body(scope, loop.body[len(fills) :], "STEPS")
        ahead, name = max(int(self._options["stages"]) - 1, 1), counter(loop)

        def at_turn(later: int, lines: Lines) -> Lines:
            lines = lines and [f"const int {name} = turn + {later};", *lines]
            return lines and (
                when(f"turn + {later} < {turns}", lines) if later else block("", lines)
            )

        commit, wait = (["COMMIT();"], [f"WAIT({ahead - 1});"]) if copies else ([], [])
        barrier = ["BARRIER();"]
        # Guards are left out where they hold on all of the loop's turns, so no other is fetched.
        is_turn = "" if turns.isdigit() else f"{name} < {turns}"
        if int(self._options["stages"]) == 1:
            first, each_turn = (
                when(is_turn, fetch),
                at_turn(0, put) + barrier + at_turn(1, fetch) + at_turn(0, work) + barrier,
            )
        else:
            first, each_turn = when(is_turn, fetch + put) + commit, wait + barrier
            each_turn += at_turn(ahead, fetch) + commit + at_turn(0, work) + at_turn(ahead, put)
        head = f"ROLLED for (int turn = 0; turn < {turns}; ++turn)"
        return repeated(For(loop.var, Index.of(ahead), LoopKind.UNROLL), first) + block(
            head, each_turn
        )


def _turns(scope: Scope, loop: For) -> str:
    """How many turns a loop takes, in C. One that ends early does so by position alone."""
    if not isinstance(loop, Until):
        return size_text(loop.extent)
    assert isinstance(loop.stop, IndexValue)
    return f"({scope.index(loop.stop.index.min(loop.extent))})"


def _chooses_registers(loop: For) -> bool:
    """Whether the loop's variable indexes a local buffer. Only unrolling keeps it in registers."""
    used = (x for _, store in stores(loop.body) for x in (*store.writes, *loads(store.value)))
    return any(x.buffer.scope == "local" and loop.var in x.index[1].names for x in used)


def _fills(node: Node) -> bool:
    return all(store.write.buffer.scope == "shared" for _, store in stores((node,)))
