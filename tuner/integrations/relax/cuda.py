"""Write tuned parts for an NVIDIA GPU. Each is one TIR function, which launches its plan's kernels.

TVM makes the kernels' entries and launches them. Their bodies are our CUDA, as device functions
that TVM pastes into its own source. This has never run on a GPU.
"""

import re
import zlib
from collections.abc import Mapping, Sequence

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from nltsp.codegen.gpu.values import ARRAY_TYPES, obstacle
from nltsp.codegen.tir_nodes import Tir, raising_unless
from nltsp.codegen.tir_sizes import expression
from nltsp.ir.algorithm import Stage
from nltsp.ir.nest import BLOCKS, THREADS
from nltsp.ir.sizes import varies
from nltsp.ir.values.queries import accesses
from nltsp.runtime.gpu.launches import MAX_ELEMENTS
from nltsp.runtime.package.contents import PackageContents, file_of, function_of
from nltsp.runtime.plan import Call
from tuner.graph.builder import GraphBuilder, UnsupportedError
from tuner.integrations.relax.calls import Emitter, RelaxValue
from tuner.integrations.relax.plan import PlanFunction
from tuner.integrations.relax.sizes import where
from tuner.session.network.part import Subgraph

# The kernels move vectors of this many bytes.
_ALIGNMENT = 16
_AS_A_FUNCTION = """#undef KERNEL
#define KERNEL(threads) DEVICE void
struct Address {
  const void *bytes;
  template <class T> __device__ operator T *() const { return (T *)bytes; }
};"""


def require_kernels(builder: GraphBuilder, first: int) -> None:
    """Raise `UnsupportedError` unless a GPU can run the builder's nodes from the `first` on."""
    if builder.has_checks:
        raise UnsupportedError("its integers must be checked, which a tuned GPU module cannot do")
    for node in builder.nodes[first:]:
        if not isinstance(node, Stage):
            raise UnsupportedError(node.function.reason)
        for load in (node.write, *accesses(node.value)):
            if load.dtype not in ARRAY_TYPES:
                raise UnsupportedError(f"GPU kernels have no arrays of {load.dtype}")
        if reason := obstacle(node.value, "cuda"):
            raise UnsupportedError(f"it {reason}, which GPU kernels do not support")


class CudaEmitter(Emitter):
    """Writes each part from its package, in which every layer has a kernel in C."""

    def __init__(self, module: Tir, packages: Mapping[Subgraph, PackageContents]) -> None:
        super().__init__(module)
        self._packages = packages

    def computed(self, part: Subgraph, inputs: Sequence[RelaxValue]) -> dict[str, RelaxValue]:
        package = self._packages[part]
        function = PlanFunction(package.plan, len(inputs), _ALIGNMENT)
        for call in package.plan.calls:
            arguments = [*map(function.address_of, call.arguments)]
            message = "an array is too large for the tuned kernels. Give smaller inputs."
            bounds = [
                raising_unless(expression(view.size) <= MAX_ELEMENTS, "ValueError", message)
                for view in call.views
                if varies(view.size)
            ]
            launching = launch(call, package.sources[file_of(call)], arguments)
            margins = *call.when, *[call.blocks - 1] * varies(call.blocks)
            function.body.append(where(margins, tirx.stmt_seq(*bounds, launching)))
        return self.whole(part, function, package.weights, inputs)


def launch(call: Call, source: str, addresses: Sequence[Tir]) -> Tir:
    """The statement that launches one of a source's kernels."""
    name, text = _device_function(call, source)
    # The kernel finds the shared memory by itself. TVM needs a buffer, to ask for that much.
    shared = tirx.decl_buffer([max(call.shared_bytes, 1)], "uint8", "shared", scope="shared.dyn")
    sizes = (expression(size).astype("int32") for size in call.sizes)
    arguments = *addresses, *sizes, tirx.address_of(tirx.BufferLoad(shared, [0]))
    body = tirx.Evaluate(cuda_func_call(name, *arguments, source_code=text))
    body = tirx.stmt_seq(tirx.AllocBuffer(shared), body)
    for binding, count in ((THREADS, call.threads), (BLOCKS, call.blocks)):
        at, extent = tirx.Var(binding[0], "int32"), expression(count).astype("int32")
        axis = tirx.IterVar(None, at, tirx.IterVar.ThreadIndex, binding)
        body = tirx.For(at, 0, extent, tirx.ForKind.THREAD_BINDING, body, axis)
    return body


def _device_function(call: Call, source: str) -> tuple[str, str]:
    """The name and the source of a function that runs one kernel's body.

    Its names stay in a namespace, and its macros end with it, because TVM joins all the sources.
    """
    head, *kernels = re.split(r"\n(?=KERNEL\()", source[source.index("#ifndef __OPENCL") :])
    kernel = next(each for each in kernels if f" {function_of(call)}(" in each.partition("\n")[0])
    name = f"nltsp_{zlib.crc32(kernel.encode()):08x}_{len(kernel)}"
    arrays, sizes = range(len(call.arguments)), range(len(call.sizes))
    taken = [*(f"const void *a{at}" for at in arrays), *(f"int s{at}" for at in sizes), "void *"]
    given = [*(f"Address{{a{at}}}" for at in arrays), *(f"s{at}" for at in sizes)]
    macros = dict.fromkeys(re.findall(r"^#define (\w+)", head, re.MULTILINE))
    lines = [f"\nnamespace {name}_body {{", head, _AS_A_FUNCTION, kernel]
    lines.append(f"DEVICE void {name}({', '.join(taken)}) {{")
    lines += [f"  {function_of(call)}({', '.join(given)});", "}", "}"]
    lines += [f"using {name}_body::{name};", *(f"#undef {macro}" for macro in macros), ""]
    return name, "\n".join(lines)
