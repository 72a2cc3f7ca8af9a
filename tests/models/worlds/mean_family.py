"""A whole family in one file: it expects every observation to be the training episodes' mean."""

import numpy as np
import torch

from offmap_models import Prediction, WorldModel
from offmap_models.networks.config import Stored
from offmap_models.worlds.family import Family, Fitted, Preset


class MeanConfig(Stored):
    gain: float


class Mean(WorldModel):
    def __init__(self, spaces, config):
        super().__init__(spaces)
        self.gain = config.gain
        self.mean = torch.nn.Buffer(torch.zeros(spaces.observations["state"].shape))

    def initial_state(self):
        return torch.zeros(1)

    def step(self, state, observation, action, h=None):
        gap = observation["state"] - self.mean
        extras = {"gap": gap, "same_gap": gap, "seen": observation["state"], "outer": gap[:, None] * gap[:, :, None]}
        return state, Prediction(scores={"distance": self.gain * gap.norm(dim=1)}, extras=extras)


def fit(training):
    world = Mean(training.spaces, MeanConfig(**training.preset.config))
    states = np.concatenate([steps["observation"]["state"] for steps in training.episodes()])
    world.mean.copy_(torch.from_numpy(states.mean(0)))
    return Fitted(world)


FAMILY = Family(MeanConfig, {"mean": Preset("mean", {"gain": 2.0})}, build=Mean, fit=fit)
