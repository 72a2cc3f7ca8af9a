"""Noticing an agent's own h that was logged in the wrong row."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.checks.sampling import sample, scorable
from offmap_models.engines.selection import open_engine
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.scores.scorer import Scorer
from offmap_models.storage.model_folder import Model

_LEAST_MATCH = 0.2


def h_lag(model: Model, episodes: Sequence[Episode], device: str = "cpu") -> int:
    """1 if the logged h is a row late, -1 if it is early, and otherwise 0.

    The agent samples its latents and the model does not, so their h differ, but they move at the same moments.
    A model that keeps h elsewhere than at the front of its state matches at no lag, and gets 0.
    """
    scorer, chosen = Scorer(open_engine(model, 0, device), model.spaces), sample(episodes, 32, 1600)
    runs = scorable(model, chosen, model.h_size)
    if not runs or scorer.model_state_size < model.h_size:
        return 0

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        following = scorer.score(states, steps[["action", "observation"]], rows).states
        return following, {"h": following[:, : model.h_size]}

    start = np.zeros(scorer.state_size, np.float32)
    own = [
        np.diff(result["h"], axis=0)
        for result in run_batched(step, (EpisodeCursor(iter([run]), start) for run in runs))
    ]
    logged = np.concatenate([np.diff(steps["h"], axis=0)[1:-1] for steps in runs])
    match = {
        lag: _cosine(logged, np.concatenate([moves[1 - lag : len(moves) - 1 - lag] for moves in own]))
        for lag in (0, 1, -1)
    }
    best = max(match, key=match.__getitem__)
    # An h that barely reacts to the observations matches well at every lag, so the margin shrinks with the mismatch.
    margin = np.clip(0.25 * (1 - match[0]), 0.01, 0.1)
    return best if match[best] > max(match[0] + margin, _LEAST_MATCH) else 0


def _cosine(a: Array, b: Array) -> float:
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))
