"""Feed-forward blocks of decoders with random weights in 4 bits, as ONNX files."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

_GRAPH = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
block (float[tokens, {width}] x) => (float[tokens, {width}] y) {{
    gate = {gate}  up = {up}  opening = Sigmoid(gate)  opened = Mul(gate, opening)
    inner = Mul(opened, up)  down = {down}  y = Add(x, down)
}}"""


@dataclass(frozen=True)
class FeedForward:
    """A gated block. Unless it `rounds_rows` to bytes, its products are in floats."""

    width: int
    inner: int
    block: int = 32
    has_zeros: bool = False
    rounds_rows: bool = True

    def saved(self, path: Path) -> Path:
        rng, arrays, calls = np.random.default_rng(0), dict[str, np.ndarray](), {}
        widening = "x", self.width, self.inner
        products = {"gate": widening, "up": widening, "down": ("inner", self.inner, self.width)}
        for name, (rows, depth, columns) in products.items():
            blocks = depth // self.block
            scales = rng.uniform(1e-3, 1e-2, (columns, blocks)).astype(ml_dtypes.bfloat16)
            own: dict[str, np.ndarray] = {
                f"{name}_steps": rng.integers(
                    256, size=(*scales.shape, self.block // 2), dtype="u1"
                ),
                f"{name}_scales": scales.astype(np.float32),
            }
            if self.has_zeros:
                own[f"{name}_zeros"] = rng.integers(
                    256, size=(columns, -(-blocks // 2)), dtype="u1"
                )
            arrays |= own
            calls[name] = (
                f"com.microsoft.MatMulNBits<K={depth}, N={columns}, bits=4, "
                f"block_size={self.block}, accuracy_level={4 * self.rounds_rows}>"
                f"({rows}, {', '.join(own)})"
            )
        model = onnx.parser.parse_model(_GRAPH.format(width=self.width, **calls))
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(a, n) for n, a in arrays.items()
        )
        onnx.save(model, path)
        return path
