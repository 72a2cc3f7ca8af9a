"""Scripted policies for the benchmark's Atari and control tasks."""

from typing import Any

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap_models.drills.playing import Policy

_GAIT_STEPS = 12
_GOLDEN_ANGLE = 2.4


def wandering(
    env: gym.Env[Any, Any], rng: np.random.Generator, favourite: str | None = None, bias: float = 0
) -> Policy:
    """Random actions, each kept for four steps on average, so that they lead somewhere."""
    space: Any = env.action_space
    if not isinstance(space, gym.spaces.Discrete) and not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
        raise InputError("this policy needs a Discrete or a bounded Box action space: use random")
    names = getattr(env.unwrapped, "action_names", [])
    if favourite and favourite not in names:
        raise InputError("this policy needs one of the shipped Atari tasks, such as freeway")

    def draw() -> Any:
        if isinstance(space, gym.spaces.Box):
            return rng.uniform(space.low, space.high).astype(space.dtype)
        return names.index(favourite) if rng.random() < bias else int(space.start + rng.integers(space.n))

    action = draw()

    def act(observation: Any) -> Any:
        nonlocal action
        action = draw() if rng.random() < 0.25 else action
        return action

    return act


def crossing(env: gym.Env[Any, Any], rng: np.random.Generator) -> Policy:
    """Freeway: mostly up."""
    return wandering(env, rng, "UP", 0.7)


def diving(env: gym.Env[Any, Any], rng: np.random.Generator) -> Policy:
    """Seaquest: down often enough to stay under water, where the game is."""
    return wandering(env, rng, "DOWNFIRE", 0.15)


def rhythmic(env: gym.Env[Any, Any], rng: np.random.Generator) -> Policy:
    """An open-loop gait with a little noise. It solves no task, but it repeats itself as a trained policy does."""
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
        raise InputError("the rhythmic policy needs a bounded Box action space")
    phases = _GOLDEN_ANGLE * np.arange(space.low.size).reshape(space.shape) + rng.uniform(0, 2 * np.pi)

    def act(observation: Any) -> Any:
        phases[...] += 2 * np.pi / _GAIT_STEPS
        swing = (0.5 * np.sin(phases) + rng.normal(0, 0.1, space.shape)).clip(-1, 1)
        return (space.low + (swing + 1) / 2 * (space.high - space.low)).astype(space.dtype)

    return act


def balancing(env: gym.Env[Any, Any], rng: np.random.Generator) -> Policy:
    """Cartpole: linear feedback on the true state, with Dreamer's exploration noise."""
    world: Any = env.unwrapped
    if not hasattr(getattr(world, "physics", None), "cart_position"):
        raise InputError("the balancing policy needs the shipped task cartpole")

    def act(observation: Any) -> Any:
        push = world.physics.get_state() @ [0.5, 5.0, 0.6, 1.2] + rng.normal(0, 0.3)
        return np.clip([push], -1, 1).astype(np.float32)

    return act
