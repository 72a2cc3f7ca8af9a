"""A new score is one module and one row. This module is one."""

import numpy as np
import pytest
import torch

from offmap.errors import InputError
from offmap.protocol.finding import Finding
from offmap_models import Prediction, WorldModel
from offmap_models.detection.spec import ScoreSpec
from offmap_models.engines.eager import EagerEngine
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.replay import replay
from offmap_models.scores import sources
from offmap_models.scores.graph import ScoringGraph
from offmap_models.scores.scorer import Scorer
from tests import servos as robot


def fit(spaces, nominal):
    return {"spread": np.concatenate([run.prediction["observed"][:, 0] for run in nominal]).std(keepdims=True)}


class load:
    specs = (ScoreSpec("reach", "state", "base"),)
    state_size = 0

    def __init__(self, spaces, fit):
        self.spread = fit["spread"]

    def step(self, state, steps, rows, prediction):
        return state, np.abs(prediction["observed"][:, :1]) / self.spread

    def explain(self, index, state, steps, rows, prediction):
        return Finding(kind="out_of_reach", key="state", feature="base")


def test_a_new_source_is_fitted_stored_and_halts_with_its_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SOURCES", {"reach": __name__})
    model = open_model(robot.fit(robot.demonstrations(range(20)), tmp_path).folder)
    readings, commands = robot.demonstration(101)
    readings[50:, 0] += 30
    [result] = replay(model, [robot.logged("far", readings, commands)])
    assert (list(result.scores), result.halt_step, result.finding.first_step) == (["reach"], 50, 50)
    assert result.reason == "base is not as expected (out_of_reach)"
    monkeypatch.undo()
    with pytest.raises(InputError, match="score source 'reach', which this offmap lacks"):
        list(replay(model, robot.demonstrations([0])))


def scorer_with_a_score_named(name, servos):
    class Own(WorldModel):
        def initial_state(self):
            return torch.zeros(1)

        def step(self, state, observation, action, h=None):
            return state, Prediction(scores={name: observation["state"].sum(1)})

    engine = EagerEngine(ScoringGraph(Own(servos.spaces), 0), torch.device("cpu"))
    return Scorer(engine, servos.spaces, servos.calibrations["model"].fits)


def test_a_models_own_score_is_known_by_its_source_and_not_by_its_name(servos):
    assert scorer_with_a_score_named("elbow.post_least", servos).specs[0] == ScoreSpec("elbow.post_least", summed=True)
    with pytest.raises(InputError, match=r"two scores are named joints\.elbow\.jump"):
        scorer_with_a_score_named("joints.elbow.jump", servos)
