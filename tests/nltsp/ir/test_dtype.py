import json
import pickle

import ml_dtypes
import pytest

from nltsp import codec
from nltsp.errors import InputError
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Tensor
from tuner.graph.builder import UnsupportedError, checked_dtype
from tuner.workloads.spec import parse_spec


@pytest.mark.parametrize("dtype", [each for each in DType if each is not DType.BOOL])
def test_a_type_agrees_with_numpy(dtype):
    facts = (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy)
    number = float if dtype.is_float else int
    assert (dtype.bits, dtype.least, dtype.most) == (
        facts.bits,
        *map(number, (facts.min, facts.max)),
    )
    assert dtype.item_bytes == dtype.numpy.itemsize == dtype.storage.item_bytes


def test_a_type_looks_like_its_name_wherever_a_user_meets_it():
    dtype = DType.FLOAT32
    assert (str(dtype), f"{dtype}", f"{dtype:>8}") == ("float32", "float32", " float32")
    assert (repr([dtype]), json.dumps(dtype)) == ("['float32']", '"float32"')
    assert {"float32": 1}[dtype] and pickle.loads(pickle.dumps(dtype)) is dtype
    tensor = Tensor("x", "float32", (2,))
    assert codec.decode(Tensor, json.loads(json.dumps(codec.encode(tensor)))).dtype is dtype


@pytest.mark.parametrize("dtype", [DType.INT4, DType.UINT4])
def test_four_bits_have_a_size_and_are_refused_until_kernels_have_them(dtype):
    assert int(Buffer.of("w", dtype, 3, 5).size_bytes) == Tensor("w", dtype, (3, 5)).size_bytes == 8
    assert dtype not in KERNEL_TYPES
    with pytest.raises(InputError, match="unknown dtype"):
        parse_spec(f"matmul:dtype={dtype}")
    with pytest.raises(UnsupportedError, match=dtype):
        checked_dtype(dtype)
    with pytest.raises(ValueError, match="impossible dtype"):
        Tensor("w", dtype, (4,)).check()
