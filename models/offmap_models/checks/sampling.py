"""The checks look at a bounded part of a log, so that they cost the same at any size."""

import math
from collections.abc import Sequence

import numpy as np

from offmap.spaces import Steps
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import Model


def sample(episodes: Sequence[Episode], count: int, rows: int) -> list[Episode]:
    """The beginnings of up to `count` episodes, evenly spread, with at most `rows` rows among them."""
    chosen = episodes[:: max(1, math.ceil(len(episodes) / count))]
    return [episode.head(rows // len(chosen)) for episode in chosen]


def scorable(model: Model, episodes: Sequence[Episode], h_size: int = 0) -> list[Steps]:
    """Each episode's steps, if it has a few and all are valid."""
    taker = f"model {model.name}"
    runs = [np.concatenate(list(episode.steps(model.spaces, h_size, taker))) for episode in episodes]
    return [steps for steps in runs if len(steps) > 3 and model.spaces.valid(steps, np.arange(len(steps)) == 0).all()]
