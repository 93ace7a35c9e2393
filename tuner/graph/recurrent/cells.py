"""What one step of each kind of recurrent layer computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# It takes the sigmoid, tanh, each gate's share from the input and from the old state, and the old
# states. It gives the new states, of which the first is the layer's result.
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
    """It resets after the product, as in PyTorch and Keras."""
    keep, reset = (sigmoid(x[gate] + h[gate]) for gate in range(2))
    new = tanh(x[2] + reset * h[2])
    return (new + keep * (old[0] - new),)


LSTM, GRU = Cell(4, 2, _lstm), Cell(3, 1, _gru)
RNN = Cell(1, 1, lambda sigmoid, tanh, x, h, old: (tanh(x[0] + h[0]),))


@dataclass(frozen=True)
class Recurrence:
    """A layer's sizes. It has a direction for each of `backward`, and a second runs backward.

    Its registers hold the sums of so many `rows` of the batch, and `lanes` of each gate.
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
