"""The cost model, for any tuner that can hand it loop trees or scheduled TIR."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from nltsp.codec import decode
from nltsp.cost.models.files import KINDS, ModelName, open_model, resolve, save_as_asked
from nltsp.cost.models.model import MIN_RECORDS, Examples
from nltsp.cost.paths import Floats
from nltsp.cost.tasks import TimedTrees
from nltsp.cost.tvm_target import NEVER_US, describe, settings_of
from nltsp.errors import InputError
from nltsp.files import user_path
from nltsp.ir.chips.gpu import gpu_target
from nltsp.ir.dtype import KERNEL_TYPES
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Target
from nltsp.schedule.batch import TreeList
from nltsp.schedule.tree import Access, Loop, Setting, Statement, Tree

_AT_ONCE = 512
_FIELDS = {each.name for kind in (Tree, Loop, Statement, Access, Setting) for each in fields(kind)}
_BINDINGS = ("blockIdx", "threadIdx", "vthread")


class Scorer:
    """Ranks programs for one target, and learns from their times.

    Args:
        target: a `tvm.target.Target`, its string or dict, a GPU such as `"cuda:sm_90"`, or a
            record's `target`.
        model: `"pretrained"` (the default), `"untrained"`, `"random"`, or a model file's path.
        seed: the seed of the model's random numbers.

    A program is a loop tree as JSON values, or a scheduled `PrimFunc`, `IRModule` or `Schedule`.
    """

    def __init__(self, target: Any, model: ModelName = None, *, seed: int = 0) -> None:
        self._target = _target(target)
        self._model = open_model(resolve(model), self._target, seed)
        self._tasks: dict[Hashable, TimedTrees] = {}
        self._examples: dict[Hashable, Examples] = {}

    def score(self, programs: Iterable[Any]) -> Floats:
        """A score for each program.

        Of two that compute the same, the higher score is the faster.
        """
        trees = tuple(map(_tree, programs))
        parts = (TreeList(trees[at : at + _AT_ONCE]) for at in range(0, len(trees), _AT_ONCE))
        scores = [self._model.score(part, self._target) for part in parts]
        return np.concatenate([np.zeros(0, np.float32), *scores])

    def update(
        self, programs: Iterable[Any], latency_us: Iterable[float | None], task: Hashable = None
    ) -> None:
        """Learn from new times.

        `task` names what the programs compute. A failure's time is None.
        """
        trees, times = [*map(_tree, programs)], list(latency_us)
        if len(trees) != len(times):
            raise InputError(f"{len(trees)} programs have {len(times)} times. Give one for each.")
        known = self._tasks.setdefault(task, TimedTrees(str(task), self._target))
        for tree, time_us in zip(trees, times, strict=True):
            if time_us is not None and 0 < time_us < NEVER_US:
                known.add(tree, float(time_us))
        if len(known) >= MIN_RECORDS:
            self._model.targets.add(self._target.kind)
            self._examples.pop(task, None)
            self._examples[task] = self._model.examples(known)
            # Take as many steps for each record as the search does.
            for _ in range(min(-(-len(trees) // 16), 8)):
                self._model.adapt(list(self._examples.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as it is now, for `model=` or `--model`."""
        if self._model.kind not in KINDS:
            raise InputError("a random model has nothing to save. Start from another model.")
        save_as_asked(self._model, user_path(path))


def _target(target: Any) -> Target:
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and (named := re.fullmatch(r"(cuda|rocm):(\w+)", target)):
        return gpu_target(named[1], named[2])
    try:
        if isinstance(target, Mapping) and "vector_bytes" in target:
            described = decode(Target, dict(target))
            described.check()
            return described
        if isinstance(target, str):
            return describe(settings_of(target))
        return describe(target if isinstance(target, Mapping) else target.export())
    except (ValueError, LookupError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the target {target!r:.80} is unusable: {error}. Pass a tvm.target.Target, or a dict "
            "such as {'kind': 'llvm', 'mcpu': 'skylake', 'num-cores': 8}."
        ) from error


def _tree(program: Any) -> Tree:
    if isinstance(program, Tree):
        return program
    try:
        if isinstance(program, Mapping):
            return _written(program)
        if type(program).__module__.partition(".")[0] != "tvm":
            raise ValueError(f"it is a {type(program).__name__}")
        from nltsp.cost.tir_reader import read_tree

        tree = read_tree(getattr(program, "mod", program))
        tree.check()
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(
            f"a program is unusable: {error}. Pass a loop tree, or scheduled TIR."
        ) from error
    return tree


def _written(program: Mapping[str, Any]) -> Tree:
    """A tree from JSON values, checked because a mistake would only show as a wrong score."""

    def checked(data: dict[str, Any]) -> dict[str, Any]:
        if str(data.get("dtype")).startswith("float8"):  # A model sees only the size.
            data["dtype"] = "int8"
        if strange := data.keys() - _FIELDS:
            raise ValueError(f"it has the unknown field {min(strange)!r:.40}")
        return data

    text = json.dumps(dict(program), default=lambda numbers: np.asarray(numbers, np.int64).tolist())
    tree = decode(Tree, json.loads(text, object_hook=checked))
    tree.check()
    options = {each.name: each.value for each in tree.options}
    if misnamed := options.keys() & {"num_warps", "num_stages"}:
        raise ValueError(f"the option {min(misnamed)} is called {min(misnamed)[4:]} here")
    has_threads = any(loop.binding.startswith(_BINDINGS[1:]) for loop in tree.loops)
    if "warps" in options and (has_threads or not options["warps"]):
        raise ValueError("a tree of blocks has at least one warp, and no loops over threads")
    for access in (access for statement in tree.statements for access in statement.accesses):
        if access.dtype not in KERNEL_TYPES:
            raise ValueError(f"the dtype {access.dtype!r:.40} is none of {', '.join(KERNEL_TYPES)}")
    for loop in tree.loops:
        if (loop.kind is LoopKind.THREAD) != loop.binding.startswith(_BINDINGS):
            raise ValueError("a thread loop, and no other, has a binding such as threadIdx.x")
    return tree.canonical()
