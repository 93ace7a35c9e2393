"""The prior of each kind of target."""

import functools

from nltsp.cost.priors.ascend import AscendPrior
from nltsp.cost.priors.cpu import CpuPrior
from nltsp.cost.priors.gpu import GpuPrior
from nltsp.cost.priors.prior import Prior
from nltsp.ir.chips.kinds import KINDS

ENTRY_POINTS = "nltsp.priors"
_PRIORS: dict[str, Prior] = {
    "cpu": CpuPrior(pretrained="cpu"),
    "cuda": GpuPrior(),
    "rocm": GpuPrior(),
    "ascend": AscendPrior(),
}


@functools.cache
def prior_of(kind: str) -> Prior:
    """A kind's prior: ours, an installed package's, or else the CPU's with no trained model."""
    if kind in _PRIORS:
        return _PRIORS[kind]
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS, name=kind)
    return next((entry.load()() for entry in installed), CpuPrior())


def kind_columns(kind: str) -> dict[str, bool]:
    """The features that tell a model the target's kind.

    Another package's kind sets none of them.
    """
    return {f"target.{each}": kind == each for each in KINDS}
