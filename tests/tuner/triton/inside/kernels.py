"""Kernels of every kind are read, and are right through the decorator, in the interpreter."""

import os

import pytest
import torch
import triton.language as tl

import tuner.triton
from scripts.bench.triton.kernels import cases
from tuner.triton.reading.frontend import installed_backends

if "ascend" in installed_backends():
    # Its interpreter does not know its own `tl.max`, and would run that lane by lane.
    own = tl.max.fn.__globals__
    tl.standard._elementwise_max = own["_elementwise_max_default"]
    tl.standard._argmax_combine_tie_break_left = own["_argmax_combine_tie_break_left"]


@pytest.mark.parametrize("name", cases())
def test_a_kernel_is_ranked_and_right(name, caplog):
    case, timed = cases()[name], []
    space = case.space
    if not os.environ.get("NLTSP_TEST_ALL"):
        space = {knob: values[:2] for knob, values in space.items()}

    def do_bench(launch, quantiles):
        timed.append(launch())
        return [1.0 / len(timed)] * 3

    kernel = tuner.triton.autotune(space, case.key, do_bench=do_bench, trials=2, store=None)
    call = case.small()
    kernel(case.kernel)[call.grid](*call.args, **call.kwargs)
    assert (caplog.messages, len(timed)) == ([], 2)
    for result, expected in zip(call.results, call.expected(), strict=True):
        torch.testing.assert_close(result.float(), expected.float(), rtol=4e-3, atol=4e-3)
