"""Read a graph of PyTorch's ATen operators, as `torch.export` and `torch.compile` trace them.

A few operators have a rule of ours. Any other is read as what PyTorch decomposes it into.
Training uses the same rules and decompositions: see `tuner.training.kernels.by_rule`.
"""

from tuner.importers.aten.eager import original
from tuner.importers.aten.reader import objection, read

__all__ = ["objection", "original", "read"]
