"""Environments and policies by name."""

import re
from copy import deepcopy
from importlib import import_module
from pkgutil import resolve_name

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap_models.common.user_code import resolve
from offmap_models.drills.playing import Env, Policy, play

__all__ = ["POLICIES", "TASKS", "make_env", "make_policy", "make_task", "play"]

# Named, not imported, so that a task's simulator is needed only when the task is.
TASKS: dict[str, tuple[str, ...]] = {
    "doorkey": ("offmap_models.lab.doorkey:make",),
    **{game: ("offmap_models.lab.atari:Atari", game) for game in ("freeway", "boxing", "kangaroo", "seaquest")},
    **{body: ("offmap_models.lab.control:make", body) for body in ("cartpole", "walker", "quadruped", "humanoid")},
}
POLICIES = {
    "shortest-path": "offmap_models.lab.doorkey_policies:ShortestPath",
    "competent": "offmap_models.lab.doorkey_policies:competent",
    "exploring": "offmap_models.lab.doorkey_policies:exploring",
    "roaming": "offmap_models.lab.doorkey_policies:roaming",
    "gait": "offmap_models.lab.gaits.policy:gait",
    "lingering": "offmap_models.lab.doorkey_policies:Lingering",
    **{
        name: f"offmap_models.lab.policies:{name}"
        for name in ("wandering", "crossing", "diving", "balancing", "rhythmic")
    },
}
_REGISTERING_MODULES = {"MiniGrid-": "minigrid", "ALE/": "ale_py", "offmap/RegimeGrid": "offmap_models.lab.janus.grid"}


def make_env(name: str) -> Env:
    """A shipped task, a gymnasium id or `module:factory`."""
    if name in TASKS:
        env = make_task(name)
    elif re.fullmatch(r"[\w.]+:[\w.]+", name):
        env = resolve(name)()
    else:
        env = _make_registered(name)
    if not isinstance(env, gym.Env):
        raise InputError(f"{name} returned {type(env).__name__}, not a gymnasium environment")
    return env


def make_task(name: str, novelty: str | None = None) -> Env:
    factory, *arguments = TASKS[name]
    env: Env = resolve_name(factory)(*arguments, novelty)
    return env


def _make_registered(name: str) -> Env:
    for prefix, module in _REGISTERING_MODULES.items():
        if name.startswith(prefix):
            import_module(module)
    try:
        return gym.make(name)
    except gym.error.Error as error:
        raise InputError(f"cannot make {name}: {error} Shipped tasks: {', '.join(TASKS)}.") from error


def make_policy(name: str, env: Env, seed: int) -> Policy:
    """`random`, a shipped policy or `module:callable`, which maps an observation to an action."""
    if name == "random":
        space = deepcopy(env.action_space)
        space.seed(seed)
        return lambda observation: space.sample()
    if name in POLICIES:
        policy: Policy = resolve_name(POLICIES[name])(env, np.random.default_rng(seed))
        return policy
    if ":" in name:
        return resolve(name)
    raise InputError(f"unknown policy {name}: use random, {', '.join(POLICIES)} or module:callable")
