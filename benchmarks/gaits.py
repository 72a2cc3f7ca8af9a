"""Finds the policies in `offmap_models/lab/gaits`, on the bare physics: python -m benchmarks.gaits [BODY]...

The walker's comes from SAC and the quadruped's from CMA-ES (`pip install cmaes`). The humanoid's is a linear-quadratic
regulator.
"""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from scipy.linalg import solve_discrete_are

from offmap.spaces import Array
from offmap_models.lab.control import Control
from offmap_models.lab.gaits.policy import Gait, features, stand_up

Reward = Callable[[Any], float | None]
"""Of a step, from its `MjData`. None means that the body has fallen."""


def mean_reward(env: Control, gait: Gait, reward: Reward, seed: int, steps: int) -> float:
    rng, total = np.random.default_rng(seed), 0.0
    stand_up(env.physics, rng)
    model, data = env.physics.model.ptr, env.physics.data.ptr
    for row in range(steps):
        data.ctrl = gait.act(model, data, row, rng)
        mujoco.mj_step(model, data, env.substeps)
        if (gained := reward(data)) is None:
            break
        total += gained
    return total / steps


def search(env: Control, build: Callable[[Array], Gait], size: int, reward: Reward, steps: int, rounds: int) -> Gait:
    from cmaes import CMA

    env.physics.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR
    optimizer = CMA(np.zeros(size), 0.15, seed=0, population_size=24)
    for seed in range(rounds):
        asked = [optimizer.ask() for _ in range(optimizer.population_size)]
        rewards = [mean_reward(env, build(each), reward, seed, steps) for each in asked]
        optimizer.tell([(each, -value) for each, value in zip(asked, rewards, strict=True)])
        if seed % 20 == 0:
            print(f"round {seed}: mean reward {np.mean(rewards):.2f}, best {max(rewards):.2f}", flush=True)
    return build(optimizer.mean)


class Walking(gym.Env[Array, Array]):
    """The walker's state, without its place on the floor and the clock. A fall ends the episode."""

    SCALES = np.array([5, 0, 2] + [1] * 6 + [0.5] * 3 + [0.1] * 6 + [0] * 3)

    def __init__(self, env: Control) -> None:
        self._env, self.action_space = env, env.action_space
        self._model, self._data = env.physics.model.ptr, env.physics.data.ptr
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.SCALES.shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        stand_up(self._env.physics, self.np_random)
        return self.SCALES * features(self._model, self._data, 0), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._data.ctrl = action
        mujoco.mj_step(self._model, self._data, self._env.substeps)
        height, pitch, speed = 1.3 + self._data.qpos[0], self._data.qpos[2], self._data.qvel[1]
        reward = min(height / 1.2, 1) ** 2 * np.cos(pitch) * (1.5 - min(abs(speed - 1.2), 1.2))
        return self.SCALES * features(self._model, self._data, 0), reward, height < 0.85 or abs(pitch) > 1, False, {}


def walker(env: Control) -> Gait:
    from stable_baselines3 import SAC

    sizes = {"net_arch": {"pi": [64, 64], "qf": [128, 128]}}
    walking = gym.wrappers.TimeLimit(Walking(env), 230)
    agent = SAC("MlpPolicy", walking, 1e-3, gamma=0.97, tau=0.02, train_freq=2, policy_kwargs=sizes, seed=0, verbose=1)
    actor = agent.learn(100_000, log_interval=50).actor
    linear = [*actor.latent_pi[::2], actor.mu]
    layers = [np.c_[each.weight.detach().numpy(), each.bias.detach().numpy()] for each in linear]
    # The last feature is a 1, and so takes the bias.
    first = layers[0][:, :-1] * Walking.SCALES
    first[:, -1] = layers[0][:, -1]
    return Gait([first, *layers[1:]], 0, 0.05)


def quadruped(env: Control) -> Gait:
    """Each motor follows the clock, and the torso's roll, pitch and heading. The right side mirrors the left."""
    seen = [4, 5, 6, 45, 46, 47]
    # The legs are front left, front right, back right and back left. Each has a yaw, a lift and an extend motor.
    left, right, mirrored = [0, 1, 2, 9, 10, 11], [3, 4, 5, 6, 7, 8], np.tile([-1, 1, 1], 2)[:, None]

    def build(values: Array) -> Gait:
        side, weights = values[1:].reshape(6, -1) * [3, 3, 3, 4, 4, 2], np.zeros((12, 48))
        weights[np.ix_(left, seen)], weights[np.ix_(right, seen)] = side, side * mirrored * [-1, 1, -1, -1, -1, 1]
        return Gait([weights], 0.6 * float(np.exp(values[0])), 0.1)

    def reward(data: Any) -> float | None:
        forward, upright = data.xmat[1, 0], data.xmat[1, 8]
        return None if upright < 0.5 else upright * forward * min(data.qvel[0] / 5, 1)

    return search(env, build, 37, reward, 75, 80)


def humanoid(env: Control) -> Gait:
    """Stands with slightly bent knees. The linear model is a regression on small random departures from that pose."""
    model, data, rng = env.physics.model.ptr, env.physics.data.ptr, np.random.default_rng(0)
    target, joints, gears = model.qpos0.copy(), model.actuator_trnid[:, 0], model.actuator_gear[:, 0]
    for side in ("left", "right"):
        for joint, angle in {"hip_y": -0.2, "knee": -0.4, "ankle_y": -0.2}.items():
            target[model.joint(f"{side}_{joint}").qposadr] = angle
    # Stiff springs hold the pose until it has settled. Their forces are then the motors' usual commands.
    springs = model.jnt_stiffness.copy(), model.dof_damping.copy(), model.qpos_spring.copy()
    model.jnt_stiffness[1:], model.dof_damping[:], model.qpos_spring[:] = 800, 50, target
    data.qpos[:], data.qpos[2] = target, 1.29
    mujoco.mj_step(model, data, 2000)
    pose, holding = data.qpos.copy(), data.qfrc_passive.copy()
    model.jnt_stiffness[:], model.dof_damping[:], model.qpos_spring[:] = springs
    mujoco.mj_forward(model, data)
    usual, rest = (holding - data.qfrc_passive)[model.jnt_dofadr[joints]] / gears, features(model, data, 0)

    # All but the place on the floor, the quaternion's real part and the clock.
    seen = np.setdiff1d(np.arange(len(rest) - 3), [0, 1, 3])
    causes, effects = [], []
    for _ in range(4000):
        if len(causes) % 4 == 0:
            data.qpos[:], data.qvel[:] = pose, rng.normal(0, 0.01, model.nv)
            mujoco.mj_integratePos(model, data.qpos, rng.normal(0, 0.001, model.nv), 1)
        data.ctrl = usual + rng.normal(0, 0.003, model.nu)
        causes.append(np.r_[(features(model, data, 0) - rest)[seen], data.ctrl - usual])
        mujoco.mj_step(model, data, env.substeps)
        effects.append((features(model, data, 0) - rest)[seen])
    a, b = np.split(np.linalg.lstsq(causes, effects)[0].T, [len(seen)], axis=1)
    costs, effort = np.diag(np.where(seen < model.nq, 1, 0.01)), 10 * np.eye(model.nu)
    value = solve_discrete_are(a, b, costs, effort)
    weights = np.zeros((model.nu, len(rest)))
    weights[:, seen] = -np.linalg.solve(effort + b.T @ value @ b, b.T @ value @ a)
    weights[:, -1] = usual - weights @ rest
    return Gait([weights], 0, 0.03)


SEARCHES = {"walker": walker, "quadruped": quadruped, "humanoid": humanoid}


def main() -> None:
    for name in sys.argv[1:] or SEARCHES:
        SEARCHES[name](Control(name)).save(name)


if __name__ == "__main__":
    main()
