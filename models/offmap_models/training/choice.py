"""Which kind of model `offmap train` makes when the user names none."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Spaces
from offmap_models.logs.episode import Episode
from offmap_models.scores.joints.fitting import suits
from offmap_models.training.image_keys import needs_encoder


def default_arch(spaces: Spaces, episodes: Sequence[Episode]) -> str:
    """A network that learns from scratch is for a simulator's pictures, and for what the joints' scores cannot take."""
    if needs_encoder(spaces):
        return "pretrained"
    vectors = all(key.kind == "vector" for key in spaces.observations.values())
    # Each fold must suit them too.
    return "none" if vectors and suits(spaces, np.array([episode.rows for episode in episodes]), 0.75) else "small"
