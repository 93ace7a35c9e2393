"""A large network's weights lie in a file while it is tuned."""

import numpy as np
import pytest

import tuner
from tests.support.networks import model_of, part_of, saved
from tuner.graph import layers, spilling
from tuner.importers.onnx import original
from tuner.session.checks import verifier


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_network_is_tuned_from_weights_in_files(monkeypatch):
    for module in (layers, original, verifier):
        monkeypatch.setattr(module, "LARGE_BYTES", 0)
    monkeypatch.setattr(spilling, "_FILE_BYTES", 1 << 19)
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((300, 300), "f4") / 17 for _ in range(2))
    text = "(float[m,300] x) => (float[] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"
    path = saved(model_of(text, a=a, b=b))
    weights = [x for layer in part_of(path, "m=4").layers for x in layer.weights.values()]
    assert len({id(x.base) for x in weights if not x.flags.writeable}) == 2
    network = tuner.autotune(path, trials=12, input_shape="m=1..9", out="run", store=None)
    x = rng.standard_normal((5, 300), "f4")
    np.testing.assert_allclose(network(x), np.maximum(x @ a, 0) @ b, atol=1e-4)
