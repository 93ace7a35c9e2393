"""Sums of products over labelled axes."""

from collections.abc import Iterable, Sequence

from tuner.ops.products import factor
from tuner.ops.reductions import reduce, total
from tuner.ops.term import Term, common_shape

Labelled = tuple[Term, Sequence[str]]


def einsum(operands: Sequence[Labelled], result: Sequence[str]) -> Term:
    """Each operand has a label for each axis. They are multiplied from left to right."""
    extents = dict[str, int]()
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = common_shape([extents.get(label, 1)], [extent])

    def over(operand: Labelled, order: Sequence[str]) -> Term:
        x, labels = operand
        return x.viewed([extents[k] for k in order], lambda p: [p[order.index(k)] for k in labels])

    def summed(parts: Sequence[Labelled], kept: Sequence[str]) -> Labelled:
        order = _distinct([*kept, *(label for _, labels in parts for label in labels)])
        axes = range(len(kept), len(order))
        if len(parts) == 1:
            return total(over(parts[0], order), axes) if axes else over(parts[0], order), kept
        left, right = (over((factor(x), labels), order) for x, labels in parts)
        return reduce(left * right, axes, "add"), kept

    done, *rest = operands
    while len(rest) > 1:
        pair, rest = [done, rest[0]], rest[1:]
        needed = {*result, *(label for _, labels in rest for label in labels)}
        done = summed(pair, [k for k in _distinct([*done[1], *pair[1][1]]) if k in needed])
    return summed([done, *rest], result)[0]


def _distinct(labels: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(labels)]
