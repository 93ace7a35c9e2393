"""The table at the head of a GPU's source: its arrays, and the kernels to launch in order.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from measure.arrays import Tensor
from nltsp.codec import decode, encode

LAUNCHES_FORMAT = 1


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
        return "/* launches: " + re.sub(r'(?<=[\[ ])(?=\{"(name|kernel)")', "\n   ", text) + " */"

    @staticmethod
    def of(source: str) -> Launches:
        """Raises `ValueError` if it has none."""
        if not (found := re.search(r"/\* launches: (\{.*?\}) \*/", source, re.DOTALL)):
            raise ValueError("its table of launches is missing")
        data = json.loads(found[1])
        if decode(int, data.get("format"), "format") > LAUNCHES_FORMAT:
            raise ValueError("a later nltsp wrote it")
        return decode(Launches, data)
