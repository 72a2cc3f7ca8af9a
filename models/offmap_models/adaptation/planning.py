"""JANUS's intervention for an RSSM: one random-shooting planner, with only its model of the world exchanged.

It draws random plans, takes a few steps of the best, and plans again.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from torch import Tensor

from offmap.errors import InputError
from offmap.spaces import Actions, Array, Spaces, Steps
from offmap_models.adaptation.report import Effect
from offmap_models.common.progress import tracked
from offmap_models.common.regression import ridge
from offmap_models.drills.playing import Env
from offmap_models.networks.layers import mode
from offmap_models.training.descent.buffer import Buffer
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.latent import LatentModel

CANDIDATES, HORIZON, COMMITTED, MOST_STEPS = 32, 12, 3, 200
_READOUT_SEQUENCES, _READOUT_ROWS, _READOUT_RIDGE = 128, 32, 1.0


class Foresight:
    """This one sees nothing. All plans look alike, so the first is taken: random actions."""

    def observe(self, observation: Any, action: Any) -> None:
        """Row 0 has the action None."""

    def worth(self, plans: Array) -> Array:
        """The return of each plan, [plans, HORIZON, action dimensions], from here on."""
        return np.zeros(len(plans))


class Oracle(Foresight):
    """Tries each plan on a copy of the environment. A copy knows the dynamics, but not the luck to come."""

    def __init__(self, env: Env, seed: int) -> None:
        self._env, self._rng = env, np.random.default_rng(seed)

    def worth(self, plans: Array) -> Array:
        totals = np.zeros(len(plans))
        for index, plan in enumerate(plans):
            copy = deepcopy(self._env)
            copy.unwrapped.np_random = self._rng
            for action in plan:
                _, reward, terminated, truncated, _ = copy.step(_native(action, self._env))
                totals[index] += float(reward)
                if terminated or truncated:
                    break
        return totals


class Imagination(Foresight):
    """Rolls the prior forward. Rewards and endings are read off the state by a ridge regression on `logged`.

    Reward heads differ between frameworks, and DreamerV2's squashes rewards with tanh, so they would not compare.
    """

    def __init__(self, world: LatentModel, logged: Buffer, seed: int) -> None:
        self._world, self._encoder = world, InputEncoder(world.spaces)
        self._state = world.initial_state()[None]
        rows = logged.sample(np.random.default_rng(seed), _READOUT_SEQUENCES, _READOUT_ROWS)
        state, states = self._state, []
        for column in rows.T:
            state = self._filter(state, column["step"], column["first"])
            states.append(state.numpy())
        acted = ~rows.T["first"]
        inputs = np.stack(states)[acted].astype(np.float64)
        targets = np.stack([rows.T["reward"], rows.T["terminal"]], -1)[acted]
        self._slopes = ridge(inputs - inputs.mean(0), targets, _READOUT_RIDGE / len(inputs))
        self._intercepts = targets.mean(0) - inputs.mean(0) @ self._slopes

    @torch.no_grad()
    def _filter(self, state: Tensor, steps: Steps, first: Array) -> Tensor:
        world, starts = self._world, torch.tensor(first.copy())
        seen = {name: torch.tensor(steps["observation"][name].copy()) for name in world.spaces.observations}
        action = self._encoder.action(torch.tensor(steps["action"].copy()), starts)
        state = torch.where(starts[:, None], world.initial_state(), state)
        return world.step(state, self._encoder.observation(seen), action)[0]

    def observe(self, observation: Any, action: Any) -> None:
        step = self._world.spaces.pack(observation, action)
        self._state = self._filter(self._state, step, np.array([action is None]))

    @torch.no_grad()
    def worth(self, plans: Array) -> Array:
        actions = self._encoder.action(torch.tensor(plans).float(), torch.zeros(plans.shape[:2], dtype=torch.bool))
        state, totals, alive = self._state.expand(len(plans), -1), np.zeros(len(plans)), np.ones(len(plans))
        for action in actions.unbind(1):
            deter = self._world.advance(state, action)
            state = torch.cat([deter, mode(self._world.prior(deter))], -1)
            reward, ending = (state.numpy() @ self._slopes + self._intercepts).T
            totals, alive = totals + alive * reward, alive * (1 - ending.clip(0, 1))
        return totals


def check_env(env: Env, spaces: Spaces, name: str) -> None:
    """Before any training: the model must fit the environment, and a copy of it must carry on as it would."""
    spaces.pack(env.reset(seed=0)[0], None, taker=f"the model, in {name},")
    declared = Actions.declared_by(env.action_space)
    if (declared.kind, declared.width) != (spaces.actions.kind, spaces.actions.width):
        raise InputError(f"{name} takes {declared}, but the model takes {spaces.actions}")
    action = _native(_draw_plans(declared, np.random.default_rng(0))[0, 0], env)
    try:
        copied = deepcopy(env).step(action)[0]
    except Exception as error:
        raise InputError(f"the oracle needs copies of {name}, and copy.deepcopy failed: {error}") from error
    if not data_equivalence(copied, env.step(action)[0]):
        raise InputError(f"the oracle needs copies of {name}, but copy.deepcopy loses its state: add __deepcopy__")


def intervene(env: Env, models: Mapping[str, Foresight], episodes: int, seed: int) -> dict[str, Effect]:
    """Every condition meets the same starts and chooses among the same plans."""
    conditions = {**models, "oracle": Oracle(env, seed), "random": Foresight()}
    seeds = np.random.SeedSequence([seed, 1]).generate_state(episodes).tolist()
    returns = {
        name: np.array([_play(env, foresight, each) for each in seeds])
        for name, foresight in tracked(conditions.items(), "planning")
    }
    return effects(returns)


def effects(returns: Mapping[str, Array]) -> dict[str, Effect]:
    """ACE and NCS (JANUS, Eq. 2 and 3), from each condition's returns in the same episodes."""
    gains = {name: each - returns["random"] for name, each in returns.items()}
    errors = {name: float(gain.std(ddof=1) / np.sqrt(len(gain))) for name, gain in gains.items()}
    aces = {name: float(gain.mean()) for name, gain in gains.items()}
    clear = aces["oracle"] > 2 * errors["oracle"]
    return {
        name: Effect(float(each.mean()), aces[name], errors[name], aces[name] / aces["oracle"] if clear else None)
        for name, each in returns.items()
    }


def _play(env: Env, foresight: Foresight, seed: int) -> float:
    rng, actions, total = np.random.default_rng([seed, 2]), Actions.declared_by(env.action_space), 0.0
    foresight.observe(env.reset(seed=seed)[0], None)
    for step in range(MOST_STEPS):
        if step % COMMITTED == 0:
            plans = _draw_plans(actions, rng)
            plan = plans[foresight.worth(plans).argmax()]
        action = _native(plan[step % COMMITTED], env)
        observation, reward, terminated, truncated, _ = env.step(action)
        foresight.observe(observation, action)
        total += float(reward)
        if terminated or truncated:
            break
    return total


def _draw_plans(actions: Actions, rng: np.random.Generator) -> Array:
    """Continuous actions are held for some steps, since white noise moves a machine nowhere."""
    low, high = np.array(actions.low), np.array(actions.high)
    if actions.kind == "discrete":
        return rng.integers(low.astype(int), high.astype(int), (CANDIDATES, HORIZON, len(low)), endpoint=True)
    return rng.uniform(low, high, (CANDIDATES, HORIZON // COMMITTED, len(low))).repeat(COMMITTED, 1)


def _native(action: Array, env: Env) -> Any:
    return action.reshape(env.action_space.shape or ()).astype(env.action_space.dtype)[()]
