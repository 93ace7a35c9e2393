"""Compare the estimates of Ascend kernels with public measurements. It takes about five minutes.

    python -m scripts.bench.ascend.estimates [--fit] [--cases]

Of each operator's shapes, in the order of their times, every other one is held out. `--fit` fits
the estimator's `Rates` to the rest, and prints them.
"""

from collections import defaultdict
from dataclasses import astuple, fields
from statistics import median

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from measure.ascend.estimate import RATES, Rates
from nltsp.terminal import new_parser
from scripts.bench.ascend.measured import triton_kernels, vendor_operators
from scripts.bench.ascend.measured.case import Measurement
from scripts.bench.tables import header, row

# Shorter times are mostly the launch, which varies from one profile to the next.
_LONG_US = 10
# Errors beyond this share weigh less in the fit, because some vendor operators are just slow.
_OUTLYING = 0.15
# Tilings whose times are this close count as equally fast.
_TIE = 1.02

# The fit starts from these, and a rate that moves by a factor of e costs as much as a bad case.
_START = Rates(
    launch_us=1.5,
    program_us=0.04,
    cold_program_us=0.05,
    read_share=0.9,
    write_share=0.7,
    absorbed_mib=4,
    cold_share=0.7,
    copy_cycles=200,
    line_share=0.9,
    ragged_row_cycles=45,
    exposed_share=0.2,
    cube_exposed_share=0.1,
    contended_share=0.1,
)
_LEEWAY = 0.7

Shapes = dict[str, list[list[Measurement]]]


def split(cases: list[Measurement]) -> tuple[Shapes, Shapes]:
    """For each operator, the shapes to fit and those that are held out, each with its tilings."""
    shapes = defaultdict[str, dict[tuple[str, str], list[Measurement]]](lambda: defaultdict(list))
    for case in cases:
        shapes[case.operator][case.shape, case.chip].append(case)
    ordered = {
        operator: sorted(own.values(), key=lambda tilings: min(c.measured_us for c in tilings))
        for operator, own in shapes.items()
    }
    first, second = ({name: own[at::2] for name, own in ordered.items()} for at in (0, 1))
    return first, second


def fitted(shapes: Shapes) -> Rates:
    """The rates that fit these shapes best, with equal weight for each operator.

    Each of the vendor's operators may have a start-up time of its own, which is not one of the
    rates.
    """
    groups = [[case for tilings in own for case in tilings] for own in shapes.values()]
    start, count = np.log(astuple(_START)), len(fields(Rates))
    most = [0 if each.name.endswith("share") else np.inf for each in fields(Rates)]
    bounds = [-np.inf] * count + [0] * len(groups), most + [np.inf] * len(groups)

    def errors(guess: NDArray[np.float64], cases: list[list[Measurement]]) -> list[float]:
        rates, found = Rates(*np.exp(guess[:count])), [*(guess[:count] - start) / _LEEWAY]
        for group, own_us in zip(cases, guess[count:], strict=True):
            logs = np.log([case.ratio(rates, 0 if case.grid else own_us) for case in group])
            found += [*np.sqrt(np.log1p((logs / _OUTLYING) ** 2) / np.sqrt(len(group)))]
        return found

    guess = np.concatenate([start, np.ones(len(groups))])
    for _ in range(2):  # The best tiling may change with the rates.
        best = [[case.at_best(Rates(*np.exp(guess[:count]))) for case in g] for g in groups]
        guess = least_squares(errors, guess, bounds=bounds, args=(best,), max_nfev=60).x
    return Rates(*(float(f"{value:.2g}") for value in np.exp(guess[:count])))


def levels(training: Shapes, held_out: Shapes, rates: Rates) -> None:
    def error(shapes: list[list[Measurement]], least_us: float, own_us: float = 0) -> str:
        cases = [case for tilings in shapes for case in tilings if case.measured_us > least_us]
        return f"{median(abs(case.ratio(rates, own_us) - 1) for case in cases):.0%} of {len(cases)}"

    names = f"held out, over {_LONG_US} µs", "all held out", f"fitted, over {_LONG_US} µs"
    header("operator", *names, "its own start-up, µs", f"with that: {names[0]}")
    for operator, own in held_out.items():
        # An operator's own start-up shows in its shortest times.
        least = [tilings[0] for tilings in training[operator]][: len(training[operator]) // 2]
        own_us = max(median(c.measured_us - min(c.times_us(rates)) for c in least), 0)
        more = ("", "") if own[0][0].grid else (f"{own_us:.1f}", error(own, _LONG_US, own_us))
        row(
            operator,
            error(own, _LONG_US),
            error(own, 0),
            error(training[operator], _LONG_US),
            *more,
        )


def picks(title: str, shapes: Shapes, rates: Rates) -> None:
    losses = [
        min(tilings, key=lambda c: min(c.times_us(rates))).measured_us
        / min(c.measured_us for c in tilings)
        for own in shapes.values()
        for tilings in own
        if len(tilings) > 1
    ]
    exact, near = (sum(loss <= most for loss in losses) for most in (1, _TIE))
    print(
        f"{title}: the fastest tiling is picked for {exact} of {len(losses)} shapes, and one "
        f"within {_TIE - 1:.0%} of it for {near}. The worst pick is {max(losses) - 1:.0%} slower."
    )


def report(cases: list[Measurement], fit: bool, each_case: bool) -> None:
    training, held_out = split(cases)
    rates = fitted(training) if fit else RATES
    print(rates)
    if each_case:
        header("operator", "shape", "chip", "measured, µs", "estimated, µs")
        for case in sorted(cases, key=lambda case: (case.operator, case.measured_us)):
            times_us = (f"{us:.1f}" for us in (case.measured_us, min(case.times_us(rates))))
            row(case.operator, case.shape, case.chip, *times_us)
    levels(training, held_out, rates)
    print()
    picks("Held out", held_out, rates)
    picks("Fitted", training, rates)
    attention = triton_kernels.attention()
    estimated_us, measured_us = min(attention.times_us(rates)), attention.measured_us
    print(f"Flash attention: {estimated_us:.1f} µs estimated, and {measured_us:.1f} measured.")


def main() -> None:
    parser = new_parser("scripts.bench.ascend.estimates", __doc__)
    parser.add_argument("--fit", action="store_true", help="fit the rates again, and print them")
    parser.add_argument("--cases", action="store_true", help="also list every case")
    arguments = parser.parse_args()
    report([*vendor_operators.cases(), *triton_kernels.cases()], arguments.fit, arguments.cases)


if __name__ == "__main__":
    main()
