"""The optimizer's update: as one formula to fuse, and as the operators that eager runs."""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tuner.training.ops import Op, OpGraph, Phase, View
from tuner.training.recording.recorder import Recorder, empty_as
from tuner.training.standalone.updating import flags_of, numbers, state_names

logger = logging.getLogger(__name__)

# On a 910B the optimizers take their `foreach` path. torch_npu 2.7.1 gives a kernel this many
# tensors, and runs an operator that has a list of scalars and three lists tensor by tensor.
_TENSORS_IN_A_LAUNCH = {"lerp_": 24, "addcmul_": 16, "sqrt": 24, "add_.List": 24, "add.List": 16}
_TENSORS_IN_A_LAUNCH |= {"div_": 50, "addcdiv_.ScalarList": 1}
_OTHERWISE = 48


@dataclass(frozen=True)
class RecordedUpdate:
    """An optimizer's update. `graph` is None without a formula, and `numbers` go by value.

    `eager` has the operators for each parameter in turn. An NPU runs them `together`, on lists.
    """

    graph: OpGraph | None
    groups: list[tuple[tuple[str, ...], list[View]]]
    results: list[list[int]]  # of each parameter
    numbers: frozenset[int]
    eager: list[Op]
    together: list[Op]

    @property
    def launches(self) -> int:
        return sum(map(_launches, self.together))


def capture_update(
    optimizer: Any, learning: Sequence[Tensor], free: Iterator[int]
) -> RecordedUpdate:
    """Record the optimizer's update of `learning`, the tensors that get a gradient."""
    known = set(map(id, learning))
    groups = optimizer.param_groups if optimizer else []
    groups = [{**g, "params": [p for p in g["params"] if id(p) in known]} for g in groups]
    if not any(group["params"] for group in groups):
        return RecordedUpdate(None, [], [], frozenset(), [], [])
    try:
        eager, together = (_eager(optimizer, groups, free, each) for each in (False, True))
    except Exception as error:  # It is the user's code.
        logger.warning("The optimizer's operators cannot be counted, and are left out: %s", error)
        eager, together = [], []
    flags = [flags_of(optimizer, group) for group in groups]
    if not all(flags):
        return RecordedUpdate(None, [], [], frozenset(), eager, together)
    recorder, graph, by_value = Recorder(free, Phase.UPDATE), OpGraph([], []), set[int]()
    described, made = [], []
    for group, own in zip(groups, flags, strict=True):
        given = {name: torch.empty((), device="meta") for name in numbers(group, 1)}
        graph.inputs += map(recorder.declare, given.values())
        by_value |= {view.buffer for view in graph.inputs[-len(given) :]}
        layouts = []
        for parameter in group["params"]:
            tensors = [_meta(parameter) for _ in range(2 + len(state_names(own)))]
            graph.inputs += map(recorder.declare, tensors)
            first = len(graph.inputs) - len(tensors)
            with recorder:
                results = _updated(own, given, *(each.float() for each in tensors))
                for at, result in zip((0, *range(2, len(tensors))), results, strict=True):
                    graph.changed[first + at] = recorder.view(recorder.copy(result, tensors[at]))
            layouts.append(graph.inputs[first])
            made.append([view.buffer for at, view in graph.changed.items() if at >= first])
        described.append((own, layouts))
    graph.ops = recorder.ops
    return RecordedUpdate(graph, described, made, frozenset(by_value), eager, together)


def _updated(
    flags: Sequence[str], n: dict[str, Tensor], value: Tensor, grad: Tensor, *state: Tensor
) -> list[Tensor]:
    """The parameter and its state after a step. `n` has the numbers of `updating.numbers`."""
    grad = -grad if "maximize" in flags else grad
    if "weight_decay" in flags and "decoupled_weight_decay" in flags:
        value = value * n["shrink"]
    elif "weight_decay" in flags:
        grad = grad + value * n["decay"]
    if "sgd" in flags:
        if not state:
            return [value - grad * n["rate"]]
        velocity = state[0] * n["momentum"] + grad * n["fresh"]
        step = grad + velocity * n["momentum"] if "nesterov" in flags else velocity
        return [value - step * n["rate"], velocity]
    mean = state[0] + (grad - state[0]) * n["fresh"]
    squares = [state[1] * n["keep_square"] + grad * grad * n["fresh_square"]]
    squares += [torch.maximum(most, squares[0]) for most in state[2:]]
    return [value - mean * n["rate"] / (squares[-1].sqrt() + n["eps"]), mean, *squares]


def _eager(optimizer: Any, groups: list[Any], free: Iterator[int], foreach: bool) -> list[Op]:
    """The operators of the optimizer's second step, because the first makes the state."""
    twin, recorder = copy.copy(optimizer), Recorder(free, Phase.UPDATE)
    twin.state, twin.param_groups, tensors = defaultdict(dict), [], []
    for group in groups:
        own = {"params": [_meta(each) for each in group["params"]], "fused": False}
        own["foreach"] = foreach and group.get("foreach") is not False and not group.get("fused")
        twin.param_groups.append(group | {key: own[key] for key in own.keys() & group.keys()})
        for each in own["params"]:  # type: ignore[attr-defined]
            each.grad = _meta(each)
            tensors += [each, each.grad]
    type(twin).step(twin)
    states = [each for state in twin.state.values() for each in state.values()]
    for each in filter(_is_meta, tensors + states):
        recorder.declare(each)
    with _OnDevice(recorder):
        type(twin).step(twin)
    return [op for op in recorder.ops if op.eager]


class _OnDevice(TorchDispatchMode):
    """Records all but the counting of steps, which happens on the host."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if _is_meta(first[0] if isinstance(first, list) and first else first):
            return self._recorder.__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def _launches(op: Op) -> int:
    if not op.word.startswith("_foreach_"):
        return 1
    name = op.name.removeprefix("aten._foreach_")
    most = _TENSORS_IN_A_LAUNCH.get(name, _TENSORS_IN_A_LAUNCH.get(name.split(".")[0], _OTHERWISE))
    return ceil(len(op.args[0]) / most)


def _meta(tensor: Tensor) -> Tensor:
    with torch.device("meta"):
        return empty_as(tensor)


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta
