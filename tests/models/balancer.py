"""A small robot that falls over unless its policy holds it up."""

import gymnasium as gym
import numpy as np

from offmap.envs.recorder import Recorded
from offmap_models.drills.playing import play

STEP_SECONDS = 0.05


class Balancer(gym.Env):
    """Two coupled, inverted pendulums with a motor each. The observation is their angles, then their speeds."""

    def __init__(self, mass=1.0, length=80):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.mass, self.length = mass, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._row = self.np_random.uniform(-0.2, 0.2, 4), 0
        return self._state.astype(np.float32), {}

    def step(self, action):
        angles, speeds = np.split(self._state, 2)
        torques = 8 * np.asarray(action) / self.mass + 6 * np.sin(angles) + angles[::-1] - 0.5 * speeds
        speeds = speeds + STEP_SECONDS * (torques + self.np_random.normal(0, 0.15, 2))
        angles = angles + STEP_SECONDS * speeds + self.np_random.normal(0, 0.0005, 2)
        self._state, self._row = np.r_[angles, speeds], self._row + 1
        return self._state.astype(np.float32), 0.0, bool(np.abs(angles).max() > 1.2), self._row >= self.length, {}


def hold_up(observation):
    """Feedback, and a jitter that is drawn from the observation, so that the policy has no state."""
    jitter = np.random.default_rng(observation.view(np.uint32)).uniform(-0.5, 0.5, 2)
    return np.clip(jitter - 2 * observation[:2] - 0.5 * observation[2:], -1, 1).astype(np.float32)


def overload(env):
    env.unwrapped.mass *= 20


def record(folder, episodes, seed=0, env=None):
    with Recorded(env or Balancer(), folder) as recorded:
        for episode in range(episodes):
            list(play(recorded, hold_up, 100_000 * seed + episode))
    return folder
