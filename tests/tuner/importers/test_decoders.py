"""The operators in onnxruntime-genai's files give what ONNX Runtime gives."""

import ml_dtypes
import numpy as np
import pytest

import tuner
from nltsp import InputError
from tests.support.graphs import in_numpy
from tests.support.networks import file_of, part_of
from tuner.importers.files import read_network

RNG = np.random.default_rng(0)
ANGLES = np.outer(np.arange(40), [1, 0.3, 0.1, 0.03])
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def assert_same(path, **given):
    """The inputs are noise, except for those that are given by their position, as `at2`."""
    original = read_network(path, None, None, 0, 1)
    inputs = [given.get(f"at{at}", x) for at, x in enumerate(original.examples)]
    assert original.peer == "ONNX Runtime"
    for ours, right in zip(in_numpy(original.graph)(*inputs), original.run(*inputs), strict=True):
        assert ours.dtype == right.dtype and np.ptp(right) > 0
        np.testing.assert_allclose(ours, right, atol=2e-5 * np.abs(right).max())


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SimplifiedLayerNormalization<epsilon=0.1, axis=-1>(x, gain) z = Add(x, s)",
        "y, , , z = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, gain, bias)",
        "y, , , z = ms.SkipLayerNormalization<epsilon=0.1>(x, s, gain, beta, bias)",
    ],
)
def test_norms(nodes):
    text = f"(float[2,3,8] x, float[2,3,8] s) => (float[] y, float[] z) {{ {nodes} }}"
    assert_same(file_of(text, gain=(8,), beta=RNG.random(8), bias=RNG.random(8)))


@pytest.mark.parametrize(
    ("shape", "attributes", "positions"),
    [
        ("2,3,16", "interleaved=0", [[0, 1, 2], [7, 39, 3]]),
        ("2,3,24", "interleaved=1, num_heads=2, rotary_embedding_dim=8", [[0, 1, 2], [7, 9, 3]]),
        ("2,2,3,8", "interleaved=0", [5]),
    ],
)
def test_rotary_embedding(shape, attributes, positions):
    own = ",".join(map(str, (positions := np.array(positions)).shape))
    node = f"y = ms.RotaryEmbedding<{attributes}>(x, p, cos, sin)"
    path = file_of(f"(float[{shape}] x, int64[{own}] p) => (float[] y) {{ {node} }}", **TABLES)
    assert_same(path, at1=positions)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ("x, ,", "do_rotary=1"),
        ("q, k, v", "do_rotary=1, rotary_interleaved=1, scale=0.5"),
        ("q, k, v", "local_window_size=3"),
        ("x, ,", "softcap=1.5"),
    ],
)
def test_grouped_attention(tokens, operands, attributes):
    text = f"""(float[1,{tokens},128] x, float[1,2,4,16] keys, float[1,2,4,16] values)
        => (float[] y, float[] a, float[] b) {{
        q, k, v = Split<axis=2>(x, widths)
        y, a, b = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>(
            {operands}, keys, values, last, total {", cos, sin" * ("rotary" in attributes)})
    }}"""
    lengths = {"last": np.int32([tokens + 3]), "total": np.int32(tokens + 4)}
    tables = {name: np.hstack([table, table[::-1]]) for name, table in TABLES.items()}
    assert_same(file_of(text, widths=[64, 32, 32], **lengths, **tables))


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ("bias, mask, , keys, values", "scale=0.3"),
        (", , terms, keys, values", "unidirectional=1"),
        (", mask, terms, keys, values", "unidirectional=1, mask_filter_value=-3.0"),
    ],
)
def test_attention(operands, attributes):
    text = f"""(float[2,3,16] q, float[2,3,16] k, float[2,3,16] v, float[2,2,4,8] keys,
        float[2,2,4,8] values, int32[2,7] mask) => (float[] y, float[] a, float[] b) {{
        y, a, b = ms.MultiHeadAttention<num_heads=2, {attributes}>(q, k, v, {operands})
    }}"""
    mask = np.int32([[1] * 7, [0, 0, 1, 1, 0, 1, 1]])
    assert_same(file_of(text, bias=(48,), terms=(2, 2, 3, 7)), at5=mask)


def some_bytes(*shape):
    return RNG.integers(0, 256, shape, "uint8")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rest", ["", ", zeros", ", , , bias"])
def test_products_with_weights_in_blocks(bits, rest):
    attributes = f"K=70, N=6, bits={bits}, block_size=32"
    node = f"y = ms.MatMulNBits<{attributes}>(x, steps, scales{rest})"
    weights = {"steps": some_bytes(6, 3, 4 * bits), "zeros": some_bytes(6, -(-3 * bits // 8))}
    text = f"(float[2,3,70] x) => (float[] y) {{ {node} }}"
    assert_same(file_of(text, scales=(6, 3), bias=(6,), **weights))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 4), ("uint8", 8), ("int4", 4), ("uint4", 4)])
def test_lookups_of_weights_in_blocks(dtype, bits, has_zeros):
    def numbers(*shape):
        if dtype == "uint8":
            return some_bytes(shape[0], shape[1] * bits // 8)
        return (some_bytes(*shape) % 16).astype("int8").astype(getattr(ml_dtypes, dtype))

    operands = "table, ids, scales" + ", zeros" * has_zeros
    node = f"y = ms.GatherBlockQuantized<bits={bits}, block_size=16>({operands})"
    weights = {"table": numbers(9, 64), "zeros": numbers(9, 4), "scales": (9, 4)}
    path = file_of(f"(int64[2,3] ids) => (float[] y) {{ {node} }}", **weights)
    assert_same(path, at0=np.array([[0, 8, 3], [-1, 2, 2]]))
    assert not part_of(path).is_quantized


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = ms.RotaryEmbedding<is_packed_batching=1>(x, x, x, x)", "'is_packed_batching'"),
        ("y = ms.MatMulNBits<K=8, N=8>(x, x, x, x, x)", "optional input 4"),
        ("y = ms.GroupQueryAttention<sliding_window_cache=1>(x)", "windowed_kv_cache=false"),
        ("z, y = ms.SkipLayerNormalization(x, x, gain)", "output 1 cannot be computed"),
    ],
)
def test_what_is_not_read_is_refused(node, message):
    with pytest.raises(InputError, match=message):
        part_of(file_of(f"(float[1,2,8] x) => (float[] y) {{ {node} }}", gain=(8,)))


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_decoder_takes_its_own_cache_and_refuses_padding():
    text = """(float[b,new,64] x, int64[b,total] mask, float[b,1,past,16] keys,
        float[b,1,past,16] values) => (float[] y, float[] a, float[] b) {
        count = ReduceSum<keepdims=0>(mask, axes) less = Sub(count, one) last = Cast<to=6>(less)
        shape = Shape(mask) length = Gather(shape, one) whole = Cast<to=6>(length)
        y, a, b = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            x, , , keys, values, last, whole)
    }"""
    path, shapes = file_of(text, axes=[1], one=1), "b=1..3,new=1..8,past=0..8,total=1..16"
    network = tuner.autotune(path, trials=0, input_shape=shapes, out="run", store=None)
    x, mask = RNG.standard_normal((1, 6, 64), "f4"), np.ones((1, 6), "int64")
    empty = np.empty((1, 1, 0, 16), "f4")
    whole, _, _ = network(x, mask, empty, empty)
    _, *cache = network(x[:, :5], mask[:, :5], empty, empty)
    np.testing.assert_allclose(network(x[:, 5:], mask, *cache)[0], whole[:, 5:], atol=1e-5)
    with pytest.raises(InputError, match="padded sequence"):
        network(x, np.tril(mask, 3), empty, empty)
