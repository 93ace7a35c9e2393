"""An ONNX file's snapshot has the file's meaning, and outlasts any change to the file."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from nltsp.errors import InputError
from tests.support.networks import assert_layers_are_right, model_of, part_of, saved
from tests.support.runs import normal, python
from tuner.importers.files import read_network
from tuner.importers.onnx.snapshot import Snapshot

TEXT = "(float[3,40] x) => (float[] y) { h = MatMul(x, w) y = Gemm<transB=1>(h, v, b) }"
WEIGHTS = {"w": normal(40, 33), "v": normal(20, 33), "b": normal(20)}
OUTSIDE = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}


@pytest.mark.parametrize("options", [{}, OUTSIDE, OUTSIDE | {"all_tensors_to_one_file": False}])
def test_onnx_reads_the_same_weights_from_it(options):
    snapshot = Snapshot(saved(model_of(TEXT, **WEIGHTS), **options))
    (path := snapshot.folder / "model.onnx").write_bytes(snapshot.model)
    found = {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    np.testing.assert_equal(found, WEIGHTS)
    assert len(snapshot.model) < 600


def test_its_digest_covers_the_external_data():
    digest = Snapshot(path := saved(model_of(TEXT, **WEIGHTS), **OUTSIDE)).digest
    assert Snapshot(path).digest == digest
    data = Path("net.data").read_bytes()
    for at in (0, len(data) - 1):
        Path("net.data").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert Snapshot(path).digest != digest


def test_a_file_that_is_overwritten_after_it_was_read_changes_nothing():
    part = part_of(path := saved(model_of(TEXT, **WEIGHTS), **OUTSIDE))
    for each in (path, Path("net.data")):
        each.write_bytes(b"")
    assert_layers_are_right(part, 1e-4)
    x = normal(3, 40)
    right = x @ WEIGHTS["w"] @ WEIGHTS["v"].T + WEIGHTS["b"]
    np.testing.assert_allclose(part.original.run(x)[0], right, atol=1e-3)


def test_the_cache_has_the_graph_and_none_of_its_large_weights(cache):
    path = saved(model_of(TEXT, **WEIGHTS))
    first, second = (read_network(path, None, None, 0, 1).graph for _ in range(2))
    assert first.nodes == second.nodes
    np.testing.assert_equal(first.constants, second.constants)
    (entry,) = (each.read_bytes() for each in cache.iterdir())
    rows = WEIGHTS["w"][0], WEIGHTS["v"][0], WEIGHTS["v"][:, 0]
    assert not any(row.tobytes() in entry for row in rows)
    source = f"""
import pathlib, sys
from tuner.importers.files import read_network
read_network(pathlib.Path({str(path)!r}), None, None, 0, 1).examples_and_results()
print("onnx" in sys.modules)
"""
    assert python(source).strip() == "False"


def test_a_file_with_a_constant_node_in_external_data_is_read_anew(cache):
    for scale in (1, 2):
        model = model_of("(float[300] x) => (float[] y) { y = Mul(x, c) }")
        value = numpy_helper.from_array(np.arange(300, dtype="f4") * scale, "c")
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=value))
        Path("net.data").unlink(missing_ok=True)
        part = part_of(saved(model, convert_attribute=True, **OUTSIDE))
        assert not part.original.source
        assert max(x.max() for x in part.layers[0].weights.values()) == 299 * scale


def test_a_file_that_is_cut_anywhere_is_named():
    whole, rng = model_of(TEXT, **WEIGHTS).SerializeToString(), np.random.default_rng(0)
    for at in [*range(0, 260, 3), *rng.integers(len(whole), size=10)]:
        Path("net.onnx").write_bytes(whole[:at])
        with pytest.raises(InputError, match="is truncated"):
            read_network(Path("net.onnx"), None, None, 0, 1)


@pytest.mark.parametrize("is_node", [False, True])
def test_weights_that_lie_in_the_message_itself_are_not_cached(cache, is_node):
    model = model_of("(float[3,40] x) => (float[] y) { y = MatMul(x, w) }")
    w = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, (40, 33), WEIGHTS["w"].ravel())
    if is_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=w))
    else:
        model.graph.initializer.append(w)
    assert_layers_are_right(part_of(saved(model)), 1e-4)
    assert not [*cache.iterdir()]
