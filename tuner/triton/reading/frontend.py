"""Triton's front end, which turns a kernel into its first IR with no device.

Every private call of Triton's that reading needs is here. They are those of Triton 3.2 to 3.9, and
of triton-ascend 3.2.0.

This module also runs by its path in a worker, where the user's own process cannot make the IR:
Triton's interpreter replaces the functions of the language, and Ascend's tools have a Triton of
their own. So it imports nothing of nltsp, and a kernel travels as a description in builtins.
"""

import ast
import functools
import hashlib
import importlib
import inspect
import linecache
import pickle
import sys
import textwrap
from types import ModuleType, SimpleNamespace
from typing import Any

# The types of a kernel's parameters by name, and the constant ones' values by position.
Signature = tuple[dict[str, Any], dict[tuple[int, ...], Any]]
Description = tuple[Any, ...]
_CHIPS = {
    "nvidia": ("cuda", 90, 32),
    "amd": ("hip", "gfx942", 64),
    "ascend": ("npu", "Ascend910B4", 0),
}


def installed_backends() -> list[str]:
    from triton.backends import backends

    return [name for name in _CHIPS if name in backends]


def is_interpreted(function: Any) -> bool:
    return type(function).__name__ == "InterpretedFunction"


def is_jitted(value: Any) -> bool:
    """Whether a value is what `triton.jit` gives."""
    kinds = {kind.__name__ for kind in type(value).__mro__}
    return bool(kinds & {"JITFunction", "InterpretedFunction"})


def type_of(value: Any) -> str:
    """Triton's name for the type of a tensor, a descriptor or a number that is not 1."""
    from triton.runtime.jit import mangle_type

    return str(mangle_type(value))


def first_ir(
    function: Any, signature: Signature, backend_name: str, aligned: tuple[int, ...] | None = None
) -> str:
    """The kernel's IR, with its calls inlined.

    With the positions of the `aligned` arguments, it is the IR that Ascend's compiler starts from.
    """
    from triton._C.libtriton import ir, passes
    from triton.compiler import ASTSource

    target, backend, options = _backend(backend_name)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    types, constants = signature
    if "constexprs" in inspect.signature(ASTSource).parameters:
        source = ASTSource(function, types, constants)
    else:
        named = {function.arg_names[path[0]]: value for path, value in constants.items()}
        source = ASTSource(function, {n: t for n, t in types.items() if n not in named}, named)
        if aligned:
            source.attrs.arg_properties["tt.divisibility"] = [*aligned]
    known = {"target": target, "options": options, "context": context}
    known["codegen_fns"] = _with_those_it_takes(backend.get_codegen_implementation, known)
    module = _with_those_it_takes(source.make_ir, known | {"module_map": backend.get_module_map()})
    if aligned is not None:
        from triton.backends.ascend.compiler import make_ttir

        return str(make_ttir(module, {"hash": ""}, options))
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    try:
        manager.run(module, "reading")
    except TypeError:  # Before Triton 3.6, a pipeline has no name.
        manager.run(module)
    return str(getattr(module, "str_nodebug", module.__str__)())


@functools.cache
def _backend(name: str) -> tuple[Any, Any, Any]:
    """A backend, at a chip that has every type. The first IR is the same for its other chips."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    backend = make_backend(target := GPUTarget(*_CHIPS[name]))
    options = {"sanitize_overflow": name == "ascend", "enable_fp_fusion": True}
    return target, backend, backend.parse_options(options)


def _with_those_it_takes(function: Any, known: dict[str, Any]) -> Any:
    return function(**{name: known[name] for name in inspect.signature(function).parameters})


def described(
    value: Any, names: frozenset[str] = frozenset(), path: tuple[Any, ...] = ()
) -> Description:
    """A kernel or a constant in builtins, with all that it refers to.

    `names` are those in the text that refers to the value, and `path` is how it was reached.
    """
    kind = type(value).__name__
    if isinstance(value, ModuleType):
        if value.__name__.partition(".")[0] in ("triton", *sys.stdlib_module_names):
            return "module", value.__name__
        return "namespace", _described_scope(vars(value), names, (*path, value))
    if is_jitted(value) or kind == "ConstexprFunction":
        function = value.fn
        if str(function.__module__).partition(".")[0] == "triton":
            return "named", function.__module__, function.__name__
        source = getattr(value, "src", None) or textwrap.dedent(inspect.getsource(function))
        (definition,) = ast.parse(source).body
        assert isinstance(definition, ast.FunctionDef)
        definition.decorator_list = []
        nodes = [*ast.walk(definition)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        used -= {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        scope = {name: scope[name] for name in used if name in scope}
        inner = _described_scope(scope, frozenset(used | attributes), (*path, value))
        decorator = "jit" if is_jitted(value) else "constexpr_function"
        return decorator, definition.name, ast.unparse(definition), inner
    if kind == "constexpr":
        return "constexpr", described(value.value)
    if kind == "dtype" and type(value).__module__.startswith("triton"):
        return "dtype", value.name
    if type(value) is tuple:
        return "tuple", *map(described, value)
    try:
        return "pickled", pickle.dumps(value, 4)
    except Exception:  # Pickling raises errors of any class. Triton can use no such value either.
        return ("missing",)


def _described_scope(
    scope: dict[str, Any], names: frozenset[str], path: tuple[Any, ...]
) -> list[tuple[str, Description]]:
    return [
        (name, described(scope[name], names, path))
        for name in sorted(names & scope.keys())
        if not any(scope[name] is each for each in path)
    ]


def _rebuilt(description: Description) -> Any:
    import triton
    import triton.language as tl

    match description:
        case "module", name:
            return importlib.import_module(name)
        case "named", module, name:
            return getattr(importlib.import_module(module), name)
        case "namespace", scope:
            vars(module := ModuleType("user")).update({n: _rebuilt(each) for n, each in scope})
            return module
        case "jit" | "constexpr_function" as decorator, name, source, scope:
            # Triton reads a function's text through `inspect`, which looks in the line cache.
            path = f"<{hashlib.sha256(source.encode()).hexdigest()}>"
            linecache.cache[path] = len(source), None, f"{source}\n".splitlines(True), path
            names = {"__name__": "user"} | {n: _rebuilt(each) for n, each in scope}
            exec(compile(source, path, "exec"), names)
            return getattr(triton, decorator)(names[name])
        case "constexpr", value:
            return tl.constexpr(_rebuilt(value))
        case "dtype", name:
            return tl.dtype(name)
        case "tuple", *items:
            return tuple(map(_rebuilt, items))
        case "pickled", data:
            return pickle.loads(data)
    return SimpleNamespace()


class FrontEndWorker:
    """Makes the IR of described kernels. Its Triton is in `folder`, if that is not on its path."""

    def __init__(self, folder: str | None) -> None:
        sys.path += [folder] if folder else []
        importlib.import_module("triton.compiler")
        self._kernels: dict[str, Any] = {}

    def first_ir(
        self,
        kernel: Description,
        signature: Signature,
        backend: str,
        aligned: tuple[int, ...] | None,
    ) -> str:
        if (key := repr(kernel)) not in self._kernels:
            self._kernels[key] = _rebuilt(kernel)
        constants = {path: _rebuilt(each) for path, each in signature[1].items()}
        try:
            return first_ir(self._kernels[key], (signature[0], constants), backend, aligned)
        except Exception as error:
            raise ValueError(reason_of(error)) from None


def reason_of(error: BaseException) -> str:
    """An error of Triton's in one line. Its own text starts with an excerpt of the source."""
    while error.__cause__ and not getattr(error, "error_message", None):
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return " ".join(str(text).split())[-200:]
