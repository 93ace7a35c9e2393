"""Every column of the table of operations agrees with the meaning in numpy."""

import numpy as np
import pytest
import torch
from tvm import tirx

from nltsp.codegen.triton.functions import is_printable
from nltsp.ir.operators import OPERATIONS, Trait, TypeRule, having
from nltsp.schedule.tree import Arithmetic

NUMBERS = np.array([-2.5, -0.4, 0, 0.3, 0.5, 1, 1.5, 7])


def operands(row):
    found = [np.roll(NUMBERS, at * at) for at in range(row.arity)]
    if row.rule is TypeRule.TRUTHS:
        return [each > 0 for each in found]
    return [found[0] > 0, *found[1:]] if row.rule is TypeRule.SELECTION else found


def test_every_row_names_what_exists():
    for row in OPERATIONS.values():
        assert callable(row.numpy) and row.cost in Arithmetic._fields, row.name
        assert not row.tir or hasattr(tirx, row.tir), row.name
        assert row.tir or row.libm or row.triton, row.name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_whatever_ascend_takes_can_be_checked_by_torch_in_the_exported_script():
    for row in OPERATIONS.values():
        assert row.torch or row.name == "cast" or not is_printable(row.name), row.name
        if row.torch:
            arrays = dict(zip("abcd", operands(row), strict=False))
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            theirs = eval(row.torch.format(*arrays), {"torch": torch}, tensors).numpy()
            ours = row.numpy(*arrays.values())
            np.testing.assert_allclose(theirs * 1.0, ours * 1.0, 1e-12, 1e-15, err_msg=row.name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_functions_with_a_pole_are_those_that_are_not_finite_at_zero():
    unary = [row for row in OPERATIONS.values() if (row.rule, row.arity) == (TypeRule.FLOATS, 1)]
    poles = {row.name for row in unary if not np.isfinite(row.numpy(np.zeros(1))).all()}
    assert poles == having(Trait.HAS_POLE) - {"pow"}
