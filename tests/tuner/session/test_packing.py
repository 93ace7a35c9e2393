"""Which ways to pack the weights a range keeps."""

import numpy as np
import pytest

from nltsp.ir.nest import Store
from nltsp.ir.values.nodes import Buffer, Const
from tuner.session.ranges.packing import Choices, shared_packings


def packing(size_bytes, name="w"):
    return (Store(Buffer.of(name, "uint8", size_bytes).at(0), Const(0, "uint8")),)


@pytest.mark.parametrize(("first_bytes", "copies"), [(1000, 2), (1100, 2), (1250, 1)])
def test_a_second_copy_fits_in_what_the_first_ones_leave(first_bytes, copies):
    lean, fast = packing(1000), packing(first_bytes, "other")
    large = Choices({lean: np.array([10.0, 200]), fast: np.array([10.1, 100])}, 1)
    small = Choices(
        {packing(50, "a"): np.array([5.0, 90]), packing(50, "b"): np.array([9.0, 40])}, 1
    )
    kept = shared_packings([large, small], weights_bytes=1050)
    assert kept[0] == [fast] and len(kept[1]) == copies


def test_first_copies_keep_to_the_limit_too_and_give_way_where_it_costs_least():
    def task(name, large_us):
        lean, bulky = packing(1000, name), packing(1400, name)
        return Choices({lean: np.array([10.0, large_us]), bulky: np.array([10.1, 100])}, 1)

    kept = shared_packings([task("a", 300), task("b", 150)], weights_bytes=2000)
    assert kept == [[packing(1400, "a")], [packing(1000, "b")]]
