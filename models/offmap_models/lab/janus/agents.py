"""JANUS's learner and planner, for many independent agents at once. The leading axis is always the agent."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.lab.janus.grid import ACTIONS, ARRIVAL_REWARDS, GOAL, MAX_STEPS, START, STATES, move
from offmap_models.worlds.tabular import TabularConfig

DISCOUNT, ITERATIONS = 0.95, 30
_PRIOR = TabularConfig().prior
_TIE = 1e-9


class Tables:
    """Transition counts and mean rewards, with elastic weight consolidation of strength `ewc`, [agents].

    A categorical row's Fisher information is n / T, so EWC's quadratic is the second-order form of
    ewc * n * KL[anchor || T]. Adding that to the log-loss of the counts gives T ~ counts + ewc * anchor counts.
    """

    def __init__(self, ewc: Array) -> None:
        self._ewc = ewc
        self._counts = np.zeros((len(ewc), STATES, ACTIONS, STATES))
        self._weights = self._counts + _PRIOR / STATES
        self._reward_sums = np.zeros(self._counts.shape[:-1])

    def consolidate(self) -> None:
        self._weights = (1 + self._ewc[:, None, None, None]) * self._counts + _PRIOR / STATES

    def learn(self, agents: Array, states: Array, actions: Array, following: Array) -> Array:
        """Takes in one transition of each of `agents`, and returns its prediction error beforehand."""
        row, cell = (agents, states, actions), (agents, states, actions, following)
        errors: Array = np.log(self._weights[row].sum(-1) / self._weights[cell])
        self._counts[cell] += 1
        self._weights[cell] += 1
        self._reward_sums[row] += ARRIVAL_REWARDS[following]
        return errors

    def transitions(self) -> Array:
        return np.asarray(self._weights / self._weights.sum(-1, keepdims=True))

    def rewards(self) -> Array:
        return np.asarray(self._reward_sums / np.maximum(self._counts.sum(-1), 1))


def value_iteration(transitions: Array, rewards: Array) -> Array:
    """The greedy policy, [agents, s, a], shared evenly among tied actions. The goal ends the episode."""
    values = np.zeros((len(transitions), STATES))
    for _ in range(ITERATIONS):
        ahead = transitions.reshape(len(values), -1, STATES) @ values[..., None]
        worth = rewards + DISCOUNT * ahead.reshape(rewards.shape)
        values = worth.max(-1) * (np.arange(STATES) != GOAL)
    best = worth >= worth.max(-1, keepdims=True) - _TIE
    return np.asarray(best / best.sum(-1, keepdims=True))


def exploring(policy: Array, epsilon: float) -> Array:
    return (1 - epsilon) * policy + epsilon / ACTIONS


class Step(NamedTuple):
    """The transitions of the episodes that are still running."""

    running: Array
    states: Array
    actions: Array
    following: Array


def walk(policies: Array, slips: Array, agents: Array, uniforms: Array) -> Iterator[Step]:
    """One episode for each of `agents`, by its policy and slips. `uniforms` are [episodes, MAX_STEPS, 2]."""
    running, states, thresholds = np.arange(len(agents)), np.full(len(agents), START), policies.cumsum(-1)[..., :-1]
    for time in range(MAX_STEPS):
        draws, who = uniforms[running, time], agents[running]
        actions = (thresholds[who, states] <= draws[:, :1]).sum(1)
        following = move(states, slips[who, actions], draws[:, 1])
        yield Step(running, states, actions, following)
        running, states = running[following != GOAL], following[following != GOAL]
        if not len(running):
            return


def draw_uniforms(rng: np.random.Generator, episodes: int) -> Array:
    return rng.random((episodes, MAX_STEPS, 2))


def returns(policies: Array, slips: Array, uniforms: Array) -> Array:
    """[agents, episodes], for `uniforms` of [agents, episodes, MAX_STEPS, 2]."""
    agents = np.arange(len(policies)).repeat(uniforms.shape[1])
    totals = np.zeros(len(agents))
    for step in walk(policies, slips, agents, uniforms.reshape(-1, MAX_STEPS, 2)):
        totals[step.running] += ARRIVAL_REWARDS[step.following]
    return totals.reshape(uniforms.shape[:2])
