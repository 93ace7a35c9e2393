"""Run the user's ONNX model, for our network to be compared with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array, Tensor
from nltsp.scratch import naming_a_full_disk
from tuner.graph.spilling import LARGE_BYTES, give_back_freed_memory
from tuner.importers.onnx import evaluators, variants
from tuner.importers.onnx.definitions import opset_of
from tuner.importers.onnx.evaluators import Engine
from tuner.importers.onnx.model import load, set_shapes
from tuner.importers.onnx.snapshot import Snapshot

_RUNTIME, _EVALUATOR = "ONNX Runtime", "ONNX's reference evaluator"


class OnnxOriginal:
    """Runs an ONNX model: on ONNX Runtime if that has all the kernels, else on ONNX's evaluator.

    All variants of the model share the snapshot's weights. `peer` is the engine that was chosen for
    the file before, if any was.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        inputs: Sequence[Tensor],
        held: Mapping[str, Buffer],
        threads: int,
        peer: str,
    ) -> None:
        self._snapshot = snapshot  # Its folder ends with it.
        self._held, self._threads, self.peer = held, threads, peer
        self._path, self._folder = snapshot.path, snapshot.folder
        set_shapes((model := load(snapshot).model).graph, inputs)
        self._inputs = [each.name for each in model.graph.input]
        with naming_a_full_disk():
            onnx.save(model, self._folder / "model.onnx", save_as_external_data=True)
        self._is_large = sum(each.stat().st_size for each in self._folder.iterdir()) > LARGE_BYTES
        dtypes = {name: buffer.dtype for name, buffer in held.items()}
        model = onnx.load(self._folder / "model.onnx", load_external_data=False)
        for variant in variants.FOR_THE_CHECK:
            model = variant(model, dtypes)
        self._checked, self._engines = model, dict[str, Engine]()
        # From this opset on, ONNX Runtime has only a formula for it that overflows.
        overflows = any(node.op_type == "ReduceLogSumExp" for node in model.graph.node)
        overflows &= opset_of(model.opset_import) >= 28
        self._tries_runtime = not overflows and peer != _EVALUATOR

    def choose_engine(
        self, shapes: list[tuple[int, ...]], examples: Sequence[Array]
    ) -> Sequence[Array] | None:
        """Take ONNX Runtime, unless only the evaluator gives outputs of the right shapes.

        Returns the results for the examples, if it has come by those.
        """
        self._engines["run"], self.peer = self._loaded(self._checked)
        if self.peer != _RUNTIME:
            return None
        with suppress(InputError):
            results = self.run(*examples)
            if shapes == [result.shape for result in results]:
                return results
        if not self._gives(shapes, examples):
            runtime, self._tries_runtime = self._engines["run"], False
            with suppress(InputError):  # It lacks ONNX Runtime's own operators.
                self._engines["run"], self.peer = self._loaded(self._checked)
            if self.peer == _RUNTIME or not self._gives(shapes, examples):
                self._engines["run"], self.peer, self._tries_runtime = runtime, _RUNTIME, True
        return None

    def rest(self) -> None:
        """Close a large model's engines, each of which holds all its weights."""
        if self._is_large:
            self._engines.clear()
            give_back_freed_memory()

    def run(self, *inputs: Array) -> Sequence[Array]:
        return self._results(self._engine("run", lambda: self._loaded(self._checked)[0]), inputs)

    def timed(self, *inputs: Array) -> Sequence[Array]:
        return self._as_users_do("timed", inputs, is_exact=False)

    def optimised(self, *inputs: Array) -> Sequence[Array]:
        return self._as_users_do("optimised", inputs, is_exact=True)

    def wide(self, *inputs: Array) -> Sequence[Array]:
        widened = [x.astype(DType(x.dtype.name).accumulator, copy=False) for x in inputs]
        engine = self._engine("wide", lambda: self._loaded(variants.widened(self._checked))[0])
        return self._results(engine, widened)

    def inner(self, *inputs: Array) -> dict[str, Array]:
        """The model's intermediate results, by buffer.

        Of values that share one, the first is used.
        """
        names = {buffer.name: name for name, buffer in reversed([*self._held.items()])}
        self.rest()
        engine, _ = self._loaded(variants.giving(self._checked, names.values()))
        return dict(zip(names, self._results(engine, inputs), strict=True))

    def _engine(self, name: str, opened: Callable[[], Engine]) -> Engine:
        if name not in self._engines:
            self.rest()
            self._engines[name] = opened()
        return self._engines[name]

    def _as_users_do(self, name: str, inputs: Sequence[Array], is_exact: bool) -> Sequence[Array]:
        def opened() -> Engine:
            path = self._folder / "model.onnx"
            session = self._blaming(evaluators.session, path, self._threads, is_exact)
            return lambda feeds: list(session.run(None, feeds))

        if self.peer != _RUNTIME:
            return self.run(*inputs)
        return self._results(self._engine(name, opened), inputs)

    def _loaded(self, model: onnx.ModelProto) -> tuple[Engine, str]:
        with naming_a_full_disk():
            onnx.save(model, path := self._folder / "variant.onnx")
        large = model if self._is_large else None
        if self._tries_runtime and (engine := evaluators.literal(path, self._threads, large)):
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
                "Give --inputs, or inputs=, with examples that it takes, or check --input-shape."
            ) from error
