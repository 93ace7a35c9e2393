"""The tuner learns from its trials. Times are made up or replayed, and nothing is launched."""

import math
import os
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

import tuner.triton
from scripts.data.triton_timings import shapes_of
from tuner.triton.trials.posterior import Observation, Prediction, next_trial


@triton.jit
def scale(x, n, BLOCK: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


class Pretended:
    """A device on which the time is least at A=8, a knob that no tree shows."""

    fn = scale

    def __init__(self):
        self.timed = 0

    def run(self, *args, grid, warmup, **knobs):
        self.ms = 1 + 0.2 * abs(math.log2(knobs["A"] / 8))

    def do_bench(self, launch, quantiles):
        launch()
        self.timed += 1
        return [self.ms] * 3


def winner(space, sizes, **options):
    device = Pretended()
    kernel = tuner.triton.autotune(space, ["n"], do_bench=device.do_bench, **options)(device)
    for n in sizes:
        x = torch.empty(n, device="meta")
        kernel[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](x, n)
    return kernel.best_config.kwargs, device.timed


def test_what_is_learned_carries_to_the_next_key_and_the_next_process(tmp_path):
    space = {"BLOCK": [1024], "A": [1 << power for power in range(12)], "B": [1]}
    assert winner(space, [1 << 20], trials=1, store=None)[0]["A"] != 8
    sizes = [(1 << 20) + 1024 * at for at in range(8)]
    assert winner(space, sizes, trials=3, store=tmp_path) == ({"BLOCK": 1024, "A": 8, "B": 1}, 24)
    assert winner(space, [3 << 20], trials=1, store=tmp_path) == (
        {"BLOCK": 1024, "A": 8, "B": 1},
        1,
    )


def test_one_freak_time_does_not_turn_later_keys_away():
    def at(n, a):
        return {"n": n}, {"A": a}, 0.05 * abs(math.log2(a / 8))

    past = [
        Observation(*at(n, a), math.exp(at(n, a)[2])) for n in range(64, 84) for a in (4, 8, 16)
    ]
    past += [Observation(*at(90, a), 30.0 if a == 8 else 1.0) for a in (4, 8, 16)]
    assert next_trial([Prediction(*at(91, a)) for a in (2, 4, 8, 16, 32)], past) == 2


def test_a_space_of_a_billion_is_searched():
    space = {"BLOCK": [1 << power for power in range(1, 15)], "A": [1 << p for p in range(10)]}
    space |= {"B": range(1 << 20), "num_warps": [1, 2, 4, 8], "num_stages": [1, 2]}
    knobs, timed = winner(space, [1 << 24, 1 << 25], store=None)
    assert timed == 24 and knobs["BLOCK"] >= 256 and knobs["A"] in (4, 8, 16)


def test_after_an_overflow_nothing_as_large_is_tried():
    class Small(Pretended):
        def run(self, *args, grid, warmup, **knobs):
            self.ms = 1.0
            if knobs["BLOCK"] > 256:
                failed.append(knobs["BLOCK"])
                raise OutOfResources(2, 1, "shared memory")

    failed, device = [], Small()
    space = {"BLOCK": [64, 128, 256, 4096], "A": [1, 2, 4, 8], "B": [1, 2]}
    kernel = tuner.triton.autotune(space, ["n"], do_bench=device.do_bench, store=None)(device)
    kernel[lambda meta: ((1 << 24) // meta["BLOCK"],)](torch.empty(1 << 24, device="meta"), 1 << 24)
    assert failed == [4096] and device.timed == 7


def test_lists_may_stand_in_a_config():
    space = triton.Config({"BLOCK": [256, 1024], "A": 8, "B": 1}, num_warps=[2, 4])
    ranked = tuner.triton.rank(scale, [space], (64,), torch.empty(1 << 16), 1 << 16, target="cuda")
    assert {(c.kwargs["BLOCK"], c.num_warps) for c in ranked} == {
        (b, w) for b in (256, 1024) for w in (2, 4)
    }


@pytest.mark.parametrize(
    ("table", "trials", "least"),
    [("a100-networks", 1, 0.96), ("h100-networks", 1, 0.94), ("attention", 2, 0.97)],
)
def test_the_shipped_model_ranks_measured_kernels_that_it_was_not_trained_on(table, trials, least):
    if not (folder := os.environ.get("NLTSP_TRITON_TIMINGS")):
        pytest.skip(
            "needs the public timings: set NLTSP_TRITON_TIMINGS, as datasets/README.md says"
        )
    shapes, found = shapes_of(Path(folder), table), []
    for shape in shapes[:: len(shapes) // 150]:
        grid, arguments = shape.call()
        ranked = tuner.triton.rank(
            shape.kernel, shape.configs, grid, *arguments, target=shape.target
        )
        found.append(min(shape.latency_us) / min(map(shape.time_of, ranked[:trials])))
    assert sum(found) / len(found) >= least
