"""Winograd's F(m×m, r×r): a tile of m×m outputs from (m+r-1)² products in place of m²r².

It applies to a sum of products in which data slides under constant weights along two axes. With
a stride, it applies to each phase of the data and the window.
"""

from tuner.algorithms.winograd.matching import NAMES, Sliding, filters, match
from tuner.algorithms.winograd.stages import Transforms, algorithms, transformed

__all__ = ["NAMES", "Sliding", "Transforms", "algorithms", "filters", "match", "transformed"]
