"""What a rule for an ATen operator is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nltsp.ir.dtype import DType
from tuner.graph.builder import GraphBuilder
from tuner.graph.ops.shapes import reshape
from tuner.graph.ops.term import Operand, Term, full

# A rule takes a `TracedOperator`, and then the operator's arguments, with the defaults filled in
# and a `Term` for each tensor. It gives a term or several, which the caller casts and reshapes to
# what was traced. None among several is a result that the rule cannot give.
Rule = Callable[..., Any]


@dataclass(frozen=True)
class TracedOperator:
    """An operator that is being read, with the type and shape of its first result."""

    builder: GraphBuilder
    operator: Any
    dtype: DType
    shape: tuple[int, ...]

    def operand(self, x: Operand) -> Term:
        """An operand in the type that the result is computed in. A scalar is not rounded first."""
        wide = self.dtype.accumulator
        if not isinstance(x, Term):
            return full(self.builder, (), x, wide)
        return x.cast(self.dtype).wide if x.rank else x.cast(wide)


def name_of(operator: Any) -> str:
    """An operator's name without its overload. The copy of a view is read as the view."""
    name: str = getattr(getattr(operator, "overloadpacket", None), "__name__", "")
    is_copy_of_view = torch.Tag.view_copy in getattr(operator, "tags", ())
    return name.removesuffix("_copy") if is_copy_of_view else name


def rule_for(operator: Any, rules: Mapping[str, Rule]) -> Rule | None:
    """The rule for this overload of an operator, or else the one for all its overloads."""
    name = name_of(operator)
    name = name if operator.namespace == "aten" else f"{operator.namespace}.{name}"
    return rules.get(f"{name}.{operator._overloadname}") or rules.get(name)


def with_defaults(operator: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments as a rule takes them: with the defaults, and by position if possible."""
    positional, named = [*args], {}
    for each in operator._schema.arguments[len(args) :]:
        value = kwargs.get(each.name, each.default_value)
        if each.kwarg_only:
            named[each.name] = value
        else:
            positional.append(value)
    return positional, named


def with_an_axis(x: Term) -> Term:
    """The tensor with at least one axis, because PyTorch lets a scalar have dimension 0 or -1."""
    return x if x.rank else reshape(x, [1])
