"""What is measured in each environment: its novelties, policies and episode length."""

from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import TypeAlias

from offmap.errors import InputError
from offmap_models.drills.faults.environments import FAULTS, measure_spreads
from offmap_models.drills.playing import Env, play
from offmap_models.lab.benchmark.paper import CELLS
from offmap_models.lab.catalog import make_env, make_policy, make_task

FRESH = {
    "doorkey": ("KeyGone",),
    "freeway": ("EmptyLane", "SlowChicken"),
    "boxing": ("StillOpponent",),
    "kangaroo": ("NoCoconut",),
    "seaquest": ("NoTorpedoes",),
    "cartpole": ("WeakMotor",),
    "walker": ("LowGravity", "DeadAnkle"),
    "quadruped": ("Slope", "HeavyTorso"),
    "humanoid": ("WeakMotors",),
}
"""Novelties that are not the paper's. No score or policy may be tuned on them."""
_SPREAD_ROWS = 500
Novelty: TypeAlias = str | None


@dataclass(frozen=True)
class Suite:
    """`multiple` scales the numbers of episodes, where they are short. `fault_row` marks a user's environment."""

    name: str
    env: str
    novelties: tuple[str, ...]
    policy: str
    steps: int
    window: int = 200
    latest_onset: int | None = None
    multiple: int = 1
    training_policy: str | None = None
    training_variant: str | None = None
    fault_row: int | None = None

    def make(self, novelty: Novelty) -> Env:
        if self.fault_row is None:
            return make_task(self.env, novelty)
        env = make_env(self.env)
        if novelty is None:
            return env
        policy = make_policy(self.policy, env, 0)
        rows = (deepcopy(observation) for seed in count() for _, observation, _ in play(env, policy, seed, self.steps))
        return FAULTS[novelty](env, self.fault_row, measure_spreads(env, list(islice(rows, _SPREAD_ROWS))))


def _novelties(name: str) -> tuple[str, ...]:
    return (*CELLS[name], *FRESH[name])


def _paper(name: str, policy: str, latest_onset: int) -> Suite:
    return Suite(name, name, _novelties(name), policy, steps=latest_onset + 200, latest_onset=latest_onset)


_DOORKEY = Suite(
    "doorkey", "doorkey", _novelties("doorkey"), "competent", 360, 15, multiple=10, training_policy="exploring"
)
_FAKE_GOAL = replace(_DOORKEY, novelties=("FakeGoal",), policy="lingering", steps=60, multiple=3)
PAPER_SUITES = {
    suite.name: suite
    for suite in (
        _DOORKEY,
        _paper("freeway", "crossing", 130),
        _paper("boxing", "wandering", 130),
        _paper("kangaroo", "wandering", 130),
        _paper("seaquest", "diving", 130),
        _paper("cartpole", "balancing", 30),
        _paper("walker", "gait", 30),
        _paper("quadruped", "gait", 30),
        _paper("humanoid", "gait", 30),
    )
}
SUITES = PAPER_SUITES | {
    suite.name: suite
    for suite in (
        replace(_FAKE_GOAL, name="fakegoal", training_policy="shortest-path"),
        replace(_FAKE_GOAL, name="fakegoal-explored", training_policy="roaming", training_variant="BothSides"),
    )
}


def suite_for(name: str, policy: str | None, steps: int, onset: int) -> Suite:
    """A shipped suite, or any other environment with the generic faults that apply to it."""
    if name in SUITES:
        return replace(SUITES[name], policy=policy) if policy else SUITES[name]
    if onset >= steps:
        raise InputError(f"the onset ({onset}) must come before the episode's end ({steps} steps)")
    with make_env(name) as env:
        faults = tuple(fault for fault, kind in FAULTS.items() if kind(env, onset).applies())
    return Suite(name, name, faults, policy or "random", steps, fault_row=onset)
