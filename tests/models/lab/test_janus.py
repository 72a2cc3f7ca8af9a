import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.optimize import minimize_scalar

from offmap_models.lab.catalog import make_env
from offmap_models.lab.janus import changes, grid, study, summary
from offmap_models.lab.janus.agents import Tables, draw_uniforms, returns, value_iteration


def test_the_grid_is_a_gymnasium_environment_that_switches_regime():
    check_env(make_env("offmap/RegimeGrid-v0").unwrapped, skip_render_check=True)
    env = gym.make("offmap/RegimeGrid-v0", episodes_per_regime=2)
    assert [env.reset()[1]["regime"] for _ in range(9)] == [0, 0, 1, 1, 2, 2, 3, 3, 0]
    assert env.reset(options={"regime": 3})[1] == {"regime": 3}


def test_the_environment_follows_the_table_that_the_oracle_plans_with():
    env, arrivals = grid.RegimeGrid(regime=2), np.zeros(grid.STATES)
    env.reset(seed=0)
    for _ in range(3000):
        env.reset()
        arrivals[env.step(1)[0]] += 1
    assert arrivals / 3000 == pytest.approx(grid.transitions(env.slips[2])[grid.START, 1], abs=0.03)
    assert (env.slips[:, np.arange(4), (np.arange(4) + 2) % 4] == 0).all()


def test_without_slips_the_planner_takes_the_fourteen_steps():
    slips = np.eye(4)[None]
    truth = grid.transitions(slips)
    policy = value_iteration(truth, truth @ grid.ARRIVAL_REWARDS)
    assert returns(policy, slips, draw_uniforms(np.random.default_rng(0), 5)[None]) == pytest.approx(13 * -0.1 + 1)


def test_the_tabular_update_minimises_the_log_loss_plus_the_ewc_penalty():
    tables, both = Tables(np.array([5.0, 0.0])), np.arange(2)
    for index, following in enumerate([1] * 90 + [8] * 10 + [1] * 40 + [8] * 160):
        if index == 100:
            tables.consolidate()
        tables.learn(both, 0 * both, 0 * both, 0 * both + following)

    def objective(p, strength):
        to_anchor = 0.9 * np.log(0.9 / p) + 0.1 * np.log(0.1 / (1 - p))
        return -130 * np.log(p) - 170 * np.log(1 - p) + strength * 100 * to_anchor

    best = [minimize_scalar(objective, bounds=(0.01, 0.99), args=(strength,)).x for strength in (5, 0)]
    assert tables.transitions()[:, 0, 0, 1] == pytest.approx(best, abs=0.003)


def test_an_unchanged_regime_is_not_found_and_a_reversed_one_is():
    policy, slip = np.full((grid.STATES, 4), 0.25), grid.draw_slips(0, (8, 1, 1))[0]
    same, other = (changes.detect_change(policy, slip, after, np.random.default_rng(0)) for after in (slip, slip[::-1]))
    assert same["all"].found <= 0.3 < 0.9 <= other["all"].found
    assert same["all"].false_alarms <= 0.05


def test_an_interval_resamples_whole_seeds():
    values = np.random.default_rng(0).normal(3, 1, 100)
    figure = summary.estimate(values)
    assert figure["high"] - figure["low"] == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.1)
    assert summary.estimate(values, 2 * values, statistic=np.divide) == {"mean": 0.5, "low": 0.5, "high": 0.5}


def test_the_benchmark_writes_its_figures_and_curves(cli, tmp_path, monkeypatch):
    for module in (study, summary, changes):
        monkeypatch.setattr(module, "EPISODES", 20)
    monkeypatch.setattr("offmap_models.lab.janus.display.EPISODES", 20)
    monkeypatch.setattr(changes, "CALIBRATION_EPISODES", 140)
    monkeypatch.setattr(changes, "NOMINAL_EPISODES", 20)
    result = cli("bench", "janus", "--seeds", 2, "--out", tmp_path)
    assert (result.status, "Table 3" in result.out, "paper 95.6%" in result.out) == (0, True, True)
    figures = json.loads((tmp_path / "janus.json").read_text())
    means = {name: [cell["mean"] for cell in cells] for name, cells in figures["readings"]["flat"]["returns"].items()}
    shares = np.subtract(means["janus"], means["random"]) / np.subtract(means["oracle"], means["random"])
    assert figures["seeds"] == 2
    assert figures["ncs"] == pytest.approx(shares[:4].mean(), abs=1e-3)
    assert means["janus"][0] == means["naive"][0], "there is nothing to consolidate in the first regime"
    assert figures["false_alarms_per_episode"] < figures["changes_found"] <= 1
    assert (tmp_path / "janus.png").read_bytes().startswith(b"\x89PNG")
