"""The cost model, for any tuner that can hand it loop trees or scheduled TIR."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nltsp.batch import TreeList
from nltsp.codec import decode
from nltsp.errors import InputError
from nltsp.models.files import KINDS, ModelName, open_model, resolve, save_model
from nltsp.models.model import MIN_RECORDS, Examples
from nltsp.paths import Floats
from nltsp.target import Target
from nltsp.tasks import Task
from nltsp.tree import Tree
from nltsp.tvm_target import describe, settings_of

_AT_ONCE = 512


class Scorer:
    """Ranks programs for one target, and learns from their times.

    Args:
        target: a `tvm.target.Target`, its string or dict, or a record's `target`.
        model: `"pretrained"` (the default), `"untrained"`, `"random"`, or a model file's path.
        seed: of the model.

    A program is a loop tree as JSON values, or a scheduled `PrimFunc`, `IRModule` or `Schedule`.
    """

    def __init__(self, target: Any, model: ModelName = None, *, seed: int = 0) -> None:
        self._target = _target(target)
        self._model = open_model(resolve(model), self._target, seed)
        self._tasks: dict[Hashable, Task] = {}
        self._examples: dict[Hashable, Examples] = {}

    def score(self, programs: Iterable[Any]) -> Floats:
        """A number for each. Of two programs that compute the same, the higher is the faster."""
        trees = tuple(map(_tree, programs))
        parts = (TreeList(trees[at : at + _AT_ONCE]) for at in range(0, len(trees), _AT_ONCE))
        scores = [self._model.score(part, self._target) for part in parts]
        return np.concatenate([np.zeros(0, np.float32), *scores])

    def update(
        self, programs: Iterable[Any], latency_us: Iterable[float | None], task: Hashable = None
    ) -> None:
        """Learn from new times. `task` names what the programs compute. A failure's is None."""
        trees, times = [*map(_tree, programs)], list(latency_us)
        if len(trees) != len(times):
            raise InputError(f"{len(trees)} programs have {len(times)} times. Give one for each.")
        known = self._tasks.setdefault(task, Task(str(task), self._target))
        for tree, time_us in zip(trees, times, strict=True):
            if time_us is not None and 0 < time_us < math.inf:
                known.add(tree, float(time_us))
        if len(known) >= MIN_RECORDS:
            self._examples.pop(task, None)
            self._examples[task] = self._model.examples(known)
            # As many steps for each record as the search takes.
            for _ in range(min(-(-len(trees) // 16), 8)):
                self._model.adapt(list(self._examples.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as it is now, for `model=` or `--model`."""
        if self._model.kind not in KINDS:
            raise InputError("a random model has nothing to save. Start from another model.")
        save_model(self._model, Path(path).expanduser())


def _target(target: Any) -> Target:
    try:
        if isinstance(target, Mapping) and "vector_bytes" in target:
            described = decode(Target, dict(target))
            described.check()
            return described
        if isinstance(target, str):
            return describe(settings_of(target))
        return describe(target if isinstance(target, Mapping) else target.export())
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(
            f"the target {target!r:.80} is unusable: {error}. Pass a tvm.target.Target, or a dict "
            "such as {'kind': 'llvm', 'mcpu': 'skylake', 'num-cores': 8}."
        ) from error


def _tree(program: Any) -> Tree:
    if isinstance(program, Tree):
        return program
    try:
        if isinstance(program, Mapping):
            given = decode(Tree, dict(program))
            given.check(canonical=False)
            return Tree.of(given.loops, given.statements, given.options)
        if type(program).__module__.partition(".")[0] != "tvm":
            raise ValueError(f"it is a {type(program).__name__}")
        from nltsp.tir_reader import read_tree

        tree = read_tree(getattr(program, "mod", program))
        tree.check()
    except (ValueError, AttributeError) as error:
        raise InputError(
            f"a program is unusable: {error}. Pass a loop tree, or scheduled TIR."
        ) from error
    return tree
