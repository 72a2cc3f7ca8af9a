"""Scripted policies for the benchmark's Atari and control tasks."""

from typing import Any

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap_models.drills.playing import Policy

_GAIT_STEPS = 12
_GOLDEN_ANGLE = 2.4
# Seaquest, in the console's pixels. Each lane has up to three enemies, which one bit each turns on.
_LANE_DEPTHS, _ENEMY_OFFSETS = (102, 78, 54, 30), {4: 0, 2: 16, 1: 32}
_SEA_WIDTH, _WAITING_PLACE, _LEVEL, _TOO_NEAR = 160, (76, 66), 3, 24
_STRAYS = 0.2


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


def hunting(env: gym.Env[Any, Any], rng: np.random.Generator) -> Policy:
    """Seaquest: lines up with the nearest enemy, by the console's RAM, and fires. One action in five is random."""
    world: Any = env.unwrapped
    if getattr(world, "game", None) != "seaquest":
        raise InputError("the hunting policy needs the shipped task seaquest")
    stray = wandering(env, rng)

    def act(observation: Any) -> Any:
        return stray(observation) if rng.random() < _STRAYS else world.action_names.index(_aim(world.ram.tolist()))

    return act


def _aim(ram: list[int]) -> str:
    x, y, facing = ram[70], ram[97], -1 if ram[86] else 1
    enemies = [
        (place - x, depth - y)
        for lane, depth in enumerate(_LANE_DEPTHS)
        for bit, offset in _ENEMY_OFFSETS.items()
        if ram[36 + lane] & bit and (place := (ram[30 + lane] + offset) % 256) < _SEA_WIDTH
    ]
    if enemies:
        across, down = min(enemies, key=lambda each: abs(each[0]) + 2 * abs(each[1]))
        if abs(across) < _TOO_NEAR and abs(down) > _LEVEL:
            across, down = (-across or 1) * _TOO_NEAR, 0
        elif across * facing > 0:
            across = 0
    else:
        across, down = (_WAITING_PLACE[0] - x) * (abs(_WAITING_PLACE[0] - x) > _TOO_NEAR), _WAITING_PLACE[1] - y
    vertical = "" if abs(down) <= _LEVEL else "DOWN" if down > 0 else "UP"
    return vertical + ("" if not across else "RIGHT" if across > 0 else "LEFT") + "FIRE"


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
