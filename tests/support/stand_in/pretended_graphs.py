"""Streams and graphs of the pretended NPU.

As on a real one, a replay repeats the captured work on the same memory, and the host cannot read a
tensor during a capture. With STAND_IN_NO_CAPTURE set, every capture fails at its end.
"""

import contextlib
import functools
import os
import types

import clocks
import later_triton
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

state = types.SimpleNamespace(graph=None, replays=0, stream=None)


class Stream:
    def __init__(self):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operator, _, arguments, keywords=None):
        results = operator(*arguments, **(keywords or {}))
        if not all(
            torch.is_tensor(y) and y.device.type == "npu" for y in pytree.tree_leaves(results)
        ):
            raise RuntimeError(f"{operator} cannot be captured")
        if not operator.is_view:
            self.work.append(functools.partial(_again, operator, arguments, keywords, results))
        return results

    def replay(self):
        state.replays, host_s = state.replays + 1, clocks.host_s
        for each in self.work:
            each()
        clocks.host_s = host_s + 0.8 * (clocks.host_s - host_s)  # The host waits for the device.


def _again(operator, arguments, keywords, results):
    held = pytree.tree_map_only(torch.Tensor, lambda t: t.held, (arguments, keywords or {}))
    new = operator(*held[0], **held[1] | ({"device": "cpu"} if "device" in held[1] else {}))
    for old, own in zip(*map(pytree.tree_leaves, (results, new)), strict=True):
        if old.held.data_ptr() != own.data_ptr():
            old.held.copy_(own)
    clocks.launch()


@contextlib.contextmanager
def _capturing(graph, pool=None, capture_error_mode="global"):
    before, state.stream, state.graph = state.stream, Stream(), graph
    try:
        with graph:
            yield
    finally:
        state.graph = None
    if os.environ.get("STAND_IN_NO_CAPTURE"):
        raise RuntimeError("this version of CANN cannot capture")
    state.stream = before


def install(module):
    run, state.stream = later_triton._Kernel.run, Stream()

    def run_or_capture(*arguments):
        if state.graph:
            state.graph.work.append(functools.partial(run, *arguments))
        else:
            run(*arguments)

    later_triton._Kernel.run = run_or_capture
    module.NPUGraph, module.Stream, module.graph = Graph, Stream, _capturing
    module.graph_pool_handle, module.current_stream = object, lambda: state.stream
    module.set_stream = lambda stream: setattr(state, "stream", stream)
    module.is_current_stream_capturing = lambda: state.graph is not None
