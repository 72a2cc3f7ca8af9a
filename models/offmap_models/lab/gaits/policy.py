"""Feedback policies that read the true state, not the pixels. `python -m benchmarks.gaits` finds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from safetensors.numpy import load_file, save_file

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.drills.playing import Policy

_START_NOISE = 0.02


@dataclass(frozen=True)
class Gait:
    """One layer is a linear law. Several have a ReLU after each but the last, which has a tanh. Each hidden layer's
    output gains a 1, as the features have. The phase advances by `pace` radians a step. Each action gets `noise`.
    """

    layers: list[Array]
    pace: float
    noise: float

    def act(self, model: Any, data: Any, row: int, rng: np.random.Generator) -> Array:
        values = features(model, data, self.pace * row)
        for layer in self.layers[:-1]:
            values = np.append(np.maximum(layer @ values, 0), 1)
        action: Array = self.layers[-1] @ values
        return (np.tanh(action) if self.layers[1:] else action) + rng.normal(0, self.noise, len(action))

    def save(self, body: str) -> None:
        layers = {f"layer{i}": layer for i, layer in enumerate(self.layers)}
        arrays = layers | {"pace": [self.pace], "noise": [self.noise]}
        save_file({name: np.array(array, np.float32, order="C") for name, array in arrays.items()}, _path(body))

    @classmethod
    def load(cls, body: str) -> "Gait":
        arrays = load_file(_path(body))
        pace, noise = arrays.pop("pace").item(), arrays.pop("noise").item()
        return cls([arrays[name] for name in sorted(arrays)], pace, noise)


def _path(body: str) -> Path:
    return Path(__file__).with_name(f"{body}.safetensors")


def stand_up(physics: Any, rng: np.random.Generator) -> None:
    """The suite starts a body in any pose, and these policies cannot get up. So it starts near its rest pose."""
    with physics.reset_context():
        joints = physics.model.nv - (3 if physics.model.nq == physics.model.nv else 6)
        physics.data.qpos[-joints:] += rng.normal(0, _START_NOISE, joints)
    floor, height = physics.model.name2id("floor", "geom"), 2 if physics.model.nq > physics.model.nv else 0
    while floor not in physics.data.contact.geom:
        physics.data.qpos[height] -= 0.01
        physics.forward()


def features(model: Any, data: Any, phase: float) -> Array:
    """The pose less the rest pose, the velocities, the phase's sine and cosine, and 1."""
    return np.concatenate([data.qpos - model.qpos0, data.qvel, [np.sin(phase), np.cos(phase), 1]])


def gait(env: gym.Env[Any, Any], rng: np.random.Generator) -> Policy:
    world: Any = env.unwrapped
    if not _path(body := getattr(world, "domain", "")).exists():
        raise InputError("the gait policy needs the shipped task walker, quadruped or humanoid")
    found, space = Gait.load(body), world.action_space

    def act(observation: Any) -> Any:
        action = found.act(world.physics.model, world.physics.data, world.row, rng)
        return np.clip(action, space.low, space.high).astype(space.dtype)

    return act
