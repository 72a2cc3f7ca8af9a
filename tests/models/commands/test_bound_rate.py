"""How often the KL bound fires on nominal episodes, from `calibrate` to `serve`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from offmap.errors import InputError
from offmap_models.detection.bound_rate import BoundRate, bound_rate
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.replay import replay
from offmap_service.models.served_models import load


def test_row_0_does_not_count():
    episodes = [np.array([[0, 9], [2, 1], [2, 3], [2, 3]]), np.array([[0, 9], [2, 1]])]
    assert bound_rate(["kl_bound", "kl"], episodes) == BoundRate(steps=0.5, episodes=0.5)
    assert bound_rate(["pp_mare", "kl"], episodes) is None


def test_the_reported_rate_is_that_of_a_replay(toy, cli, tmp_path):
    printed = cli("calibrate", toy.model, toy.episodes, "--out", tmp_path / "model").out
    model = open_model(tmp_path / "model")
    held_out = [each for each in find_episodes([toy.episodes]) if each.identity not in model.trained_on()]
    fired = np.array([each.fired[1:] for each in replay(model, held_out, "kl-bound")])
    stored = json.loads(cli("inspect", model.folder, "--json").out)["model"]["calibrations"]["model"]["bound_rate"]
    assert stored == pytest.approx({"steps": fired.mean(), "episodes": fired.any(1).mean()}, abs=0.01)
    assert fired.any()
    assert str(BoundRate(**stored)) in printed and str(BoundRate(**stored)) in cli("inspect", model.folder).out


def test_the_bound_is_not_served_where_it_is_known_to_halt_most_episodes(toy):
    def with_rate(rate):
        model = open_model(toy.model)
        return replace(model, calibrations={"model": replace(model.calibrations["model"], bound_rate=rate)})

    with pytest.raises(InputError, match=r"would halt most good episodes.* 60% of"):
        load("toy", with_rate(BoundRate(0.01, 0.6)), "kl-bound", "cpu")
    for rate, rule in [(BoundRate(0.01, 0.6), "cusum"), (BoundRate(0.01, 0.4), "kl-bound"), (None, "kl-bound")]:
        assert load("toy", with_rate(rate), rule, "cpu").first_detector.rule == rule


def test_a_bound_that_holds_is_also_a_calibrated_score(toy, cli, tmp_path):
    cli("record", "doorkey", "--policy", "competent", "--episodes", 30, "--seed", 0, "--out", tmp_path / "logs")
    made = cli(
        "calibrate", "doorkey", tmp_path / "logs", "--false-halt-rate", 0.05, "--keep-odd", "--out", tmp_path / "model"
    )
    assert made.status == 0, made.err
    model = open_model(tmp_path / "model")
    assert "kl_excess" in model.calibrations["model"].channels
    [result] = replay(model, find_episodes([tmp_path / "logs"])[:1])
    scores = result.scores
    assert scores["kl_excess"][1:] == pytest.approx((scores["kl"] - scores["kl_bound"])[1:], abs=1e-4)
    # The toy's bound fires in too many steps to mean anything.
    assert "kl_excess" not in open_model(toy.model).calibrations["model"].channels
