"""The functions of a graph that are no stages. They run as the plain loops that TVM gives them."""

from collections.abc import Mapping
from functools import lru_cache

import tvm
from tvm import tirx

from nltsp.codegen.cpu import strays
from nltsp.codegen.cpu.tir_program import lower, without_blocks
from nltsp.codegen.tir_nodes import Tir
from nltsp.codegen.tir_sizes import arrays_taken, sizes_taken, taking_sizes
from nltsp.errors import InputError
from nltsp.ir.program import TirProgram
from nltsp.runtime.arrays import Array, Tensor
from tuner.graph.graph import Opaque
from tuner.graph.ops.loops import PlainLoops
from tuner.workloads.tir.indices import with_marked_indices
from tuner.workloads.tir.irregular import Survey
from tuner.workloads.tir.wide_sums import with_wide_sums
from tuner.workloads.workload import Irregular


def function_of(func: Tir, reason: str) -> tuple[Irregular, bool]:
    """A PrimFunc as an opaque function, and whether it has gained a last output.

    That output is an int32 which is set if an index is out of range.
    """
    func = with_marked_indices(with_wide_sums(func.with_attr("global_symbol", "main")))
    if has_flag := bool(strays.indexed_arrays(func)):
        flag = tirx.decl_buffer([1], "int32", "strays")
        tested = strays.tested(func, lambda _: tirx.BufferStore(flag, 1, [0]))
        plain = without_blocks(taking_sizes([*arrays_taken(func), flag], tested.body, func.attrs))
        func = plain.with_body(
            tirx.stmt_seq(tirx.BufferStore(arrays_taken(plain)[-1], 0, [0]), plain.body)
        )
    function = Irregular(func, Survey(func).signature(), reason, frozenset())
    if sizes_taken(func):
        try:
            lower(program_of(function), "main")
        except ValueError as error:
            raise InputError(f"{error}. Give the function fixed sizes.") from error
    return function, has_flag


def program_of(function: Irregular, vector_bytes: int = 0) -> TirProgram:
    if isinstance(function, PlainLoops) and vector_bytes >= 64:
        function = function.for_wide_vectors or function
    return TirProgram(function.signature, tvm.ir.save_json(function.func))


def run(call: Opaque, arrays: Mapping[str, Array]) -> dict[str, Array]:
    signature = call.function.signature
    inputs, outputs = map(Tensor.of, call.inputs), [*map(Tensor.of, call.outputs)]
    given = {at: tensor.empty() for at, tensor in zip(signature.writes, outputs, strict=True)}
    for array in given.values():
        array.fill(0)
    for at, tensor in zip(signature.reads, inputs, strict=True):
        given[at] = arrays[tensor.name].reshape(tensor.shape)
    tensors = [tvm.runtime.tensor(given[at]) for at in sorted(given)]
    _compiled(call.function.func)(*tensors)
    return {t.name: tensors[at].numpy() for at, t in zip(signature.writes, outputs, strict=True)}


@lru_cache(maxsize=64)
def _compiled(func: Tir) -> Tir:
    return tvm.compile(func, "llvm").jit()
