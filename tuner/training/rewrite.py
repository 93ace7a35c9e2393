"""A rewrite: parts that stand for some of eager's operators."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tuner.training.calls import Call, Native, PackedLaunch, in_order, inputs_of
from tuner.training.kernels.lowering import Lowered
from tuner.training.ops import Numbering, Op, View


@dataclass(frozen=True)
class Rewrite:
    """It replaces `members`. Its `ops` are those, and earlier ones that it computes again.

    `layouts` has every buffer that it touches. `native` is torch_npu's operator for all of it.
    """

    members: list[Op]
    ops: list[Op]
    wanted: list[int]
    lowered: Lowered
    layouts: dict[int, View]
    native: Op | None = None

    @cached_property
    def inputs(self) -> list[int]:
        """Of the operators. The parts may need fewer."""
        return inputs_of(self.ops)

    @cached_property
    def calls(self) -> list[Call]:
        parts = self.lowered.parts
        if self.native:
            return [Native(self.native, PackedLaunch(tuple(parts)))]
        return [PackedLaunch((part,)) for part in parts]

    @property
    def launches(self) -> list[Call]:
        return list(in_order(self.calls))

    @property
    def key(self) -> str:
        """Equal for rewrites that differ only in their buffers' numbers."""
        number = Numbering()
        ops, parts = number.key(self.ops), self.lowered.parts
        places = [(part.fingerprint, [*map(number, part.buffers)]) for part in parts]
        return repr((ops, places, [*map(number, self.wanted)]))
