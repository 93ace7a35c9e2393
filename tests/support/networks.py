"""Small ONNX files, and the layers of a network computed one after another in numpy."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from nltsp.ir.dtype import DType
from tests.support.runs import normal
from tuner.graph import opaque
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Opaque
from tuner.importers.files import read_network
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.stacking import StackedLayout
from tuner.session.network.part import Subgraph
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


def file_of(text, **weights):
    """A file that may have ONNX Runtime's own operators, as `ms.Name`."""
    used = {name: array for name, array in weights.items() if name in text}
    model = model_of(text.replace("ms.", "com.microsoft."), 21, **used)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return saved(model)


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


def attention(shares="p = Softmax(s)"):
    """Four heads over `b` rows of `n` tokens."""
    heads = "{0}1 = MatMul(x, w{0}) {0}2 = Reshape({0}1, split) {0} = Transpose<perm={1}>({0}2) "
    orders = {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}
    body = "".join(heads.format(*pair) for pair in orders.items())
    body += f"""s = MatMul(q, k) {shares} o = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(o)
        r = Reshape(t, merge) u = MatMul(r, wo) y = Add(u, x)"""
    weights = {f"w{name}": np.roll(normal(32, 32), at) / 6 for at, name in enumerate("qkvo")}
    text = f"(float[b,n,32] x) => (float[] y) {{ {body} }}"
    return model_of(text, split=[0, 0, 4, 8], merge=[0, 0, 32], **weights)


def part_of(path, input_shape=None):
    return Subgraph.of(read_network(Path(path), input_shape, None, 0, 1))


def random_network(seed, open_axes=""):
    """Convolutions, pools, resampling, joins and elementwise work, each on some recent map.

    Of its input's axes `b`, `h` and `w`, the `open_axes` are symbols.
    """
    rng = np.random.default_rng(seed)
    batch, side = int(rng.choice([1, 1, 2])), int(rng.integers(9, 21))
    maps, lines, weights = [("x", 8, side)], [], {"twice": [1.0, 1, 2, 2]}

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    for at in range(rng.integers(4, 10)):
        (x, channels, size), y, w = pick(*maps[-2:], maps[-1]), f"v{at}", f"w{at}"
        other, wide, _ = pick(*(each for each in maps if each[2] == size))
        k, stride, out = pick(1, 2, 3, 3), pick(1, 1, 1, 2) if size > 6 else 1, pick(8, 16)
        pads = [pick(k // 2, k // 2, 0) if size > 6 else k // 2, k // 2]
        window = f"strides=[{stride},{stride}], pads=[{pads[0]},{pads[0]},{pads[1]},{pads[1]}]"
        after = (size + sum(pads) - k) // stride + 1
        kind = pick("conv", "conv", "conv", "depthwise", "pool", "join", "join", "up", "cut", "map")
        if kind == "conv":
            lines += [f"{y}c = Conv<{window}>({x}, {w}) {y} = Relu({y}c)"]
            weights[w], channels, size = normal(out, channels, k, k) / 6, out, after
        elif kind == "depthwise":
            lines += [f"{y} = Conv<{window}, group={channels}>({x}, {w})"]
            weights[w], size = (channels, 1, k, k), after
        elif kind == "pool":
            name = pick("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
            lines, size = [*lines, f"{y} = {name}{window}, kernel_shape=[{k},{k}]>({x})"], after
        elif kind == "join" and wide == channels:
            lines += [f"{y} = {pick('Add', 'Mul', 'Sub')}({x}, {other})"]
        elif kind == "join":
            lines, channels = [*lines, f"{y} = Concat<axis=1>({x}, {other})"], channels + wide
        elif kind == "up" and size < 16 and k > 1:
            lines += [f"{y} = ConvTranspose<{window}>({x}, {w})"]
            weights[w], channels = normal(channels, out, k, k) / 6, out
            size = (size - 1) * stride + k - sum(pads)
        elif kind == "up" and size < 16:
            lines, size = [*lines, f'{y} = Resize<mode="nearest">({x}, "", twice)'], 2 * size
        elif kind == "cut":
            lines += [f"{y}a, {y}b = Split<axis=1>({x}) {y}s = Sigmoid({y}b)"]
            lines, channels = [*lines, f"{y} = Concat<axis=1>({y}s, {y}a)"], channels
        else:
            lines += [f"{y} = {pick('Tanh', 'Softmax<axis=1>', 'Softmax<axis=3>')}({x})"]
        maps.append((y, channels, size))
    outputs = ", ".join(f"float[] {name}" for name in {maps[-1][0]: 0, pick(*maps[1:])[0]: 0})
    b, h, w = (k if k in open_axes else n for k, n in zip("bhw", (batch, side, side), strict=True))
    text = f"(float[{b},8,{h},{w}] x) => ({outputs}) {{ {' '.join(lines)} }}"
    return model_of(text, **weights)


def assert_layers_are_right(part, limit=1e-5, point=None):
    """They run in the memory that is planned for them, which starts as NaNs."""
    layout = ArenaLayout(part, [0] * len(part.layers))
    if part.ranges:
        layout, part = StackedLayout.of(part, layout).at(point), part.at(point, runs_original=True)
    outputs, arena = [t.empty() for t in part.outputs.values()], layout.arena.empty()
    tensors = [layout.arena, *part.inputs.values(), *part.outputs.values()]
    arrays = [arena, *map(np.copy, part.examples), *outputs]
    blocks = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
    for block in (arena, *outputs):
        block.reshape(-1).view("uint8").fill(255)
    for layer in part.layers:
        problem, algorithm, own = layer.task.problem, layer.task.algorithm, dict(layer.weights)
        for tensor in (t for t in problem.inputs + problem.outputs if t.name in layer.buffers):
            at, offset = layout.place(layer.buffers[tensor.name], layer.offsets.get(tensor.name, 0))
            own[tensor.name] = np.ndarray(
                tensor.shape, DType(tensor.dtype).numpy, blocks[at], offset
            )
        if isinstance(algorithm, Irregular):
            signature = algorithm.signature
            results = opaque.run(Opaque(algorithm, signature.inputs, signature.outputs), own)
            for name, result in results.items():
                own[name][...] = result
            continue
        for stage in algorithm.stages[:-1]:
            own[stage.name] = evaluate(stage, own)
        last = algorithm.stages[-1]
        grid = np.indices([axis.extent for axis in last.axes], sparse=True)
        places = last.write.address.evaluate(
            {a.name: i for a, i in zip(last.axes, grid, strict=True)}
        )
        own["y"].reshape(-1)[places] = evaluate(last, own)
    assert max(part.errors(outputs).values()) < limit
