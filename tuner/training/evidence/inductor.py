"""The kernels that TorchInductor would launch for a training step on a GPU, found without one.

Autograd needs a device's runtime even for fake tensors, so the step is traced and partitioned on
the CPU. Lowering and scheduling need none, so both halves then move to an imagined CUDA device.
Every private call to torch's compiler is here.
"""

from __future__ import annotations

import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from nltsp.errors import TuningError
from tuner.training.evidence.flow import Evidence, FlowNode, GpuKernel, Role, role_of

# An A100. These decide which reductions are split in two.
_GPU: dict[str, Any] = {
    "type": "cuda",
    "index": 0,
    "multi_processor_count": 108,
    "cc": 80,
    "major": 8,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
}
# Autotuning would time real kernels, and the user's environment may have asked for it.
_SETTINGS = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "benchmark_fusion": False,
    "coordinate_descent_tuning": False,
    "fallback_random": False,
    "trace.enabled": False,
}
# These methods select the tensor's device first, which a build without CUDA refuses to do.
_GUARDED = ("__getitem__", "__setitem__", "__invert__", "contiguous", "copy_")
_REDUCTIONS = frozenset(
    {"sum", "mean", "prod", "var", "var_mean", "any", "prepare_softmax_online"}
    | {"max", "min", "amax", "amin", "argmax", "argmin"}
)


def gpu_evidence(function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]) -> Evidence:
    """The GPU's kernels for the loss `function(*inputs)` and its gradients. No value is read.

    Inductor is patched meanwhile, so no other thread should be compiling.
    """
    try:
        with _quietly(), torch.random.fork_rng(devices=[]):
            return _evidence(function, inputs)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise TuningError(
            f"Inductor could not compile the step ({type(error).__name__}: {cause})."
        ) from error


def _evidence(function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]) -> Evidence:
    # Importing Inductor takes seconds, and may itself be what an upgrade breaks.
    from torch._inductor import config

    with config.patch(_SETTINGS):
        forward, backward = _trace(function, inputs)
        given = forward.graph.find_nodes(op="placeholder")
        if len(given) != len(inputs):
            raise ValueError("it has side effects")
        # Inductor's passes rename the saved tensors, but keep their places among the results.
        saved = {value.name: at for at, value in enumerate(_results(forward)) if value is not None}
        reader = _InductorReader(given)
        reader.read(forward, _schedule(forward, backward=False), backward=False)
        results = _results(forward)
        for value in backward.graph.find_nodes(op="placeholder"):
            if value.name in saved:
                reader.alias(value, results[saved[value.name]])
        reader.read(backward, _schedule(backward, backward=True), backward=True)
    return Evidence(tuple(reader.nodes), tuple(reader.kernels))


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class _Partitioned(Exception):
    """Carries the forward and backward graphs out of AOTAutograd, which would go on to run them."""


class _ReadOnlyConstants(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Keeps real tensors from being updated by a number, which happens even in fake mode."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for formal, value in zip(func._schema.arguments, args, strict=False):
            if formal.is_write and type(value) in (torch.Tensor, torch.nn.Parameter):
                raise ValueError("it updates a tensor that is not among its inputs")
        return func(*args, **kwargs or {})


def _trace(
    function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    from torch._functorch.aot_autograd import aot_function
    from torch._inductor import decomposition
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def loss(*values: torch.Tensor) -> torch.Tensor:
        # Told that they are compiled, Hugging Face's models do not look at their masks' values.
        compiling = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
        with compiling, _ReadOnlyConstants():  # type: ignore[no-untyped-call]
            return function(*values)

    def no_backward(gm: fx.GraphModule, example_inputs: object) -> Any:
        raise ValueError("the loss has no gradient")

    # On the CPU alone, small products would decompose into sums.
    whole = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
    table = {
        target: rule
        for target, rule in decomposition.select_decomp_table().items()
        if getattr(target, "overloadpacket", target) not in whole
    }
    # And there a draw is left whole, which a GPU's lowering does not expect.
    table[torch.ops.aten.bernoulli.p] = lambda x, p: (torch.rand_like(x.float()) < p).to(x.dtype)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        fakes = [_like(each, "cpu").requires_grad_(each.requires_grad) for each in inputs]
    step = aot_function(
        loss,
        fw_compiler=no_backward,
        partition_fn=_partition,
        decompositions=table,
        keep_inference_input_mutations=True,
    )
    try:
        # On a GPU, the gradient of a convolution's bias is a sum of its own.
        with torch.enable_grad(), mock.patch.object(decomposition, "is_gpu", lambda _: True):
            step(*fakes)
    except _Partitioned as done:
        return done.args[0], done.args[1]
    raise ValueError("it was never partitioned")


def _partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """Inductor's partition, without the patterns that pad products or replace attention."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.virtualized import V

    with (
        V.set_fake_mode(joint.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode),
        mock.patch.object(joint_graph, "lazy_init", lambda *_: None),
        mock.patch.object(joint_graph, "pass_patterns", joint_graph.pass_patterns[1:]),
    ):
        joint = joint_graph.joint_graph_passes(joint)
    raise _Partitioned(
        *min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **options)
    )


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _results(module: fx.GraphModule) -> Any:
    return module.graph.find_nodes(op="output")[0].args[0]


def _schedule(module: fx.GraphModule, backward: bool) -> list[Any]:
    """The launches, after fusion. The graph is rewritten in place on the way."""
    from torch._inductor import scheduler
    from torch._inductor.debug import DebugContext
    from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with torch.no_grad(), V.set_fake_mode(mode), _imagined_gpu():
        with mode:
            inputs = _move_to_gpu(module)
        view_to_reshape(module)  # type: ignore[no-untyped-call]
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*inputs)
        post_grad_passes(module, is_inference=False)
        graph = GraphLowering(module, inputs, shape_env=mode.shape_env, is_backward=backward)
        with V.set_graph_handler(graph), V.set_debug_handler(DebugContext()):
            graph.run(*inputs)
            return list(scheduler.Scheduler(graph.operations).nodes)


@contextmanager
def _imagined_gpu() -> Iterator[None]:
    from torch._inductor import scheduler
    from torch._inductor.runtime.hints import DeviceProperties
    from torch._subclasses.fake_tensor import FakeTensor

    with (
        mock.patch.object(DeviceProperties, "create", lambda _: DeviceProperties(**_GPU)),
        mock.patch.object(scheduler, "has_triton", lambda: True),
        mock.patch.multiple(FakeTensor, **{name: _unguarded(name) for name in _GUARDED}),
    ):
        yield


def _unguarded(name: str) -> Any:
    """The method, run where a fake tensor shows itself as the meta tensor that it is."""
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

    def method(tensor: FakeTensor, *args: Any, **options: Any) -> Any:
        mode, device, original = tensor.fake_mode, tensor.device, getattr(torch.Tensor, name)
        if device.type != "cuda":
            return original(tensor, *args, **options)
        with in_kernel_invocation_manager(mode):
            result = original(tensor, *args, **options)
        if result is None or isinstance(result, FakeTensor):
            return result
        return mode.fake_tensor_converter.from_meta_and_device(mode, result, device)

    return method


def _move_to_gpu(module: fx.GraphModule) -> list[torch.Tensor]:
    """Returns the new inputs. Constants join them, since Inductor would read their values."""
    graph, gpu = module.graph, torch.device("cuda:0")
    for constant in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(constant.target)(module)
        if isinstance(value, torch.Tensor):
            with graph.inserting_before(next(iter(graph.nodes))):
                lifted = graph.placeholder(f"constant{constant.name}")
            lifted.meta["val"] = value
            constant.replace_all_uses_with(lifted)
            graph.erase_node(constant)
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: gpu if isinstance(each, torch.device) else each
        )
    module.recompile()
    return [_like(node.meta["val"], "cuda:0") for node in graph.nodes if node.op == "placeholder"]


class _InductorReader:
    """Writes Inductor's graphs and launches down as plain data."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self.nodes = [FlowNode(Role.INPUT, False, (), _elements(each), False) for each in inputs]
        self.kernels: list[GpuKernel] = []
        self._places = {each: at for at, each in enumerate(inputs)}

    def alias(self, view: fx.Node, base: fx.Node) -> None:
        if base in self._places:
            self._places[view] = self._places[base]

    def read(self, module: fx.GraphModule, launches: Sequence[Any], backward: bool) -> None:
        work = set[fx.Node]()
        for node in module.graph.nodes:
            if node.op == "call_function" and _is_view(node):
                self.alias(node, node.all_input_nodes[0])
            elif node.op == "call_function":
                self._add(node, backward)
                if self.nodes[-1].role is Role.OTHER:
                    work.add(node)
            elif node.name.startswith("tangents"):
                self._add(node, backward)
        for launch in launches:
            origins, generated = sorted(_origins(launch)), not launch.is_extern()
            done = [each for each in origins if each in work]
            if done or (origins and generated):
                targets = [each.meta.get("original_aten") or each.target for each in done]
                names = tuple(dict.fromkeys(map(_name, targets))) or ("copy",)
                places = frozenset(self._places[each] for each in done)
                self.kernels.append(GpuKernel(backward, names, places, generated))

    def _add(self, node: fx.Node, backward: bool) -> None:
        name, operands = _name(node.target), node.all_input_nodes
        reads = dict.fromkeys(self._places[each] for each in operands if each in self._places)
        reduces = name in _REDUCTIONS
        elements = max(map(_elements, operands if reduces else [node]))
        self._places[node] = len(self.nodes)
        self.nodes.append(FlowNode(role_of(name), backward, tuple(reads), elements, reduces))


def _origins(launch: Any) -> set[fx.Node]:
    """The nodes that a launch computes, and none if it is only bookkeeping."""
    from torch._inductor import ir, scheduler

    if isinstance(launch, scheduler.NopKernelSchedulerNode):
        return set()
    if launch.is_extern():
        # A library call's own origins include whatever made its operands.
        return set() if isinstance(launch.node, ir.MultiOutput) else {launch.node.fx_node}
    return {origin for part in launch.get_nodes() for origin in part.node.get_origins()}


def _name(target: Any) -> str:
    return str(getattr(target, "__name__", target)).partition(".")[0]


def _is_view(node: fx.Node) -> bool:
    return (
        node.target is operator.getitem
        or getattr(node.target, "is_view", False)
        or _name(node.target) == "_unsafe_view"
    )


def _elements(node: fx.Node) -> int:
    """The size of the largest result. A size that depends on the data counts as none."""
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    sizes = [each.numel() for each in values if isinstance(each, torch.Tensor)]
    return max((size for size in sizes if isinstance(size, int)), default=0)
