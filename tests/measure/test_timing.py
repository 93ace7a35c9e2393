import numpy as np
import pytest

from measure import timing


@pytest.mark.parametrize("count", [2, 3, 27])
def test_a_race_finds_the_fastest_while_the_machines_speed_drifts(count, monkeypatch):
    now, rng = [0.0], np.random.default_rng(count)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    costs = 1e-3 * (1 + 0.02 * rng.permutation(count))

    def call(cost):
        now[0] += cost * (1.5 + 0.4 * np.sin(3 * now[0])) * rng.uniform(0.95, 1.05)

    times = timing.race_us([lambda cost=cost: call(cost) for cost in costs], 4)
    assert np.argmin(times) == np.argmin(costs) and now[0] == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(
    "pace", [lambda now: 1.5 + 0.4 * np.sin(now), lambda now: 2 if now < 1.3 else 1]
)
def test_a_survey_takes_out_a_drift_and_a_sudden_change(pace, monkeypatch):
    now, costs = [0.0], 1e-3 * np.linspace(1, 2, 40)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def call(cost):
        now[0] += cost * pace(now[0])

    times = np.array(timing.survey_us([lambda cost=cost: call(cost) for cost in costs], 12, 0))
    assert times.shape == (40, 3) and np.ptp(np.log(np.median(times, axis=1) / costs)) < 0.1
