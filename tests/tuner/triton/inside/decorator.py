"""The decorator is a drop-in, is safe, and remembers. It runs in the interpreter."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

import tuner.triton
from nltsp import InputError
from nltsp.records.log import RecordLog
from tuner.triton.trials import tensors

SIZE = 300


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.static_assert(FAULT >= 0)
    added = tl.load(total + at, at < n) + tl.load(x + at, at < n)
    tl.store(total + at, added + FAULT * (at == n - 1), at < n)


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def row_sum(x, y, n, BLOCK: tl.constexpr):
    """Wrong where the block does not divide the row."""
    total = tl.zeros((BLOCK,), tl.float32)
    for turn in range(n // BLOCK):
        total += tl.load(x + turn * BLOCK + tl.arange(0, BLOCK))
    tl.store(y, tl.sum(total))


def grid(meta):
    return (triton.cdiv(SIZE, meta["BLOCK"]),)


def configs(*blocks, **knobs):
    return [triton.Config({"BLOCK": block, **knobs}) for block in blocks]


class Timer:
    """Gives a configuration the time that `ms` says, and launches it twice as a real one would."""

    def __init__(self, ms=lambda knobs: 1 / knobs["BLOCK"]):
        self.ms, self.timed = ms, []

    def hook(self, knobs, reset_only=False):
        self.knobs = knobs

    def __call__(self, launch, quantiles):
        launch(), launch()
        self.timed.append(self.knobs["BLOCK"])
        return [self.ms(self.knobs)] * len(quantiles)


def tuned(kernel, space, timer=None, **options):
    timer = timer or Timer()
    options = {"do_bench": timer, "pre_hook": timer.hook, "store": None} | options
    return tuner.triton.autotune(space, ["n"], **options)(kernel)


def test_it_has_what_tritons_autotuner_has():
    kernel, x = tuned(double, configs(32, 64, 128)), torch.arange(SIZE).float()
    kernel[grid](x, y := torch.empty(SIZE), SIZE)
    assert isinstance(kernel, Autotuner) and torch.equal(y, 2 * x)
    assert kernel.best_config.kwargs == {"BLOCK": 128}
    assert kernel.cache == {(SIZE, "torch.float32", "torch.float32"): kernel.best_config}
    assert kernel.configs_timings[kernel.best_config][0] == pytest.approx(1 / 128)


def test_a_key_is_tuned_once_however_its_arguments_are_passed():
    kernel = tuned(double, configs(32, 64, 128), timer := Timer())
    x, y = torch.ones(SIZE), torch.empty(SIZE)
    kernel[grid](x, y, SIZE)
    kernel[grid](x, n=SIZE, y=y)
    assert len(timer.timed) == 3


@pytest.mark.parametrize(
    "options", [{}, {"restore_value": ["total"], "pre_hook": None, "do_bench": None}]
)
def test_the_tensors_are_as_after_one_call(options):
    total = torch.ones(SIZE, 2)[:, 0].clone().requires_grad_("restore_value" not in options)
    kernel = tuned(accumulate, configs(32, 64, 128), **options)
    kernel[grid](torch.ones(SIZE), total, SIZE)
    assert torch.equal(total, torch.full((SIZE,), 2.0))


def test_a_tensor_that_is_both_input_and_output_is_not_poisoned():
    x = torch.ones(SIZE)
    tuned(double, configs(32, 64, 128))[grid](x, x[:], SIZE)
    assert torch.equal(x, torch.full((SIZE,), 2.0))


def test_memory_past_a_view_is_restored_too():
    whole = torch.ones(SIZE)
    tuned(accumulate, configs(32, 64, 128))[grid](torch.ones(SIZE), whole[:1], SIZE)
    assert torch.equal(whole, torch.full((SIZE,), 2.0))


def test_an_interrupted_tuning_leaves_the_tensors_as_they_were():
    def interrupted(launch, quantiles):
        launch()
        raise KeyboardInterrupt

    total = torch.ones(SIZE)
    with pytest.raises(KeyboardInterrupt):
        tuned(accumulate, configs(32, 64), do_bench=interrupted)[grid](total + 1, total, SIZE)
    assert torch.equal(total, torch.ones(SIZE))


def test_reset_to_zero_clears_as_tritons_does():
    total = torch.full((SIZE,), 7.0)
    kernel = tuned(
        accumulate, configs(32, 64), pre_hook=None, do_bench=None, reset_to_zero=["total"]
    )
    kernel[grid](torch.ones(SIZE), total, SIZE)
    assert torch.equal(total, torch.ones(SIZE))


@pytest.mark.parametrize("trials", [1, 3, None])
@pytest.mark.parametrize("first", [True, False])
def test_the_fastest_never_wins_if_one_element_differs(trials, first, caplog):
    wrong, right = configs(256, FAULT=1), configs(32, 64, FAULT=0)
    kernel = tuned(accumulate, wrong + right if first else right + wrong, trials=trials)
    kernel[grid](torch.ones(SIZE), total := torch.ones(SIZE), SIZE)
    assert kernel.best_config in right and torch.equal(total, torch.full((SIZE,), 2.0))
    assert trials == 1 or "another output with BLOCK=256, FAULT=1 than" in caplog.text


def test_a_fault_that_all_the_favourites_share_is_found():
    space = {"BLOCK": [16, 32, 64, 256], "num_warps": [1, 2, 4, 8], "num_stages": [1, 2, 3, 4]}
    kernel, y = tuned(row_sum, space, trials=3), torch.empty(1)
    kernel[(1,)](torch.ones(64 * 7), y, 64 * 7)
    assert y.item() == 64 * 7 and kernel.best_config.kwargs["BLOCK"] < 256


def test_a_grid_that_falls_short_is_found_though_the_memory_holds_the_right_result():
    x, kernel = torch.ones(96), tuned(double, configs(16, 32, 64))
    kernel[lambda meta: (96 // meta["BLOCK"],)](x, 2 * x, 96)
    assert kernel.best_config.kwargs == {"BLOCK": 32}


def test_of_outputs_that_all_differ_the_first_listed_wins_unless_they_may_differ():
    space = [triton.Config({"BLOCK": 32 << fault, "FAULT": fault}) for fault in range(3)]
    for compare, expected in ((True, space[0]), (False, space[2])):
        kernel = tuned(accumulate, space, compare=compare)
        kernel[grid](torch.ones(SIZE), torch.ones(SIZE), SIZE)
        assert kernel.best_config == expected


def test_a_configuration_that_does_not_compile_is_no_trial():
    kernel = tuned(accumulate, configs(256, FAULT=-1) + configs(32, 64, FAULT=0), timer := Timer())
    kernel[grid](torch.ones(SIZE), torch.ones(SIZE), SIZE)
    assert sorted(timer.timed) == [32, 64]


def not_jitted(value):
    return 2 * value


@triton.jit
def unreadable(x, total, n, BLOCK: tl.constexpr):
    """Only the interpreter lets a kernel call a plain function."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + at, not_jitted(tl.load(x + at, at < n)), at < n)


def test_an_unreadable_kernel_is_tuned_as_triton_would_with_one_line(caplog):
    kernel = tuned(unreadable, configs(16, 32, 64, 128, 256), timer := Timer())
    for size in (SIZE, SIZE - 1):
        kernel[grid](torch.ones(size), total := torch.ones(size), size)
        assert torch.equal(total, torch.full((size,), 3.0))
    assert timer.timed == [16, 32, 64, 128, 256] * 2
    (line,) = caplog.messages
    assert line.startswith("unreadable cannot be ranked") and "\n" not in line


def test_pruning_and_a_configurations_hook_are_tritons():
    seen = []
    space = [
        triton.Config({"BLOCK": b}, pre_hook=lambda a: seen.append(a["BLOCK"]))
        for b in (32, 64, 128)
    ]
    pruning = {
        "early_config_prune": lambda given, named, **_: [
            c for c in given if c.kwargs["BLOCK"] * 3 < named["n"]
        ]
    }
    kernel = tuned(double, space, prune_configs_by=pruning)
    kernel[grid](torch.ones(SIZE), torch.empty(SIZE), SIZE)
    assert set(seen) == {32, 64} and seen[-1] == 64


def test_the_store_serves_another_process(tmp_path):
    def run(space, size=SIZE):
        kernel = tuned(double, space, timer := Timer(), store=tmp_path)
        kernel[grid](torch.ones(size), torch.empty(size), size)
        return len(timer.timed), kernel.best_config.kwargs["BLOCK"]

    assert run(configs(32, 64, 128)) == (3, 128)
    source = (
        f"import runpy; names = runpy.run_path({__file__!r}); globals().update(names)\n"
        f"kernel = tuned(double, configs(32, 64, 128), timer := Timer(), store={str(tmp_path)!r})\n"
        "kernel[grid](torch.ones(SIZE), torch.empty(SIZE), SIZE)\n"
        "print(timer.timed, kernel.best_config.kwargs)"
    )
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout == "[] {'BLOCK': 128}\n", done.stderr
    assert run(configs(32, 64, 256)) == (3, 256)
    assert run(configs(32, 64, 128), SIZE - 1) == (3, 128)
    records = [r for path in tmp_path.rglob("*.jsonl") for r in RecordLog(path).read()]
    assert {r.outcome.source for r in records} == {"interpreted"} and len(records) == 12


def test_a_damaged_or_unwritable_store_stops_no_launch(tmp_path, caplog):
    def run(store):
        tuned(double, configs(32, 64), store=store)[grid](
            torch.ones(SIZE), y := torch.empty(SIZE), SIZE
        )
        assert torch.equal(y, torch.full((SIZE,), 2.0))

    run(tmp_path)
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_text(path.read_text()[:-40].replace("BLOCK", 'BLOCK\\"'))
    run(tmp_path)
    run(path)
    assert "Results are not kept" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": [{"BLOCK": []}]}, "BLOCK has no values"),
        ({"space": [32, 64]}, "32 is no configuration"),
        ({"trials": 0}, "trials=0 is impossible"),
        ({"target": "cuda:sm_9"}, "Did you mean 'sm_90'"),
        ({"restore_value": ["z"]}, "unknown argument of double 'z'"),
        ({"kernel": not_jitted}, "is not a Triton kernel"),
        ({"space": configs(32, 64, n=1)}, "n is both tuned and passed"),
        ({"space": {"num_warps": [2, 4]}}, "double lacks BLOCK"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        kernel = tuned(**{"kernel": double, "space": configs(32, 64)} | options)
        kernel[grid](torch.ones(SIZE), torch.empty(SIZE), SIZE)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(tensors, "_LARGE_BYTES", 64)
    monkeypatch.setattr(tensors, "_SMALL_BYTES", 0)


@triton.jit
def either(a, b, n, WAY: tl.constexpr, BLOCK: tl.constexpr):
    at, is_first = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) == 0
    if WAY == "branch":
        if is_first:  # noqa: SIM108
            chosen = a + at
        else:
            chosen = b + at
    elif WAY == "where":
        chosen = tl.where(is_first, a + at, b + at)
    elif WAY == "loop":
        chosen, other = a + at, b + at
        for _ in range(tl.program_id(1)):
            chosen, other = other, chosen
    else:
        chosen = a + at + tl.program_id(1) * (b.to(tl.int64) - a.to(tl.int64)) // 4
    tl.store(chosen, tl.load(chosen, at < n) + 1, at < n)


@pytest.mark.parametrize("way", ["branch", "where", "loop", "integers"])
def test_a_pointer_to_either_of_two_tensors_guards_both(way, all_are_large):
    a, b = torch.zeros(SIZE), torch.zeros(SIZE)
    tuned(either, configs(64, 128))[lambda meta: (*grid(meta), 2)](a, b, SIZE, way)
    assert torch.equal(a, torch.ones(SIZE)) and torch.equal(b, a)


def test_a_view_of_a_large_storage_may_be_a_mere_pointer(all_are_large):
    whole = torch.ones(SIZE)
    tuned(accumulate, configs(32, 64, 128))[grid](torch.ones(SIZE), whole[:1], SIZE)
    assert torch.equal(whole, torch.full((SIZE,), 2.0))


@triton.jit
def shrink(x, y, n, BLOCK: tl.constexpr, BY: tl.constexpr = 1.0, PAST: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n).to(tl.float32) * BY, at < n + PAST)


@pytest.mark.parametrize("fault", [{"BY": 0.999}, {"PAST": 4}])
def test_a_slight_fault_or_a_store_past_the_end_loses_whatever_the_inputs_type(fault):
    right, whole = configs(32, 64), torch.full((SIZE + 4,), 5.0)
    kernel = tuned(shrink, right + configs(512, **fault))
    kernel[grid](torch.ones(SIZE).half(), whole[:SIZE], SIZE)
    assert whole.tolist() == [1.0] * SIZE + [5.0] * 4


def test_a_call_that_writes_nothing_settles_nothing(tmp_path):
    x, kernel = torch.ones(SIZE), tuned(double, configs(32, 64), store=tmp_path)
    kernel[(0,)](x, torch.empty(SIZE), SIZE)
    assert not kernel.cache
    kernel[grid](x, torch.empty(SIZE), 0)
    assert not [*tmp_path.rglob("*.jsonl")]


def test_the_callers_tensors_are_freed_at_once():
    pruning = {"early_config_prune": lambda given, *_, **__: given}
    kernel = tuned(double, configs(32, 64), prune_configs_by=pruning, pre_hook=None, do_bench=None)
    alive = weakref.ref(x := torch.ones(SIZE))
    gc.disable()
    try:
        kernel[grid](x, torch.empty(SIZE), SIZE)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_threads_may_rank_at_once(caplog):
    def ranked(block):
        x = torch.empty(SIZE, device="meta")
        (config,) = tuner.triton.rank(double, configs(block), grid, x, x, SIZE, target="cuda")
        return config.kwargs["BLOCK"]

    blocks = [1 << power for power in range(1, 13)]
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(ranked, blocks)] == blocks
    assert not caplog.messages


def test_an_unknown_keyword_goes_to_tritons_own_though_ours_has_taken_its_name(monkeypatch):
    monkeypatch.setattr(triton, "autotune", tuner.triton.autotune)
    with pytest.raises(TypeError, match="nonsense"):
        triton.autotune(configs(32), ["n"], nonsense=1)


@triton.jit
def mapped(x, n, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, FUNCTION(tl.load(x + at, at < n)), at < n)


def test_an_edited_function_or_more_trials_tune_again(tmp_path):
    def timed(function, trials=2):
        kernel = tuned(
            mapped, configs(32, 64, 128), timer := Timer(), store=tmp_path, trials=trials
        )
        kernel[grid](torch.ones(SIZE), SIZE, function)
        return len(timer.timed)

    @triton.jit
    def step(x):
        return x + 1

    assert (timed(step), timed(step), timed(step, 3)) == (2, 0, 3)

    @triton.jit
    def step(x):
        return x + 2

    assert timed(step) == 2
