"""Record the operators that PyTorch runs on tensors without data. Its private calls are here."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nltsp.errors import InputError
from tuner.training.ops import HANDLE, Op, Phase, View

aten = torch.ops.aten
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# What gives the same result in a new tensor, where the name does not say.
_FUNCTIONAL = {"zero_": "zeros_like", "fill_": "full_like"}


class Recorder(TorchDispatchMode):
    """Records each operator that runs. `numbers` has the free numbers for buffers.

    A real tensor that it meets is stood in for by one without data, and is listed in `met`.
    """

    def __init__(self, numbers: Iterator[int], phase: Phase = Phase.FORWARD) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Op] = []
        self.met: list[tuple[torch.Tensor, View]] = []
        self.phase, self._numbers, self._paused = phase, numbers, False
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._buffers: dict[int, tuple[View, torch.Tensor]] = {}
        self._retyped: set[int] = set()

    def declare(self, tensor: torch.Tensor, buffer: int | None = None) -> View:
        """Make the tensor's storage a new buffer from now on."""
        view = _view(tensor, next(self._numbers) if buffer is None else buffer)
        self._buffers[_storage(tensor)] = view, tensor
        return view

    def view(self, tensor: torch.Tensor) -> View:
        tensor = self._stand_in(tensor)
        return _view(tensor, self._buffers[_storage(tensor)][0].buffer)

    def whole(self, tensor: torch.Tensor) -> View:
        """All of the buffer that now holds the tensor's values."""
        return self._buffers[_storage(self._stand_in(tensor))][0]

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def emit(self, name: str, args: Any, results: Any, handles: int = 0, **marks: Any) -> Any:
        """Record one operator, whose results are new tensors. Its handles are returned last."""
        args, kwargs = self._views(args), self._views(marks.pop("kwargs", {}))
        made = [
            self.declare(self._stand_in(r)) if isinstance(r, torch.Tensor) else None
            for r in results
        ]
        kept = [View.dense(next(self._numbers), HANDLE, ()) for _ in range(handles)]
        self.ops.append(Op(name, args, kwargs, (*made, *kept), self.phase, **marks))
        return (*results, *kept)

    def copy(self, tensor: torch.Tensor, like: torch.Tensor, eager: bool = False) -> torch.Tensor:
        """A copy of one tensor, laid out as the other is."""
        with self.paused():
            result = torch.empty_like(like)
        self.emit("operators.copy", (tensor,), [result], eager=eager)
        return result

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)  # What runs from here on is none of the user's code.
        try:
            return self._record(func, args, kwargs)
        finally:
            sys.setprofile(profiler)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        args, kwargs = tree_map_only(torch.Tensor, self._stand_in, (args, kwargs or {}))
        if self._paused or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        named = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        result, random = func(*args, **kwargs), torch.Tag.nondeterministic_seeded in func.tags
        if written := _tensors([given.get(name) for name in named]):
            self._change(func, args, kwargs, written, random)
            return result
        self._checks(func, args, kwargs)
        known = [self._buffers.get(_storage(tensor)) for tensor in _tensors(result)]
        if all(known):
            if not known or not _is_retyped(_tensors(result)[0], _tensors(args)[0]):
                return result
            # A view as another type is taken for a copy, which holds while neither changes.
            result = torch.empty_like(result)
            self._retyped |= {_storage(result), _storage(args[0])}
        if func is aten.native_layer_norm.default:  # As on the NPU, and unlike the CPU.
            result = result[0], result[1].float(), result[2].float()
        is_listed = isinstance(result, tuple | list)
        marks = {"kwargs": kwargs, "random": random, "is_listed": is_listed}
        self.emit(str(func), args, result if is_listed else [result], **marks)
        return result

    def _checks(self, func: Any, args: Any, kwargs: Any) -> None:
        """Record the errors that an operator raises, which no result of it would carry."""
        if func is aten.nll_loss_forward.default:
            x, labels, *_, ignored = args
            self.emit("operators.check_labels", (labels, x.shape[-1], ignored), [], eager=False)
        elif func is aten.binary_cross_entropy.default:
            for each in zip(args, ("input", "target"), strict=False):
                self.emit("operators.check_probabilities", each, [], eager=False)
        elif func.overloadpacket in (aten._assert_async, aten._linalg_check_errors):
            self.emit(str(func), args, [], kwargs=kwargs)

    def _change(
        self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor], random: bool
    ) -> None:
        if not self._retyped.isdisjoint(map(_storage, written)):
            raise InputError(
                f"{func} changes a tensor that is also viewed as another type. Clone it first."
            )
        first, word = written[0], func.overloadpacket.__name__
        view = self.view(first)
        if len(written) == 1 and view.is_dense and view.size == self.whole(first).size:
            if func is aten.copy_.default:
                self.emit("operators.copy", (args[1].expand_as(first),), [first])
                return
            if not random and (plain := _functional(func)):
                self.emit(str(plain), args, [first], kwargs=kwargs, in_place=str(func))
                return
        wholes = list({_storage(t): self._buffers[_storage(t)] for t in written}.values())
        if not word.startswith("_foreach"):  # An optimizer's are only counted or timed.
            for old, tensor in wholes:
                self.emit("operators.copy", (old,), [tensor], eager=False)
        views = self._views(args), self._views(kwargs)
        changes = tuple((self.whole(t).buffer, self.declare(t)) for _, t in wholes)
        self.ops.append(Op(str(func), *views, (), self.phase, changes, random=random))

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor` makes. It keeps its value, for `item` to read."""
        with self.paused():
            result: torch.Tensor = aten.lift_fresh.default(tensor)
        with _unrecorded():
            values = tensor.tolist()
        self.emit("operators.literal", (values, tensor.dtype, tensor.device), [result])
        return result

    def _views(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, self.view, value)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, fake_tensor.FakeTensor) or tensor.is_meta:
            return tensor
        if id(tensor) not in self._stand_ins:
            with self.paused():
                self._stand_ins[id(tensor)] = stand_in = empty_as(tensor)
            self.met.append((tensor, self.declare(stand_in)))
        return self._stand_ins[id(tensor)]


def without_data() -> Any:
    """A context in which new tensors have no data."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def has_no_data(value: Any) -> bool:
    return isinstance(value, fake_tensor.FakeTensor)


def empty_as(tensor: torch.Tensor) -> torch.Tensor:
    view = _view(tensor, 0)
    view = view if replace(view, offset=0).is_dense else View.dense(0, view.dtype, view.shape)
    return torch.empty_strided(view.shape, view.strides, dtype=tensor.dtype)


def rounded(number: float, dtype: str) -> float:
    with _unrecorded():
        return torch.tensor(float(number)).to(getattr(torch, dtype)).item()


def operator(name: str) -> Any:
    namespace, word, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), word), overload)


def named_arguments(op: Op) -> dict[str, Any]:
    schema = operator(op.name)._schema.arguments
    given = {each.name: value for each, value in zip(schema, op.args, strict=False)}
    return {each.name: each.default_value for each in schema} | given | dict(op.kwargs)


@contextmanager
def overriding(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Aten's operators of these names are those functions, by whichever way they are called."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings(action="ignore"):
            for name, function in functions.items():
                library.impl(name, function, "AutogradCPU")  # type: ignore[no-untyped-call]
        yield
    finally:
        library._destroy()  # type: ignore[no-untyped-call]


def _unrecorded() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def _functional(func: Any) -> Any:
    word = func.overloadpacket.__name__
    if word in _FUNCTIONAL:
        return func._overloadname != "Tensor" and getattr(aten, _FUNCTIONAL[word]).default
    packet = getattr(aten, word[:-1], None) if word.endswith("_") else None
    if func.namespace != "aten" or packet is None or word.startswith("_foreach"):
        return None
    wanted = [(each.name, each.type) for each in func._schema.arguments]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(
        (f for f in overloads if [(a.name, a.type) for a in f._schema.arguments] == wanted), None
    )


def _is_retyped(view: torch.Tensor, source: torch.Tensor) -> bool:
    marks = [(each.dtype, each.is_conj(), each.is_neg()) for each in (view, source)]
    return marks[0] != marks[1]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _view(tensor: torch.Tensor, buffer: int) -> View:
    dtype, offset = str(tensor.dtype).removeprefix("torch."), int(tensor.storage_offset())
    return View(buffer, dtype, tuple(tensor.shape), tuple(tensor.stride()), offset)
