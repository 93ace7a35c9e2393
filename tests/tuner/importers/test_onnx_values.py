"""Small ONNX files, each with a value that is easy to get wrong, run as compiled kernels."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

import tuner
from nltsp import InputError
from tests.support.graphs import Compiler
from tests.support.networks import model_of, part_of, saved
from tests.support.runs import normal
from tuner.importers.files import read_network

NAN, INF = np.nan, np.inf
TYPES = {"float32": "float", "float64": "double"}


@pytest.fixture(scope="module")
def build(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


def floats(numbers):
    return np.array(numbers, "float32")


def read(body, *inputs, opset=18, outputs="y", **weights):
    """The inputs are named x and z."""
    typed = [
        f"{TYPES.get(x.dtype.name, x.dtype.name)}{list(x.shape)} {name}"
        for x, name in zip(inputs, "xz", strict=False)
    ]
    model = model_of(f"({', '.join(typed)}) => (float[] y) {{ {body} }}", opset, **weights)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return read_network(saved(model), None, None, 0, 1)


@pytest.fixture
def gives(build):
    def check(right, body, *inputs, **options):
        """The original must give it too, or the check would refuse a right network."""
        original = read(body, *inputs, **options)
        for run in (build(original.graph), original.run):
            results = np.squeeze([y.astype("f8") for y in run(*inputs)])
            np.testing.assert_allclose(results, np.squeeze(right), rtol=1e-3)

    return check


def test_nodes_that_differ_only_in_a_constant(gives):
    body, x = "y = Div(x, a) w = Div(x, b)", floats([2, 6])
    gives([[1, 3], [-1, -3]], body, x, outputs="yw", a=2.0, b=-2.0)
    body, x = "y = Equal(x, a) w = Equal(x, b)", np.array([3, -1, -2])
    gives([[0, 1, 0], [0, 0, 1]], body, x, outputs="yw", a=-1, b=-2)


@pytest.mark.parametrize(
    "body",
    [
        "y = InstanceNormalization(x, a, b)",
        "y = GroupNormalization<num_groups=1>(x, a, b)",
        "y = LayerNormalization(x, a, b)",
        "y = MeanVarianceNormalization<axes=[2]>(x)",
    ],
)
def test_a_norm_of_large_numbers(body, build):
    x = floats([[[80000, 80001, 80002, 80003]]])
    (y,) = build(read(body, x, opset=21, a=[1.0], b=[0.0]).graph)(x)
    np.testing.assert_allclose(y.ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], rtol=1e-3)


@pytest.mark.parametrize(
    "call", ["GlobalAveragePool", "ReduceMean", "AveragePool<kernel_shape=[56,56]>"]
)
def test_halves_are_summed_in_float32(call, gives):
    gives(25, f"y = {call}(x)", np.full((1, 1, 56, 56), 25, "float16"))


@pytest.mark.parametrize(
    ("call", "right"),
    [
        ("Relu(x)", [NAN, 0, 2, 0]),
        ("Clip(x, low, high)", [NAN, -1, 1, -1]),
        ("Sign(x)", [NAN, -1, 1, -1]),
        ("Max(x, low)", [NAN, -1, 2, -1]),
        ("ReduceMax(x)", NAN),
        ("ReduceMin(x)", NAN),
        ("GlobalMaxPool(x)", NAN),
        ("MaxPool<kernel_shape=[2]>(x)", [NAN, 2, 2]),
        ("MaxPool<kernel_shape=[1]>(x)", [NAN, -3, 2, -INF]),
        ("ArgMax<axis=2>(x)", 0),
    ],
)
def test_a_nan_is_kept(call, right, gives):
    gives(right, f"y = {call}", floats([[[NAN, -3, 2, -INF]]]), low=-1.0, high=1.0)


def test_rows_of_minus_infinity_and_ties(gives):
    x = floats([[[-INF, -INF, -INF], [1, 5, 5]]])
    gives([0, 1], "y = ArgMax<axis=2>(x)", x)
    gives([2, 2], "y = ArgMax<axis=2, select_last_index=1>(x)", x)
    gives([[-INF, -INF], [5, 5]], "y = MaxPool<kernel_shape=[2]>(x)", x)


@pytest.mark.parametrize("opset", [13, 18, onnx.defs.onnx_opset_version()])
def test_a_sum_of_powers_does_not_overflow(opset, gives):
    gives(1000 + np.log(2), "y = ReduceLogSumExp(x)", floats([1000, 1000]), opset=opset)


def test_a_constant_is_rounded_to_even(gives):
    gives([2, 4, -2], "r = Round(a) y = Add(x, r)", floats([0, 0, 0]), a=[2.5, 3.5, -2.5])


def test_resize_means_what_it_did_in_its_opset(gives):
    x, body = floats([[[[0, 2, 4]]]]), 'y = Resize<mode="linear">(x, {}s)'
    gives([0, 1, 2, 3, 4, 4], body.format(""), x, opset=10, s=[1.0, 1, 1, 2])
    gives([0, 0.5, 1.5, 2.5, 3.5, 4], body.format('"", '), x, opset=13, s=[1.0, 1, 1, 2])


def test_resize_by_two_and_a_half(gives):
    x, rows = np.arange(9, dtype="f").reshape(1, 1, 3, 3), np.array([0, 0, 0, 1, 1, 2, 2])
    gives(3 * rows[:, None] + rows, 'y = Resize(x, "", s)', x, s=[1, 1, 2.5, 2.5])
    rows = np.array([0, 0.1, 0.5, 0.9, 1.3, 1.7, 2])
    gives(3 * rows[:, None] + rows, 'y = Resize<mode="linear">(x, "", s)', x, s=[1, 1, 2.5, 2.5])


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 28, reason="pip install --upgrade onnx")
def test_space_to_depth_in_both_orders(gives):
    x, body = (
        np.arange(8, dtype="f").reshape(1, 2, 2, 2),
        'y = SpaceToDepth<blocksize=2, mode="{}">(x)',
    )
    gives(range(8), body.format("CRD"), x, opset=28)
    gives([0, 4, 1, 5, 2, 6, 3, 7], body.format("DCR"), x, opset=28)


def test_integers_divide_as_specified_and_never_by_zero(gives, build):
    x, z = np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])
    gives([1, 1, -1, -1], "y = Mod(x, z)", x, z)
    gives([1, -1, 1, -1], "y = Mod<fmod=1>(x, z)", x, z)
    gives([3, -3, -3, 3], "y = Div(x, z)", x, z)
    for operator in ("Mod", "Div"):
        with pytest.raises(InputError, match="'y' got an integer divisor of zero"):
            build(read(f"y = {operator}(x, z)", x, z).graph)(x, z * 0)


@pytest.mark.parametrize(
    "call",
    [
        "Gather(x, z)",
        "GatherElements<axis=1>(x, i)",
        "GatherND(x, i)",
        "SoftmaxCrossEntropyLoss(x, z)",
    ],
)
@pytest.mark.parametrize("index", [99, -7, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(call, index, build):
    x, z = normal(2, 6), np.array([1, 0])
    network = build(read(f"i = Unsqueeze(z, a) y = {call}", x, z, a=[1]).graph)
    assert np.isfinite(network(x, z)[0]).all()
    with pytest.raises(InputError, match="'y' got an index outside"):
        network(x, np.array([1, index]))


def test_a_constant_condition_picks_its_branch(gives):
    branches = "then_branch=a () => (float[] p) { p = Neg(x) }, "
    branches += "else_branch=b () => (float[] q) { q = Det(x) }"
    gives([-1, -2], f"n = Size(x) c = Equal(n, two) y = If<{branches}>(c)", floats([1, 2]), two=2)


def test_any_operator_is_computed_on_constants(gives):
    body = "v, i = TopK(a, k) n = NonZero(v) s = Cast<to=1>(n) t = Add(v, s) y = Add(x, t)"
    gives([9, 6], body, floats([0, 0]), a=[5.0, 1, 9], k=[2])


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("shape", "k"), [((2, 300, 3), 64), ((5, 7, 1), 7), ((1, 40, 2), 1)])
def test_top_k_is_a_stable_sort_with_nan_greatest(gives, largest, shape, k):
    x = np.rint(3 * normal(*shape))
    x[:, 5], x[0, 2] = np.nan, -np.inf
    keys = np.where(np.isnan(x), 99, x)
    order = np.argsort(-keys if largest else keys, 1, kind="stable")[:, :k]
    top = f"TopK<axis=1, largest={largest}>(x, k)"
    gives(order, f"v, i = {top} y = Cast<to=1>(i)", x, k=[k])
    gives(np.take_along_axis(x, order, 1), f"y, i = {top}", x, k=[k])


def test_nodes_may_stand_in_any_order(gives):
    gives([0, 2], "y = Relu(a) a = Neg(x)", floats([1, -2]))


def test_sequences(gives):
    body = "s = SplitToSequence<keepdims=0>(x) a = SequenceAt(s, i) e = SequenceErase(s) "
    body += "t = SequenceInsert(e, a, i) y = ConcatFromSequence<axis=0>(t)"
    gives([1, 2, 5, 6, 3, 4], body, floats([[1, 2], [3, 4], [5, 6]]), i=-1)


def test_a_function_of_the_file_with_its_attributes(build):
    text = """<ir_version: 9, opset_import: ["": 18, "my": 1]>
        net (float[2] x) => (float[2] y) { a = my.Leak<slope=0.5>(x) y = my.Leak(a) }
        <domain: "my", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""
    original = read_network(saved(onnx.parser.parse_model(text)), None, None, 0, 1)
    assert build(original.graph)(floats([-8, 3]))[0].tolist() == [-1, 3]


def test_every_unsupported_operator_is_named_at_once(capfd):
    body = "a = Det(x) b, i = TopK<sorted=0>(x, k) c = my.Swirl(x) d = Reshape(x, z) "
    body += "unused = NonZero(x) y = Sum(a, b, c, d)"
    with pytest.raises(InputError) as raised:
        read(body, normal(2, 2, 2), np.array([8]), k=[1])
    assert str(raised.value).splitlines()[1:] == [
        "  Det 'a': this operator cannot be tuned yet",
        "  TopK 'b': the order of its results is not defined",
        "  my.Swirl 'c': it is not one of ONNX's standard operators",
        "  Reshape 'd': its 'shape' depends on the inputs, and must be a constant",
    ]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Conv(x)", "Conv 'y': its inputs or attributes are not valid"),
        ("y = MatMul(x, x)", r"MatMul 'y': the shapes \(2, 3\) and \(2, 3\) cannot be multiplied"),
        ("y = Gelu(x)", "Gelu 'y': it is not in the file's opset, 18"),
        ("y = Relu(lost)", "'lost': no node computes it"),
        ("a = Relu(y) y = Relu(a)", "read each other in a cycle"),
        ("n = Size(x) o = Sub(n, n) y = Div(n, o)", "Div 'y': it gets an integer divisor of zero"),
        ("y = Cast<to=8>(x)", "Cast 'y': the type string is none of"),
    ],
)
def test_a_faulty_node_is_named(body, message):
    with pytest.raises(InputError, match=message):
        read(body, normal(2, 3))


QUANTIZED = {"w": np.ones((3, 3), "int8"), "s": 0.5, "zero": np.int8(0)}


def test_quantizing_saturates_and_rounds_to_even(gives):
    x = floats([1e20, -INF, 0.25, 0.75])
    gives([127, -128, 0, 2], "y = QuantizeLinear(x, s, zero)", x, **QUANTIZED)


def test_weights_may_be_stored_as_integers(gives):
    gives(
        [3, 3, 3], "b = DequantizeLinear(w, s) y = MatMul(x, b)", floats([[1, 2, 3]]), **QUANTIZED
    )


@pytest.mark.parametrize("dtype", ["float16", bfloat16])
def test_the_original_gives_inner_and_wide_results(dtype):
    x, weights = np.array([1, 3], dtype), {"a": np.array([4096, 4096], dtype)}
    original = read("b = Add(x, a) y = Sub(b, a)", x, **weights)
    assert original.wide(x)[0].tolist() == [1, 3]
    inner = {original.graph.label(name): y for name, y in original.inner(x).items()}
    assert inner["b"].tolist() == (x + weights["a"]).tolist()
    assert (original.peer == "ONNX Runtime") == (dtype == "float16")


def test_the_sizes_of_tables_are_known():
    original = read("y = Gather(table, x)", np.array([1]), table=(37, 2))
    assert original.table_sizes == {37}


def test_the_check_passes_a_network_that_makes_nans_and_divides(compiler, warm_workers):
    model = model_of(
        """(float[1,2,8] x, int64[4] a, int64[4] b) => (float[] y, int64[] m) {
            r = Log(x) y = MaxPool<kernel_shape=[2]>(r) m = Mod(a, b)
        }"""
    )
    assert len(part_of(saved(model)).checks) == 1
    network = tuner.autotune("net.onnx", trials=0, store=None, out="out")
    assert network(normal(1, 2, 8), np.arange(4), np.full(4, -3))[1].tolist() == [0, -2, -1, 0]
