"""Running a policy in an environment."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import gymnasium as gym

Env: TypeAlias = gym.Env[Any, Any]
Policy: TypeAlias = Callable[[Any], Any]


def play(env: Env, policy: Policy, seed: int, max_steps: int | None = None) -> Iterator[tuple[Any, Any, Any]]:
    """One episode, as rows of (action, observation, info). Row 0 has the action None.

    After row 0, `info` also holds the step's `reward` and `terminated`.
    """
    observation, info = env.reset(seed=seed)
    yield None, observation, info
    steps, done = 0, False
    while not done and steps != max_steps:
        action = policy(observation)
        observation, reward, terminated, truncated, info = env.step(action)
        yield action, observation, info | {"reward": reward, "terminated": terminated}
        steps, done = steps + 1, terminated or truncated
