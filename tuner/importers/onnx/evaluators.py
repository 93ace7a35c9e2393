"""ONNX Runtime and ONNX's own evaluator, which are what an ONNX file is compared with."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nltsp.runtime.arrays import Array
from nltsp.runtime.onnx_runtime import numpy_type, options_for, runtime, session_of

# The format's version changes no meaning, and ONNX Runtime refuses one that it does not know.
IR_VERSION = 10
# Runs a model: it takes the inputs by name, and gives all the outputs.
Engine = Callable[[Mapping[str, Array]], Sequence[Array]]


def session(path: Path, threads: int, is_exact: bool = False) -> Any:
    """An ONNX Runtime session as users run it, with all its graph optimisations.

    On x86 without VNNI its sums of bytes' products saturate, unless it `is_exact`.
    """
    options = options_for(threads)
    if is_exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return session_of(path, options)


def literal_options(threads: int, large: onnx.ModelProto | None) -> Any:
    """The options with which each node runs as it is written.

    A session of a `large` model keeps no second copy of the weights, and no memory between runs.
    Weights of a few bits are still packed, or else each run would widen them all to floats.
    """
    options = options_for(threads)
    options.enable_cpu_mem_arena = large is None
    if large is not None and all(node.op_type != "MatMulNBits" for node in large.graph.node):
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def literal(
    path: Path | bytes, threads: int, large: onnx.ModelProto | None = None
) -> Engine | None:
    """ONNX Runtime with no rewrites, or None if it cannot run the model on numpy's arrays."""
    options = literal_options(threads, large)
    try:
        loaded = session_of(path, options)
    except Exception:  # Its errors have no common base.
        return None
    types = [each.type for each in (*loaded.get_inputs(), *loaded.get_outputs())]
    if not all(map(numpy_type, types)):
        return None
    return lambda feeds: list(loaded.run(None, feeds))


def evaluator(model: onnx.ModelProto) -> Engine:
    """ONNX's reference evaluator, which has every operator and type, and is slow."""
    from onnx.reference import ReferenceEvaluator  # It is slow to import, and seldom needed.

    with warnings.catch_warnings(action="ignore"):
        loaded = ReferenceEvaluator(model)

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return [*map(np.asarray, loaded.run(None, dict(feeds)))]

    return run


def node_results(node: onnx.NodeProto, opset: int, inputs: Mapping[str, Array]) -> list[Array]:
    """The results of one node on constant inputs, or [] if it cannot be run."""
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()]
    wanted = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "node", [], wanted, weights),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    with suppress(Exception):  # Both raise whatever comes.
        if engine := literal(model.SerializeToString(), 1):
            return [*engine({})]
        # The evaluator gives the scalars that a loop gathers an axis too many.
        if node.op_type != "Loop":
            return [*evaluator(model)({})]
    return []
