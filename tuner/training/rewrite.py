"""A rewrite: fused kernels that stand for some of eager's operators."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tuner.training.calls import Call, Native, PackedLaunch, in_order, inputs_of
from tuner.training.kernels.lowering import Lowered
from tuner.training.ops import Numbering, Op, View


@dataclass(frozen=True)
class Rewrite:
    """Kernels that replace `members`. `ops` are those, and earlier ones computed again.

    `layouts` has every buffer that it touches. `native` is torch_npu's operator for all of it.
    A rewrite may also have no kernels, and other `operators` in their place.
    """

    members: list[Op]
    ops: list[Op]
    wanted: list[int]
    lowered: Lowered
    layouts: dict[int, View]
    native: Op | None = None
    operators: tuple[Op, ...] = ()

    @cached_property
    def inputs(self) -> list[int]:
        """The buffers that the operators read. The kernels may need fewer."""
        return inputs_of(self.ops)

    @cached_property
    def calls(self) -> list[Call]:
        kernels = self.lowered.kernels
        if self.native:
            return [Native(self.native, PackedLaunch(tuple(kernels)))]
        return [*self.operators, *(PackedLaunch((kernel,)) for kernel in kernels)]

    @property
    def launches(self) -> list[Call]:
        return list(in_order(self.calls))

    @property
    def key(self) -> str:
        """A text that is equal for rewrites that differ only in their buffers' numbers."""
        number = Numbering()
        ops, kernels = number.key(self.ops), self.lowered.kernels
        places = [(kernel.fingerprint, [*map(number, kernel.buffers)]) for kernel in kernels]
        return repr((ops, places, [*map(number, self.wanted)]))
