"""Small ONNX files, and the layers of a network computed one after another in numpy."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from tests.support.runs import normal
from tuner.graph import opaque
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Opaque
from tuner.importers.files import read_network
from tuner.network.part import Part
from tuner.workloads.workload import Irregular


def model_of(text, opset=17, **weights):
    """From ONNX's own syntax. A tuple stands for random weights of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> net {text}')
    for name, given in weights.items():
        array = normal(*given) / 4 if isinstance(given, tuple) else np.asarray(given)
        array = array.astype("float32") if array.dtype == "float64" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def saved(model, path="net.onnx", **options):
    onnx.save(model, path, **options)
    return Path(path)


def residual_block():
    return model_of(
        """(float[batch,8,6,6] image, int64[batch] token) => (float[?,?] scores, float[?,?] row) {
            a = Conv<pads=[1,1,1,1]>(image, w1)
            b = BatchNormalization(a, scale, shift, mean, variance)
            c = Add(b, image)
            d = Conv<pads=[1,1,1,1]>(c, w2, shift)
            e = Add(d, image)
            f = GlobalAveragePool(e)
            scores = Flatten(f)
            row = Gather(table, token)
        }""",
        w1=(8, 8, 3, 3),
        w2=normal(8, 8, 3, 3)[::-1] / 8,
        **dict.fromkeys(["scale", "shift", "mean"], (8,)),
        variance=np.linspace(0.5, 2, 8),
        table=(5, 4),
    )


def part_of(path, input_shape=None):
    return Part.of(read_network(Path(path), input_shape, None, 0, 1))


def assert_layers_are_right(part, limit=1e-5):
    values = dict(zip(part.inputs, part.examples, strict=True))
    for layer in part.layers:
        own = {name: values[b] for name, b in layer.buffers.items() if b in values}
        own, algorithm = own | dict(layer.weights), layer.task.algorithm
        if isinstance(algorithm, Irregular):
            signature = algorithm.signature
            own |= opaque.run(Opaque(algorithm, signature.inputs, signature.outputs), own)
        else:
            for stage in algorithm.stages:
                own[stage.name] = evaluate(stage, own)
        values |= {layer.buffers[t.name]: own[t.name] for t in layer.task.problem.outputs}
    results = [values[name].reshape(tensor.shape) for name, tensor in part.outputs.items()]
    assert max(part.errors(results).values()) < limit
