"""A worked example for `nltsp.Scorer`: a GPU's matrix product, as a tree of blocks.

python -m scripts.product_tree
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import nltsp


def product_tree(
    sizes: Sequence[int],
    tile: Sequence[int],
    warps: int,
    stages: int,
    dtype: str = "float16",
    strides: Sequence[int] | None = None,
) -> dict[str, Any]:
    """c[m, n] = a[m, k] · b[k, n], in tiles. `strides` are those of a and b, if not by rows."""
    (m, n, k), (tile_m, tile_n, tile_k) = sizes, tile
    a_m, a_k, b_k, b_n = strides or (k, 1, n, 1)

    def array(name: str, size: int, *strides: int) -> dict[str, Any]:
        return {"buffer": name, "dtype": dtype, "scope": "global", "size": size, "strides": strides}

    def sums(*strides: int) -> dict[str, Any]:
        return array("sums", tile_m * tile_n, *strides) | {"dtype": "float32", "scope": "local"}

    return {
        "options": [{"name": "warps", "value": warps}, {"name": "stages", "value": stages}],
        "loops": [
            {"name": "m.0", "extent": -(-m // tile_m), "kind": "thread", "binding": "blockIdx.y"},
            {"name": "n.0", "extent": -(-n // tile_n), "kind": "thread", "binding": "blockIdx.x"},
            {"name": "k.0", "extent": -(-k // tile_k)},
            {"name": "m.1", "extent": tile_m, "kind": "tensor"},
            {"name": "n.1", "extent": tile_n, "kind": "tensor"},
            {"name": "k.1", "extent": tile_k, "kind": "tensor"},
            {"name": "m.1", "extent": tile_m, "kind": "vector"},
            {"name": "n.1", "extent": tile_n, "kind": "vector"},
        ],
        "statements": [
            {  # sums += a · b
                "path": [0, 1, 2, 3, 4, 5],
                "accesses": [
                    sums(0, 0, 0, tile_n, 1, 0),
                    sums(0, 0, 0, tile_n, 1, 0),
                    array("a", m * k, tile_m * a_m, 0, tile_k * a_k, a_m, 0, a_k),
                    array("b", k * n, 0, tile_n * b_n, tile_k * b_k, 0, b_n, b_k),
                ],
                "arithmetic": [1, 1, 0, 0, 0],
                "guarded": k % tile_k > 0,
            },
            {  # c = sums
                "path": [0, 1, 6, 7],
                "accesses": [array("c", m * n, tile_m * n, tile_n, n, 1), sums(0, 0, tile_n, 1)],
                "arithmetic": [0, 0, 0, 1, 0],
            },
        ],
    }


def main() -> None:
    choices = [*product(product((32, 64, 128), (32, 64, 128), (32, 64)), (4, 8), (2, 3, 4))]
    trees = [product_tree((4096, 1024, 1024), *choice) for choice in choices]
    scores = nltsp.Scorer("cuda:sm_80").score(trees)
    print("tile {}, {} warps, {} stages".format(*choices[scores.argmax()]))


if __name__ == "__main__":
    main()
