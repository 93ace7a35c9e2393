"""Small networks, quantized by ONNX Runtime's own quantizer."""

from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from nltsp.ir.values.nodes import uncast
from nltsp.schedule.patterns import factors
from tests.support.networks import model_of, saved


def convolutional():
    """A stem, a pool, a residual block, a depthwise layer, a join and a classifier."""
    return model_of(
        """(float[1,3,18,18] image) => (float[1,10] scores) {
            a = Conv<pads=[1,1,1,1]>(image, w1, b1) b = Relu(a)
            c = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(b)
            d = Conv<pads=[1,1,1,1]>(c, w2, b1) e = LeakyRelu(d)
            f = Conv<pads=[1,1,1,1]>(e, w3) g = Add(f, c)
            h = Conv<pads=[1,1,1,1], group=16, strides=[2,2]>(g, w4, b1)
            gate = Sigmoid(h) i = Mul(h, gate)
            j = AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,1]>(g)
            k = Concat<axis=1>(i, j) l = GlobalAveragePool(k) m = Flatten(l)
            n = Gemm<transB=1>(m, w5, b2) scores = Softmax(n)
        }""",
        w1=(16, 3, 3, 3),
        b1=(16,),
        w2=(16, 16, 3, 3),
        w3=np.random.default_rng(3).standard_normal((16, 16, 3, 3)) / 40,
        w4=(16, 1, 3, 3),
        w5=np.random.default_rng(4).standard_normal((10, 32)) / 8,
        b2=(10,),
    )


class _Noise(quantization.CalibrationDataReader):
    def __init__(self, model):
        (given,) = model.graph.input
        shape = [each.dim_value or 3 for each in given.type.tensor_type.shape.dim]
        rng = np.random.default_rng(0)
        self._feeds = ({given.name: rng.standard_normal(shape, "f4")} for _ in range(8))

    def get_next(self):
        return next(self._feeds, None)


def quantized(model, form, activations="QInt8", weights="QInt8", per_channel=False):
    """`form` is QDQ, QOperator or dynamic."""
    plain, path = saved(onnx.shape_inference.infer_shapes(model), "plain.onnx"), Path("net.onnx")
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType[weights]}
    if form == "dynamic":
        quantization.quantize_dynamic(plain, path, **options)
    else:
        options["activation_type"] = quantization.QuantType[activations]
        form = quantization.QuantFormat[form]
        quantization.quantize_static(plain, path, _Noise(model), form, **options)
    return path


def operand_types(part):
    """The types of the two operands of each sum of products."""
    stages = [s for layer in part.layers for s in getattr(layer.task.algorithm, "stages", ())]
    return [tuple(uncast(x).dtype for x in factors(stage)) for stage in stages if factors(stage)]
