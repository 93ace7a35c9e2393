"""Huawei's tools without a device: lower, check and interpret Triton-Ascend kernels.

This module runs in a worker, `python3.11 -I -S`, because the tools bring their own numpy and
their own `triton`. It imports nothing of nltsp, and its methods take and return builtins. One
worker either compiles or interprets: the interpreter patches `triton.language` for good. The
private calls are those of triton-ascend 3.2.0 and ascendnpu-ir 1.2.0.
"""

import functools
import importlib
import linecache
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_BITS_PER_KIB = 8 * 1024
_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "uint8": "*u8"}
_TYPES |= {"bool": "*i1", "uint16": "*u16"}
_TYPES |= {f"int{bits}": f"*i{bits}" for bits in (8, 16, 32, 64)} | {
    "size": "i32",
    "number": "fp32",
}

# The compiler accepts these lowerings, but the estimate would wrongly price them as block copies.
_BAD_LOWERINGS = {
    "ExtractedLoadOrStore": "a load or store is split into a loop of small copies",
    "DiscreteMemAccess": "a load or store is a gather or scatter",
    "xi1>": "a mask is not a range, so the whole block is accessed, even out of bounds",
}
# What the source has where such a lowering is meant, and priced: a lookup, or a `tl.where`.
_INTENDED = dict.fromkeys(_BAD_LOWERINGS, r"\blooked_up\d* = ")
_INTENDED["xi1>"] += r"|\(tl.where\(|tl.where\(.* (<|<=|==) "

# The last stage, hivmc, ships only with CANN, so reaching it is a pass.
_PASSED = "External hivmc run fails"
_SINGLE_BUFFERED = "set enable-auto-multi-buffer to false"
# The compiler's flag for each of Triton's options that bears on its buffers.
_FLAGS = {
    "multibuffer": "enable-auto-multi-buffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
    "enable_hivm_auto_cv_balance": "enable-hivm-auto-cv-balance",
} | {
    name: name.replace("_", "-")
    for name in (
        "limit_auto_multi_buffer_only_for_local_buffer",
        "limit_auto_multi_buffer_of_local_buffer",
        "set_workspace_multibuffer",
        "tile_mix_vector_loop",
        "tile_mix_cube_loop",
    )
}


class ToolError(Exception):
    """A vendor tool failed for a reason other than the kernel's size."""


class VendorCompiler:
    """Checks that kernels compile.

    It writes in the current directory, so workers cannot share one.
    """

    def __init__(self, tools: str, chip: str) -> None:
        _add_to_path(tools)
        self._tools, self._chip = tools, chip
        # Imported now, so that a broken installation shows before any candidate is blamed.
        importlib.import_module("triton.backends.ascend.compiler")
        # Candidates share most of their kernels with earlier ones.
        self._verdict = functools.lru_cache(256)(self._compile)

    def refusal(self, kernels: list[tuple[str, tuple[str, ...], bool]]) -> str | None:
        """The reason that one of the kernels is illegal, or None.

        Each is (text, types, multibuffer).
        """
        return next(filter(None, (self._verdict(*kernel) for kernel in kernels)), None)

    def _compile(self, text: str, types: tuple[str, ...], multibuffer: bool) -> str | None:
        linalg = _to_linalg(*_to_ttir(text, types, self._chip))
        for marker, meaning in _BAD_LOWERINGS.items():
            has_truths = marker == "xi1>" and "bool" in types
            if marker in linalg and not (has_truths or re.search(_INTENDED[marker], text)):
                return f"{meaning} ({marker})"
        log = _compiled(self._tools, linalg, self._chip, {"multibuffer": multibuffer})
        if overflow := _overflow_in(log):
            return overflow
        return "fits only without multibuffering" if _SINGLE_BUFFERED in log else None

    def overflow_of(self, ttir: str, options: dict[str, Any]) -> str | None:
        """The reason that a user's kernel does not fit, or None.

        It fits if any of the compiler's retries does.
        """
        parsed = _backend(self._chip).parse_options(options)
        linalg = _to_linalg(ttir, dict(vars(parsed)), parsed, None)
        log = _compiled(self._tools, linalg, self._chip, vars(parsed))
        return None if _PASSED in log else _overflow_in(log)


class VendorInterpreter:
    """Runs kernels in Triton's interpreter. Its worker must be started with TRITON_INTERPRET=1."""

    def __init__(self, tools: str) -> None:
        _add_to_path(tools)
        importlib.import_module("triton.runtime.interpreter")

    def interpret(
        self,
        source: str,
        launches: list[tuple[str, list[str | float], int, list[int]]],
        files: dict[str, str],
        stored: dict[str, list[Any]] | None = None,
    ) -> None:
        """Run the launches. Each is (function, array names and sizes, programs, those to run).

        The .npy `files` of the arrays are changed in place. An access outside an array raises.
        """
        import numpy as np
        from triton.runtime.interpreter import interpreter_builder as builder

        arrays = {name: np.load(path, mmap_mode="r+") for name, path in files.items()}
        _adapt_interpreter({name: np.asarray(a) for name, a in arrays.items()}, stored)
        module = _import_source(source)
        for name, arguments, programs, chosen in launches:

            def enter(x: int, _y: int, _z: int, n: int = programs, ids: list[int] = chosen) -> None:
                builder.grid_dim, builder.grid_idx = (n, 1, 1), (ids[x], 0, 0)

            builder.set_grid_idx = enter
            values = [_pointer(arrays[a]) if isinstance(a, str) else a for a in arguments]
            getattr(module, name)[(len(chosen),)](*values)

    def writes(self, *arguments: Any) -> dict[str, bytes]:
        """Interpret, and return the indices that were stored to in each array, as int64."""
        import numpy as np

        stored: dict[str, list[Any]] = {}
        self.interpret(*arguments, stored=stored)  # type: ignore[misc]
        return {name: np.unique(np.concatenate(each)).tobytes() for name, each in stored.items()}


def _add_to_path(tools: str) -> None:
    if tools not in sys.path:
        sys.path.append(tools)


def _import_source(source: str) -> ModuleType:
    """Import the source through a file, because triton.jit reads its functions' text from there."""
    path = Path("kernels.py").absolute()
    path.write_text(source, encoding="utf-8")
    linecache.clearcache()
    module = ModuleType("kernels")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _backend(chip: str) -> Any:
    from triton.backends.ascend.compiler import AscendBackend
    from triton.backends.compiler import GPUTarget

    return AscendBackend(GPUTarget("npu", f"Ascend{chip}", 0))


def _to_ttir(text: str, types: tuple[str, ...], chip: str) -> tuple[Any, dict[str, Any], Any, Any]:
    """Run the first compiler stage on the one kernel in `text`. Returns what the second needs."""
    from triton._C.libtriton import ir
    from triton.backends.ascend.compiler import make_ttir
    from triton.compiler import ASTSource

    *_, function = vars(_import_source(text)).values()
    backend = _backend(chip)
    options = backend.parse_options({})
    metadata = dict(vars(options))
    context = ir.context()
    ir.load_dialects(context)
    signature = dict(zip(function.arg_names, map(_TYPES.__getitem__, types), strict=True))
    tree = ASTSource(function, signature)
    unoptimized = tree.make_ir(options, backend.get_codegen_implementation(), {}, context)
    return make_ttir(unoptimized, metadata, options), metadata, options, context


def _to_linalg(ttir: Any, metadata: dict[str, Any], options: Any, _context: Any) -> str:
    """Run the second compiler stage. `_context` is passed because `ttir` dies with it."""
    from triton.backends.ascend.compiler import ttir_to_linalg

    try:
        return str(ttir_to_linalg(ttir, metadata, options, named_ops=True))
    except subprocess.CalledProcessError as error:
        log = error.stderr.decode(errors="replace")
        raise ToolError(f"triton-adapter-opt failed: {_first_error(log)}") from error


def _compiled(tools: str, linalg: str, chip: str, options: dict[str, Any]) -> str:
    """The compiler's log. Raises `ToolError` if it failed, and not for an overflow."""
    options = {"enable_auto_bind_sub_block": True} | options
    Path("kernel.mlir").write_text(linalg)
    compiled = subprocess.run(
        [
            Path(tools, "ascendnpuir/bin/bishengir-compile"),
            "kernel.mlir",
            "-o=kernel",
            f"--target=Ascend{chip}",
            *(f"--{flag}={options[n]}" for n, flag in _FLAGS.items() if options.get(n) is not None),
            "--enable-hfusion-compile",
            "--enable-hivm-compile",
            "--enable-triton-kernel-compile",
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    log = compiled.stdout
    if compiled.returncode != 0 and _PASSED not in log and not _overflow_in(log):
        raise ToolError(f"bishengir-compile exited {compiled.returncode}: {_first_error(log)}")
    return log


def _overflow_in(log: str) -> str | None:
    if found := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+)", log):
        needed_kib, available_kib = (int(bits) / _BITS_PER_KIB for bits in found.group(2, 3))
        return f"{found[1]} overflow: needs {needed_kib:g} KiB of {available_kib:g} KiB"
    return None


def _first_error(log: str) -> str:
    found = re.search(r"(?:error|ERROR)\b(?!.*(hivmc|BiShengHIR pipeline)).*", log)
    return (found[0] if found else log.strip())[:400]


def _pointer(array: Any) -> Any:
    """The array's address as a Triton value, which the interpreter takes in place of a tensor."""
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    kind = tl.pointer_type(getattr(tl, array.dtype.name.replace("bool", "int1")))
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def _adapt_interpreter(arrays: dict[str, Any], stored: dict[str, list[Any]] | None) -> None:
    """Replace the interpreter's raw loads and stores with checked ones, and speed it up."""
    import numpy as np
    from triton.runtime.interpreter import ReduceOps, TensorHandle, _get_np_dtype
    from triton.runtime.interpreter import interpreter_builder as builder

    def locate(addresses: Any) -> tuple[str, Any]:
        """The array that holds all the addresses, and their indices in it when it is flat."""
        low, high = int(addresses.min()), int(addresses.max())
        for name, array in arrays.items():
            start = array.ctypes.data
            if start <= low and high < start + array.nbytes:
                return name, (addresses.view(np.int64) - start) // array.itemsize
        raise IndexError("an unmasked address lies outside its array")

    def load(pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
        element = pointers.get_element_ty()
        values = np.zeros(pointers.data.shape, _get_np_dtype(element))
        if other is not None:
            values[...] = other.data
        if mask.data.any():
            name, indices = locate(pointers.data[mask.data])
            values[mask.data] = arrays[name].reshape(-1)[indices]
        return TensorHandle(values, element)

    def store(pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        if mask.data.any():
            name, indices = locate(pointers.data[mask.data])
            arrays[name].reshape(-1)[indices] = values.data[mask.data]
            if stored is not None:
                stored.setdefault(name, []).append(indices)

    def reduce(self: Any, tensors: Any) -> Any:
        """Reduce with numpy. The interpreter runs the vendor's `tl.max` and `tl.min` by element."""
        name = self.combine_fn.fn.__name__
        skipping = np.fmax.reduce if "max" in name else np.fmin.reduce
        return self.min_max(tensors[0], np.max if "propagate_nan" in name else skipping)

    ReduceOps.generic_reduce = reduce
    # By default the interpreter propagates every NaN. A compiled kernel does so only on request.
    builder.create_maxnumf = lambda left, right: builder.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda left, right: builder.binary_op(left, right, np.fmin)
    builder.create_masked_load = load
    builder.create_masked_store = store
