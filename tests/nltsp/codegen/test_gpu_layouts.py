"""What running a kernel on a CPU cannot show: its lanes' layouts, and its use of the banks."""

import itertools
import re
from collections import defaultdict

import numpy as np
import pytest

from nltsp.codegen.gpu.headers import headers
from nltsp.codegen.gpu.indices import simplified
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import THREADS, LoopKind, stores
from nltsp.ir.values.queries import loads
from nltsp.schedule.sketch import Candidate, NestSketch
from scripts.data.sampling import population
from tests.support.gpus import gpu_space

PRODUCTS = [
    "matmul:m=200,n=136,k=264",
    "conv2d_grad_input:h=14,w=14,ci=64,co=72",
    "conv2d_grad_weight:h=14,w=14,ci=64,co=72",
    "conv2d:h=14,w=14,ci=3,co=50,layout=nchw",
]


def mma(a, b):
    """PTX ISA, "Matrix Fragments for mma.m16n8k16", and for m16n8k32 in bytes. By [lane, i]."""
    word = b.shape[1] // 2  # elements
    left, right, result = np.zeros((16, 8 * word)), np.zeros((8 * word, 8)), np.zeros((32, 4))
    for lane in range(32):
        group, member = lane >> 2, lane % 4
        for i in range(4 * word):
            row = group + 8 * (i // word % 2)
            left[row, member * word + i % word + 4 * word * (i >= 2 * word)] = a[lane, i]
        for i in range(2 * word):
            right[member * word + i % word + 4 * word * (i >= word), group] = b[lane, i]
    for lane, i in np.ndindex(result.shape):
        result[lane, i] = (left @ right)[(lane >> 2) + 8 * (i >= 2), lane % 4 * 2 + (i & 1)]
    return result


def mfma(a, b):
    """AMD's CDNA instruction set, "Matrix fused-multiply-add", for 16 × 16 results."""
    own = a.shape[1]
    left, right, result = np.zeros((16, 4 * own)), np.zeros((4 * own, 16)), np.zeros((64, 4))
    for side, k in np.ndindex(left.shape):
        left[side, k], right[k, side] = (each[side + 16 * (k // own), k % own] for each in (a, b))
    for i, j in np.ndindex(16, 16):
        result[j + 16 * (i // 4), i % 4] = (left @ right)[i, j]
    return result


def as_ptx_is_given_them(a):
    header, _ = headers("cuda")
    order = [int(number) for number in re.findall(r'"r"\(a(\d)\)', header)]
    return a.reshape(32, 4, -1)[:, order].reshape(32, -1)


@pytest.mark.parametrize(
    "spec", [*(f"{each},dtype=float16" for each in PRODUCTS[:3]), f"{PRODUCTS[0]},dtype=int8"]
)
@pytest.mark.parametrize("chip", ["sm_80", "gfx90a"])
def test_the_vendors_layouts_compute_what_the_nest_says(chip, spec):
    rng, sketch = np.random.default_rng(0), gpu_space(spec, chip).sketches[0]
    for row in population(sketch, rng, 3).tolist():
        program, lanes = Candidate(sketch, tuple(row)).program, 32 if chip == "sm_80" else 64
        path, store = next(found for found in stores(program.body) if found[1].combine)
        threads = [loop for loop in path if loop.binding == THREADS]
        inner = [loop for loop in path if loop.kind is LoopKind.TENSOR]
        at = {loop.var: rng.integers(int(loop.extent)) for loop in path}
        grid = np.indices([int(loop.extent) for loop in threads + inner])
        at |= {loop.var: steps for loop, steps in zip(threads + inner, grid, strict=True)}
        accesses = [store.write, *loads(store.value)]
        places = [tuple(index.evaluate(dict(at)) for index in x.index) for x in accesses]
        meant, a, b = (rng.normal(size=[*map(int, x.buffer.shape)]) for x in accesses)
        meant[:] = 0
        np.add.at(meant, places[0], a[places[1]] * b[places[2]])
        # A thread passes its own registers, in the order of the instruction's loops.
        own = [list(dict.fromkeys(registers.ravel())) for _, registers in places]
        for warp in (slice(first, first + lanes) for first in range(0, len(a), lanes)):
            left, right = a[warp][:, own[1]], b[warp][:, own[2]]
            done = mma(as_ptx_is_given_them(left), right) if lanes == 32 else mfma(left, right)
            np.testing.assert_allclose(done, meant[warp][:, own[0]])


# The lanes that ds_read_b128 serves together, as AMD lists them for the MI300.
AMD_ORDER = [
    half + first + lane
    for half in (0, 32)
    for first in (0, 20, 4, 16, 8, 28, 12, 24)
    for lane in range(4)
]


def brute_force(path, load, is_amd_read=False):
    """Over every iteration and every warp, word by word."""
    threads = [loop for loop in path if loop.binding == THREADS]
    others = [f for f in path if f.var in load.address.names and f not in threads]
    size = DType(load.dtype).item_bytes * (
        int(others.pop().extent) if path[-1].kind is LoopKind.VECTOR else 1
    )
    grid = np.indices([int(loop.extent) for loop in threads]).reshape(len(threads), -1)
    worst, together = 0, min(128 // size, 32)
    for steps in itertools.product(*(range(min(int(loop.extent), 9)) for loop in others)):
        at = {loop.var: 0 for loop in path}
        at |= {
            loop.var: value for loop, value in zip(others + threads, [*steps, *grid], strict=True)
        }
        starts = load.address.evaluate(at) * DType(load.dtype).item_bytes + 0 * grid[0]
        starts = starts.reshape(-1, 64)[:, AMD_ORDER] if is_amd_read and size == 16 else starts
        for served in starts.reshape(-1, together).tolist():
            banks = defaultdict(set)
            for word in (byte // 4 for start in served for byte in range(start, start + size, 4)):
                banks[word % 32].add(word)
            worst = max(worst, *(len(words) - 1 for words in banks.values()))
    return worst


@pytest.mark.parametrize("skewed", [True, False])
@pytest.mark.parametrize(
    ("chip", "dtype"),
    [("sm_80", "float32"), ("sm_80", "float16"), ("gfx90a", "float16"), ("gfx906", "float16")],
)
@pytest.mark.sweep
def test_conflicts_are_counted_as_by_brute_force(chip, dtype, skewed, monkeypatch):
    if not skewed:
        monkeypatch.setattr("tuner.backends.gpu.staging.Staged._skew", 0)
    rng, seen = np.random.default_rng(0), set()
    for spec in PRODUCTS:
        sketch = gpu_space(f"{spec},dtype={dtype}", chip).sketches[0]
        rows = np.stack([rng.choice(hole.choices, 400) for hole in sketch.holes], axis=1)
        rows = rows[NestSketch.legal(sketch, rows)][:3]
        for row, *counts in zip(rows.tolist(), *sketch.conflicts(rows), strict=True):
            found = list(stores((candidate := Candidate(sketch, tuple(row))).program.body))
            reads = [(p, x) for p, s in found for x in loads(s.value) if x.buffer.scope == "shared"]
            reads = [(*each, chip.startswith("gfx")) for each in reads]
            writes = [(p, s.write) for p, s in found if s.write.buffer.scope == "shared"]
            assert counts == [max(itertools.starmap(brute_force, each)) for each in (reads, writes)]
            assert (candidate.excess() is None) == (counts == [0, 0])
            seen.add(counts[0] > 0)
    assert (not skewed) in seen


@pytest.mark.parametrize("seed", range(4))
def test_a_simplified_index_has_the_same_values(seed):
    rng = np.random.default_rng(seed)

    def drawn(depth):
        terms = [Index.of(name) * int(rng.choice([-4, -1, 0, 0, 1, 2, 8, 24])) for name in "abc"]
        total = sum(terms, Index.of(int(rng.integers(-9, 9))))
        if depth:
            inner, divisor = drawn(depth - 1), int(rng.choice([2, 3, 8, 12, 64]))
            total += (inner // divisor if rng.random() < 0.5 else inner % divisor) * 4
        return total

    for _ in range(150):
        index, sizes = drawn(3), rng.choice([1, 2, 4, 7], 3)
        plain = simplified(index, {n: Index.of(s) for n, s in zip("abc", sizes, strict=True)})
        at = dict(zip("abc", np.indices(sizes), strict=True))
        assert np.all(plain.evaluate(dict(at)) == index.evaluate(dict(at))), index
