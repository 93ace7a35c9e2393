"""A launch is read as the tree that it stands for. Nothing here is interpreted."""

import pytest
import torch
import triton
import triton.language as tl

import tuner.triton
from nltsp.ir.nest import LoopKind
from scripts.bench.triton.kernels import cases
from tuner.triton.reading.frontend import installed_backends
from tuner.triton.reading.frontends import OwnFrontEnd
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.reading.reader import KernelReader
from tuner.triton.space import ConfigSpace

IS_ASCEND = "ascend" in installed_backends()


class Counting(OwnFrontEnd):
    def __init__(self):
        super().__init__(installed_backends()[0])
        self.made = 0

    def first_irs(self, function, requests):
        self.made += len(requests)
        return super().first_irs(function, requests)


def read(kernel, grid, *args, reader=None, stages=3, **knobs):
    call = KernelCall(UserKernel(kernel), grid, args, {})
    launch = call.launch(triton.Config(knobs, num_stages=stages))
    (reading,) = (reader or KernelReader(Counting())).read(call, [launch])
    return reading


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def accesses(reading, name):
    return [a for s in reading.tree.statements for a in s.accesses if a.buffer == name]


def turns(reading):
    return [loop.extent for loop in reading.tree.loops if loop.kind is LoopKind.SERIAL]


@triton.jit
def product(a, b, c, n, k, P: tl.constexpr, Q: tl.constexpr, R: tl.constexpr):
    rows, columns = tl.program_id(1) * P + tl.arange(0, P), tl.program_id(0) * Q + tl.arange(0, Q)
    depth, total = tl.arange(0, R), tl.zeros((P, Q), tl.float32)
    a += rows[:, None] * k + depth[None, :]
    for start in range(0, k, R):
        total += tl.dot(tl.load(a), tl.load(b + (start + depth)[:, None] * n + columns[None, :]))
        a += R
    tl.store(c + rows[:, None] * n + columns[None, :], tl.exp(total).to(tl.float16))


def test_a_product_has_its_grid_loop_tiles_and_strides():
    arrays = empty(512, 1024), empty(1024, 256), empty(512, 256)
    reading = read(product, (4, 4), *arrays, 256, 1024, P=128, Q=64, R=32)
    assert str(reading.tree).splitlines()[5:] == [
        "blockIdx.y y 4",
        "  blockIdx.x x 4",
        "    for i1 32",
        "      vector d0 128, d1 32",
        "        %0[d0, d1] = a[y, d0, i1, d1]",
        "      vector d0 32, d1 64",
        "        %1[d0, d1] = b[i1, d0, x, d1]",
        "      tensor d0 128, d1 64, d2 32",
        "        %2[d0, d1] += %0[d0, d2] * %1[d2, d1]",
        "    vector d0 128, d1 64",
        "      %3[d0, d1] = f()",
        "    vector d0 128, d1 64",
        "      c[y, d0, x, d1] = %4[d0, d1]",
    ]
    assert accesses(reading, "a")[0].strides == (128 * 1024, 0, 32, 1024, 1)
    assert accesses(reading, "b")[0].strides == (0, 64, 32 * 256, 256, 1)
    assert (accesses(reading, "%0")[0].scope, accesses(reading, "%0")[0].size) == (
        "shared",
        3 * 128 * 32,
    )
    options = {each.name: each.value for each in reading.tree.options}
    assert (options["held_bytes"], options["staged_bytes"]) == (4 * 128 * 64, 2 * 192 * 32)
    assert (reading.use.read, reading.use.written) == ({"a", "b"}, {"c"})


@triton.jit
def copy(x, y, n, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, tl.arange(0, BLOCK) < n))


@pytest.mark.parametrize(
    ("n", "stride", "offset", "vector"),
    [(1024, 1024, 0, 8), (1000, 1024, 0, 1), (1024, 1032, 0, 1), (1024, 1024, 1, 1)],
)
def test_vectors_are_what_the_compiler_can_prove(n, stride, offset, vector):
    reading = read(copy, (8,), empty(9000)[offset:], empty(9000), n, stride, BLOCK=1024)
    assert accesses(reading, "x")[0].vector == vector


@triton.jit
def ragged(x, y, z, lengths, BLOCK: tl.constexpr):
    length = tl.load(lengths + tl.program_id(0))
    if length < 0:
        tl.store(z, 0.0)
        return
    done, total = 0, tl.zeros((BLOCK,), tl.float16)
    while done < length:
        total += tl.load(x + done + tl.arange(0, BLOCK))
        done += BLOCK
    tl.store(y + tl.arange(0, BLOCK), total)


def test_a_length_that_is_data_is_read_and_a_branch_that_is_not_taken_still_counts():
    arrays, lengths = [empty(4096)] * 3, torch.full((8,), 1000, dtype=torch.int32)
    reading = read(ragged, (8,), *arrays, lengths, BLOCK=64)
    assert turns(reading) == [16] and reading.use.written == {"y", "z"}
    assert accesses(reading, "x")[0].strides == (0, 64, 1)
    unknown = [read(ragged, (8,), *arrays, lengths.to("meta"), BLOCK=b) for b in (64, 128)]
    assert turns(unknown[0])[0] == 2 * turns(unknown[1])[0]


@triton.jit
def through_data(pointers, BLOCK: tl.constexpr):
    tl.store(tl.load(pointers).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK), 1.0)


def test_a_pointer_that_is_data_may_reach_any_tensor():
    assert read(through_data, (1,), empty(1, dtype=torch.int64), BLOCK=16).use.written == {None}


@triton.jit
def fixed(x, N: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        if N % BLOCK == 0:
            tl.store(x + at, 1.0)
        else:
            tl.store(x + at, 1.0, at < N)


def test_a_new_key_needs_no_new_ir_even_if_its_sizes_are_compiled_in():
    reader = KernelReader(frontend := Counting())
    read(fixed, (1,), empty(4096), 4096, BLOCK=64, reader=reader)
    made, reading = frontend.made, read(fixed, (1,), empty(1000), 1000, BLOCK=64, reader=reader)
    (store,) = reading.tree.statements
    assert (frontend.made, turns(reading), store.guarded, store.accesses[0].vector) == (
        made,
        [16],
        True,
        8,
    )


@triton.jit
def talkative(x, BLOCK: tl.constexpr):
    tl.device_print('} %x = loc("a") // {', tl.program_id(0))
    tl.store(x + tl.arange(0, BLOCK), 1.0)


def test_text_in_a_kernel_stays_text():
    assert read(talkative, (1,), empty(16), BLOCK=16).use.written == {"x"}


@pytest.mark.parametrize("name", cases())
def test_every_kind_of_kernel_is_read_at_a_real_size(name):
    case = cases()[name]
    call, config = case.large(), ConfigSpace(case.space).whole()[0]
    call = KernelCall(UserKernel(case.kernel), call.grid, call.args, call.kwargs)
    (reading,) = KernelReader(Counting()).read(call, [call.launch(config)])
    assert reading.use.read and None not in reading.use.read
    assert len(reading.use.written) == len(case.large().results)
    multiplies = any(len(each.accesses) == 4 for each in reading.tree.statements)
    assert multiplies == ("tl.dot(" in call.kernel.function.src or "attention" in name)


@pytest.mark.skipif(IS_ASCEND, reason="it needs NVIDIA's compiler")
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"])
def test_rank_drops_what_cannot_fit_and_puts_the_absurd_last(target):
    def config(p, q, r, warps=4, stages=2):
        return triton.Config({"P": p, "Q": q, "R": r}, num_warps=warps, num_stages=stages)

    tiny, good, spilling = config(16, 16, 16), config(128, 128, 32), config(256, 256, 16, warps=1)
    configs = [tiny, config(256, 256, 256, 8, 4), spilling, config(64, 64, 32, warps=64), good]
    arguments = *[empty(4096, 4096)] * 3, 4096, 4096

    def grid(meta):
        return 4096 // meta["Q"], 4096 // meta["P"]

    with torch.device("meta"), torch.autocast("cpu"):
        ranked = tuner.triton.rank(product, configs, grid, *arguments, target=target)
    assert ranked[0] is good and set(ranked) == {good, tiny, spilling}


@triton.jit
def described(source, pair, BLOCK: tl.constexpr):
    target, scale = pair
    rows = tl.program_id(0) * BLOCK
    tl.store(target + rows + tl.arange(0, BLOCK), tl.sum(source.load([rows, 0]), 1) * scale)


@pytest.mark.skipif(IS_ASCEND, reason="triton-ascend has neither")
def test_a_hosts_descriptor_and_a_tuple_are_read_and_a_hook_touches_no_real_tensor():
    from triton.tools.tensor_descriptor import TensorDescriptor

    def hook(named):
        named["source"].block_shape = [named["BLOCK"], 64]

    source, y = TensorDescriptor.from_tensor(torch.ones(256, 64), [1, 64]), torch.ones(256)
    call = KernelCall(UserKernel(described), (8,), (source, (y, 2.0)), {})
    launch = call.launch(triton.Config({"BLOCK": 32}, pre_hook=hook))
    (reading,) = KernelReader(Counting()).read(call, [launch])
    assert accesses(reading, "source")[0].strides == (32 * 64, 64, 1)
    assert reading.use.written == {"pair.0"} and source.block_shape == [1, 64]


@triton.jit
def sorting(target, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.sort(tl.load(target + at)))


@pytest.mark.skipif(IS_ASCEND, reason="its sort is one operation")
def test_a_block_of_many_dimensions_and_a_parameter_named_target_are_read(caplog):
    configs = [triton.Config({"BLOCK": 1024})]
    assert (
        tuner.triton.rank(sorting, configs, (1,), target=empty(1024, dtype=torch.int32)) == configs
    )
    assert not caplog.messages
