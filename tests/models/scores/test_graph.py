"""The names that a world model may give to its own scores and extras."""

import pytest
import torch

from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces
from offmap_models import NonConformant, Prediction, WorldModel, check_world_model
from offmap_models.scores.graph import ScoringGraph, built_in_scores
from offmap_models.worlds import families
from tests.toy import TINY

SPACES = Spaces({"camera": Key("image", (8, 8, 3)), "joints": Key("vector", (2,))}, Actions("discrete", (0,), (1,)))


class Naming(WorldModel):
    def __init__(self, field, name):
        super().__init__(SPACES)
        self.field, self.name = field, name

    def initial_state(self):
        return torch.zeros(1)

    def step(self, state, observation, action, h=None):
        return state, Prediction(expected=observation, **{self.field: {self.name: state[:, 0]}})


@pytest.mark.parametrize("name", ["kl", "cusum", "camera.prior_mean", "camera.post_local", "features.prior_worst"])
def test_a_score_named_like_a_built_in_one_is_refused(name):
    with pytest.raises(InputError, match=f'names a score "{name}"'):
        ScoringGraph(Naming("scores", name), 0)
    with pytest.raises(NonConformant, match=f'"{name}" is taken'):
        check_world_model(Naming("scores", name))


def test_every_score_of_a_graph_counts_as_built_in():
    names = ScoringGraph(families.build("rssm", SPACES, TINY.config), 0).layout.score_names
    assert "camera.post_least" in names
    assert set(names) <= built_in_scores(SPACES)


@pytest.mark.parametrize("name", ["scores", "state", "patches", "prior_1", "observation_0"])
def test_an_extra_named_like_an_input_or_output_is_refused(name):
    with pytest.raises(InputError, match=f'names an extra "{name}"'):
        ScoringGraph(Naming("extras", name), 0)


def test_other_names_are_free():
    assert ScoringGraph(Naming("scores", "camera.glare"), 0).layout.score_names[-1] == "camera.glare"
    assert ScoringGraph(Naming("extras", "glare"), 0).layout.extras == {"glare": ()}
