"""How the tests use Hypothesis, and the strategies that several of them share."""

import os
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import engine, providers

from nltsp.errors import InputError
from tuner.workloads.spec import parse_spec

# A failing test would otherwise shrink its example for up to five minutes.
_SHRINKING_S = 20
# For what is too large to be worth shrinking: arrays of noise, and rows of decisions.
generators = st.builds(np.random.default_rng, st.integers(0, 2**32 - 1))


def examples(usually, with_all):
    """Decorate a `@given` test to draw this many examples, the same in every run.

    Two habits of Hypothesis have no setting, and `tests/test_generated.py` holds that they are off.
    It draws the constants of whichever of our modules are imported, so examples would depend on
    which other tests ran. And it spends most examples on near copies of earlier ones, which a
    test that can afford only a few dozen cannot spare.
    """
    count = with_all if os.environ.get("NLTSP_TEST_ALL") else usually
    chosen = settings(
        # Not the loaded profile, because importing torch's own tests loads another.
        settings.get_profile("default"),
        # The first example, and up to a tenth of the rest, are the simplest there are.
        max_examples=count + 1 + count // 10,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    no_constants = mock.patch.object(providers, "_get_local_constants", providers.Constants)
    no_copies = mock.patch.object(engine.ConjectureRunner, "generate_mutations_from", _nothing)
    brief_shrinking = mock.patch.object(engine, "MAX_SHRINKING_SECONDS", _SHRINKING_S)
    return lambda test: no_constants(no_copies(brief_shrinking(chosen(test))))


def _nothing(*_):
    pass


def specs(dtypes=("float32",) * 6 + ("float16", "bfloat16", "float64", "int32")):
    """SPECs of products and convolutions, which shrink toward a small matmul."""
    return _specs(dtypes).filter(_is_possible)


@st.composite
def _specs(draw, dtypes):
    def pick(*options):
        return draw(st.sampled_from(options))

    kind = pick("matmul", "batch_matmul", *["deep conv2d"] * 2, *["odd conv2d"] * 3)
    if kind.endswith("matmul"):
        keys = f"m={pick(1, 5, 17, 64, 97)},n={pick(1, 3, 16, 50, 131)},k={pick(1, 7, 48, 1030)}"
        spec = f"matmul:{keys}" if kind == "matmul" else f"batch_matmul:b={pick(1, 3)},{keys}"
    elif kind == "deep conv2d":
        spec = (
            f"conv2d:n={pick(1, 2)},h={pick(3, 7, 12)},w={pick(3, 9, 23)},"
            f"ci={pick(16, 22, 96)},co={pick(16, 38, 80)},"
            f"pad={pick(0, 1, 1, 2)},groups={pick(1, 1, 2)}"
        )
    else:
        groups = pick(1, 1, 1, 3, 20)
        spec = (
            f"conv2d:n={pick(1, 2)},h={pick(1, 5, 14)},w={pick(1, 7, 31)},"
            f"ci={groups * pick(1, 3, 8)},co={groups * pick(1, 2, 19)},"
            f"k={pick(1, 2, 3, 5)},stride={pick(1, 1, 2, 3)},"
            f"pad={pick(0, 1, 2, 4)},dilation={pick(1, 1, 2)},groups={groups}"
        )
    return f"{spec},bias={pick(0, 0, 1)},act={pick(*['none'] * 3, 'relu')},dtype={pick(*dtypes)}"


def _is_possible(spec):
    try:
        parse_spec(spec)
    except InputError:
        return False
    return True
