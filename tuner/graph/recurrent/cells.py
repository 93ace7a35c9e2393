"""What one step of each kind of recurrent layer computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# The reason that a recurrent layer's kernel is not made of stages.
RECURRENCE = "it is a recurrence"
# A step takes the functions sigmoid and tanh, each gate's sum over the input, each gate's sum over
# the old result, and the old states. It returns the new states. The first is the layer's result.
Step = Callable[[Any, Any, Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Cell:
    """A kind of layer, with so many `gates` in ONNX's order, and so many `states`."""

    gates: int
    states: int
    step: Step


def _lstm(sigmoid: Any, tanh: Any, x: Sequence[Any], h: Sequence[Any], old: Sequence[Any]) -> Any:
    enter, leave, keep = (sigmoid(x[gate] + h[gate]) for gate in range(3))
    memory = keep * old[1] + enter * tanh(x[3] + h[3])
    return leave * tanh(memory), memory


def _gru(sigmoid: Any, tanh: Any, x: Sequence[Any], h: Sequence[Any], old: Sequence[Any]) -> Any:
    """A GRU that applies its reset gate after the product, as in PyTorch and Keras."""
    keep, reset = (sigmoid(x[gate] + h[gate]) for gate in range(2))
    new = tanh(x[2] + reset * h[2])
    return (new + keep * (old[0] - new),)


LSTM, GRU = Cell(4, 2, _lstm), Cell(3, 1, _gru)
RNN = Cell(1, 1, lambda sigmoid, tanh, x, h, old: (tanh(x[0] + h[0]),))


@dataclass(frozen=True)
class Recurrence:
    """A recurrent layer's sizes. `backward` says, for each direction, whether it runs backward.

    The kernel works on tiles of so many `rows` of the batch, and `lanes` of the hidden units.
    """

    cell: Cell
    steps: int
    batch: int
    hidden: int
    backward: tuple[bool, ...]
    rows: int
    lanes: int

    @property
    def blocks(self) -> int:
        return -(-self.hidden // self.lanes)
