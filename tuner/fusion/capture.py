"""Record a module's and a loss's forward and backward passes, without computing anything."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nltsp.errors import InputError, NltspError
from tuner.fusion.composites import composites
from tuner.fusion.model import Model, place
from tuner.fusion.ops import Graph, Phase, View, needed_for
from tuner.fusion.recorder import NEEDS_VALUES, Recorder, empty_as, overriding, without_data
from tuner.fusion.standalone.binding import WithLoss
from tuner.fusion.standalone.state import Held, classes_in, flattened, rebuilt

logger = logging.getLogger(__name__)

_MAX_OPERATORS = 50_000


@dataclass
class Traced:
    """A graph, and what ties it to the callable: see `standalone.binding.Steps`.

    `tensors` are the real ones behind the inputs that are not arguments.
    """

    name: str
    graph: Graph
    arguments: Any
    results: Any
    settings: dict[str, Any]
    differentiable: list[bool]
    held: list[list[str]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    learns: list[bool] = field(default_factory=list)


def capture(model: Model, numbers: Iterator[int]) -> tuple[Traced, Traced]:
    """The module with its loss, and the module alone."""
    with (
        without_data(),
        torch.enable_grad(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        module = _Trace("module", model.module, model.inputs, numbers)
        # By itself the loss only shows which of the outputs get a gradient.
        alone = WithLoss(torch.nn.Identity(), model.loss, 1)
        loss = _Trace("loss", alone, (module.result, *model.targets), numbers)
        if not isinstance(loss.result, Tensor) or loss.result.numel() != 1:
            raise InputError("the loss must give one number, as a tensor. Add .mean() to it.")
        if not loss.result.requires_grad:
            raise InputError(
                "nothing that the loss depends on requires a gradient, so there is no training "
                "step. Unfreeze some parameters."
            )
        loss.backward([True])
        step = _Trace("step", model.with_loss, (*model.inputs, *model.targets), numbers)
        step.backward([True])
        module.backward([each is not None for each in loss.traced.graph.gradients])
    for view in step.traced.graph.inputs[::-1][: len(step.traced.tensors) - len(step.traced.held)]:
        logger.warning(
            "The step reads a %s that is none of the module's attributes, so the package gets a "
            "copy of today's values. If they change, make it a buffer or an argument.",
            view,
        )
    return step.traced, module.traced


class _Trace:
    def __init__(
        self, name: str, root: torch.nn.Module, args: Sequence[Any], numbers: Iterator[int]
    ) -> None:
        self._name, self._recorder, self._outputs = name, Recorder(numbers), list[Tensor]()
        recorder, examples, self._held = self._recorder, list[Tensor](), Held(root).getters
        form, classes = self._flattened(tuple(args), examples, "takes")
        self._arguments = [empty_as(t).requires_grad_(t.requires_grad) for t in examples]
        inputs = [*map(recorder.declare, self._arguments)]
        self._before = {path: get() for path, get in self._held.items()}
        given = rebuilt(form, iter(self._arguments), classes.__getitem__)
        with self._recording(), attributes_kept(root) as changed:
            self.result = root.forward(*given)
            results, _ = self._flattened(self.result, self._outputs, "returns")
            outputs = [self._settled(each, empty_as) for each in self._outputs]
        if changed:
            raise InputError(
                f"the {name} sets `{changed[0]}` as it runs, which a fused step would not. If it "
                "is a cache, call the module once beforehand; or change a buffer in place."
            )
        settings = {p: v for p, v in self._before.items() if not isinstance(v, Tensor)}
        marks = [each.requires_grad for each in self._outputs]
        self.traced = Traced(name, Graph(inputs, outputs), form, results, settings, marks)

    def backward(self, used: Sequence[bool]) -> None:
        recorder, traced, graph = self._recorder, self.traced, self.traced.graph
        met = self._met()
        sources = [*self._arguments, *(tensor for tensor, _ in met)]
        graph.inputs += [view for _, view in met]
        now = [*map(recorder.whole, sources)]
        graph.changed = {at: new for at, new in enumerate(now) if new != graph.inputs[at]}
        tangents = [empty_as(t) if u else None for t, u in zip(self._outputs, used, strict=False)]
        graph.tangents = [None if each is None else recorder.declare(each) for each in tangents]
        pairs = [(y, t) for y, t in zip(self._outputs, tangents, strict=True) if t is not None]
        learning, recorder.phase = [each for each in sources if each.requires_grad], Phase.BACKWARD
        with self._recording():
            outputs, incoming = [y for y, _ in pairs], [t for _, t in pairs]
            found = iter(
                torch.autograd.grad(outputs, learning, incoming, allow_unused=True) if pairs else ()
            )
            for source in sources:
                grad = next(found, None) if source.requires_grad else None
                graph.gradients.append(
                    None if grad is None else self._settled(grad, lambda _, s=source: empty_as(s))
                )
        if len(recorder.met) > len(met) or now != [*map(recorder.whole, sources)]:
            raise InputError(
                f"the {self._name}'s backward pass uses or changes tensors of its own, as a hook "
                "or checkpointing may. Remove those."
            )
        if any(op.random and op.phase is Phase.BACKWARD for op in recorder.ops):
            raise InputError(
                f"the {self._name}'s backward pass draws random numbers, as dropout under "
                "checkpointing does. Turn checkpointing off."
            )
        drawn = (buffer for op in recorder.ops if op.random for buffer in op.writes)
        graph.ops = needed_for({*graph.results, *drawn}, recorder.ops)
        traced.learns = [each.requires_grad for each in sources]

    def _met(self) -> list[tuple[Tensor, View]]:
        """The real tensors that it read: those that have a path first."""
        paths: dict[int, list[str]] = {}
        for path, value in self._before.items():
            paths.setdefault(id(value), []).append(path)
        met = sorted(self._recorder.met, key=lambda pair: id(pair[0]) not in paths)
        self.traced.tensors = [tensor for tensor, _ in met]
        self.traced.held = [paths[id(tensor)] for tensor, _ in met if id(tensor) in paths]
        for tensor, view in met[len(self.traced.held) :]:
            if tensor.requires_grad or self._recorder.whole(tensor) != view:
                raise InputError(
                    f"the {self._name} learns or changes a {view} that is none of its attributes. "
                    "Make it a parameter or a buffer."
                )
        return met

    def _settled(self, tensor: Tensor, like: Any) -> View:
        """It is copied unless it lies as the other does, as autograd would copy a gradient."""
        with self._recorder.paused():
            wanted = like(tensor)
        view = self._recorder.view(tensor)
        pairs = zip(view.shape, view.strides, wanted.stride(), strict=True)
        if all(n == 1 or ours == theirs for n, ours, theirs in pairs):
            return view
        return self._recorder.view(self._recorder.copy(tensor, wanted))

    def _flattened(self, value: Any, tensors: list[Tensor], verb: str) -> tuple[Any, Any]:
        try:
            form = flattened(value, tensors)
        except TypeError as error:
            raise InputError(
                f"the {self._name} {verb} a {error}, which cannot be looked into. Keep to tensors, "
                "numbers, tuples, lists, dicts and dataclasses."
            ) from error
        return form, classes_in(value)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            with overriding(composites(self._recorder)), self._recorder:
                yield
        except NltspError:
            raise
        except NEEDS_VALUES as error:
            raise InputError(
                f"the {self._name} depends on the values in a tensor ({error.func}{place(error)}), "
                "so its step is not the same each time. Use torch.where or a mask there."
            ) from error
        except Exception as error:  # It is the user's code.
            raise InputError(
                f"the {self._name} failed on tensors without data{place(error)}: "
                f"{type(error).__name__}: {error}. See that it runs on the example inputs."
            ) from error
        if len(self._recorder.ops) > _MAX_OPERATORS:
            raise InputError(
                f"the {self._name} has over {_MAX_OPERATORS:,} operators. Fuse a part."
            )


@contextmanager
def attributes_kept(root: torch.nn.Module) -> Iterator[list[str]]:
    """What is set in Python is put back, for a tensor without data must not stay there.

    The list then has its names.
    """
    modules, changed = [*root.named_modules()], list[str]()
    holders = [(n, held) for n, m in modules for held in (vars(m), m._buffers, m._parameters)]
    copies = [dict(held) for _, held in holders]
    try:
        yield changed
    finally:
        for (name, held), old in zip(holders, copies, strict=True):
            own = (key for key, value in held.items() if value is not old.get(key, held))
            own = (key for key in own if not _is_same_list(held[key], old.get(key)))
            changed += [f"{name}.{key}".removeprefix(".") for key in own]
            held.clear()
            held.update(old)


def _is_same_list(value: Any, old: Any) -> bool:
    """A recurrent layer lists its own weights afresh."""
    return (
        isinstance(value, list) and isinstance(old, list) and [*map(id, value)] == [*map(id, old)]
    )
