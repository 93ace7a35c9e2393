"""Give the results of a tuned graph eager's gradients, of any order.

The tuned graph runs forward, and keeps no activations. If a gradient is asked for, PyTorch runs its
own graph again, on the inputs and weights as they were.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from tuner.integrations.torch_compile.tracing import (
    LeftError,
    called_names,
    results_of,
    storage_of,
    version_of,
)

# A position counts the graph's inputs, and then its results.
StandIn = Callable[[int, Tensor], Tensor]


class Gradients:
    """How the gradients of a graph flow. The graph must not write to its inputs.

    Each result gets a node of its own in autograd's graph, with an edge to just the inputs and the
    other results that it is computed from. So a gradient by a returned activation is right too.
    """

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], on_backward: Callable[[], None]
    ) -> None:
        if "as_strided" in called_names(graph):
            raise LeftError("it needs gradients, and reads memory by strides")
        self._graph, self._on_backward = graph, on_backward
        leaves = [
            x.detach().requires_grad_() if getattr(x, "requires_grad", False) else x for x in inputs
        ]
        state, (values, _) = torch.get_rng_state(), self._run(leaves, (), lambda _, y: y)
        if not torch.equal(state, torch.get_rng_state()):
            raise LeftError("it needs gradients, and draws random numbers, as dropout does")
        learning = [at for at, x in enumerate(values) if getattr(x, "requires_grad", False)]
        results = [at for at in learning if at >= len(inputs)]
        storages = [storage_of(x) for x in values if isinstance(x, Tensor)]
        if any(storages.count(storage_of(values[at])) > 1 for at in results):
            raise LeftError("it needs gradients, and returns tensors that share their memory")
        ends = {at: values[at] for at in learning}
        needs = {at: _reached(values[at], _without(ends, at)) for at in results}
        self._needs = {
            at: needs[at] for at in TopologicalSorter(needs).static_order() if at in needs
        }
        self._read = {at for each in needs.values() for at in each}
        if inner := self._read.intersection(results):
            self._check_cuts(leaves, inner)

    def _check_cuts(self, leaves: Sequence[Any], inner: Collection[int]) -> None:
        """A result that is written in place may be read past its stand-in."""
        stand_ins = dict[int, Tensor]()
        values, replaced = self._run(
            leaves, inner, lambda at, y: stand_ins.setdefault(at, y.clone())
        )
        ends = {-at: y for at, y in replaced.items()} | stand_ins
        for at in self._needs:
            others = _without(_without(ends, at), -at)
            is_passed = any(end < 0 for end in _reached(replaced.get(at, values[at]), others))
            if is_passed or (at in stand_ins and version_of(stand_ins[at])):
                raise LeftError("it needs gradients, and writes in place to a result that it reads")

    def attached(
        self, results: Sequence[Any], inputs: Sequence[Any], weights: Mapping[int, Tensor]
    ) -> list[Any]:
        """The results, with their gradients. `weights` has, by position, copies of some inputs."""
        # The caller may write to any of these tensors before it asks for a gradient.
        edges = {
            at: x if at in weights or not isinstance(x, Tensor) else x.clone()
            for at, x in enumerate(inputs)
        }
        kept = [weights.get(at, x) for at, x in edges.items()]
        values = [*inputs, *results]
        for at, needs in self._needs.items():
            own = [edges[each] for each in needs]
            backward = partial(self._backward, at, kept, own)
            values[at] = _Recomputed.apply([values[at]], backward, *own)  # type: ignore[no-untyped-call]
            if at in self._read:
                edges[at] = values[at].clone()
        return values[len(inputs) :]

    def _backward(
        self, result: int, kept: Sequence[Any], edges: Sequence[Tensor], gradient: Tensor
    ) -> list[Tensor | None]:
        self._on_backward()
        is_higher, stand_ins = torch.is_grad_enabled(), dict[int, Tensor]()
        needs = dict(zip(self._needs[result], edges, strict=True))

        def stand_in(at: int, value: Tensor) -> Tensor:
            """A tensor with this value, whose gradient flows along the edge for `at`."""
            stand_ins[at] = needs[at].clone()
            stand_ins[at].detach().copy_(value.detach())
            return stand_ins[at]

        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", None, False):
            inputs = [stand_in(at, x) if at in needs else x for at, x in enumerate(kept)]
            y = self._run(inputs, needs, stand_in)[0][result]
        # A parameter may have been frozen since the forward call.
        wanted = [at for at in needs if stand_ins[at].requires_grad]
        if not wanted:
            return [None] * len(needs)
        found = torch.autograd.grad(
            y, [stand_ins[at] for at in wanted], gradient, create_graph=is_higher, allow_unused=True
        )
        return [*map(dict(zip(wanted, found, strict=True)).get, needs)]

    def _run(
        self, inputs: Sequence[Any], cuts: Collection[int], stand_in: StandIn
    ) -> tuple[list[Any], dict[int, Tensor]]:
        """The inputs and results, and the results at the `cuts` that stand-ins have replaced."""
        positions = enumerate(results_of(self._graph), len(inputs))
        run = _Cutting(self._graph, {node: at for at, node in positions if at in cuts}, stand_in)
        return [*inputs, *run.run(*inputs)], run.replaced


class _Cutting(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, cuts: Mapping[fx.Node, int], stand_in: StandIn):
        super().__init__(graph)
        self._cuts, self._stand_in, self.extra_traceback = cuts, stand_in, False
        self.replaced = dict[int, Tensor]()

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if (at := self._cuts.get(n)) is None:
            return value
        self.replaced[at] = value
        return self._stand_in(at, value)


def _without(ends: Mapping[int, Tensor], position: int) -> dict[int, Tensor]:
    return {at: tensor for at, tensor in ends.items() if at != position}


def _reached(start: Tensor, ends: Mapping[int, Tensor]) -> list[int]:
    """The ends that the gradient of `start` reaches without passing through another of them."""
    stops = {get_gradient_edge(tensor)[:2]: at for at, tensor in ends.items()}
    seen, pending = set[Any](), list[Any]([get_gradient_edge(start)[:2]])
    while pending:
        if (edge := pending.pop()) not in seen and edge[0] is not None:
            seen.add(edge)
            pending += () if edge in stops else edge[0].next_functions
    return sorted(at for edge, at in stops.items() if edge in seen)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, boxed: Sequence[Tensor], backward: Any, *edges: Tensor) -> Tensor:
        context.gradients_of = backward
        context.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        return None, None, *context.gradients_of(gradient)
