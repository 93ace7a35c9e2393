"""Launch a generated module on marked memory, again and again. Exported kernels hold a copy.

Some faults of the vendor's compiler lose a store in only one launch of ten. Fresh memory would hide
that, because it is usually the block that holds the last launch's right result.
"""

import math
from typing import Any

MARGIN_BYTES = 2048


def marked_launch(scope: Any, inputs: Any) -> Any:
    """The results of the module's `launch`, and the bytes of each array that it allocated.

    Each array starts filled with NaNs, and has `MARGIN_BYTES` more of them at either end.
    """
    import torch

    arrays, allocate = [], scope["empty"]

    def marked(shape: Any, dtype: Any, beside: Any) -> Any:
        kind = getattr(torch, dtype)
        size = math.prod(shape) * kind.itemsize + 2 * MARGIN_BYTES
        arrays.append(torch.full((size,), 255, dtype=torch.uint8, device=beside.device))
        return arrays[-1][MARGIN_BYTES:-MARGIN_BYTES].view(kind).view(shape)

    scope["empty"] = marked
    try:
        results = scope["launch"](*inputs)
    finally:
        scope["empty"] = allocate
    return results if isinstance(results, tuple) else (results,), arrays


def differing(scope: Any, inputs: Any, arrays: Any, launches: int) -> int:
    """How many of `launches` more launches leave other bytes than `arrays`. It should be none."""
    import torch

    return sum(
        not all(map(torch.equal, marked_launch(scope, inputs)[1], arrays)) for _ in range(launches)
    )
