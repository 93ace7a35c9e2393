"""Read a program that `torch.export` made. Eager PyTorch is the reference."""

import contextlib
import io
import logging
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from measure.arrays import Array, Tensor, numpy_dtype
from measure.cpu.operands import Operand
from nltsp.errors import InputError
from tuner.graph.lowering import graph_of
from tuner.importers.aten import Importer, dtype_name
from tuner.importers.original import Original, Shapes, examples_for, fixed_shapes


def read(
    path: Path, shapes: Shapes, given: Sequence[Any] | None, seed: int, threads: int
) -> Original:
    try:
        zipfile.ZipFile(path).close()
        with quietly():
            program = torch.export.load(path)
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(
            f"{path} is truncated, or is not what torch.export.save writes ({error!s:.200}). "
            "Export it again, with this version of PyTorch."
        ) from error
    flat = _Flat(program)
    declared = {
        name: [size if isinstance(size, int) else str(size) for size in value.shape]
        for name, value in flat.inputs.items()
    }
    fixed = fixed_shapes(declared, shapes)
    tensors = [
        Tensor(name, dtype_name(value.dtype), fixed[name]) for name, value in flat.inputs.items()
    ]
    saved = [x for x in pytree.tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    # Saved floats are often all zeros, which would prove little. Saved integers are valid ones.
    drawn = examples_for(tensors, given, seed)
    if given is None and [tuple(x.shape) for x in saved] == [t.shape for t in tensors]:
        drawn = tuple(
            own if x.is_floating_point() else array_of(x)
            for x, own in zip(saved, drawn, strict=True)
        )
    plain = all(isinstance(s.arg, TensorArgument) for s in program.graph_signature.output_specs)
    if not plain or any(isinstance(size, str) for sizes in declared.values() for size in sizes):
        try:
            with quietly():
                program = torch.export.export(flat, tuple(map(tensor_of, drawn)))
        except Exception as error:  # Each of its guards raises in its own way.
            raise InputError(
                f"{path} does not take these sizes: {error!s:.300}\nPass another --input-shape."
            ) from error
    return original_of(decomposed(program), flat, tuple(flat.inputs), drawn)


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """In ATen's core operators, with none that works in place."""
    table = torch.export.default_decompositions()
    del table[torch.ops.aten._safe_softmax.default]
    with quietly():
        result: ExportedProgram = program.run_decompositions(table)
    return result


def original_of(
    program: ExportedProgram, eager: Any, names: tuple[str, ...], examples: tuple[Array, ...]
) -> Original:
    """`eager` is the same network, from a flat list of tensors to another."""
    if changed := [
        s for s in program.graph_signature.output_specs if s.kind is not OutputKind.USER_OUTPUT
    ]:
        raise InputError(
            f"the network changes {changed[0].target} as it runs. Call eval() before exporting it, "
            "and leave its inputs as they are."
        )
    importer = Importer()
    if missing := sorted({str(n.target) for n in program.graph.nodes if not importer.knows(n)}):
        raise InputError(
            f"the network has operators that are not supported: {', '.join(missing)}. Export it "
            "without them, or use torch.compile(backend='nltsp'), which leaves them to PyTorch."
        )
    try:
        with quietly():
            module = importer.from_exported_program(program, False, False, False, None)
    except InputError:
        raise
    except Exception as error:  # It raises whatever comes.
        raise InputError(
            f"TVM cannot read the network ({error!s:.300}). Try an ONNX export of it."
        ) from error
    graph = graph_of(module, importer.labels)

    def run(*inputs: Array) -> list[Array]:
        with torch.no_grad():
            return [*map(array_of, pytree.tree_leaves(eager(*map(tensor_of, inputs))))]

    outputs = tuple(f"output{at}" for at in range(len(graph.outputs)))
    return Original(graph, names, outputs, examples, run, "PyTorch")


def array_of(tensor: torch.Tensor) -> Array:
    return Operand(Tensor("", dtype_name(tensor.dtype), tuple(tensor.shape))).dense(tensor)


def tensor_of(array: Array) -> torch.Tensor:
    if array.dtype == numpy_dtype("bfloat16"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.require(array, requirements="W"))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch.export and TVM print, warn and log about their own insides."""
    logger = logging.getLogger("torch.export")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.disabled = disabled


class _Flat(torch.nn.Module):
    """A program that takes its tensors in a row. The export fixed its other inputs and outputs."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.whole, self._structure = program.module(), program.call_spec.in_spec
        kinds = {
            node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
        }
        specs = [s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
        self._fixed = {at: arg.value for at, arg in enumerate(specs) if hasattr(arg, "value")}
        self.inputs = {a.name: kinds[a.name] for at, a in enumerate(specs) if at not in self._fixed}
        for name, value in self.inputs.items():
            if not isinstance(value, torch.Tensor):
                raise InputError(f"the input {name!r} is no tensor. Export it as a fixed value.")

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given, count = iter(tensors), len(tensors) + len(self._fixed)
        leaves = [self._fixed[at] if at in self._fixed else next(given) for at in range(count)]
        arguments, keywords = pytree.tree_unflatten(leaves, self._structure)
        results = pytree.tree_leaves(self.whole(*arguments, **keywords))
        return [each for each in results if isinstance(each, torch.Tensor)]
