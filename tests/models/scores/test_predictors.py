"""The predictors for short cycles, effort and steady readings, and logs without commands."""

import numpy as np
from scipy.signal import lfilter

from offmap_models.monitoring.replay import replay
from tests.servos import demonstration, demonstrations, fit, logged


def cycle(seed, warmth=0.0, stops=False):
    """A current, a speed and a temperature, once a second, and no commands."""
    rng = np.random.default_rng(seed)
    phase = 2 * np.pi * (np.arange(24) + rng.random()) / 12
    readings = np.c_[np.sin(phase), np.cos(phase), np.full(24, 30 + warmth + seed / 50)]
    if stops:
        readings[14:, :2] = 0.6, 0
    return logged(f"cycle-{seed}", readings + rng.normal(0, [0.03, 0.03, 1e-3], (24, 3)), np.zeros((24, 0)), rate=1)


def test_short_cycles_without_commands_are_watched_whatever_the_days_temperature(tmp_path):
    model = fit([cycle(seed) for seed in range(40)], tmp_path)
    assert list(model.calibrations["model"].fits) == ["neighbours"]
    assert sum(each.halt_step is not None for each in replay(model, [cycle(n, 9) for n in range(100, 140)])) <= 4
    for result in replay(model, [cycle(seed, stops=True) for seed in range(200, 205)]):
        assert 14 <= result.halt_step <= 17 and result.finding.feature in ("base", "shoulder")


def test_a_long_log_without_commands_shows_a_frozen_sensor(tmp_path):
    model = fit(demonstrations(range(20), lambda readings, commands: (readings, commands[:, :0])), tmp_path)
    readings, commands = demonstration(101)
    readings[100:, 2] = readings[99, 2]
    [result] = replay(model, [logged("frozen", readings, commands[:, :0])])
    assert (result.finding.feature, 100 <= result.halt_step <= 110) == ("elbow", True)


def hover(seed, thrust=1.0):
    """An integrator holds the height, so a weaker propeller shows in the throttle alone."""
    rng, speed, trim, rows = np.random.default_rng(seed), 0.0, 0.5 / thrust, []
    for _ in range(240):
        throttle = trim - 0.3 * speed + rng.normal(0, 0.05)
        speed += 0.1 * (thrust * throttle - 0.5) + rng.normal(0, 0.05)
        trim -= 0.001 * speed
        rows.append((speed + rng.normal(0, 0.3), throttle))
    return logged(f"hover-{seed}", *np.hsplit(np.array(rows), 2))


def test_a_fault_from_the_first_step_shows_in_the_commands(tmp_path):
    model = fit([hover(seed) for seed in range(30)], tmp_path)
    assert sum(each.halt_step is not None for each in replay(model, [hover(seed) for seed in range(100, 130)])) <= 3
    for result in replay(model, [hover(seed, thrust=0.6) for seed in range(200, 205)]):
        assert (result.finding.kind, result.finding.feature) == ("effort", "action[0]")
        assert result.reason.startswith("action[0] has had to be set otherwise")


def tank(seed, leaks_from=None, warming=0.0):
    """For 50 s. A pressure settles at another level in each episode, a fan's speed wanders, and a temperature stays."""
    rng, rows = np.random.default_rng(seed), np.arange(1500)
    wander = lfilter([1], [1, -0.98], rng.normal(0, 0.1, (1500, 2)), axis=0)
    pressure = rng.uniform(-20, 20) * (1 - np.exp(-rows / 50)) + wander[:, 0]
    if leaks_from:
        pressure -= 0.015 * np.maximum(rows - leaks_from, 0)
    temperature = rng.uniform(30, 40) + warming * rows / 1500 + rng.normal(0, 0.03, 1500)
    return logged(f"tank-{seed}", np.c_[pressure, wander[:, 1], temperature], np.zeros((1500, 0)))


def test_a_reading_that_leaves_its_level_is_caught_but_not_one_that_warms_up(tmp_path):
    model = fit([tank(seed) for seed in range(25)], tmp_path)
    assert np.isfinite(model.calibrations["model"].fits["steady"]["scales"]).tolist() == [True, False, True]
    warming = [tank(seed, warming=1) for seed in range(100, 130)]
    assert sum(each.halt_step is not None for each in replay(model, warming)) <= 3
    for result in replay(model, [tank(seed, leaks_from=700) for seed in range(200, 205)]):
        assert (result.finding.kind, result.finding.feature, result.halt_step > 700) == ("strayed", "base", True)
        assert result.finding.observed < result.finding.expected - 2
