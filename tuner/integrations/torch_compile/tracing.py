"""Trace Dynamo's graph to ATen's operators, and say what each of them views or writes.

The backend's uses of PyTorch's private names are all in this file.
"""

import contextlib
import logging
import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

# Calls in Dynamo's graph that work on autograd's own state, which ATen's operators do not show.
_OF_AUTOGRAD = {
    "_enter_dual_level",
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
    "backward",
    "grad",
    "register_hook",
    "requires_grad_",
    "retain_grad",
}
# How Dynamo names the variable that holds a module, such as `L['self'].`.
_ROOT = re.compile(r"^[LG](\[[^]]*\])+\.?")
VENDORS_BATCH_NORMS = ("aten.cudnn_batch_norm.default", "aten.miopen_batch_norm.default")
_OVERLAPPING = (torch.ops.aten.as_strided.default, torch.ops.aten.unfold.default)


class LeftError(Exception):
    """The whole graph is left to PyTorch. Its text is the reason."""


def forward_of(graph: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's graph as a plain function. Called as a module, it prints its code on any error."""
    _LazyGraphModule.force_recompile(graph)
    return graph.forward


def is_transformed(device: torch.device) -> bool:
    """Whether autocast, forward mode or a `torch.func` transform acts on the call under way."""
    return (
        torch.is_autocast_enabled(device.type)
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def is_held(node: fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a module's own tensor, such as a buffer."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def name_of(node: fx.Node) -> str:
    """The user's name for an input of Dynamo's graph, such as `fc.weight`."""
    words = re.split(r"_(?:modules|parameters|buffers)_", node.name.removesuffix("_"))
    return ".".join(words[1:]) or node.name


def has_fixed_sizes(value: Tensor) -> bool:
    sizes = (*value.shape, *value.stride()) if value.layout is torch.strided else value.shape
    return all(isinstance(size, int) for size in sizes)


def is_differentiated(graph: fx.GraphModule) -> bool:
    """Whether autograd records any operator of Dynamo's graph."""
    given = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    own = {id(value) for value in values if _is_recorded(value)}
    return bool(own.difference(map(id, given)))


def _is_recorded(value: Any) -> bool:
    try:
        return getattr(value, "grad_fn", None) is not None
    except RuntimeError:  # A view of a parameter, made and written without gradients, has none.
        return False


def called_names(graph: fx.GraphModule) -> set[str]:
    """The names of the functions and methods that Dynamo's graph calls, in its subgraphs too."""
    graphs = [each.graph for each in graph.modules() if isinstance(each, fx.GraphModule)]
    calls = [node.target for each in graphs for node in each.nodes if node.op.startswith("call")]
    return {getattr(target, "__name__", str(target)) for target in calls}


def version_of(tensor: Tensor) -> int:
    return tensor._version


def fix_floats() -> None:
    """Have Dynamo trace again with its floats as constants, where they are likely to be settings.

    Those are a module's own, such as a norm's epsilon, which become symbols once two modules of one
    class differ. Under `dynamic=True` they are all the floats. Inductor asks for the same.
    """
    context: Any = torch._guards.TracingContext.try_get()
    if not (env := context and context.fake_mode and context.fake_mode.shape_env):
        return

    def is_setting(symbol: Any) -> bool:
        homes = (source.guard_source for source in env.var_to_sources.get(symbol, ()))
        is_own = any(home.is_unspecialized_nn_module() for home in homes)
        return is_own or not torch._dynamo.config.assume_static_by_default

    names = [str(s) for s in env.backed_var_to_val if not s.is_integer and is_setting(s)]
    if floats := [name for name in names if not TensorifyState.should_specialize(name)]:
        for name in floats:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def traced(graph: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """Dynamo's graph in ATen's operators, with a fake tensor at each node.

    It is for the sizes of the inputs, or for Dynamo's own symbols if any input is one.
    It has no operator that works in place, if that can be had without a change that shows.
    Otherwise they all stay, and so mean just what they do in eager PyTorch.
    """
    if names := (called := called_names(graph)) & _OF_AUTOGRAD:
        raise LeftError(f"it uses autograd itself ({min(names)})")
    for x in inputs:
        if isinstance(x, Tensor) and type(x) not in (Tensor, torch.nn.Parameter):
            raise LeftError(f"it takes a subclass of Tensor ({type(x).__name__})")
        if isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested):
            raise LeftError("it takes a sparse or nested tensor")
    if any(isinstance(x, torch.SymInt) for x in inputs):
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    module = _traced(graph, inputs, lambda function: function)
    if "_get_data_attr" in called and (written_inputs(module) or returns_an_input(module)):
        raise LeftError("it uses .data, and writes to an input or returns one")
    if _may_be_made_pure(module):
        with contextlib.suppress(LeftError):
            pure = _traced(module, inputs, torch.func.functionalize)
            if layout_of(_ends(pure)) == layout_of(_ends(module)):
                return pure
    return module


def _may_be_made_pure(module: fx.GraphModule) -> bool:
    """Functionalizing would copy a whole cache, draw other numbers, and miss what overlaps."""
    written, nodes = written_by(module), module.graph.nodes
    may_overlap = storages_of(*(node for node in nodes if node.target in _OVERLAPPING))
    # An expanded tensor is often only read, so it counts just where it is itself written.
    targets = (y for node in nodes for each in written_arguments(node) for y in tensors_of(each))
    may_overlap |= {storage_of(y) for y in targets if 0 in y.stride()}
    is_simple = not written_inputs(module) and not any(map(is_random, nodes))
    return bool(written) and is_simple and written.isdisjoint(may_overlap)


class _Checking(fx.Interpreter):
    """On fake tensors, `one_hot` would take any class."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_one_hot = target is torch.nn.functional.one_hot and args
        if is_one_hot and (classes := (*args, kwargs.get("num_classes", -1))[1]) > 0:
            inside = ((args[0] >= 0) & (args[0] < classes)).all()
            torch._assert_async(inside, "Class values must be from 0 to below num_classes.")
        return super().call_function(target, args, kwargs)


def _traced(
    graph: fx.GraphModule, inputs: Sequence[Any], transform: Callable[[Any], Any]
) -> fx.GraphModule:
    interpreter = _Checking(graph)
    interpreter.extra_traceback = False
    mode: Any = "symbolic" if any(isinstance(x, torch.SymInt) for x in inputs) else "fake"
    devices = (x.device.type for x in inputs if isinstance(x, Tensor) and not x.is_meta)
    with (
        _same_modes({"cpu", *devices}),
        _quietly(),
        preserve_node_meta(),
        torch._guards.tracing(None),
    ):
        try:
            function = transform(lambda *given: interpreter.run(*given))
            module: fx.GraphModule = make_fx(function, tracing_mode=mode)(*inputs)
        except Exception as error:  # It raises whatever the traced code does.
            reason = str(error).partition("\n")[0]
            raise LeftError(f"PyTorch cannot trace it ({reason:.200})") from error
    for node in reversed(module.graph.nodes):
        if not node.users and (node.target is operator.getitem or is_view(node)):
            module.graph.erase_node(node)
        elif stack := node.meta.get("nn_module_stack"):  # Reports name layers by these paths.
            paths = {key: (_ROOT.sub("", path), kind) for key, (path, kind) in stack.items()}
            node.meta["nn_module_stack"] = paths
    return module


@contextlib.contextmanager
def _same_modes(devices: Collection[str]) -> Iterator[None]:
    """A graph may switch gradients or autocast for the code after it, and a trace would not."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(before := torch.is_grad_enabled()))
        for device in devices:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, False)
        stack.enter_context(torch.autocast("cpu", None, False))
        yield
        if torch.is_grad_enabled() != before or any(map(torch.is_autocast_enabled, devices)):
            raise LeftError("it switches gradients or autocast for the code after it")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log a traceback before they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled


def _ends(module: fx.GraphModule) -> list[Any]:
    """The fake inputs and outputs."""
    ends = [*module.graph.find_nodes(op="placeholder"), *results_of(module)]
    return [each.meta.get("val") if isinstance(each, fx.Node) else each for each in ends]


def results_of(module: fx.GraphModule) -> list[Any]:
    return tree_leaves(module.graph.output_node().args[0])


def layout_of(values: Sequence[Any]) -> list[object]:
    """Each tensor's type, shape and strides, and the first of the values that shares its memory."""
    first, found = dict[object, int](), list[object]()
    for at, value in enumerate(values):
        if isinstance(value, Tensor) and value.layout is torch.strided:
            steps = [(n, s) for n, s in zip(value.shape, value.stride(), strict=True)]
            long = [(n, s) if n != 1 else 1 for n, s in steps] if has_fixed_sizes(value) else None
            found.append((value.dtype, long, first.setdefault(storage_of(value), at)))
    return found


def tensors_of(node: fx.Node) -> list[Tensor]:
    """The fake tensors that a node gives."""
    return [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)]


def storage_of(tensor: Tensor) -> object:
    """A key that is equal for tensors that share their memory."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def storages_of(*nodes: fx.Node) -> set[object]:
    tensors = (tensor for node in nodes for tensor in tensors_of(node))
    return {storage_of(tensor) for tensor in tensors if tensor.layout is torch.strided}


def producer_of(node: fx.Node) -> fx.Node:
    """The node itself, or the one of whose several results it takes one."""
    return producer_of(node.all_input_nodes[0]) if node.target is operator.getitem else node


def is_aten(node: fx.Node) -> bool:
    return getattr(producer_of(node).target, "namespace", "") == "aten"


def is_foreign(node: fx.Node) -> bool:
    """Whether it is a custom or a higher-order operator, of whose effects nothing is known."""
    return hasattr(node.target, "namespace") and not is_aten(node)


def is_view(node: fx.Node) -> bool:
    node = producer_of(node)
    if not is_aten(node) or written_arguments(node):
        return False
    return not storages_of(node).isdisjoint(storages_of(*node.all_input_nodes))


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """The arguments of an operator by name, with their defaults."""
    declared = node.target._schema.arguments if hasattr(node.target, "_schema") else []
    given = dict(zip((each.name for each in declared), node.args, strict=False))
    return {each.name: each.default_value for each in declared} | given | dict(node.kwargs)


def written_arguments(node: fx.Node) -> list[fx.Node]:
    if not hasattr(node.target, "_schema"):
        return []
    declared, given = node.target._schema.arguments, arguments_of(node)
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    is_norm = str(node.target) in ("aten.native_batch_norm.default", *VENDORS_BATCH_NORMS)
    if is_norm and given["training"]:
        names = ["running_mean", "running_var"]  # Its schema does not say so.
    return [each for each in tree_leaves([given[n] for n in names]) if isinstance(each, fx.Node)]


def written_by(module: fx.GraphModule) -> set[object]:
    """The storages that the graph writes in place."""
    return storages_of(*(each for node in module.graph.nodes for each in written_arguments(node)))


def written_inputs(module: fx.GraphModule) -> list[int]:
    """The positions of the inputs that the graph writes in place."""
    written, inputs = written_by(module), module.graph.find_nodes(op="placeholder")
    return [at for at, node in enumerate(inputs) if storages_of(node) & written]


def returns_an_input(module: fx.GraphModule) -> bool:
    """Whether a result shares its memory with an input."""
    given = storages_of(*module.graph.find_nodes(op="placeholder"))
    return not given.isdisjoint(storages_of(*module.graph.output_node().all_input_nodes))


def is_random(node: fx.Node) -> bool:
    node = producer_of(node)
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments_of(node)
    return given.get("dropout_p") != 0 and False not in (given.get("train"), given.get("training"))
