"""Record a module's and a loss's forward and backward passes, without computing anything."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nltsp.errors import InputError, NltspError
from tuner.training.ops import HANDLE, Op, OpGraph, Phase, View, needed_for, with_views
from tuner.training.recording.autocast import npu_autocast
from tuner.training.recording.composites import composites
from tuner.training.recording.model import TrainingModel, place
from tuner.training.recording.recorder import (
    NEEDS_VALUES,
    Recorder,
    empty_as,
    has_no_data,
    overriding,
    rounded,
    without_data,
)
from tuner.training.recording.watching import PythonWatch
from tuner.training.standalone.autocasting import noting_regions
from tuner.training.standalone.binding import WithLoss, binder
from tuner.training.standalone.forms import flattened, with_tensors
from tuner.training.standalone.operators import lie_alike
from tuner.training.standalone.state import Fact, path_of, values_of

logger = logging.getLogger(__name__)

_MAX_OPERATORS = 50_000
_NO_STEP = "nothing that the loss depends on requires a gradient. Unfreeze some parameters."
# All but the first result of these has another shape or type on an NPU.
_WITH_HANDLES = {"max_pool2d_with_indices", "max_pool3d_with_indices", "log_sigmoid_forward"}
_WITH_HANDLES |= {"_ctc_loss", "_embedding_bag", "native_dropout"}


class _NeedsValuesError(InputError):
    """The step's Python code has asked for a tensor's values."""


@dataclass
class CapturedStep:
    """A graph, and what ties it to the callable: see `standalone.binding.FusedPasses`.

    `examples` are the real tensors behind the arguments, and `tensors` those behind the others.
    `eager` has the operators as eager runs them, and the graph leaves out what they repeat.
    """

    name: str
    graph: OpGraph
    arguments: Any
    results: Any
    homes: dict[str, str]
    differentiable: list[bool]
    autocast: torch.dtype | None
    regions: list[torch.dtype | None]
    examples: list[Tensor]
    facts: list[Fact] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    learns: list[bool] = field(default_factory=list)
    eager: list[Op] = field(default_factory=list)


def capture(model: TrainingModel, numbers: Iterator[int]) -> tuple[CapturedStep, CapturedStep]:
    """Record the module with its loss, and the module alone."""
    try:
        return _captured(model, numbers)
    except _NeedsValuesError:
        # Code that looks at a mask for a shortcut leaves that out if it is told that it is being
        # compiled, as Hugging Face's does. What it then computes is right for any mask.
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            return _captured(model, numbers)


def _captured(model: TrainingModel, numbers: Iterator[int]) -> tuple[CapturedStep, CapturedStep]:
    dtype = model.autocast
    with (
        without_data(),
        torch.enable_grad(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        module = _Trace(
            "module", model.module, (model.inputs, dict(model.keywords)), dtype, numbers
        )
        if not any(module.traced.differentiable):
            raise InputError(_NO_STEP)
        # By itself the loss only shows which of the outputs get a gradient.
        alone = WithLoss(torch.nn.Identity(), model.loss, 1)
        loss = _Trace("loss", alone, ((module.result, *model.targets), {}), dtype, numbers)
        if not isinstance(loss.result, Tensor) or loss.result.numel() != 1:
            raise InputError("the loss must give one number, as a tensor. Add .mean() to it.")
        if not loss.result.requires_grad:
            raise InputError(_NO_STEP)
        loss.backward([True])
        step = _Trace("step", model.with_loss, model.call, dtype, numbers)
        for each in (module, loss):
            each.check_unchanged()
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
    """The record of `root.forward` on a `call`, which has its arguments and its keywords."""

    def __init__(
        self,
        name: str,
        root: torch.nn.Module,
        call: Any,
        autocast: torch.dtype | None,
        numbers: Iterator[int],
    ) -> None:
        self._name, self._root, self._outputs = name, root, list[Tensor]()
        self._recorder, self._watch, examples = Recorder(numbers), PythonWatch(), list[Tensor]()
        # The loss alone takes the module's result, and no package calls it.
        self._flattened(call, examples, "takes", {} if name == "loss" else None)
        self._arguments = [empty_as(t).requires_grad_(t.requires_grad) for t in examples]
        inputs = [*map(self._recorder.declare, self._arguments)]
        args, kwargs = with_tensors(call, iter(self._arguments))
        classes: dict[str, type] = {}
        with (
            self._recording(autocast),
            noting_regions("cpu") as regions,
            attributes_kept(root) as changed,
        ):
            self.result = root.forward(*args, **kwargs)
            results = self._flattened(self.result, self._outputs, "returns", classes)
            outputs = [self._settled(each, each) for each in self._outputs]
        self._facts, values = self._watch.facts(root)
        self._reached = {id(value): value for value in values}
        changed += [path_of(self._facts, at) for at, each in enumerate(values) if has_no_data(each)]
        if changed:
            raise self._side_effect(f"sets `{changed[0]}` as it runs")
        homes = {word: each.__module__ for word, each in classes.items()}
        if local := [word for word, each in classes.items() if "<locals>" in each.__qualname__]:
            raise InputError(
                f"the {name} returns a {local[0]}, whose class a package could not find. Define it "
                "at the top level of its file."
            )
        marks = [each.requires_grad for each in self._outputs]
        graph, form = OpGraph(inputs, outputs), flattened(binder(root)(*call), [], {})
        self.traced = CapturedStep(
            name, graph, form, results, homes, marks, autocast, regions, examples
        )

    def check_unchanged(self) -> None:
        """Raise if running the step once more has changed any of the Python state that it reads."""
        if isinstance(change := values_of(self._root, self._facts), str):
            raise self._side_effect(f"changes something as it runs ({change})")

    def _side_effect(self, what: str) -> InputError:
        return InputError(
            f"the {self._name} {what}, which a fused step would not. If it is a cache, call the "
            "module once beforehand. Otherwise return the value, or change a buffer in place."
        )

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
        with self._recording(None):
            outputs, incoming = [y for y, _ in pairs], [t for _, t in pairs]
            found = iter(
                torch.autograd.grad(outputs, learning, incoming, allow_unused=True) if pairs else ()
            )
            for source in sources:
                grad = next(found, None) if source.requires_grad else None
                graph.gradients.append(None if grad is None else self._gradient(grad, source))
        # A backward pass may run code of its own, which reads more.
        traced.facts, values = self._watch.facts(self._root)
        places = {id(value): at for at, value in reversed([*enumerate(values)])}
        traced.tensors = [tensor for tensor, _ in met]
        traced.held = [places[id(each)] for each in traced.tensors if id(each) in self._reached]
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
        kept = graph.results.union(*(op.writes for op in recorder.ops if op.random))
        ops = needed_for(kept, recorder.ops)
        ops = [_with_overflow(_with_rounded_bound(op)) for op in ops]
        traced.eager = _with_handles(ops, graph)
        graph.ops = needed_for(kept, _without_repeats(traced.eager, graph.results))
        traced.learns = [each.requires_grad for each in sources]

    def _met(self) -> list[tuple[Tensor, View]]:
        """The real tensors that the step read.

        Those that have a path from the module come first.
        """
        met = sorted(self._recorder.met, key=lambda pair: id(pair[0]) not in self._reached)
        for tensor, view in (pair for pair in met if id(pair[0]) not in self._reached):
            if tensor.requires_grad or self._recorder.whole(tensor) != view:
                raise InputError(
                    f"the {self._name} learns or changes a {view} that is none of its attributes. "
                    "Make it a parameter or a buffer."
                )
        return met

    def _gradient(self, grad: Tensor, source: Tensor) -> View:
        """The view of a gradient. It overlaps no other, because autograd may make it a `.grad`."""
        view, graph = self._settled(grad, source), self.traced.graph
        others = (v for v in graph.gradients if v and v.buffer == view.buffer)
        if any(
            v.offset < view.offset + view.size and view.offset < v.offset + v.size for v in others
        ):
            return self._settled(grad, source, anew=True)
        return view

    def _settled(self, tensor: Tensor, like: Tensor, anew: bool = False) -> View:
        """The tensor, copied unless it is laid out as the other is, as autograd would copy it."""
        with self._recorder.paused():
            wanted = empty_as(like)
        view = self._recorder.view(tensor)
        if not anew and lie_alike(view.shape, view.strides, wanted.stride()):
            return view
        return self._recorder.view(self._recorder.copy(tensor, wanted, eager=anew))

    def _flattened(
        self, value: Any, tensors: list[Tensor], verb: str, classes: dict[str, type] | None
    ) -> Any:
        try:
            return flattened(value, tensors, classes)
        except TypeError as error:
            raise InputError(
                f"the {self._name} {verb} a {error}, which cannot be looked into. Keep to tensors, "
                "numbers, tuples, lists, dicts and dataclasses."
            ) from error

    @contextmanager
    def _recording(self, autocast: torch.dtype | None) -> Iterator[None]:
        try:
            with (
                npu_autocast(autocast),
                overriding(composites(self._recorder)),
                self._watch.running(self._name),
                self._recorder,
            ):
                yield
        except NltspError:
            raise
        except NEEDS_VALUES as error:
            raise _NeedsValuesError(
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


def _with_rounded_bound(op: Op) -> Op:
    """A comparison of half precision with a number, with the number rounded as eager rounds it."""
    match op.word, op.args:
        case "lt" | "le" | "gt" | "ge" | "eq" | "ne", (View() as x, int() | float() as bound):
            if x.dtype.endswith("float16"):
                return replace(op, args=(x, rounded(bound, x.dtype)))
    return op


def _with_overflow(op: Op) -> Op:
    """A gradient's cast from float16, as one that overflows even if a kernel never rounds it."""
    is_cast = (op.word, op.phase) == ("_to_copy", Phase.BACKWARD)
    if is_cast and (op.operands[0].dtype, op.made[0].dtype) == ("float16", "float32"):
        return replace(op, name="operators.widened", kwargs={})
    return op


def _without_repeats(ops: list[Op], results: set[int]) -> list[Op]:
    """The operators, but each tensor is cast once, and an empty one is not joined to another.

    Autocast casts an activation for each of its readers, and a cache of keys starts out empty.
    """
    found, casts, same = list[Op](), dict[Any, int](), dict[int, int]()

    def number(buffer: int) -> int:
        return same.get(buffer, buffer)

    for op in ops:
        if not same.keys().isdisjoint(op.reads):
            op = op.renumbered(number)
        if op.word == "_to_copy" and op.writes[0] not in results:
            first = casts.setdefault((op.args[0], replace(op.made[0], buffer=0)), op.writes[0])
            same |= {op.writes[0]: first} if first != op.writes[0] else {}
        elif op.word == "cat" and op.made[0].size:
            needed = [v for v in op.args[0] if v.size or v.dtype != op.made[0].dtype]
            is_same_type = any(view.dtype == op.made[0].dtype for view in needed)
            if is_same_type and len(needed) < len(op.args[0]):
                op = replace(op, args=(needed, *op.args[1:]))
        found.append(op)
    return found


def _with_handles(ops: list[Op], graph: OpGraph) -> list[Op]:
    """The operators, with a handle for each result that only the operator's own gradient reads.

    Such a result is passed on as the device makes it.
    """
    read = graph.results.union(*(op.reads for op in ops if "_backward" not in op.word))
    handles = {b for op in ops if op.word in _WITH_HANDLES for b in op.writes[1:]} - read

    def marked(view: View) -> View:
        return View.dense(view.buffer, HANDLE, ()) if view.buffer in handles else view

    return [
        replace(op, args=with_views(op.args, marked), results=with_views(op.results, marked))
        for op in ops
    ]


@contextmanager
def attributes_kept(root: torch.nn.Module) -> Iterator[list[str]]:
    """Restore Python attributes afterwards, because no tensor without data may stay in one.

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
    """Whether a list has the same items as before. A recurrent layer lists its weights afresh."""
    return (
        isinstance(value, list) and isinstance(old, list) and [*map(id, value)] == [*map(id, old)]
    )
