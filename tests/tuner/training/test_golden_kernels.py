"""The default Triton source of some small steps stays as it is, unless a change means otherwise."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from nltsp.codegen.triton.source import launch_of
from nltsp.ir.chips.ascend import ascend_target
from tests.support.random_steps import CORES, Passes, Step, forward_kernels
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.lowering import lower
from tuner.training.recording.update import capture_update

TARGET = ascend_target()


def both_passes(function):
    return [call.plain for call in Passes(Step(function)).calls()]


def adamw():
    parameter, free = nn.Parameter(torch.zeros(300, 200).bfloat16()), itertools.count()
    update = capture_update(torch.optim.AdamW([parameter]), [parameter], free)
    decomposer = Decomposer(free)
    primitives = [each for op in update.graph.ops for each in decomposer.primitives(op)]
    return [each.plain for each in lower(primitives, update.results[0], CORES, free).kernels]


STEPS = {
    "chain": lambda: forward_kernels(
        lambda d: [
            y := functional.silu(d.floats(300, 200) * d.floats(200)).clamp(max=3).half(),
            (y > 0) & d.truths(300, 1),
        ]
    ),
    "layer_norm": lambda: both_passes(
        lambda d: functional.layer_norm(d.floats(330, 96), [96], d.floats(96), d.floats(96))
    ),
    "epilogue": lambda: forward_kernels(
        lambda d: functional.gelu(
            functional.linear(d.floats(200, 320), d.floats(384, 320), d.floats(384))
        )
    ),
    "softmax": lambda: both_passes(lambda d: d.floats(6, 40, 40).tril().softmax(-1)),
    "long_softmax": lambda: forward_kernels(lambda d: d.floats(2, 50_021).log_softmax(-1)),
    "adamw": adamw,
}


@pytest.mark.parametrize("name", STEPS)
def test_the_default_kernels_of_a_step_print_as_before(name, golden):
    texts = []
    for kernel in STEPS[name]():
        default = kernel.sketches(TARGET)[0].default
        source = launch_of(default.program.body, default.program, TARGET, "part").text
        texts.append(f"# {default.sketch.name} {default.decisions}\n{source}")
    golden.check(f"training/{name}", "\n\n".join(texts))
