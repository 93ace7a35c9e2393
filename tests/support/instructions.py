"""A target for each dot-product instruction. One that this CPU lacks runs by its definition."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from nltsp.codegen.cpu.narrow import dots
from nltsp.ir.chips.cpu import CHIPS, missing_features
from tests.support.graphs import Compiler
from tests.support.programs import AVX2


def target_for(intrinsic):
    chip, features = CHIPS[intrinsic.chip], (intrinsic.feature,) * bool(intrinsic.feature)
    numbers = {"vector_bytes": chip.vector_bytes, "registers": chip.registers, "cores": 1}
    return replace(AVX2, chip=intrinsic.chip, features=features, **numbers)


@contextmanager
def compiler_for(intrinsic, folder):
    if not missing_features(intrinsic.chip, target_for(intrinsic).features):
        yield Compiler(folder, target_for(intrinsic))
        return
    new_sums = dots.new_sums

    def defined(store, lanes, vector, is_defined):
        return new_sums(store, lanes, vector, True)

    with mock.patch.multiple(dots, new_sums=defined, intrinsics_in=lambda nodes: []):
        yield Compiler(folder)
