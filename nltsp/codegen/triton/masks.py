"""Guards as masks. Only bounds on a bare `arange` lower to a copy of a block."""

from collections.abc import Callable, Mapping
from functools import reduce

from nltsp.ir.index import Index


def range_mask(
    guards: tuple[Index, ...],
    lanes: Mapping[str, tuple[str, int]],
    names: Mapping[str, Index],
    bind: Callable[[str, str], str],
    may_be_empty: bool,
) -> str:
    """The mask under which no guard is negative, or nothing if there is no guard.

    `lanes` has the `arange` and the extent of each loop of the block, and `names` the variables
    of the other loops. `bind` gives an expression a variable.
    """
    scalar = [_holds(guard.substitute(names)) for guard in guards if guard.names.isdisjoint(lanes)]
    conditions = [] if lanes else scalar
    for position, (var, (lane, extent)) in enumerate(lanes.items()):
        starts, stops = list[str](), list[str]()
        for guard in dict.fromkeys(guard for guard in guards if var in guard.names):
            step = guard.step(var)
            rest = guard.substitute({var: 0}).substitute(names)
            # Triton's division rounds toward zero, which is right wherever a lane is left.
            bound = (step - 1 - rest if step > 0 else rest - step) // abs(step)
            (starts if step > 0 else stops).append(str(bound))
        whole_or_none = scalar if position == 0 else []
        if not (starts or whole_or_none or (stops and may_be_empty)):
            conditions += [f"({lane} < {_folded('minimum', stops)})"] if stops else []
            continue
        # The device copies `stop - start` elements, so both must lie inside the block.
        start = _folded("minimum", [_folded("maximum", ["0", *starts]), str(extent)])
        stop = _folded("minimum", [str(extent), *stops])
        if whole_or_none:
            stop = f"tl.where({' & '.join(whole_or_none)}, {stop}, 0)"
        start = start if start.isdigit() else bind("start", start)
        stop = _folded("maximum", [stop, start])
        stop = stop if stop.isdigit() else bind("stop", stop)
        if start != "0":
            conditions.append(f"({lane} >= {start})")
        conditions.append(f"({lane} < {stop})")
    return conditions[0][1:-1] if len(conditions) == 1 else " & ".join(conditions)


def _holds(guard: Index) -> str:
    """A scalar guard's test. A constant becomes a Triton scalar, which the interpreter needs."""
    return f"({guard} >= 0)" if guard.names else f"(tl.program_id(0) * 0 >= {-guard})"


def _folded(function: str, terms: list[str]) -> str:
    numbers = [int(term) for term in terms if term.removeprefix("-").isdigit()]
    known = [str((min if function == "minimum" else max)(numbers))] if numbers else []
    others = [term for term in terms if not term.removeprefix("-").isdigit()]
    return reduce(lambda a, b: f"tl.{function}({a}, {b})", others + known)
