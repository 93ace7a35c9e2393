"""Run the user's ONNX model, for our network to be compared with."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point
from nltsp.runtime.arrays import Array, Tensor
from nltsp.scratch import naming_a_full_disk, scratch_folder
from tuner.importers.onnx import evaluators, variants
from tuner.importers.onnx.definitions import opset_of
from tuner.importers.onnx.evaluators import Engine
from tuner.importers.onnx.reader import Reading

_RUNTIME, _EVALUATOR = "ONNX Runtime", "ONNX's reference evaluator"


class OnnxOriginal:
    """Runs an ONNX model: on ONNX Runtime if that has all the kernels, else on ONNX's evaluator.

    The weights move from `model` to a scratch file, which lasts as long as this object and which
    all variants of the model share.
    """

    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        reading: Reading,
        examples: Sequence[Array],
        point: Point,
        threads: int,
    ) -> None:
        self._path, self._held, self._threads = path, reading.held, threads
        self._inputs = [each.name for each in model.graph.input]
        self._folder = (stack := ExitStack()).enter_context(scratch_folder())
        weakref.finalize(self, stack.close)
        with naming_a_full_disk():
            onnx.save(model, self._folder / "model.onnx", save_as_external_data=True)
        dtypes = {name: buffer.dtype for name, buffer in reading.held.items()}
        for variant in variants.FOR_THE_CHECK:
            model = variant(model, dtypes)
        self._checked = model
        # From this opset on, ONNX Runtime has only a formula for it that overflows.
        overflows = any(node.op_type == "ReduceLogSumExp" for node in model.graph.node)
        self._tries_runtime = not (overflows and opset_of(model.opset_import) >= 28)
        self._engine, self.peer = self._loaded(self._checked)
        shapes = [Tensor.of(buffer).at(point).shape for buffer in reading.graph.outputs]
        if self.peer == _RUNTIME and not self._gives(shapes, examples):
            runtime, self._tries_runtime = self._engine, False
            self._engine, self.peer = self._loaded(self._checked)
            if not self._gives(shapes, examples):
                self._engine, self.peer, self._tries_runtime = runtime, _RUNTIME, True

    @property
    def has_halves(self) -> bool:
        return any(b.dtype.is_half for b in self._held.values())

    def run(self, *inputs: Array) -> Sequence[Array]:
        return self._results(self._engine, inputs)

    def timed(self, *inputs: Array) -> Sequence[Array]:
        return self._results(self._timed, inputs)

    def optimised(self, *inputs: Array) -> Sequence[Array]:
        return self._results(self._optimised, inputs)

    def wide(self, *inputs: Array) -> Sequence[Array]:
        widened = [x.astype(DType(x.dtype.name).accumulator, copy=False) for x in inputs]
        return self._results(self._wide, widened)

    def inner(self, *inputs: Array) -> dict[str, Array]:
        """The model's intermediate results, by buffer.

        Of values that share one, the first is used.
        """
        names = {buffer.name: name for name, buffer in reversed([*self._held.items()])}
        engine, _ = self._loaded(variants.giving(self._checked, names.values()))
        return dict(zip(names, self._results(engine, inputs), strict=True))

    @cached_property
    def _timed(self) -> Engine:
        return self._session(is_exact=False)

    @cached_property
    def _optimised(self) -> Engine:
        return self._session(is_exact=True)

    def _session(self, is_exact: bool) -> Engine:
        if self.peer != _RUNTIME:
            return self._engine
        path = self._folder / "model.onnx"
        session = self._blaming(evaluators.session, path, self._threads, is_exact)
        return lambda feeds: list(session.run(None, feeds))

    @cached_property
    def _wide(self) -> Engine:
        return self._loaded(variants.widened(self._checked))[0]

    def _loaded(self, model: onnx.ModelProto) -> tuple[Engine, str]:
        with naming_a_full_disk():
            onnx.save(model, path := self._folder / "variant.onnx")
        if self._tries_runtime and (engine := evaluators.literal(path, self._threads)):
            return engine, _RUNTIME
        return self._blaming(evaluators.evaluator, onnx.load(path)), _EVALUATOR

    def _gives(self, shapes: list[tuple[int, ...]], examples: Sequence[Array]) -> bool:
        """Whether the model runs and gives these shapes, on the examples, on ones or on zeros."""
        for inputs in (examples, map(np.ones_like, examples), map(np.zeros_like, examples)):
            with suppress(InputError):
                return shapes == [result.shape for result in self.run(*inputs)]
        return False

    def _results(self, engine: Engine, inputs: Sequence[Array]) -> list[Array]:
        return [
            *self._blaming(engine, dict(zip(self._inputs, map(np.asarray, inputs), strict=True)))
        ]

    def _blaming(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # Neither has a common base for its errors.
            raise InputError(
                f"the original of {self._path} fails: {error!s:.500}\n"
                "Pass inputs= with examples that it takes, or check --input-shape."
            ) from error
