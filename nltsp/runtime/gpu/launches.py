"""The table at the head of a GPU's source: its arrays, and the kernels to launch in order.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from nltsp.codec import NewerFormatError, check_format, decode, encode, parse_json
from nltsp.runtime.arrays import Tensor

LAUNCHES_FORMAT = 1
_START = "/* launches: "


@dataclass(frozen=True)
class Launch:
    """CUDA's shared memory is dynamic, so a launch must ask for it. HIP's is static."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Launches:
    """Each array is dense, and starts on 16 bytes. `scratch` needs no initial value."""

    chip: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch: tuple[Tensor, ...]
    launches: tuple[Launch, ...]

    def comment(self) -> str:
        text = json.dumps({"format": LAUNCHES_FORMAT} | encode(self))
        return _START + re.sub(r'(?<=[\[ ])(?=\{"(name|kernel)")', "\n   ", text) + " */"

    @staticmethod
    def of(source: str) -> Launches:
        """Raises `ValueError` if it has none, or one that does not hold together."""
        _, found, rest = source.partition(_START)
        if not found:
            raise ValueError("its table of launches is missing")
        try:
            check_format(data := parse_json(rest.partition("*/")[0]), "launch", LAUNCHES_FORMAT)
        except NewerFormatError:
            raise ValueError("a later nltsp wrote it") from None
        table = decode(Launches, data)
        tensors = table.inputs + table.outputs + table.scratch
        for tensor in tensors:
            tensor.check()
        names = {tensor.name for tensor in tensors}
        for each in table.launches:
            sizes = each.blocks, each.threads, each.shared_bytes + 1
            if not names.issuperset(each.arguments) or not all(0 < n < 1 << 32 for n in sizes):
                raise ValueError(f"its launch of {each.kernel!r:.40} is impossible")
        return table
