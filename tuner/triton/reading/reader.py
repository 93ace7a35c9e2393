"""Read the launches of one kernel as loop trees.

Triton's front end takes about 10 ms, and a walk over its IR a tenth of that. So an IR is made to
serve as many launches as it can: no argument's value is compiled in unless it has to be.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nltsp.outcome import Failure, Status
from nltsp.schedule.tree import Setting, Tree
from tuner.triton.reading import probes
from tuner.triton.reading.frontend import Signature, reason_of, type_of
from tuner.triton.reading.frontends import FrontEnd
from tuner.triton.reading.launch import KernelCall, KernelLaunch, is_descriptor, is_whole, tensor_in
from tuner.triton.reading.operations import Argument
from tuner.triton.reading.trace import ArrayUse
from tuner.triton.reading.trees import tree_of
from tuner.triton.reading.ttir import IrOperation, functions_in
from tuner.triton.reading.walk import trace_of

_KEPT_IRS = 2048
# The compiler's options that a tree shows, under our names.
_OPTIONS = {"num_warps": "warps", "num_stages": "stages", "maxnreg": "most_registers"}
_OPTIONS |= {"multibuffer": "multibuffer", "unit_flag": "unit_flag"}
_DEFAULTS = {"num_warps": 4, "num_stages": 3}

Functions = dict[str, IrOperation]


@dataclass(frozen=True)
class KernelReading:
    tree: Tree
    use: ArrayUse


@dataclass(frozen=True)
class Binding:
    """A launch's arguments, as the front end and a walk take them. `key` names its IR."""

    signature: Signature
    arguments: list[Argument]
    aligned: tuple[int, ...]
    key: Hashable


def bound(
    call: KernelCall, launch: KernelLaunch, free: Collection[str] = (), is_exact: bool = False
) -> Binding:
    """Bind a launch. The `free` constexprs are passed as arguments, where they are whole numbers.

    If it `is_exact`, an argument of 1 is compiled in, as at a real launch.
    """
    binder = _Binder(call, free, is_exact)
    types = {
        name: binder.bind(name, (at,), value, name in call.kernel.constexprs)
        for at, (name, value) in enumerate(launch.values.items())
    }
    values = (
        (at, type(value).__name__, _hashable(value)) for at, value in binder.constants.items()
    )
    key = *types.values(), *values
    return Binding((types, binder.constants), binder.arguments, tuple(binder.aligned), key)


class _Binder:
    def __init__(self, call: KernelCall, free: Collection[str], is_exact: bool) -> None:
        self._call, self._free, self._is_exact = call, free, is_exact
        self.constants: dict[tuple[int, ...], Any] = {}
        self.arguments: list[Argument] = []
        self.aligned: list[int] = []

    def bind(self, name: str, path: tuple[int, ...], value: Any, is_constexpr: bool) -> Any:
        """Bind the argument at `path`, and return its type."""
        if is_whole(value) and (
            name in self._free or not (is_constexpr or (self._is_exact and value == 1))
        ):
            self.arguments.append(
                (probes.constant if is_constexpr else probes.argument)(int(value))
            )
            self.aligned.extend(path[: int(value % probes.ALIGNED == 0)])
            return "i1" if isinstance(value, bool) else "i32" if abs(value) < 1 << 31 else "i64"
        if not is_constexpr and isinstance(value, tuple):
            items = [self.bind(f"{name}.{at}", (*path, at), v, False) for at, v in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if not is_constexpr and tensor_in(value) is not None:
            kind, array = self._call.array(name, value)
            self.arguments.append(array)
            self.aligned.extend(path[: array.is_aligned])
            if is_descriptor(value):
                self.arguments.extend(map(probes.argument, (*value.shape, *value.strides)))
            return kind
        if not is_constexpr and isinstance(value, float):
            self.arguments.append(None)
            return type_of(value)
        self.constants[path] = value
        return "constexpr"


def _hashable(value: Any) -> Hashable:
    return value if isinstance(value, Hashable) else repr(value)


class KernelReader:
    """Reads one kernel's launches, and keeps the IRs that it has made."""

    def __init__(self, frontend: FrontEnd) -> None:
        self._frontend = frontend
        self._irs: dict[Hashable, Functions | Failure] = {}
        # The constexprs that the kernel compiles without, once they have been looked for.
        self._free: frozenset[str] | None = None

    def read(
        self, call: KernelCall, launches: Sequence[KernelLaunch]
    ) -> list[KernelReading | Failure]:
        if len(self._irs) > _KEPT_IRS:
            self._irs.clear()
        if self._free is None:
            self._free = self._free_constexprs(call, launches)
        distinct = {_without_options(each): each for each in launches}
        bindings = self._made(call, distinct, self._free or ())
        # Only the kernel as it is written can show that a configuration is wrong.
        failed = {key: distinct[key] for key, b in bindings.items() if self._has_failed(b)}
        bindings |= self._made(call, failed, ())
        walked: dict[Hashable, Any] = {}
        return [self._reading(each, bindings[_without_options(each)], walked) for each in launches]

    def _has_failed(self, binding: Binding) -> bool:
        return isinstance(self._irs[binding.key], Failure)

    def _made(
        self, call: KernelCall, launches: dict[Any, KernelLaunch], free: Collection[str]
    ) -> dict[Any, Binding]:
        """Bind the launches, and make the IRs that are lacking."""
        bindings = {key: bound(call, launch, free) for key, launch in launches.items()}
        self._make(call, [*bindings.values()])
        return bindings

    def _make(self, call: KernelCall, bindings: Sequence[Binding]) -> None:
        new = {each.key: (each.signature, None) for each in bindings if each.key not in self._irs}
        texts = self._frontend.first_irs(call.kernel.function, [*new.values()]) if new else []
        for key, text in zip(new, texts, strict=True):
            try:
                self._irs[key] = functions_in(text) if isinstance(text, str) else text
            except (ValueError, LookupError) as error:
                self._irs[key] = Failure(Status.RUN_ERROR, reason_of(error))

    def _free_constexprs(
        self, call: KernelCall, launches: Sequence[KernelLaunch]
    ) -> frozenset[str] | None:
        """The constexprs that can be passed as arguments: sizes and switches, but no block's."""
        for launch in launches[:: max(len(launches) // 3, 1)]:
            if self._has_failed(self._made(call, {0: launch}, ())[0]):
                continue
            names = [n for n in launch.values if n in call.kernel.constexprs]
            alone = {n: bound(call, launch, [n]) for n in names if is_whole(launch.values[n])}
            self._make(call, [*alone.values()])
            free = frozenset(name for name, each in alone.items() if not self._has_failed(each))
            return frozenset() if self._has_failed(self._made(call, {0: launch}, free)[0]) else free
        return None

    def _reading(
        self, launch: KernelLaunch, binding: Binding, walked: dict[Hashable, Any]
    ) -> KernelReading | Failure:
        if isinstance(functions := self._irs[binding.key], Failure):
            return functions
        options, key = _DEFAULTS | launch.options, _without_options(launch)
        stages = max(int(options["num_stages"]), 1)
        try:
            if key not in walked:
                grid = tuple(max(extent, 1) for extent in launch.grid)
                walked[key] = trace_of(functions, binding.arguments, grid)
            trace = walked[key]
            if (key, stages) not in walked:
                walked[key, stages] = tree = tree_of(trace, stages)
                tree.check()
        except Exception as error:  # An IR that we do not know must never stop the user's launch.
            return Failure(Status.RUN_ERROR, f"{type(error).__name__}: {reason_of(error)}")
        given = {ours: options.get(theirs) for theirs, ours in _OPTIONS.items()} | {
            "stages": stages
        }
        settings = [Setting(name, int(value)) for name, value in given.items() if value is not None]
        tree = replace(walked[key, stages], options=(*settings, *walked[key, stages].options))
        return KernelReading(tree, trace.use)


def _without_options(launch: KernelLaunch) -> Hashable:
    """What tells a call's launches apart, other than the compiler's options."""
    plain = (bool, int, float, str)
    return launch.grid, *(v if type(v) in plain else id(v) for v in launch.values.values())
