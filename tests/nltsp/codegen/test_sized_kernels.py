"""A kernel with symbolic extents is compiled once, and is right at every size."""

from collections import defaultdict

import numpy as np
import pytest

from measure.checks.compare import Expected
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.ir.sizes import value_at
from nltsp.runtime.planning import plan_of
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.support.networks import model_of, saved
from tests.support.sized_kernels import SizedKernels, fault, noise, run
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.graph.layers import layers_of
from tuner.importers.files import read_network
from tuner.session.ranges.packing import packing_of
from tuner.session.winograd.repair import with_a_repair
from tuner.session.winograd.watching import is_winograd

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 13, 14, 15, 16, 17, 29, 31, 32, 33, 47, 63, 64, 65, 70)
MAX_FLOPS = 3e7


def network(inputs, body, result="float", **weights):
    return f"({inputs}) => ({result}[] y) {{ {body} }}", weights


def convolution(channels, shape, attributes, batch="b"):
    body = f"c = Conv<{attributes}>(x, f, s) y = Relu(c)"
    return network(f"float[{batch},{channels},h,w] x", body, f=shape, s=shape[:1])


def sliced(start, body, **weights):
    cut = f"v = Slice(x, start, end, one) {body}"
    return network("float[b,n,20] x", cut, start=[start], end=[2**62], one=[1], **weights)


NETWORKS = {
    "rows": network("float[m,37] x", "p = MatMul(x, f) y = Add(p, s)", f=(37, 50), s=(50,)),
    "winograd": convolution(16, (24, 16, 3, 3), "pads=[1,1,1,1]"),
    "empty": sliced(1, "p = MatMul(v, f) y = Softmax<axis=1>(p)", f=(20, 9)),
    "product": network("float[m,k] x, float[k,n] z", "y = MatMul(x, z)"),
    "deep": network("float[b,m,600] x", "y = MatMul(x, f)", f=(600, 21)),
    "columns": network("float[19,n] x", "y = MatMul(f, x)", f=(23, 19)),
    "attention": network(
        "float[b,m,2,12] q, float[b,n,2,12] k, float[b,n,2,12] v, float[b,1,1,n] mask",
        """a = Transpose<perm=[0,2,1,3]>(q) t = Transpose<perm=[0,2,3,1]>(k) s = MatMul(a, t)
        u = Add(s, mask) p = Softmax(u) w = Transpose<perm=[0,2,1,3]>(v) o = MatMul(p, w)
        y = Transpose<perm=[0,2,1,3]>(o)""",
    ),
    "softmax": network("float[b,m,n] x", "s = Softmax(x) y = LogSoftmax<axis=1>(s)"),
    "norm": network("float[b,m,40] x", "y = LayerNormalization(x, g, s)", g=(40,), s=(40,)),
    "open norm": network("float[b,3,n] x", "y = InstanceNormalization(x, g, s)", g=(3,), s=(3,)),
    "argmax": network("float[m,n] x", "y = ArgMax<axis=1>(x)", "int64"),
    "argmin down": network("float[m,n] x", "y = ArgMin<axis=0>(x)", "int64"),
    "total": network("float[m,n] x", "a = Abs(x) y = ReduceMean(a)"),
    "stem": convolution(3, (10, 3, 5, 5), "pads=[2,2,2,2], strides=[2,2]"),
    "unpadded": convolution(16, (16, 16, 3, 3), "dilations=[1,1]", batch=1),
    "pointwise": convolution(20, (12, 20, 1, 1), "strides=[2,2]"),
    "grouped": convolution(6, (10, 3, 3, 2), "pads=[2,0,1,1], dilations=[2,1], group=2"),
    "depthwise": convolution(20, (20, 1, 3, 3), "pads=[1,1,1,1], group=20"),
    "transposed": network(
        "float[1,4,h,w] x", "y = ConvTranspose<strides=[2,2]>(x, f)", f=(4, 6, 3, 3)
    ),
    "pools": network(
        "float[b,5,h,w] x",
        """p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)
        a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(p) y = GlobalAveragePool(a)""",
    ),
    "concat": network("float[b,m] x, float[b,n] z", "y = Concat<axis=1>(x, z, x)"),
    "pad": network("float[m,n] x", "y = Pad(x, pads)", pads=[1, 3, 2, 18]),
    "reflect": network("float[m,n] x", 'y = Pad<mode="edge">(x, pads)', pads=[1, 3, 0, 2]),
    "transpose": network("float[b,m,n] x", "y = Transpose<perm=[2,0,1]>(x)"),
    "embedding": network("int64[b,n] x", "e = Gather(f, x) y = Tanh(e)", f=(9, 21)),
    "lookup": network("int32[b,n] x, float[m] z", "e = Gather(z, x) y = Exp(e)"),
    "integers": network(
        "int32[m,n] x, int32[n] z", "a = Add(z, two) d = Div(x, a) y = Mul(d, a)", "int32",
        two=np.int32(2),
    ),
    "bytes": network("uint8[m,n] x, uint8[m,1] z", "y = Sub(x, z)", "uint8"),
    "bool": network(
        "float[m,n] x, bool[n] z", "a = Less(x, zero) y = Xor(a, z)", "bool", zero=0.0
    ),
    "where": network("bool[m,n] c, float[n] x, float[m,n] z", "y = Where(c, x, z)"),
    "float16": network("float16[m,n] x, float16[n] z", "a = Mul(x, z) y = Sigmoid(a)", "float16"),
    "half product": network("float16[m,k] x, float16[k,n] z", "y = MatMul(x, z)", "float16"),
    "bfloat16": network(
        "float[m,n] x, float[n] z",
        "a = Cast<to=16>(x) b = Cast<to=16>(z) c = Mul(a, b) y = Add(c, a)",
        "bfloat16",
    ),
    "double": network("double[m,k] x, double[k,n] z", "y = MatMul(x, z)", "double"),
    "empty sum": sliced(2, "t = Transpose<perm=[0,2,1]>(v) y = MatMul(t, v)"),
    "last rows": sliced(-3, "t = Transpose<perm=[0,2,1]>(v) y = Softmax(t)"),
}  # fmt: skip
USUAL = [*NETWORKS][:3]


@pytest.fixture(scope="module")
def kernels(compiler, tmp_path_factory):
    return SizedKernels(tmp_path_factory.mktemp("kernels"))


def layers(name):
    """The network's distinct layers that depend on sizes, and its ranges."""
    text, weights = NETWORKS[name]
    model = model_of(text, **weights)
    names = {d.dim_param for x in model.graph.input for d in x.type.tensor_type.shape.dim} - {""}
    original = read_network(saved(model), dict.fromkeys(names, "1..70"), None, 0, 1)
    found = {layer.task.spec: layer for layer in layers_of(original.graph) if layer.sizes}
    return [*found.values()], original.graph.ranges


def sized(layer, ranges, rng, count):
    """The layer's task at the least and the greatest of each size, and at random ones."""
    found, names = [], ranges.names
    ends = [dict.fromkeys(names, size) for size in (1, 2, 3)]
    ends += [dict.fromkeys(names, 3) | {name: 70} for name in names]
    while len(found) < count:
        point = ends.pop(0) if ends else {name: int(rng.choice(SIZES)) for name in names}
        flops = value_at(value_at(layer.task.problem.flops, layer.sizes), point)
        if ranges.allows(point) and flops < MAX_FLOPS:
            found.append(layer.at(point).task)
    return found


def case(task, rng, spoilt=False):
    inputs = noise(task.problem, rng)
    if spoilt:
        inputs[0].flat[inputs[0].size // 2] = np.inf
    if not all(tensor.size for tensor in task.problem.outputs):
        return task.problem, inputs, [Expected(tensor.empty()) for tensor in task.problem.outputs]
    return task.problem, inputs, task.problem.reference(inputs)


def drawn(sketch, rng):
    rows = population(sketch, rng, 1, lots=200).tolist()
    return Candidate(sketch, tuple(rows[0])) if rows else sketch.default


def check_sketches(kernels, name, seed, most):
    rng = np.random.default_rng([seed, *name.encode()])
    found, ranges = layers(name)
    for layer in found:
        target = resolve_target(f"cpu:{rng.choice(runnable_chips())}", 2)
        tasks = sized(layer, ranges, rng, 14)
        cases = [case(task, rng) for task in tasks]
        sketches = with_a_repair(Space.of(tasks[-1], target)).sketches
        # The last sketches are Winograd's, if any are.
        for at in [len(sketches) - 1, *rng.permutation(len(sketches) - 1)][:most]:
            candidate = drawn(sketches[at], rng)
            library = kernels.build(candidate.program, target)
            spoilt = [case(t, rng, True) for t in tasks[-2:] if is_winograd(candidate.sketch)]
            for problem, inputs, expected in cases + spoilt:
                where = layer.task.spec, target.chip, candidate.sketch.name, candidate.values
                print(*where, problem.point)  # A kernel that touches a guard page ends the run.
                for at_the_end in (True, False):
                    outputs = run(library, problem, inputs, at_the_end)
                    assert not fault(problem, outputs, expected), (*where, problem.point)


@pytest.mark.parametrize("name", USUAL)
def test_some_sketches_are_right_at_every_size(kernels, name):
    check_sketches(kernels, name, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_every_sketch_is_right_at_every_size(kernels, name):
    check_sketches(kernels, name, 1, None)


def test_a_private_buffer_may_outgrow_the_stack(kernels):
    (layer,), _ = layers("product")
    target, rng = resolve_target("cpu", 2), np.random.default_rng(0)
    tasks = [layer.at({"m": 9, "k": k, "n": 40}).task for k in (5, 150_001, 70)]
    sketches = Space.of(tasks[0], target).sketches
    program = next(s for s in sketches if s.name.endswith("columns/packed_columns")).default.program
    assert plan_of(program).at(dict(tasks[1].problem.point)).stack_bytes > 8 << 20
    library = kernels.build(program, target)
    for problem, inputs, expected in (case(task, rng) for task in tasks):
        assert not fault(problem, run(library, problem, inputs, True), expected)


@pytest.mark.parametrize(
    ("name", "count"),
    [("rows", 1)]
    + [pytest.param(n, 4, marks=pytest.mark.slow) for n in ("deep", "winograd", "columns", "stem")],
)
def test_programs_that_pack_alike_read_each_others_weights(kernels, name, count):
    target, rng = resolve_target("cpu", 2), np.random.default_rng(0)
    found, ranges = layers(name)
    task = sized(next(k for k in found if k.weights), ranges, rng, 9)[-1]
    alike, (problem, inputs, expected) = defaultdict(dict), case(task, rng)
    for sketch in Space.of(task, target).sketches:
        for candidate in (drawn(sketch, rng) for _ in range(8)):
            alike[packing_of(candidate)][sketch.name] = candidate.program
    for programs in alike.values():
        assert len({(p.setup, plan_of(p).weights) for p in programs.values()}) == 1
    shared = [[*each.values()] for packing, each in alike.items() if packing and len(each) > 1]
    assert shared
    for first, *_, last in shared[:count]:
        reader, packer = (kernels.build(program, target) for program in (first, last))
        assert not fault(problem, run(reader, problem, inputs, True, packer), expected)
