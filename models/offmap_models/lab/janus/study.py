"""The paper's experiment: 200 episodes in each of four regimes, then the four-way intervention on the model.

Where the paper leaves room: slips are Dirichlet(1, 1, 1), "flat", or Dirichlet(8, 1, 1), "mild". Consolidation adds
five times the counts at the last change of regime, which the learner is told of. A tenth of the actions in training are
random. A step costs 0.1 and the goal pays 1, though the paper's random returns, below -8 in 80 steps, contradict that.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.page_hinkley import MEMORY_SIZE, PageHinkley
from offmap_models.lab.janus import grid
from offmap_models.lab.janus.agents import Tables, draw_uniforms, exploring, returns, value_iteration, walk

EPISODES, REPLAN_EVERY, EVALUATION_EPISODES = 200, 20, 50
EWC, EPSILON = 5.0, 0.1
LEARNERS = ("janus", "naive")


@dataclass(frozen=True)
class Study:
    """Every array begins with the seed's axis. Learners that share a seed share its regimes and random draws."""

    slips: Array
    returns: dict[str, Array]
    """By condition, [seeds, regimes, episodes]."""
    final_returns: dict[str, Array]
    """By learner, [seeds, episodes]: in regime 0, after all four."""
    curves: dict[str, dict[str, Array]]
    """By figure and learner, [seeds, blocks of REPLAN_EVERY episodes]."""
    policies: Array
    """JANUS's, as it acts at the end of each regime, [seeds, regimes, s, a]."""


class _Learners:
    """JANUS for each seed, then the naive learner for each."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self.tables = Tables(np.repeat([EWC, 0], len(seeds)))
        self.curves: dict[str, list[Array]] = defaultdict(list)
        self._rngs = [np.random.default_rng([seed, 1]) for seed in seeds]
        self._detector, self._memory = PageHinkley(), np.zeros((2 * len(seeds), MEMORY_SIZE))

    def plan(self) -> Array:
        return value_iteration(self.tables.transitions(), self.tables.rewards())

    def play_episodes(self, slips: Array) -> None:
        """The episodes between two plans."""
        policies, agents = exploring(self.plan(), EPSILON), np.arange(len(slips))
        rewards, errors, steps, alarms = np.zeros((4, len(slips)))
        for _ in range(REPLAN_EVERY):
            uniforms = _twice(np.concatenate([draw_uniforms(rng, 1) for rng in self._rngs]))
            for step in walk(policies, slips, agents, uniforms):
                error = self.tables.learn(*step)
                memory = self._memory[step.running] = self._detector.advance(self._memory[step.running], error)
                alarms[step.running] += self._detector.signals(memory)
                rewards[step.running] += grid.ARRIVAL_REWARDS[step.following]
                errors[step.running] += error
                steps[step.running] += 1
        figures = {"return": rewards / REPLAN_EVERY, "prediction_error": errors / steps, "alarms": alarms}
        for name, values in (figures | {"kl_from_truth": self._kl_from(grid.transitions(slips))}).items():
            self.curves[name].append(values)

    def _kl_from(self, truth: Array) -> Array:
        """The mean over all rows but the goal's, which nobody leaves."""
        terms = truth * np.log(np.where(truth > 0, truth, 1) / self.tables.transitions())
        return np.asarray(terms.sum(-1)[:, : grid.GOAL].mean((1, 2)))


def run_study(seeds: Sequence[int], concentration: Sequence[float] = grid.FLAT) -> Study:
    slips = np.stack([grid.draw_slips(seed, concentration) for seed in seeds])
    learners, outcomes, acting = _Learners(seeds), defaultdict(list), []
    for regime in range(grid.REGIMES):
        learners.tables.consolidate()
        for _ in range(EPISODES // REPLAN_EVERY):
            learners.play_episodes(_twice(slips[:, regime]))
        policies, truth = _by_learner(learners.plan()), grid.transitions(slips[:, regime])
        acting.append(exploring(policies["janus"], EPSILON))
        oracle = value_iteration(truth, truth @ grid.ARRIVAL_REWARDS)
        for name, policy in (policies | {"oracle": oracle, "random": exploring(oracle, 1)}).items():
            outcomes[name].append(returns(policy, slips[:, regime], _evaluation_uniforms(seeds, regime)))
    return Study(
        slips,
        {name: np.stack(each, 1) for name, each in outcomes.items()},
        {name: returns(policy, slips[:, 0], _evaluation_uniforms(seeds, 0)) for name, policy in policies.items()},
        {name: _by_learner(np.stack(blocks, 1)) for name, blocks in learners.curves.items()},
        np.stack(acting, 1),
    )


def _evaluation_uniforms(seeds: Sequence[int], regime: int) -> Array:
    return np.stack([draw_uniforms(np.random.default_rng([seed, 2, regime]), EVALUATION_EPISODES) for seed in seeds])


def _twice(values: Array) -> Array:
    return np.concatenate([values, values])


def _by_learner(values: Array) -> dict[str, Array]:
    return dict(zip(LEARNERS, np.split(values, 2), strict=True))
