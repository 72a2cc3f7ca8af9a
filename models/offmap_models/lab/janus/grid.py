"""The regime-switching grid. Importing this module registers it as `offmap/RegimeGrid-v0`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array

SIDE = 8
STATES, ACTIONS, REGIMES = SIDE * SIDE, 4, 4
START, GOAL = 0, STATES - 1
STEP_REWARD, GOAL_REWARD = -0.1, 1.0
MAX_STEPS = 80
FLAT = (1.0, 1.0, 1.0)

# Up, right, down, left: an action's neighbours in this order are the directions that it can slip to.
_HEADINGS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_CELLS = np.stack(np.divmod(np.arange(STATES), SIDE), 1)
NEIGHBOURS: Array = (_CELLS[:, None] + _HEADINGS).clip(0, SIDE - 1) @ np.array([SIDE, 1])
"""[state, direction] -> state. A wall leaves the agent where it is."""
ARRIVAL_REWARDS: Array = np.where(np.arange(STATES) == GOAL, GOAL_REWARD, STEP_REWARD)


def draw_slips(seed: int, concentration: Sequence[float] = FLAT) -> Array:
    """[regime, action, direction]. Each action's chances of (going as meant, veering left, right) are Dirichlet."""
    chances = np.random.default_rng(seed).dirichlet(concentration, (REGIMES, ACTIONS))
    slips, actions = np.zeros((REGIMES, ACTIONS, ACTIONS)), np.arange(ACTIONS)[:, None]
    slips[:, actions, (actions + np.array([0, -1, 1])) % ACTIONS] = chances
    return slips


def transitions(slip: Array) -> Array:
    """[..., action, direction] -> [..., s, a, s']."""
    return np.asarray(slip[..., None, :, :] @ np.eye(STATES)[NEIGHBOURS])


def move(states: Array, chances: Array, uniforms: Array) -> Array:
    """The next states, given the chances of each direction, [..., direction], and a uniform draw each."""
    directions = (chances.cumsum(-1)[..., :-1] <= uniforms[..., None]).sum(-1)
    return np.asarray(NEIGHBOURS[states, directions])


class RegimeGrid(gym.Env[Any, Any]):
    """From one corner to the other. The regime moves on every `episodes_per_regime` resets, or never if None.

    `slip_seed` draws the four regimes. `reset(options={"regime": k})` goes to regime k; `info["regime"]` names it.
    """

    def __init__(self, regime: int = 0, episodes_per_regime: int | None = None, slip_seed: int = 42) -> None:
        if episodes_per_regime is not None and episodes_per_regime < 1:
            raise InputError(f"episodes_per_regime must be at least 1, not {episodes_per_regime}")
        self.observation_space = gym.spaces.Discrete(STATES)
        self.action_space = gym.spaces.Discrete(ACTIONS)
        self.slips = draw_slips(slip_seed)
        self._period, self._state = episodes_per_regime, START
        self._enter(regime)

    def _enter(self, regime: int) -> None:
        if regime not in range(REGIMES):
            raise InputError(f"the regime must be from 0 to {REGIMES - 1}, not {regime}")
        self.regime, self._episodes = regime, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        if options and "regime" in options:
            self._enter(options["regime"])
        elif self._episodes == self._period:
            self._enter((self.regime + 1) % REGIMES)
        self._state, self._episodes = START, self._episodes + 1
        return self._state, {"regime": self.regime}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        chances = self.slips[self.regime, int(action)]
        self._state = int(move(np.array(self._state), chances, np.array(self.np_random.random())))
        return self._state, float(ARRIVAL_REWARDS[self._state]), self._state == GOAL, False, {"regime": self.regime}


gym.register("offmap/RegimeGrid-v0", f"{__name__}:RegimeGrid", max_episode_steps=MAX_STEPS)
