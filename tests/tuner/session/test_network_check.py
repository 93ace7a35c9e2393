"""The check of a network draws inputs that it takes, and refuses none that is right."""

import numpy as np
import pytest

import tuner
from measure.checks.inputs import InputKind
from measure.cpu.builders import Builders
from scripts.soak import faults
from tests.support.graphs import in_numpy
from tests.support.networks import model_of, part_of, saved
from tests.support.programs import random_candidates
from tests.support.runs import normal
from tuner.search.search import Search
from tuner.session.checks.flow import ValueFlow
from tuner.session.checks.probes import CheckInputs

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def tuned(text, **weights):
    return tuner.autotune(saved(model_of(text, **weights)), trials=0, out="run", store=None)


def test_each_integer_input_covers_its_own_valid_range():
    text = """(int64[40] ids, int64[40] kinds, int64[40] mask, uint8[40] pixels, int32[40] by)
        => (float[] y, float[] z, int32[] q) {
        a = Gather(words, ids) b = Gather(types, kinds) c = Add(a, b) m = Cast<to=1>(mask)
        y = Mul(c, m) z = Cast<to=1>(pixels) q = Mod(hundred, by) }"""
    part = part_of(saved(model_of(text, words=(300,), types=(2,), hundred=np.int32(100))))
    probes = CheckInputs(part, ValueFlow(part.layers), in_numpy(part.graph), 0)
    wide = next(probe for probe in probes if probe.kind is InputKind.WIDE)
    ids, kinds, mask, pixels, by = ((int(x.min()), int(x.max())) for x in wide.inputs)
    assert (ids, kinds, mask, pixels) == ((-300, 299), (-2, 1), (0, 1), (0, 255))
    assert by[0] == 1 and by[1] > 1000


def test_a_divisor_that_is_zero_on_our_first_draw_is_not_the_users_fault():
    network = tuned("(int64[3] a, int64[3] b) => (int64[3] y) { d = Sub(a, b) y = Mod(a, d) }")
    assert network(np.array([7, -9, 20]), np.array([3, -13, 14])).tolist() == [3, 3, 2]


def test_a_network_that_magnifies_rounding_passes():
    text = """(int64[64] ids) => (float[] y) {
        a = Gather(table, ids) b = MatMul(a, w) c = Mul(b, large) y = Sin(c) }"""
    network = tuned(text, table=(50, 700), w=(700, 24), large=np.float32(1e5))
    assert np.abs(network(np.arange(64) % 50)).max() <= 1


def test_near_ties_may_fall_either_way():
    text = "(float[64,300] x) => (int64[] y) { a = MatMul(x, w) y = ArgMax<axis=1>(a) }"
    w = normal(300, 1) * (1 + 1e-7 * normal(300, 8))
    assert set(tuned(text, w=w)(normal(64, 300)).flat) <= set(range(8))


def test_a_wrong_kernel_gives_way_to_the_default_schedule(monkeypatch):
    compiled, spoilt = Builders.compiled, []

    def guesses(search, count):
        default = search.space.default
        others = random_candidates(search.space, np.random.default_rng(0), 8)
        guess = next(each for each in others if each.key != default.key)
        spoilt.append(guess.program)
        return [guess]

    def with_the_fault(builders, programs):
        return compiled(builders, [faults.wrong(p) if p in spoilt else p for p in programs])

    monkeypatch.setattr(Search, "first_choices", guesses)
    monkeypatch.setattr(Builders, "compiled", with_the_fault)
    network = tuned("(float[24,40] x) => (float[] y) { y = MatMul(x, w) }", w=(40, 32))
    x = normal(24, 40)
    np.testing.assert_allclose(network(x), x @ normal(40, 32) / 4, atol=1e-5)
    assert spoilt


def test_a_norm_that_is_written_out_passes_on_a_large_mean():
    text = """(float[1,16,4921] x) => (float[] y) {
        b = Conv(x, w, bias) m = ReduceMean<axes=[2]>(b) c = Sub(b, m) s = Mul(c, c)
        v = ReduceMean<axes=[2]>(s) r = Sqrt(v) d = Div(c, r) e = Mul(d, large) f = Sin(e)
        g = Add(e, f) h = Conv(g, u) y = Sin(h) }"""
    bias, large = np.full(32, 3e4, np.float32), np.float32(1000)
    network = tuned(text, w=(32, 16, 1), u=(32, 32, 3), bias=bias, large=large)
    assert np.abs(network(normal(1, 16, 4921))).max() <= 1
